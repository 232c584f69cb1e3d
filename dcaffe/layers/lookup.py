"""Layers that pick rows by index: Embed, BatchReindex and Filter."""

import math
from collections.abc import Sequence

import numpy as np

from dcaffe.core.blob import Blob
from dcaffe.core.layer import MANY, Blobs, DeviceLayer, register_layer, require
from dcaffe.core.shapes import describe_shape, describe_shapes
from dcaffe.devices.buffer import Buffer
from dcaffe.kernels import Grid, elementwise, indexing

_BUCKETS = 256  # each scans all the indices, so more would cost a CPU more than they gain a GPU


class _Lookup(DeviceLayer):
    """A table is a blob whose first axis is indexed. The last bottom says which rows, and has no gradient."""

    def take(self, table: Blob, indices: Buffer, y: Buffer, bias: Buffer | None = None) -> None:
        grid = Grid((indices.size,), math.prod(table.shape[1:]))
        arguments = table.device_data, table.shape[0], indices, bias, y, self.fault
        self.device.launch(indexing.take_rows, grid, *arguments)

    def put_back(self, table: Blob, indices: Buffer, dy: Buffer, add: bool = False) -> None:
        if not add:
            self.device.fill(table.device_diff, 0)
        grid = Grid((min(table.shape[0], _BUCKETS),), math.prod(table.shape[1:]))
        arguments = dy, indices, indices.size, table.device_diff, table.shape[0], self.fault
        self.device.launch(indexing.take_rows_backward, grid, *arguments, buckets=_BUCKETS)

    def refuse_index_gradient(self, propagate_down: Sequence[bool]) -> None:
        require(not propagate_down[-1], "its last bottom has no gradient: set propagate_down: false for that")

    def allows_force_backward(self, bottom_index: int) -> bool:
        return bottom_index < len(self.param.bottom) - 1

    def describe_fault(self, first: float, second: float) -> str:
        return f"index {second:g} is out of range: with {first:g} rows, indices run from 0 to {first - 1:g}"


@register_layer("Embed")
class Embed(_Lookup):
    """A learned vector for each index."""

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        param = self.param.embed_param
        require(
            param.num_output and param.input_dim, "embed_param needs a num_output and an input_dim above 0"
        )
        self.add_parameter([param.input_dim, param.num_output], param.weight_filler)
        if param.bias_term:
            self.add_parameter([param.num_output], param.bias_filler)

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        top[0].reshape(*bottom[0].shape, self.blobs[0].shape[1])

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        bias = self.blobs[1].device_data if len(self.blobs) > 1 else None
        with top[0].arranged().writing("data") as y:
            self.take(self.blobs[0], bottom[0].arranged().data(), y, bias)

    def backward(self, top: Blobs, propagate_down: Sequence[bool], bottom: Blobs) -> None:
        self.refuse_index_gradient(propagate_down)
        indices, dy = bottom[0].arranged().last_data(), top[0].arranged().diff()
        diff, add = self.gradient_target(0)
        if diff is not None:
            self.put_back(self.blobs[0], indices, dy, add)
        diff, add = self.gradient_target(1)
        if diff is not None:
            self.device.launch(
                elementwise.bias_backward, Grid((indices.size,), diff.size), dy, None, diff, add=add
            )


@register_layer("BatchReindex")
class BatchReindex(_Lookup):
    """The samples of the first bottom that the second names, in that order."""

    bottom_counts = range(2, 3)

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        x, indices = bottom
        require(
            len(indices.shape) == 1, f"its indices need one axis, but are {describe_shape(indices.shape)}"
        )
        require(x.shape[x.axis(0)] or not indices.count, "its first bottom has no samples to pick")
        top[0].reshape(indices.count, *x.shape[1:], dtype=x.dtype)

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        self.take(bottom[0], bottom[1].device_data, top[0].device_data)

    def backward(self, top: Blobs, propagate_down: Sequence[bool], bottom: Blobs) -> None:
        self.refuse_index_gradient(propagate_down)
        if propagate_down[0]:
            self.put_back(bottom[0], bottom[1].device_data, top[0].device_diff)


@register_layer("Filter")
class Filter(_Lookup):
    """The samples for which the last bottom is not 0."""

    bottom_counts = range(2, MANY)
    top_counts = range(1, MANY)
    backward_reads_bottom = False

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        require(len(top) == len(bottom) - 1, "it needs a top for each bottom but the last")
        self._kept = bottom[-1].count

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        *sources, selector = bottom
        shapes = describe_shapes(bottom)
        require(
            {blob.shape[:1] for blob in bottom} == {(selector.count,)},
            f"its last bottom needs one number for each sample of the others, but they are {shapes}",
        )
        self._kept = min(self._kept, selector.count)
        self._indices = self.workspace("indices", selector.count)[: self._kept]
        for source, blob in zip(sources, top, strict=True):
            blob.reshape(self._kept, *source.shape[1:], dtype=source.dtype)

    def prepare_from(self, bottom: Blobs, top: Blobs) -> None:
        kept = np.flatnonzero(bottom[-1].data_storage.read())
        self._kept = kept.size
        self.reshape(bottom, top)
        self.device.upload(self._indices, kept.astype(self._indices.dtype))

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        for source, blob in zip(bottom, top, strict=False):
            self.take(source, self._indices, blob.device_data)

    def backward(self, top: Blobs, propagate_down: Sequence[bool], bottom: Blobs) -> None:
        self.refuse_index_gradient(propagate_down)
        for source, blob, wanted in zip(bottom, top, propagate_down, strict=False):
            if wanted:
                self.put_back(source, self._indices, blob.device_diff)

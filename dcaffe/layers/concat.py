"""Concat and Slice."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

from dcaffe.core.blob import Blob
from dcaffe.core.layer import MANY, Blobs, DeviceLayer, register_layer, require
from dcaffe.core.shapes import describe_shapes
from dcaffe.devices.buffer import Buffer
from dcaffe.kernels import Grid, elementwise
from dcaffe.proto.caffe_pb2 import ConcatParameter, SliceParameter


class _Banded(DeviceLayer):
    """In memory, each part is a band of columns of the whole."""

    backward_reads_bottom = False
    _rows: int

    def join(self, parts: Sequence[Buffer], whole: Buffer) -> None:
        for part, band, grid in self._bands(parts, whole):
            self.device.launch(
                elementwise.copy_rows, grid, part, grid.channels, band, whole.size // self._rows
            )

    def divide(self, whole: Buffer, parts: Sequence[Buffer], wanted: Sequence[bool]) -> None:
        for (part, band, grid), is_wanted in zip(self._bands(parts, whole), wanted, strict=True):
            if is_wanted:
                self.device.launch(
                    elementwise.copy_rows, grid, band, whole.size // self._rows, part, grid.channels
                )

    def _bands(self, parts: Sequence[Buffer], whole: Buffer) -> Iterator[tuple[Buffer, Buffer, Grid]]:
        start = 0
        for part in parts:
            width = part.size // self._rows
            yield part, whole[start:], Grid((self._rows,), width)
            start += width


def _axis(blob: Blob, param: ConcatParameter | SliceParameter, older_name: str) -> int:
    given = {field.name: value for field, value in param.ListFields()}
    require(not {"axis", older_name} <= given.keys(), f"give axis or {older_name}, not both")
    return blob.axis(given.get(older_name, param.axis))


@register_layer("Concat")
class Concat(_Banded):
    """Joins its bottoms along an axis."""

    bottom_counts = range(1, MANY)

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        self.axis = axis = _axis(bottom[0], self.param.concat_param, "concat_dim")
        before, after = bottom[0].shape[:axis], bottom[0].shape[axis + 1 :]
        others = {(len(blob.shape), blob.shape[:axis], blob.shape[axis + 1 :]) for blob in bottom}
        shapes = describe_shapes(bottom)
        require(len(others) == 1, f"its bottoms may differ only along axis {axis}, but are {shapes}")
        top[0].reshape(*before, sum(blob.shape[axis] for blob in bottom), *after, dtype=bottom[0].dtype)
        self._rows = top[0].rows_before(axis)

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        self.join([blob.device_data for blob in bottom], top[0].device_data)

    def backward(self, top: Blobs, propagate_down: Sequence[bool], bottom: Blobs) -> None:
        # The data stands in for a diff that is not wanted, which need not be allocated.
        parts = [
            blob.device_diff if wanted else blob.device_data
            for blob, wanted in zip(bottom, propagate_down, strict=True)
        ]
        self.divide(top[0].device_diff, parts, propagate_down)


@register_layer("Slice")
class Slice(_Banded):
    """Cuts its bottom along an axis: at each `slice_point`, or else into equal parts."""

    top_counts = range(1, MANY)

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        param, shape = self.param.slice_param, bottom[0].shape
        self.axis = axis = _axis(bottom[0], param, "slice_dim")
        edges = [0, *param.slice_point, shape[axis]]
        if param.slice_point:
            require(
                len(edges) == len(top) + 1, f"its {len(top)} tops need {len(top) - 1} slice_point entries"
            )
            require(
                all(start < end for start, end in pairwise(edges[:-1])) and edges[-2] <= edges[-1],
                f"each slice_point must be above the one before, and within the axis of {shape[axis]}",
            )
        else:
            require(shape[axis] % len(top) == 0, f"an axis of {shape[axis]} has no {len(top)} equal parts")
            edges = [shape[axis] // len(top) * part for part in range(len(top) + 1)]
        for blob, (start, end) in zip(top, pairwise(edges), strict=True):
            blob.reshape(*shape[:axis], end - start, *shape[axis + 1 :], dtype=bottom[0].dtype)
        self._rows = bottom[0].rows_before(axis)

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        self.divide(bottom[0].device_data, [blob.device_data for blob in top], [True] * len(top))

    def backward(self, top: Blobs, propagate_down: Sequence[bool], bottom: Blobs) -> None:
        if propagate_down[0]:
            self.join([blob.device_diff for blob in top], bottom[0].device_diff)

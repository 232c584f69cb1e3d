"""Converters of the layers that only move or make values."""

from itertools import pairwise

import numpy as np

from dcaffe.core.layer import DeviceLayer, require
from dcaffe.layers.concat import Concat, Slice
from dcaffe.tools.onnx.builder import BOOL, INT64, Builder, Value, register_converter

_TO_THE_END = np.iinfo(np.int64).max


@register_converter("Split")
@register_converter("Silence")
def split(graph: Builder, layer: DeviceLayer, *bottoms: Value) -> list[Value]:
    return [bottoms[0]] * len(layer.param.top)


@register_converter("Parameter")
def parameter(graph: Builder, layer: DeviceLayer) -> Value:
    return graph.learned(layer.blobs[0])


@register_converter("Concat")
def concat(graph: Builder, layer: Concat, x: Value, *others: Value) -> Value:
    return x.op("Concat", *others, axis=layer.axis)


@register_converter("Slice")
def slice_(graph: Builder, layer: Slice, x: Value) -> list[Value]:
    param, axis = layer.param.slice_param, layer.axis
    if not param.slice_point:
        return graph.add("Split", [x], results=len(layer.param.top), axis=axis)
    edges = [0, *param.slice_point, _TO_THE_END]
    return [x.op("Slice", [start], [end], [axis]) for start, end in pairwise(edges)]


@register_converter("Crop")
def crop(graph: Builder, layer: DeviceLayer, x: Value, model: Value) -> Value:
    param = layer.param.crop_param
    axes = list(range(param.axis % x.rank, x.rank))
    starts = np.broadcast_to(list(param.offset) or [0], len(axes))
    is_free = None in model.shape[axes[0] :]
    ends = model.sizes(axes[0], x.rank) + starts if is_free else starts + model.fixed(axes[0])
    return x.op("Slice", starts, ends, axes)


@register_converter("Tile")
def tile(graph: Builder, layer: DeviceLayer, x: Value) -> Value:
    param = layer.param.tile_param
    return x.op("Tile", [param.tiles if axis == param.axis % x.rank else 1 for axis in range(x.rank)])


@register_converter("Flatten")
def flatten(graph: Builder, layer: DeviceLayer, x: Value) -> Value:
    param = layer.param.flatten_param
    first, end = param.axis % x.rank, param.end_axis % x.rank + 1
    return x.op("Flatten") if (first, end) == (1, x.rank) else _replace_axes(x, first, end, [-1])


@register_converter("Reshape")
def reshape(graph: Builder, layer: DeviceLayer, x: Value) -> Value:
    param = layer.param.reshape_param
    first = param.axis % (x.rank + 1)
    end = x.rank if param.num_axes == -1 else first + param.num_axes
    return _replace_axes(x, first, end, list(param.shape.dim))


def _replace_axes(x: Value, first: int, end: int, sizes: list[int]) -> Value:
    """0 and -1 mean to ONNX what they do to Caffe. The later axes move, so 0 cannot copy those."""
    start = [*[0] * first, *sizes]
    if None in x.shape[end:]:
        return x.op("Reshape", x.graph.constant(start).op("Concat", x.sizes(end, x.rank), axis=0))
    return x.op("Reshape", [*start, *x.fixed(end)])


@register_converter("ShuffleChannel")
def shuffle_channel(graph: Builder, layer: DeviceLayer, x: Value) -> Value:
    grouped = x.op("Reshape", [0, layer.param.shuffle_channel_param.group, -1, *x.fixed(2)])
    dealt = grouped.op("Transpose", perm=[0, 2, 1, *range(3, x.rank + 1)])
    return dealt.op("Reshape", [0, *x.fixed(1)])


@register_converter("BatchReindex")
def batch_reindex(graph: Builder, layer: DeviceLayer, x: Value, indices: Value) -> Value:
    return x.op("Gather", indices.op("Cast", to=INT64))


@register_converter("Filter")
def filter_(graph: Builder, layer: DeviceLayer, *bottoms: Value) -> list[Value]:
    kept = bottoms[-1].op("Reshape", [-1]).op("Cast", to=BOOL)
    return [x.op("Compress", kept, axis=0) for x in bottoms[:-1]]


@register_converter("DummyData")
def dummy_data(graph: Builder, layer: DeviceLayer) -> list[Value]:
    require(
        all(filler.type == "constant" for filler in layer.param.dummy_data_param.data_filler),
        "it draws random numbers, which have no ONNX form",
    )
    return [graph.constant(blob.data) for blob in graph.tops]

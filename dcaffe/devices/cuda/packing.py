"""Recasting a convolution into one that tensor cores take whole, and the tables that copy data to match.

Channels and outputs are padded with zeros to whole 128-bit vectors. A strided convolution of very few
channels, as starts most nets, becomes one of stride 1 over blocks of stride x stride pixels.
"""

from dataclasses import dataclass, replace

import numpy as np

from dcaffe.devices.linear import ConvolutionShape
from dcaffe.devices.packing import (
    NOTHING,
    Packing,
    channels_last_filter,
    numbered,
    phased_filter,
    phased_image,
    phased_shape,
)


@dataclass(frozen=True)
class PackedConvolution:
    """All three tensors of `shape` are channels-last, the weights too."""

    shape: ConvolutionShape
    x: Packing
    weights: Packing
    y: Packing


def pack_convolution(shape: ConvolutionShape, lanes: int) -> PackedConvolution:
    packed, input_rows = shape, shape.input_pixels
    inputs, filters = numbered(shape.channels), channels_last_filter(shape)
    if shape.groups == 1 and shape.channels < 4 and max(shape.dilation) == 1 and _is_strided(shape):
        packed, input_rows = phased_shape(shape), shape.images
        inputs, filters = phased_image(shape), phased_filter(shape)
    outputs = numbered(shape.outputs)
    if shape.groups == 1:
        inputs, filters, outputs = (_widened(table, lanes) for table in (inputs, filters, outputs))
        packed = replace(packed, channels=inputs.shape[-1], outputs=outputs.size)
    if len(packed.window) == 1:  # cuDNN starts at two axes
        added = {name: (1, *getattr(packed, name)) for name in ("input_size", "window", "stride", "dilation")}
        packed = replace(packed, pad=(0, *packed.pad), **added)  # type: ignore[arg-type]
    input_width = shape.input_pixels * shape.channels // input_rows
    return PackedConvolution(
        packed,
        Packing(input_rows, input_width, inputs.ravel(), input_rows),
        Packing(shape.outputs, shape.group_channels * shape.taps, filters.ravel(), packed.outputs),
        Packing(shape.output_pixels, shape.outputs, outputs, shape.output_pixels),
    )


def _is_strided(shape: ConvolutionShape) -> bool:
    return all(1 < stride <= taps for stride, taps in zip(shape.stride, shape.window, strict=True))


def _widened(table: np.ndarray, lanes: int) -> np.ndarray:
    return np.pad(
        table, [(0, 0)] * (table.ndim - 1) + [(0, -table.shape[-1] % lanes)], constant_values=NOTHING
    )

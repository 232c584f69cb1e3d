"""Tables of the pixels that each tap of a convolution's window joins, within one image."""

import math

import numpy as np

from dcaffe.devices.linear import ConvolutionShape
from dcaffe.devices.packing import NOTHING, numbered


def tap_sources(shape: ConvolutionShape) -> np.ndarray:
    """For each tap and output pixel, the input pixel, or `NOTHING` in the padding."""
    padded = np.pad(numbered(*shape.input_size), [(pad, pad) for pad in shape.pad], constant_values=NOTHING)

    def seen_by(tap: tuple[int, ...]) -> np.ndarray:
        axes = zip(tap, shape.dilation, shape.stride, shape.output_size, strict=True)
        return padded[tuple(slice(at * gap, at * gap + step * size, step) for at, gap, step, size in axes)]

    return np.stack([seen_by(tap).ravel() for tap in np.ndindex(shape.window)])


def tap_targets(shape: ConvolutionShape, sources: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """For each tap and input pixel, the label of the entry of `sources` that reads it, or `NOTHING`."""
    pixels = math.prod(shape.input_size)
    targets = np.full((shape.taps, pixels + 1), NOTHING, np.int32)  # the last column takes the padding
    np.put_along_axis(targets, sources, labels, axis=1)
    return targets[:, :-1]

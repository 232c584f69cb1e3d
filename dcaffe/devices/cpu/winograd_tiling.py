"""Cutting a convolution into Winograd's tiles: which size, and whether it pays at all."""

import functools
import itertools
import math
from typing import NamedTuple

import numpy as np

from dcaffe.devices.buffer import Buffer
from dcaffe.devices.linear import ConvolutionShape

LARGEST_MOSAIC = 2**30
OUTSIDE = -LARGEST_MOSAIC  # keeps an offset negative whatever is added to it

_SIDES = (4, 6, 7, 8)
# The largest tiles round twice as much, and a forward pass's errors flip ReLUs and poolings. Each flip moves
# the gradient far more than any rounding in the backward pass does.
_FORWARD_SIDES = _SIDES[:-1]
_WINDOWS = range(2, 6)
_FEWEST_CHANNELS = 16
_LONGEST_MOSAIC = 8
# What transforming one number costs, in multiply-adds of the matrix product.
_TILE_COST, _FILTER_COST = 24, 40


class _Axis(NamedTuple):
    """Along a mosaic lie `images` times `gap` parts, `period` apart. Their outputs end at `extent`."""

    images: int
    gap: int
    period: int
    extent: int


class Tiling(NamedTuple):
    """Tiles of `step` by `step` outputs, laid over mosaics of (down, across) images.

    Neighbours in a mosaic share their padding, and the tiles that would have hung over their edges. A dilated
    window keeps to one of several interleaved images, and those too are laid side by side.
    """

    step: int
    mosaic: tuple[int, int] = (1, 1)

    @property
    def images(self) -> int:
        return self.mosaic[0] * self.mosaic[1]

    def planes(self, shape: ConvolutionShape) -> int:
        return (self.step + shape.window[0] - 1) ** 2

    def tiles(self, shape: ConvolutionShape) -> list[int]:
        """Down and across one mosaic."""
        return [-(-axis.extent // self.step) for axis in self._axes(shape)]

    def offsets(self, shape: ConvolutionShape, of_top: bool) -> list[Buffer]:
        """A pixel lies at the sum of its line's offset and its column's. In padding, either is `OUTSIDE`."""
        (height, width), channels, pad = shape.input_size, shape.channels, shape.pad
        if of_top:
            (height, width), channels, pad = shape.output_size, shape.outputs, (0, 0)
        image = height * width * channels
        strides = (self.mosaic[1] * image, width * channels), (image, channels)
        return list(map(_offsets, self._axes(shape), (height, width), pad, strides))

    def _axes(self, shape: ConvolutionShape) -> list[_Axis]:
        axes, taps = [], shape.window[0]
        for images, gap, pad, inputs, outputs in zip(
            self.mosaic, shape.dilation, shape.pad, shape.input_size, shape.output_size, strict=True
        ):
            results = -(-outputs // gap)
            period = max(-(-(inputs + pad) // gap), results + max(taps - 1 - pad // gap, 0))
            axes.append(_Axis(images, gap, period, (images * gap - 1) * period + results))
        return axes

    def cost(self, shape: ConvolutionShape) -> float:
        """In multiply-adds, as `direct_cost`."""
        tiles = shape.images // self.images * math.prod(self.tiles(shape))
        per_tile = 1 + _TILE_COST / shape.group_channels + _TILE_COST / shape.group_outputs
        return self.planes(shape) * (tiles * per_tile + _FILTER_COST) * shape.outputs * shape.group_channels


def direct_cost(shape: ConvolutionShape) -> float:
    return 0.9 * shape.output_pixels * shape.taps * shape.outputs * shape.group_channels


def forward_tiling(shape: ConvolutionShape) -> Tiling | None:
    """None where Winograd does not apply. It makes no mosaic, so no image's result depends on another's."""
    taps, *others = shape.window or [0]
    if others != [taps] or taps not in _WINDOWS or shape.stride != (1, 1):
        return None
    filter_planes = _SIDES[-1] ** 2 * shape.outputs * shape.group_channels
    if shape.group_channels < _FEWEST_CHANNELS or max(_image_size(shape), filter_planes) >= LARGEST_MOSAIC:
        return None
    tilings = (Tiling(side - taps + 1) for side in _FORWARD_SIDES if side > taps)
    return min(tilings, key=lambda tiling: tiling.cost(shape))


def backward_tiling(shape: ConvolutionShape, threads: int | None = None) -> Tiling:
    """It makes mosaics only for a given number of threads, which share them out whole."""
    most = min(_LONGEST_MOSAIC**2, (LARGEST_MOSAIC - 1) // _image_size(shape))
    mosaics = [
        (down, across)
        for down, across in itertools.product(range(1, _LONGEST_MOSAIC + 1), repeat=2)
        if down * across == 1
        or (threads and down * across <= most and shape.images % (down * across * threads) == 0)
    ]
    steps = [side - shape.window[0] + 1 for side in _SIDES if side > shape.window[0]]
    tilings = itertools.starmap(Tiling, itertools.product(steps, mosaics))
    return min(tilings, key=lambda tiling: (tiling.cost(shape), tiling.images))


def _image_size(shape: ConvolutionShape) -> int:
    return max(math.prod(shape.input_size) * shape.channels, math.prod(shape.output_size) * shape.outputs)


@functools.lru_cache(maxsize=256)
def _offsets(axis: _Axis, size: int, pad: int, strides: tuple[int, int]) -> Buffer:
    pixels = np.add.outer(np.arange(axis.gap), np.arange(axis.period) * axis.gap - pad).ravel()
    offsets = np.add.outer(np.arange(axis.images) * strides[0], pixels * strides[1])
    table = np.where((pixels >= 0) & (pixels < size), offsets, OUTSIDE)
    return Buffer.of(np.append(table, [OUTSIDE] * _SIDES[-1]).astype(np.int32))  # the last tile overhangs

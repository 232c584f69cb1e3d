"""Convolution of any shape as matrix products that read the image through tables of offsets."""

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from dcaffe.devices.buffer import MAX_ELEMENTS, Buffer
from dcaffe.devices.cpu.gemm import Matrix, Sizes, multiply, multiply_deep
from dcaffe.devices.cpu.linear import CpuLinear, Perform
from dcaffe.devices.cpu.native import CACHE_LINE_FLOATS
from dcaffe.devices.cpu.tape import Team, allocate
from dcaffe.devices.cpu.transposition import transpose
from dcaffe.devices.linear import ConvolutionShape
from dcaffe.kernels import Elements, Fixed, Grid, Output, kernel

_COLLIDING_CHANNELS = 128


@kernel
def scatter_lines(grid: Elements, source: Fixed, target: Output, offsets: Fixed) -> None:
    for at in grid:
        (target + offsets[at.row])[at.column] = source[at]


def _table(axes: Iterable[np.ndarray]) -> Buffer:
    """Every sum of one offset from each axis, the last axis changing fastest."""
    return Buffer.of(functools.reduce(np.add.outer, axes).astype(np.int32).ravel())


def _steps(count: int, stride: int) -> np.ndarray:
    return np.arange(count) * stride


class _Images:
    """A stack of channels-last images inside a border of zeros, and with a `gap` after each pixel."""

    def __init__(
        self,
        count: int,
        size: Sequence[int],
        channels: int,
        before: Sequence[int],
        after: Sequence[int],
        dtype: np.dtype,
        gap: int = 0,
    ) -> None:
        self._size, self._channels, self._before = size, channels, before
        padded = [sum(parts) for parts in zip(size, before, after, strict=True)]
        pitch, is_copied = channels + gap, any([gap, *before, *after])
        self.strides = [pitch * math.prod(padded[axis + 1 :]) for axis in range(len(size))]
        self.starts = _steps(count, pitch * math.prod(padded))
        self._copy = allocate(count * pitch * math.prod(padded), dtype) if is_copied else None

    def offsets(self, coordinates: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Coordinates count from the corner of the border."""
        return [along * stride for along, stride in zip(coordinates, self.strides, strict=True)]

    def padded(self, images: Buffer) -> Buffer:
        return self._copy or images

    def refresh(self, team: Team, images: Buffer) -> None:
        if self._copy is not None:
            inside = [np.arange(size) + before for size, before in zip(self._size, self._before, strict=True)]
            run = self._size[-1] if self.strides[-1] == self._channels else 1  # of pixels in one piece
            lines = _table([self.starts, *self.offsets([*inside[:-1], inside[-1][::run]])])
            grid = Grid((lines.size,), run * self._channels)
            team.launch(scatter_lines, grid, images, self._copy, lines)
            team.barrier()


class DirectConvolution(CpuLinear):
    def __init__(self, perform: Perform, shape: ConvolutionShape, dtype: np.dtype) -> None:
        super().__init__(perform)
        self._dtype = dtype
        # A lone window's stride is free, and this one spares the input gradient a border of zeros.
        axes = zip(shape.output_size, shape.window, shape.stride, shape.dilation, strict=True)
        strides = (
            max(taps, stride) if outputs == gap == 1 else stride for outputs, taps, stride, gap in axes
        )
        self._shape = shape = replace(shape, stride=tuple(strides))
        # Forward visits a window's pixels in turn for each channel, so they must not share a cache set.
        padded_pixels = shape.images * math.prod(
            n + 2 * p for n, p in zip(shape.input_size, shape.pad, strict=True)
        )
        collides = shape.taps > 1 and shape.channels % _COLLIDING_CHANNELS == 0
        gap = CACHE_LINE_FLOATS * (collides and 2 * padded_pixels * shape.channels <= MAX_ELEMENTS)
        self._x = _Images(shape.images, shape.input_size, shape.channels, shape.pad, shape.pad, dtype, gap)
        self._pixels = _table(
            [self._x.starts, *self._x.offsets([*map(_steps, shape.output_size, shape.stride)])]
        )
        self._taps = self._x.offsets([*map(_steps, shape.window, shape.dilation)])
        self._filter_size = shape.group_channels * shape.taps

    def derive_from_input(self, x: Buffer) -> None:
        self._perform(lambda team: self._x.refresh(team, x))

    def _patches(self, x: Buffer, columns: Buffer | int) -> Matrix:
        """A row for each output pixel, of the inputs under its window."""
        return Matrix(self._x.padded(x), self._pixels, columns, step=self._shape.group_channels)

    def _forward(
        self, team: Team, x: Buffer, weights: Buffer, bias: Buffer | None, y: Buffer, relu: bool
    ) -> None:
        shape, outputs = self._shape, self._shape.group_outputs
        self._x.refresh(team, x)
        multiply(
            team,
            self._patches(x, _table([np.arange(shape.group_channels), *self._taps]) if shape.taps > 1 else 1),
            Matrix(weights, self._filter_size, step=outputs * self._filter_size).T,
            Matrix(y, shape.outputs, step=outputs),
            Sizes(shape.output_pixels, outputs, self._filter_size, shape.groups),
            None if bias is None else Matrix(bias, 0, step=outputs),
            relu,
        )

    def _backward(
        self,
        team: Team,
        x: Buffer,
        weights: Buffer,
        dy: Buffer,
        dx: Buffer | None,
        dw: Buffer | None,
        add: bool,
    ) -> None:
        if dw is not None:
            self._weight_gradient(team, x, dy, dw, add)
        if dx is not None:
            self._input_gradient(team, weights, dy, dx)

    def _weight_gradient(self, team: Team, x: Buffer, dy: Buffer, dw: Buffer, add: bool) -> None:
        """Vectors run along the outputs, so the product comes out transposed."""
        shape, outputs = self._shape, self._shape.group_outputs
        if shape.taps == 1:  # a patch lies in one piece, so vectors can run along it
            top, filters = (
                Matrix(dy, shape.outputs, step=outputs),
                Matrix(dw, self._filter_size, step=outputs * self._filter_size),
            )
            sizes = Sizes(outputs, self._filter_size, shape.output_pixels, shape.groups)
            multiply_deep(team, top.T, self._patches(x, 1), filters, sizes, add)
            team.barrier()
            return
        turned = team.scratch("weights", dw.size)
        # Walk a window in the image's order, but put its rows in the order of Caffe's filters.
        places = _table([_steps(shape.taps, outputs), _steps(shape.group_channels, shape.taps * outputs)])
        multiply_deep(
            team,
            self._patches(x, _table([*self._taps, np.arange(shape.group_channels)])).T,
            Matrix(dy, shape.outputs, step=outputs),
            Matrix(turned, places, step=self._filter_size * outputs),
            Sizes(self._filter_size, outputs, shape.output_pixels, shape.groups),
        )
        team.barrier()
        transpose(team, turned, dw, (shape.groups, self._filter_size, outputs), add)
        team.barrier()

    @functools.cached_property
    def _dy(self) -> tuple[_Images, list[int]]:
        """The top diff, in a border that lets each input pixel read all its taps; and that border's size."""
        shape = self._shape
        before, after = [], []
        for axis, (stride, pad) in enumerate(zip(shape.stride, shape.pad, strict=True)):
            before.append(max((shape.window[axis] - 1) * shape.dilation[axis] // stride - pad // stride, 0))
            after.append(max((shape.input_size[axis] - 1 + pad) // stride + 1 - shape.output_size[axis], 0))
        return _Images(shape.images, shape.output_size, shape.outputs, before, after, self._dtype), before

    def _input_gradient(self, team: Team, weights: Buffer, dy: Buffer, dx: Buffer) -> None:
        """Input pixels with one remainder by the stride meet the same taps, so they make one product."""
        shape, channels, outputs = self._shape, self._shape.group_channels, self._shape.group_outputs
        top, border = self._dy
        top.refresh(team, dy)
        channels_last = weights
        if shape.taps > 1:
            channels_last = team.scratch("weights", weights.size)
            transpose(team, weights, channels_last, (shape.outputs, channels, shape.taps))
            team.barrier()

        none = [0] * len(border)
        bottom = _Images(shape.images, shape.input_size, shape.channels, none, none, self._dtype)
        filters = _Images(outputs, shape.window, channels, none, none, self._dtype)
        for phase in itertools.product(*map(range, shape.stride)):
            pixels, origins, taps, shifts = [], [], [], []
            for axis, (remainder, stride, pad) in enumerate(zip(phase, shape.stride, shape.pad, strict=True)):
                pixels.append(np.arange((remainder - pad) % stride, shape.input_size[axis], stride))
                origins.append((pixels[-1] + pad) // stride + border[axis])
                reach = _steps(shape.window[axis], shape.dilation[axis])
                taps.append(np.flatnonzero(reach % stride == remainder))
                shifts.append(-(reach[taps[-1]] // stride))
            rows = _table([top.starts, *top.offsets(origins)])
            columns = _table([*top.offsets(shifts), np.arange(outputs)])
            lines = _table([*filters.offsets(taps), filters.starts])
            multiply(
                team,
                Matrix(top.padded(dy), rows, columns, step=outputs),
                Matrix(channels_last, lines, step=outputs * self._filter_size),
                Matrix(dx, _table([bottom.starts, *bottom.offsets(pixels)]), step=channels),
                Sizes(rows.size, channels, columns.size, shape.groups),
            )

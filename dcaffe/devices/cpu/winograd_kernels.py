"""Kernels that transform square tiles for Winograd's convolution.

A transformed tile of side a is a * a numbers per channel. They go to as many planes, each a matrix of
(tiles, channels).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from dcaffe.devices.cpu.native import CACHE_LINE_FLOATS, prefetch
from dcaffe.devices.cpu.winograd_matrices import Coefficients, apply
from dcaffe.kernels import Elements, Fixed, Input, Output, Pointer, Scalar, Site, Span, Vector, kernel
from dcaffe.kernels.elementwise import finish
from dcaffe.kernels.language import loop
from dcaffe.kernels.pointers import stack_array

_AHEAD = 4 * CACHE_LINE_FLOATS  # the processor cannot follow as many streams as there are planes


class _Square(Protocol):
    def load(self, i: int, j: Scalar) -> Vector: ...

    def store(self, i: Scalar, j: int, value: Vector) -> None: ...


def _transform(matrix: Coefficients, lanes: int, source: _Square, target: _Square) -> None:
    """matrix * source * matrix', a column and then a row at a time, which fits in registers."""
    side_out, side_in = len(matrix), len(matrix[0])
    room = 1 << (lanes - 1).bit_length()
    halfway = stack_array(side_out * side_in * room)
    for j in loop(0, side_in):
        for i, value in enumerate(apply(matrix, [source.load(i, j) for i in range(side_in)])):
            halfway[Span((j + i * side_in) * room, lanes)] = value
    for row in loop(0, side_out):
        values = [halfway[Span((row * side_in + j) * room, lanes)] for j in range(side_in)]
        for column, value in enumerate(apply(matrix, values)):
            target.store(row, column, value)


@dataclass
class _Pixels:
    """A tile of a mosaic. Pixels beyond its images lie in `outside`."""

    at: Site
    images: Pointer
    outside: Pointer
    layout: Sequence[Scalar]  # first tile, tiles down, tiles across, size of a mosaic
    offsets: Sequence[Pointer]  # of a mosaic's lines, and of its columns
    step: int
    bias: Pointer | None = None
    relu: bool = False
    add: bool = False

    def __post_init__(self) -> None:
        first, down, across, mosaic_size = self.layout
        tile = first + self.at.row
        line = tile // across
        self._lines = self.offsets[0] + line % down * self.step
        self._columns = self.offsets[1] + tile % across * self.step
        self._mosaic = self.images + (line // down * mosaic_size + self.at.channel)

    def load(self, i: int, j: Scalar) -> Vector:
        return self._pixel(i, j)[Span(0, self.at.lanes)]

    def store(self, i: Scalar, j: int, value: Vector) -> None:
        finished = finish(value, self.bias, self.at.column, self.relu)
        self._pixel(i, j).put(Span(0, self.at.lanes), finished, self.add)

    def _pixel(self, i: Scalar | int, j: Scalar | int) -> Pointer:
        offset = self._lines[i] + self._columns[j]
        return (self._mosaic + offset).unless(offset < 0, self.outside)


class _Planes:
    """A transformed tile. Loading adds up several sets of planes."""

    def __init__(
        self, at: Site, sets: Sequence[Pointer], pitch: Scalar, plane_size: Scalar, side: int
    ) -> None:
        self._starts = [planes + at.in_row(at.row, pitch).offset for planes in sets]
        self._plane_size, self._side, self._lanes = plane_size, side, at.lanes

    def load(self, i: int, j: Scalar) -> Vector:
        place = self._place(j + i * self._side)
        for start in self._starts:
            prefetch(start + (place.offset + _AHEAD))
        first, *rest = (start[place] for start in self._starts)
        return sum(rest, first)

    def store(self, i: Scalar, j: int, value: Vector) -> None:
        self._starts[0][self._place(i * self._side + j)] = value

    def _place(self, plane: Scalar) -> Span:
        return Span(plane * self._plane_size, self._lanes)


@dataclass
class _Filters:
    """A filter for each lane, in Caffe's order."""

    weights: Pointer
    starts: Vector
    side: int
    add: bool = False

    def load(self, i: int, j: Scalar) -> Vector:
        return (self.weights + (j + i * self.side))[self.starts]

    def store(self, i: Scalar, j: int, value: Vector) -> None:
        (self.weights + (i * self.side + j)).put(self.starts, value, self.add)


@kernel
def to_planes(
    grid: Elements,
    images: Input,
    zeros: Input,
    layout: Sequence[Scalar],
    offsets: Sequence[Fixed],
    planes: Output,
    pitch: Scalar,
    plane_size: Scalar,
    *,
    matrix: Coefficients,
    step: int,
) -> None:
    for at in grid:
        target = _Planes(at, [planes], pitch, plane_size, len(matrix))
        _transform(matrix, at.lanes, _Pixels(at, images, zeros, layout, offsets, step), target)


@kernel
def from_planes(
    grid: Elements,
    images: Output,
    waste: Output,
    layout: Sequence[Scalar],
    offsets: Sequence[Fixed],
    planes: Input,
    pitch: Scalar,
    plane_size: Scalar,
    bias: Fixed | None,
    *,
    matrix: Coefficients,
    step: int,
    relu: bool,
) -> None:
    """Tiles that overlap add up, so one thread must have all those of a mosaic."""
    for at in grid:
        target = _Pixels(at, images, waste, layout, offsets, step, bias, relu, add=len(matrix) > step)
        _transform(matrix, at.lanes, _Planes(at, [planes], pitch, plane_size, len(matrix[0])), target)


@kernel
def filters_to_planes(
    grid: Elements,
    weights: Fixed,
    strides: Sequence[Scalar],
    planes: Output,
    pitch: Scalar,
    plane_size: Scalar,
    *,
    matrix: Coefficients,
) -> None:
    """`strides` lead to the filter of the next row and of the next channel, so planes can lie either way."""
    for at in grid:
        source = _Filters(weights, at.row * strides[0] + at.channels * strides[1], len(matrix[0]))
        _transform(matrix, at.lanes, source, _Planes(at, [planes], pitch, plane_size, len(matrix)))


@kernel
def filters_from_planes(
    grid: Elements,
    weights: Output,
    parts: Sequence[Fixed],
    pitch: Scalar,
    plane_size: Scalar,
    *,
    matrix: Coefficients,
    add: bool,
) -> None:
    """The grid is (outputs) by channels. The planes are the sum of `parts`."""
    side = len(matrix)
    for at in grid:
        target = _Filters(weights, (at.row * at.width + at.channels) * side**2, side, add)
        _transform(matrix, at.lanes, _Planes(at, parts, pitch, plane_size, len(matrix[0])), target)

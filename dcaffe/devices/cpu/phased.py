"""A strided convolution as one of stride 1, which Winograd can do.

Each block of stride by stride pixels becomes one pixel of more channels, in the images and in the filters.
"""

import math
from dataclasses import replace
from functools import cached_property

import numpy as np

from dcaffe.devices.buffer import MAX_ELEMENTS, Buffer
from dcaffe.devices.cpu.linear import CpuLinear, Perform
from dcaffe.devices.cpu.tape import Team
from dcaffe.devices.cpu.winograd import WinogradConvolution
from dcaffe.devices.cpu.winograd_tiling import Tiling
from dcaffe.devices.linear import ConvolutionShape
from dcaffe.kernels import Grid, elementwise

_GATHER_COST = 40  # of one number, in multiply-adds of the matrix product


def phased_shape(shape: ConvolutionShape) -> ConvolutionShape | None:
    if len(shape.window) != 2 or shape.stride == (1, 1) or shape.dilation != (1, 1):
        return None
    window = tuple(-(-taps // step) for taps, step in zip(shape.window, shape.stride, strict=True))
    size = tuple(outputs + taps - 1 for outputs, taps in zip(shape.output_size, window, strict=True))
    channels = shape.channels * math.prod(shape.stride)
    phased = replace(shape, channels=channels, input_size=size, window=window, stride=(1, 1), pad=(0, 0))
    return phased if phased.input_pixels * channels <= MAX_ELEMENTS else None


def phasing_cost(phased: ConvolutionShape) -> float:
    filters = phased.outputs * phased.group_channels * phased.taps
    return _GATHER_COST * (phased.input_pixels * phased.channels + filters)


class _Shuffle:
    """Picks from each row of a matrix. `table` gives the column that goes to each place, or -1 for a zero."""

    def __init__(self, name: str, rows: int, table: np.ndarray) -> None:
        self._name, self._rows, self._table = name, rows, table.astype(np.int32).ravel()

    def room_for_diff(self, team: Team) -> Buffer:
        return team.scratch(f"{self._name} diff", self._rows * self._table.size)

    def apply(self, team: Team, source: Buffer) -> Buffer:
        shuffled = team.scratch(self._name, self._rows * self._table.size)
        self._gather(team, source, self._table, shuffled, add=False)
        return shuffled

    def undo_diff(self, team: Team, target: Buffer, add: bool) -> None:
        inverse, taken = np.full(target.size // self._rows, -1, np.int32), np.flatnonzero(self._table >= 0)
        inverse[self._table[taken]] = taken
        self._gather(team, self.room_for_diff(team), inverse, target, add)

    def _gather(self, team: Team, source: Buffer, table: np.ndarray, target: Buffer, add: bool) -> None:
        operands = source, self._rows, source.size // self._rows, Buffer.of(table), target
        team.launch(elementwise.gather, Grid((self._rows,), table.size), *operands, add=add)


class PhasedConvolution(CpuLinear):
    """The channels of `phased` run over the groups, the pixels of a block, and a group's channels."""

    def __init__(
        self, perform: Perform, shape: ConvolutionShape, phased: ConvolutionShape, tiling: Tiling
    ) -> None:
        super().__init__(perform)
        self._shape, self._phased, self._tiling = shape, phased, tiling

    def _forward(
        self, team: Team, x: Buffer, weights: Buffer, bias: Buffer | None, y: Buffer, relu: bool
    ) -> None:
        operands = self._images.apply(team, x), self._filters.apply(team, weights)
        team.barrier()
        self._tiled(team).forward(*operands, bias, y, relu)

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
        phased_dx = phased_dw = None
        if dx is not None:
            weights, phased_dx = self._filters.apply(team, weights), self._images.room_for_diff(team)
        if dw is not None:
            x, phased_dw = self._images.apply(team, x), self._filters.room_for_diff(team)
        team.barrier()
        self._tiled(team).backward(x, weights, dy, phased_dx, phased_dw, add=False)
        team.barrier()
        if dx is not None:
            self._images.undo_diff(team, dx, add=False)
        if dw is not None:
            self._filters.undo_diff(team, dw, add)

    def _tiled(self, team: Team) -> WinogradConvolution:
        return WinogradConvolution(lambda operation: operation(team), self._phased, self._tiling)

    @cached_property
    def _images(self) -> _Shuffle:
        shape = self._shape
        places = _numbered(*shape.input_size, shape.groups, shape.group_channels)
        table = self._blocks(places, shape.pad, self._phased.input_size).transpose(0, 2, 4, 1, 3, 5)
        return _Shuffle("phased images", shape.images, table)

    @cached_property
    def _filters(self) -> _Shuffle:
        shape = self._shape
        places = _numbered(shape.group_channels, *shape.window).transpose(1, 2, 0)
        table = self._blocks(places, (0, 0), self._phased.window).transpose(1, 3, 4, 0, 2)
        return _Shuffle("phased filters", shape.outputs, table)

    def _blocks(self, places: np.ndarray, pad: tuple[int, ...], counts: tuple[int, ...]) -> np.ndarray:
        """Pad the first two axes, and cut each in two: the block, and the place within it."""
        (down, across), (tall, wide), rest = counts, self._shape.stride, places.shape[2:]
        padded = np.full((down * tall, across * wide, *rest), -1, np.int32)
        inside = padded[pad[0] :, pad[1] :][: places.shape[0], : places.shape[1]]
        inside[...] = places[: inside.shape[0], : inside.shape[1]]
        return padded.reshape(down, tall, across, wide, *rest)


def _numbered(*shape: int) -> np.ndarray:
    return np.arange(math.prod(shape), dtype=np.int32).reshape(shape)

"""A strided convolution as one of stride 1 over blocks of pixels, which Winograd can do."""

import math

import numpy as np

from dcaffe.devices.buffer import MAX_ELEMENTS, Buffer
from dcaffe.devices.cpu.linear import CpuLinear, Perform
from dcaffe.devices.cpu.tape import Team
from dcaffe.devices.cpu.winograd import WinogradConvolution
from dcaffe.devices.cpu.winograd_tiling import Tiling
from dcaffe.devices.linear import ConvolutionShape
from dcaffe.devices.packing import Packing, phased_filter, phased_image, phased_shape

_GATHER_COST = 40  # of one number, in multiply-adds of the matrix product
_LARGEST_IMAGE = 2**20  # its tables have an entry for each number


def phasing_cost(phased: ConvolutionShape) -> float:
    inputs, filters = phased.input_pixels * phased.channels, phased.outputs * phased.channels * phased.taps
    fits = inputs <= min(MAX_ELEMENTS, phased.images * _LARGEST_IMAGE)
    return _GATHER_COST * (inputs + filters) if fits else math.inf


class _Operand:
    """The images or the filters, whose phased form lies in scratch memory."""

    def __init__(self, name: str, rows: int, width: int, table: np.ndarray) -> None:
        self._name, self._size = name, rows * table.size
        self._packing = Packing(rows, width, table.ravel(), rows)

    def pack(self, team: Team, source: Buffer) -> Buffer:
        packed = team.scratch(self._name, self._size)
        self._packing.issue(team.launch, Buffer.of(self._packing.table), source, packed, add=False)
        return packed

    def diff(self, team: Team) -> Buffer:
        return team.scratch(f"{self._name} diff", self._size)

    def unpack_diff(self, team: Team, target: Buffer, add: bool) -> None:
        inverse = self._packing.inverse()
        inverse.issue(team.launch, Buffer.of(inverse.table), self.diff(team), target, add)


class PhasedConvolution(CpuLinear):
    def __init__(self, perform: Perform, shape: ConvolutionShape, tiling: Tiling) -> None:
        super().__init__(perform)
        self._phased, self._tiling = phased_shape(shape), tiling
        image_size, caffes_order = (
            math.prod(shape.input_size) * shape.channels,
            np.moveaxis(phased_filter(shape), -1, 0),
        )
        self._images = _Operand("phased images", shape.images, image_size, phased_image(shape))
        self._filters = _Operand("phased filters", shape.outputs, shape.channels * shape.taps, caffes_order)

    def _forward(
        self, team: Team, x: Buffer, weights: Buffer, bias: Buffer | None, y: Buffer, relu: bool
    ) -> None:
        operands = self._images.pack(team, x), self._filters.pack(team, weights)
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
            weights, phased_dx = self._filters.pack(team, weights), self._images.diff(team)
        if dw is not None:
            x, phased_dw = self._images.pack(team, x), self._filters.diff(team)
        team.barrier()
        self._tiled(team).backward(x, weights, dy, phased_dx, phased_dw, add=False)
        team.barrier()
        if dx is not None:
            self._images.unpack_diff(team, dx, add=False)
        if dw is not None:
            self._filters.unpack_diff(team, dw, add)

    def _tiled(self, team: Team) -> WinogradConvolution:
        return WinogradConvolution(lambda operation: operation(team), self._phased, self._tiling)

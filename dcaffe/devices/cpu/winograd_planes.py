"""Transformed tiles in scratch memory, and the ways between them and a convolution's images."""

from __future__ import annotations

from dataclasses import dataclass

from dcaffe.devices.buffer import FLOAT32, Buffer
from dcaffe.devices.cpu import winograd_kernels as kernels
from dcaffe.devices.cpu.gemm import Matrix, round_up
from dcaffe.devices.cpu.native import CACHE_LINE_FLOATS
from dcaffe.devices.cpu.tape import Team, allocate
from dcaffe.devices.cpu.winograd_matrices import Coefficients
from dcaffe.devices.cpu.winograd_tiling import Tiling
from dcaffe.devices.linear import ConvolutionShape
from dcaffe.kernels import Grid, elementwise

_ZEROS = allocate(CACHE_LINE_FLOATS, FLOAT32)


@dataclass(frozen=True)
class Planes:
    buffer: Buffer
    pitch: int
    plane_size: int

    @classmethod
    def scratch(cls, team: Team, purpose: str, count: int, rows: int, columns: int) -> Planes:
        pitch = round_up(columns, team.tape.processor.lanes)
        # An odd number of cache lines, so that the planes of one tile fall in different cache sets.
        plane_size = round_up(rows * pitch, 2 * CACHE_LINE_FLOATS) + CACHE_LINE_FLOATS
        return cls(team.scratch(purpose, count * plane_size), pitch, plane_size)

    def matrix(self, row: int = 0, column: int = 0) -> Matrix:
        return Matrix(self.buffer[row * self.pitch + column :], self.pitch, step=self.plane_size)


class Side:
    """The tiles of the bottom or of the top."""

    def __init__(self, shape: ConvolutionShape, tiling: Tiling, is_top: bool) -> None:
        self._name = "top planes" if is_top else "bottom planes"
        self._channels = shape.outputs if is_top else shape.channels
        self._step, self._offsets = tiling.step, tiling.offsets(shape, is_top)
        self._planes = tiling.planes(shape)
        height, width = shape.output_size if is_top else shape.input_size
        self._mosaic_size = tiling.images * height * width * self._channels
        self._down, self._across = tiling.tiles(shape)
        self.tiles_per_mosaic = self._down * self._across

    def scratch(self, crew: Team, tiles: range) -> Planes:
        return Planes.scratch(crew, self._name, self._planes, len(tiles), self._channels)

    def to_planes(self, crew: Team, images: Buffer, tiles: range, matrix: Coefficients) -> Planes:
        planes = self.scratch(crew, tiles)
        crew.launch(
            kernels.to_planes,
            Grid((len(tiles),), self._channels),
            *(images, _ZEROS, self._layout(tiles.start), self._offsets),
            *(planes.buffer, planes.pitch, planes.plane_size),
            matrix=matrix,
            step=self._step,
        )
        return planes

    def from_planes(
        self,
        crew: Team,
        images: Buffer,
        tiles: range,
        planes: Planes,
        matrix: Coefficients,
        bias: Buffer | None = None,
        relu: bool = False,
    ) -> None:
        for worker, start, stop in crew.split(len(tiles)):
            worker.launch(
                kernels.from_planes,
                Grid((stop - start,), self._channels),
                *(images, worker.scratch("waste", CACHE_LINE_FLOATS), self._layout(tiles[start])),
                *(self._offsets, planes.matrix(start).buffer, planes.pitch, planes.plane_size, bias),
                matrix=matrix,
                step=self._step,
                relu=relu,
            )

    def add_from_planes(
        self, crew: Team, images: Buffer, tiles: range, planes: Planes, matrix: Coefficients
    ) -> None:
        """Neighbouring tiles overlap, so threads share out whole mosaics, and clear those that they begin."""
        each = self.tiles_per_mosaic
        mosaics = range(tiles.start // each, (tiles.stop - 1) // each + 1)
        for worker, first, end in crew.split(len(mosaics)):
            stop = mosaics[end - 1] + 1
            own = range(max(mosaics[first] * each, tiles.start), min(stop * each, tiles.stop))
            begun = images[-(-own.start // each) * self._mosaic_size : stop * self._mosaic_size]
            worker.launch(elementwise.fill, Grid((), begun.size), begun, 0.0)
            part = Planes(planes.matrix(own.start - tiles.start).buffer, planes.pitch, planes.plane_size)
            self.from_planes(worker, images, own, part, matrix)

    def _layout(self, first_tile: int) -> tuple[int, ...]:
        return first_tile, self._down, self._across, self._mosaic_size

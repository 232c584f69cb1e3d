"""Convolution with fewer multiplications: transform tiles, multiply plane by plane, transform back."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from dcaffe.devices.buffer import FLOAT32, Buffer
from dcaffe.devices.cpu import winograd_kernels as kernels
from dcaffe.devices.cpu.gemm import Matrix, Sizes, multiply, round_up
from dcaffe.devices.cpu.linear import CpuLinear, Perform
from dcaffe.devices.cpu.native import CACHE_LINE_FLOATS
from dcaffe.devices.cpu.tape import Team, allocate
from dcaffe.devices.cpu.winograd_matrices import Coefficients, transforms, transposed
from dcaffe.devices.cpu.winograd_tiling import Tiling, backward_tiling
from dcaffe.devices.linear import ConvolutionShape
from dcaffe.kernels import Grid, elementwise

_SMALL_FILTERS = 160 * 1024  # floats of transformed filters that each thread can keep in its own cache
_FEWEST_TILES = 24
_REUSE = 3  # larger filters are read anew for each run of tiles, whose planes must outweigh them so often
_LONGEST_FORWARD_SUM = 64  # the transforms magnify the rounding of the sums over channels
_ZEROS = allocate(CACHE_LINE_FLOATS, FLOAT32)


@dataclass(frozen=True)
class _Planes:
    buffer: Buffer
    pitch: int
    plane_size: int

    @classmethod
    def scratch(cls, team: Team, purpose: str, count: int, rows: int, columns: int) -> _Planes:
        pitch = round_up(columns, team.tape.processor.lanes)
        # An odd number of cache lines, so that the planes of one tile fall in different cache sets.
        plane_size = round_up(rows * pitch, 2 * CACHE_LINE_FLOATS) + CACHE_LINE_FLOATS
        return cls(team.scratch(purpose, count * plane_size), pitch, plane_size)

    def matrix(self, row: int = 0, column: int = 0) -> Matrix:
        return Matrix(self.buffer[row * self.pitch + column :], self.pitch, step=self.plane_size)


class _Side:
    """The tiles of the bottom or of the top, and the ways between its images and its planes."""

    def __init__(self, shape: ConvolutionShape, tiling: Tiling, is_top: bool) -> None:
        self._name = "top planes" if is_top else "bottom planes"
        self._channels = shape.outputs if is_top else shape.channels
        self._step, self._offsets = tiling.step, tiling.offsets(shape, is_top)
        self._planes = (tiling.step + shape.window[0] - 1) ** 2
        height, width = shape.output_size if is_top else shape.input_size
        self._mosaic_size = tiling.images * height * width * self._channels
        self._down, self._across = tiling.tiles(shape)
        self.tiles_per_mosaic = self._down * self._across

    def scratch(self, crew: Team, tiles: range) -> _Planes:
        return _Planes.scratch(crew, self._name, self._planes, len(tiles), self._channels)

    def to_planes(self, crew: Team, images: Buffer, tiles: range, matrix: Coefficients) -> _Planes:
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
        planes: _Planes,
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
        self, crew: Team, images: Buffer, tiles: range, planes: _Planes, matrix: Coefficients
    ) -> None:
        """Neighbouring tiles overlap, so threads share out whole mosaics, and clear those that they begin."""
        each = self.tiles_per_mosaic
        mosaics = range(tiles.start // each, (tiles.stop - 1) // each + 1)
        for worker, first, end in crew.split(len(mosaics)):
            stop = mosaics[end - 1] + 1
            own = range(max(mosaics[first] * each, tiles.start), min(stop * each, tiles.stop))
            begun = images[-(-own.start // each) * self._mosaic_size : stop * self._mosaic_size]
            worker.launch(elementwise.fill, Grid((), begun.size), begun, 0.0)
            part = _Planes(planes.matrix(own.start - tiles.start).buffer, planes.pitch, planes.plane_size)
            self.from_planes(worker, images, own, part, matrix)

    def _layout(self, first_tile: int) -> tuple[int, ...]:
        return first_tile, self._down, self._across, self._mosaic_size


class _Pass:
    """What forward and backward each have of their own, since their tiles may differ."""

    def __init__(self, shape: ConvolutionShape, tiling: Tiling) -> None:
        self.transforms = transforms(tiling.step, shape.window[0])
        self.planes = len(self.transforms.input) ** 2
        self.bottom, self.top = _Side(shape, tiling, is_top=False), _Side(shape, tiling, is_top=True)
        self._shape, self._mosaics = shape, shape.images // tiling.images
        filters, self._run = shape.outputs * shape.group_channels, _FEWEST_TILES
        self.has_small_filters = self.planes * filters <= _SMALL_FILTERS
        if not self.has_small_filters:
            self._run = round_up(_REUSE * filters // (shape.channels + shape.outputs), _FEWEST_TILES)

    def crews(self, team: Team) -> Iterator[tuple[Team, list[range]]]:
        """Each thread takes its own mosaics through all stages if it gets enough; else all work together.

        A crew comes with its runs of tiles, which are short so that their planes stay in cache.
        """
        mosaics, each = self._mosaics, self.top.tiles_per_mosaic
        even = mosaics % len(team) == 0 or mosaics >= 4 * len(team)
        enough = self.has_small_filters or mosaics * each >= self._run * len(team)
        for crew, start, stop in team.split(mosaics) if even and enough else [(team, 0, mosaics)]:
            tiles = range(start * each, stop * each)
            runs = max(len(tiles) // (self._run * len(crew)), 1)
            size = round_up(-(-len(tiles) // runs), _FEWEST_TILES // 2)
            yield crew, [tiles[first : first + size] for first in range(0, len(tiles), size)]

    def filters(self, team: Team, weights: Buffer, by_channel: bool = False) -> _Planes:
        """A plane has a row for each output, or for each channel."""
        shape = self._shape
        sizes, strides = (
            (shape.outputs, shape.group_channels),
            (shape.group_channels * shape.taps, shape.taps),
        )
        rows, columns = sizes[::-1] if by_channel else sizes
        planes = _Planes.scratch(team, "filter planes", self.planes, rows, columns)
        operands = (
            weights,
            strides[::-1] if by_channel else strides,
            planes.buffer,
            planes.pitch,
            planes.plane_size,
        )
        team.launch(
            kernels.filters_to_planes, Grid((rows,), columns), *operands, matrix=self.transforms.filter
        )
        team.barrier()
        return planes


class WinogradConvolution(CpuLinear):
    """Backward is the adjoint of a forward pass, transform by transform, so it has the same savings."""

    def __init__(self, perform: Perform, shape: ConvolutionShape, tiling: Tiling) -> None:
        super().__init__(perform)
        self._shape, self._tiling = shape, tiling

    def _forward(
        self, team: Team, x: Buffer, weights: Buffer, bias: Buffer | None, y: Buffer, relu: bool
    ) -> None:
        shape, plan = self._shape, _Pass(self._shape, self._tiling)
        channels, outputs = shape.group_channels, shape.group_outputs
        # Large filters are best read in the order of memory, and turned while the product packs them.
        filters = plan.filters(team, weights, by_channel=plan.has_small_filters)
        for crew, chunks in plan.crews(team):
            for tiles in chunks:
                bottom = plan.bottom.to_planes(crew, x, tiles, plan.transforms.input)
                top = plan.top.scratch(crew, tiles)
                crew.barrier()
                for group in range(shape.groups):
                    c, k = group * channels, group * outputs
                    sizes = Sizes(len(tiles), outputs, channels, plan.planes, _LONGEST_FORWARD_SUM)
                    right = filters.matrix(0, k) if plan.has_small_filters else filters.matrix(k).T
                    multiply(crew, bottom.matrix(0, c), right, top.matrix(0, k), sizes)
                crew.barrier()
                plan.top.from_planes(crew, y, tiles, top, plan.transforms.output, bias, relu)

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
        shape, plan = self._shape, _Pass(self._shape, backward_tiling(self._shape, len(team)))
        channels, outputs = shape.group_channels, shape.group_outputs
        if dx is not None:
            filters = plan.filters(team, weights)
        gradients = []
        for crew, chunks in plan.crews(team):
            gradients.append(_Planes.scratch(crew, "filter gradient", plan.planes, shape.outputs, channels))
            for number, tiles in enumerate(chunks):
                top = plan.top.to_planes(crew, dy, tiles, transposed(plan.transforms.output))
                bottom = plan.bottom.scratch(crew, tiles)
                if dw is not None:
                    plan.bottom.to_planes(crew, x, tiles, plan.transforms.input)
                crew.barrier()
                for c, k in ((group * channels, group * outputs) for group in range(shape.groups)):
                    if dw is not None:
                        operands = top.matrix(0, k).T, bottom.matrix(0, c), gradients[-1].matrix(k)
                        sizes = Sizes(outputs, channels, len(tiles), plan.planes)
                        multiply(crew, *operands, sizes, add=number > 0)
                        crew.barrier()
                    if dx is not None:
                        operands = top.matrix(0, k), filters.matrix(k), bottom.matrix(0, c)
                        multiply(crew, *operands, Sizes(len(tiles), channels, outputs, plan.planes))
                if dx is not None:
                    crew.barrier()
                    plan.bottom.add_from_planes(crew, dx, tiles, bottom, transposed(plan.transforms.input))
                    crew.barrier()
        if dw is not None:
            team.barrier()
            team.launch(
                kernels.filters_from_planes,
                Grid((shape.outputs,), channels),
                dw,
                [planes.buffer for planes in gradients],
                gradients[0].pitch,
                gradients[0].plane_size,
                matrix=transposed(plan.transforms.filter),
                add=add,
            )

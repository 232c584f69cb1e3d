"""Convolution with fewer multiplications: transform tiles, multiply plane by plane, transform back."""

from __future__ import annotations

from collections.abc import Iterator

from dcaffe.devices.buffer import Buffer
from dcaffe.devices.cpu import winograd_kernels as kernels
from dcaffe.devices.cpu.gemm import Sizes, multiply, round_up
from dcaffe.devices.cpu.linear import CpuLinear, Perform
from dcaffe.devices.cpu.tape import Team
from dcaffe.devices.cpu.winograd_matrices import transforms, transposed
from dcaffe.devices.cpu.winograd_planes import Planes, Side
from dcaffe.devices.cpu.winograd_tiling import Tiling, backward_tiling
from dcaffe.devices.linear import ConvolutionShape
from dcaffe.kernels import Grid

_SMALL_FILTERS = 160 * 1024  # floats of transformed filters that each thread can keep in its own cache
_FEWEST_TILES = 24
_TILES_FOR_OWN_FILTERS = 128  # with so many, transforming small filters anew beats fetching another core's
_REUSE = 3  # larger filters are read anew for each run of tiles, whose planes must outweigh them so often
_LARGEST_RUN = 2**29  # floats of planes; a run may take twice its share, and kernels count in 32 bits
_LONGEST_FORWARD_SUM = 64  # the transforms magnify the rounding of the sums over channels


class _Pass:
    """What forward and backward each have of their own, since their tiles may differ."""

    def __init__(self, shape: ConvolutionShape, tiling: Tiling) -> None:
        self.transforms = transforms(tiling.step, shape.window[0])
        self.planes = tiling.planes(shape)
        self.bottom, self.top = Side(shape, tiling, is_top=False), Side(shape, tiling, is_top=True)
        self._shape, self._mosaics = shape, shape.images // tiling.images
        self._filters: dict[range, Planes] = {}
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
        longest = max(_LARGEST_RUN // (self.planes * max(self._shape.channels, self._shape.outputs)), 1)
        for crew, start, stop in team.split(mosaics) if even and enough else [(team, 0, mosaics)]:
            tiles = range(start * each, stop * each)
            runs = max(len(tiles) // min(self._run * len(crew), longest), 1)
            size = round_up(-(-len(tiles) // runs), _FEWEST_TILES // 2)
            yield crew, [tiles[first : first + size] for first in range(0, len(tiles), size)]

    def filters(self, team: Team, crew: Team, weights: Buffer, by_channel: bool = False) -> Planes:
        """The planes that a crew multiplies by. Each has a row for each output, or for each channel."""
        shape, tiles = self._shape, self._mosaics * self.top.tiles_per_mosaic
        maker = crew if self.has_small_filters and tiles >= _TILES_FOR_OWN_FILTERS * len(team) else team
        if maker.threads not in self._filters:
            axes = (shape.outputs, shape.group_channels * shape.taps), (shape.group_channels, shape.taps)
            (rows, columns), strides = zip(*(axes[::-1] if by_channel else axes), strict=True)
            planes = Planes.scratch(maker, "filter planes", self.planes, rows, columns)
            operands = weights, strides, planes.buffer, planes.pitch, planes.plane_size
            maker.launch(
                kernels.filters_to_planes, Grid((rows,), columns), *operands, matrix=self.transforms.filter
            )
            maker.barrier()
            self._filters[maker.threads] = planes
        return self._filters[maker.threads]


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
        for crew, chunks in plan.crews(team):
            # Large filters are best read in the order of memory, and turned while the product packs them.
            filters = plan.filters(team, crew, weights, by_channel=plan.has_small_filters)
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
        # Without `dw` this may be a deconvolution's forward pass, which has to keep images apart too.
        tiling = self._tiling if dw is None else backward_tiling(self._shape, len(team))
        shape, plan = self._shape, _Pass(self._shape, tiling)
        channels, outputs = shape.group_channels, shape.group_outputs
        gradients = []
        for crew, chunks in plan.crews(team):
            if dx is not None:
                filters = plan.filters(team, crew, weights)
            gradients.append(Planes.scratch(crew, "filter gradient", plan.planes, shape.outputs, channels))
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

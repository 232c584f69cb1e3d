"""The native code of the one matrix product that serves convolutions, inner products and Winograd."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from dcaffe.devices.cpu.native import CACHE_LINE_FLOATS, Processor, prefetch
from dcaffe.devices.cpu.transposition import transposed_square
from dcaffe.kernels import Fixed, Input, Output, Pointer, Scalar, Span, Variable, kernel
from dcaffe.kernels.elementwise import finish
from dcaffe.kernels.language import loop, maximum, minimum, vector, when

Packing: TypeAlias = Literal["none", "copy", "transpose"]
Offsets: TypeAlias = Fixed | Scalar | int | None  # a table, a stride, or None for a stride of one

PACKED_TILES = 8
_UNROLL = 4
_ROWS_AHEAD = 8


def _offset(offsets: Offsets, index: Scalar) -> Scalar:
    if offsets is None:
        return index
    return offsets[index] if isinstance(offsets, Pointer) else offsets * index


@dataclass(frozen=True)
class _Panel:
    """The columns of B that one tile multiplies by, over the rows of the present block.

    It is read in whole vectors, whose surplus lanes are dropped at the end. Mixing widths would spill.
    """

    b: Pointer
    lines: Offsets
    packing: Packing
    packed: Pointer
    pitch: int  # of the packed rows
    lanes: int
    first_row: Scalar
    depth: Scalar
    column: Scalar
    columns: int

    @property
    def spans(self) -> list[Span]:
        return [Span(start, self.lanes) for start in range(0, self.columns, self.lanes)]

    def row(self, k: Scalar) -> Pointer:
        return self._unpacked_row(k) if self.packing == "none" else self.packed + k * self.pitch

    def copy_row(self, k: Scalar) -> None:
        source, later = self._unpacked_row(k), self._unpacked_row(minimum(k + _ROWS_AHEAD, self.depth - 1))
        for start in range(0, self.columns, CACHE_LINE_FLOATS):
            prefetch(later + start)
        for span in self.spans:
            self.row(k)[span] = source[span]

    def transpose(self) -> None:
        for first in loop(0, self.columns, self.lanes):
            columns = (self.column + minimum(first + j, self.columns - 1) for j in range(self.lanes))
            sources = [self.b + (_offset(self.lines, column) + self.first_row) for column in columns]
            for k in loop(0, self.depth, self.lanes):  # the block has room for a last, whole square
                for i, values in enumerate(
                    transposed_square([line[Span(k, self.lanes)] for line in sources])
                ):
                    self.row(k + i)[Span(first, self.lanes)] = values

    def times(
        self, a_rows: Sequence[Pointer], a_columns: Offsets, first: Scalar | int
    ) -> list[list[Variable]]:
        """One tile of the product, summed in registers. The block begins at A's column `first`."""
        sums = [[Variable(vector(0.0, lanes=self.lanes)) for _ in self.spans] for _ in a_rows]

        def add_product(k: Scalar) -> None:
            b_values = [self.row(k)[span] for span in self.spans]
            a_offset = _offset(a_columns, first + k)
            for a_row, row_sums in zip(a_rows, sums, strict=True):
                a_value = a_row[a_offset].spread(self.lanes)
                for total, b_value in zip(row_sums, b_values, strict=True):
                    total.value += a_value * b_value

        unrolled = self.depth - self.depth % _UNROLL
        for k in loop(0, unrolled, _UNROLL):
            for step in range(_UNROLL):
                add_product(k + step)
        for k in loop(unrolled, self.depth):
            add_product(k)
        return sums

    def _unpacked_row(self, k: Scalar) -> Pointer:
        return self.b + (_offset(self.lines, self.first_row + k) + self.column)


def _store(
    panel: _Panel,
    sums: Sequence[Sequence[Variable]],
    targets: Sequence[Pointer],
    adds: Scalar,
    is_last: Scalar,
    bias: Pointer | None,
    relu: bool,
) -> None:
    tile = [
        (target + start, Span(0, min(panel.lanes, panel.columns - start)), start, total)
        for target, row in zip(targets, sums, strict=True)
        for start, total in zip(range(0, panel.columns, panel.lanes), row, strict=True)
    ]
    results = [Variable(total.value[: used.lanes]) for _, used, _, total in tile]
    with when(adds):
        for (target, used, _, _), result in zip(tile, results, strict=True):
            result.value += target[used]
    with when(is_last):
        for (_, used, start, _), result in zip(tile, results, strict=True):
            result.value = finish(result.value, bias, Span(start, used.lanes), relu)
    for (target, used, _, _), result in zip(tile, results, strict=True):
        target[used] = result.value


@kernel
def gemm(
    processor: Processor,
    a: Input,
    a_rows: Offsets,
    a_columns: Offsets,
    b: Input,
    b_lines: Offsets,
    c: Output,
    c_rows: Offsets,
    bias: Fixed | None,
    packed: Output,
    packed_a: Output | None,
    sizes: Sequence[Scalar],
    blocks: Sequence[Scalar],
    batch: Sequence[Scalar],
    add: Scalar,
    *,
    tile: tuple[int, int],
    tail: int,
    packing: Packing,
    relu: bool,
) -> None:
    """C = A B for a batch of matrices, where A[i, k] lies at a_rows[i] + a_columns[k].

    The lines of B are its rows, or its columns if `packing` transposes. `tile` is the (rows, vectors) that
    stay in registers, and `tail` the columns left over after whole tiles. Given `packed_a`, A's rows
    are adjacent, and are copied there a few tiles at a time.
    """
    m, n, depth = sizes
    column_block, depth_block = blocks
    count, a_step, b_step, c_step, bias_step = batch
    height, width = tile[0], tile[1] * processor.lanes
    a_lanes = 1 << (height - 1).bit_length()

    def panels(item: Scalar, start: Scalar, k: Scalar) -> Iterator[_Panel]:
        def panel(column: Scalar, columns: int) -> _Panel:
            layout = packing, packed + (column - start) * depth_block, width, processor.lanes
            return _Panel(
                b + item * b_step, b_lines, *layout, k, minimum(depth_block, depth - k), column, columns
            )

        end = minimum(start + column_block, n)
        for column in loop(start, end - (width - 1), width):
            yield panel(column, width)
        if tail:
            with when(end.equals(n)):
                yield panel(n - tail, tail)

    def pack_a(a_item: Pointer, first: Scalar, k: Scalar) -> None:
        """Each tile's part goes in one piece. A vector's surplus lanes are overwritten by the next."""
        assert packed_a is not None
        for step in loop(0, minimum(depth_block, depth - k)):
            source = a_item + _offset(a_columns, k + step)
            for start in range(0, PACKED_TILES * height, CACHE_LINE_FLOATS):
                prefetch(source + (first + PACKED_TILES * height + start))
            for index in range(PACKED_TILES):
                values = source[Span(minimum(first + index * height, m - 1), a_lanes)]
                packed_a[Span(index * (depth_block * height + a_lanes) + step * height, a_lanes)] = values

    for item in loop(0, count):
        for start in loop(0, n, column_block):
            for k in loop(0, maximum(depth, 1), depth_block):
                if packing == "copy":  # row by row, which is the order of memory
                    for row in loop(0, minimum(depth_block, depth - k)):
                        for panel in panels(item, start, k):
                            panel.copy_row(row)
                elif packing == "transpose":
                    for panel in panels(item, start, k):
                        panel.transpose()
                for i in loop(0, m, height):
                    # A last, short tile repeats its last row, and stores the same values twice.
                    rows = [minimum(i + row, m - 1) for row in range(height)]
                    if packed_a is None:
                        sources = [a + (item * a_step + _offset(a_rows, row)) for row in rows]
                        a_block = sources, a_columns, k
                    else:
                        index = i // height % PACKED_TILES
                        with when(index.equals(0)):
                            pack_a(a + item * a_step, i, k)
                        own = packed_a + index * (depth_block * height + a_lanes)
                        a_block = [own + (row - i) for row in rows], height, vector(0)
                    for panel in panels(item, start, k):
                        sums = panel.times(*a_block)
                        targets = [c + (item * c_step + _offset(c_rows, row) + panel.column) for row in rows]
                        shift = None if bias is None else bias + (item * bias_step + panel.column)
                        _store(
                            panel, sums, targets, (k > 0) | (add > 0), k + depth_block >= depth, shift, relu
                        )

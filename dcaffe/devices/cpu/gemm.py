"""Planning matrix products: register tiles, cache blocks, and each thread's part."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from dcaffe.devices.buffer import MAX_ELEMENTS, Buffer
from dcaffe.devices.cpu.gemm_kernel import PACKED_TILES, Packing, gemm
from dcaffe.devices.cpu.native import Processor
from dcaffe.devices.cpu.tape import Team
from dcaffe.kernels import Grid, elementwise

# (rows, vectors) that fit, by the number of vector registers.
_TILES = {16: [(6, 2), (4, 3), (5, 2), (8, 1)], 32: [(6, 4), (4, 4), (5, 4), (8, 3), (8, 2), (9, 2), (8, 1)]}
_MANY_ROWS = 360  # every tile's height divides it
_SUMS_IN_FLIGHT = 9  # a tile with fewer waits for its multiply-adds
_BLOCK_BYTES = 192 * 1024  # a block of B stays in the second-level cache
_DEPTH = 256
_DEPTH_ACROSS_LINES = 128  # where each step along A touches a new cache line
_FEWEST_PANELS = 8  # that make packing such an A worth while
_NARROW = 64  # rows of B that are this close together are as good as packed


class Matrix(NamedTuple):
    """Element (i, j) of matrix `item` lies at item * step + rows[i] + columns[j]: a stride, or a table."""

    buffer: Buffer
    rows: int | Buffer
    columns: int | Buffer = 1
    step: int = 0

    @property
    def T(self) -> Matrix:
        return Matrix(self.buffer, self.columns, self.rows, self.step)

    def from_row(self, start: int) -> Matrix:
        if not start:
            return self
        buffer, rows, columns, step = self
        if isinstance(rows, Buffer):
            return Matrix(buffer, rows[start:], columns, step)
        return Matrix(buffer[start * rows :], rows, columns, step)

    def from_column(self, start: int) -> Matrix:
        return self.T.from_row(start).T if start else self

    def from_item(self, start: int) -> Matrix:
        return self._replace(buffer=self.buffer[start * self.step :]) if start else self


class Sizes(NamedTuple):
    """A batch of products of (rows, depth) by (depth, columns)."""

    rows: int
    columns: int
    depth: int
    batch: int = 1
    longest_sum: int = MAX_ELEMENTS  # of products in a row; shorter sums round less


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


@functools.lru_cache(maxsize=16)
def _multiples(stride: int, count: int) -> Buffer:
    return Buffer.of(np.arange(count, dtype=np.int32) * np.int32(stride))


@functools.lru_cache(maxsize=4096)
def _choose_tile(processor: Processor, rows: int, columns: int) -> tuple[int, int]:
    def cost(tile: tuple[int, int]) -> float:
        height, width = tile

        def panel(vectors: int) -> float:
            return max(height * vectors, _SUMS_IN_FLIGHT) + 0.2 * (height + vectors) if vectors else 0

        whole, rest = divmod(-(-columns // processor.lanes), width)
        return -(-rows // height) * (whole * panel(width) + panel(rest))

    return min(_TILES[processor.registers], key=cost)


def _multiply_alone(
    worker: Team, a: Matrix, b: Matrix, c: Matrix, sizes: Sizes, bias: Matrix | None, relu: bool, add: bool
) -> None:
    processor = worker.tape.processor
    tile = _choose_tile(processor, min(sizes.rows, _MANY_ROWS), sizes.columns)
    panel, block = tile[1] * processor.lanes, _BLOCK_BYTES // processor.float_type.itemsize
    packing: Packing = "transpose" if b.columns != 1 else "copy"
    if packing == "copy" and isinstance(b.rows, int) and b.rows <= _NARROW:
        packing = "none"

    packs_a = a.rows == 1 and a.columns != 1 and sizes.columns >= _FEWEST_PANELS * panel
    deepest = max(_DEPTH, block // round_up(sizes.columns, panel))
    if a.rows == 1:
        deepest = _DEPTH if packs_a else _DEPTH_ACROSS_LINES
    blocks = max(-(-sizes.depth // min(deepest, sizes.longest_sum)), 1)
    depth_block = round_up(max(-(-sizes.depth // blocks), 1), processor.lanes)
    column_block = max(block // depth_block // panel, 1) * panel

    a_columns = a.columns
    if isinstance(a_columns, int) and a_columns != 1 and not packs_a:
        # From a stride LLVM would keep a pointer for each row and each unrolled step, and spill them.
        a_columns = _multiples(a_columns, sizes.depth)

    worker.call(
        gemm,
        a.buffer,
        None if a.rows == 1 else a.rows,
        None if a_columns == 1 else a_columns,
        b.buffer,
        b.columns if packing == "transpose" else b.rows,
        c.buffer,
        c.rows,
        bias.buffer if bias else None,
        worker.scratch("packed", depth_block * column_block),
        worker.scratch("packed a", PACKED_TILES * (depth_block + 2) * tile[0]) if packs_a else None,
        sizes[:3],
        (column_block, depth_block),
        (sizes.batch, a.step, b.step, c.step, bias.step if bias else 0),
        int(add),
        tile=tile,
        tail=sizes.columns % panel,
        packing=packing,
        relu=relu,
    )


def multiply(
    team: Team,
    a: Matrix,
    b: Matrix,
    c: Matrix,
    sizes: Sizes,
    bias: Matrix | None = None,
    relu: bool = False,
    add: bool = False,
) -> None:
    """C = A B, shared among a team. C's columns are adjacent, and so are B's columns or B's rows."""
    if sizes.batch % len(team) == 0 or sizes.batch >= 8 * len(team):
        for worker, start, stop in team.split(sizes.batch):
            operands = a.from_item(start), b.from_item(start), c.from_item(start)
            part = sizes._replace(batch=stop - start)
            _multiply_alone(worker, *operands, part, bias and bias.from_item(start), relu, add)
        return

    # Cut C into a rectangle for each thread, as square as can be: then the threads read the least.
    unit = 2 * team.tape.processor.lanes
    units = -(-sizes.columns // unit)
    divisors = (count for count in range(1, len(team) + 1) if len(team) % count == 0 and count <= units)
    across = min(divisors, key=lambda count: sizes.columns / count + sizes.rows * count / len(team))
    down = len(team) // across
    for index in range(len(team)):
        i, j = divmod(index, across)
        top, bottom = (sizes.rows * edge // down for edge in (i, i + 1))
        left, right = (min(units * edge // across * unit, sizes.columns) for edge in (j, j + 1))
        if top < bottom:
            _multiply_alone(
                team.member(index),
                a.from_row(top),
                b.from_column(left),
                c.from_row(top).from_column(left),
                sizes._replace(rows=bottom - top, columns=right - left),
                bias and bias.from_column(left),
                relu,
                add,
            )


def multiply_deep(team: Team, a: Matrix, b: Matrix, c: Matrix, sizes: Sizes, add: bool = False) -> None:
    """As `multiply`, for a C that fills its buffer. Where C is small, threads share the depth instead."""
    if len(team) == 1 or sizes.depth < len(team) * max(sizes.rows, sizes.columns):
        multiply(team, a, b, c, sizes, add=add)
    else:
        multiply_by_depth(team, a, b, c, sizes, add)


def multiply_by_depth(team: Team, a: Matrix, b: Matrix, c: Matrix, sizes: Sizes, add: bool = False) -> None:
    """Each thread takes some rows of B and makes a whole C. Those are then added up."""
    parts = []
    for worker, start, stop in team.split(sizes.depth):
        parts.append(worker.scratch("partial product", c.buffer.size))
        partial = c._replace(buffer=parts[-1])
        multiply(worker, a.from_column(start), b.from_row(start), partial, sizes._replace(depth=stop - start))
    team.barrier()
    team.launch(elementwise.add_up, Grid((), c.buffer.size), parts, c.buffer, add=add)

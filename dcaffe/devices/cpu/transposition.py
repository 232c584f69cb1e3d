"""Turning matrices a square of vectors at a time."""

from collections.abc import Sequence

from dcaffe.devices.buffer import Buffer
from dcaffe.devices.cpu.tape import Team
from dcaffe.kernels import Elements, Fixed, Grid, Output, Scalar, Span, Vector, elementwise, kernel
from dcaffe.kernels.language import loop, minimum, shuffle
from dcaffe.kernels.transformation import MOST_INTERLEAVED, interleave

_STRETCH = 1024
_SQUARES = 8  # along each side of a block, whose lines all stay in the cache


def transposed_square(square: Sequence[Vector]) -> list[Vector]:
    """Swap the off-diagonal blocks of side 1, then 2, then 4 and so on."""
    rows, lanes = list(square), len(square)
    for side in (2**power for power in range(lanes.bit_length() - 1)):
        upper = [lane + (lanes - side if lane & side else 0) for lane in range(lanes)]
        lower = [lane + (lanes if lane & side else side) for lane in range(lanes)]
        for first in (index for index in range(lanes) if not index & side):
            pair = rows[first], rows[first + side]
            rows[first], rows[first + side] = shuffle(*pair, upper), shuffle(*pair, lower)
    return rows


@kernel
def transpose_blocks(
    grid: Elements, source: Fixed, target: Output, rows: Scalar, columns: Scalar, *, lanes: int, add: bool
) -> None:
    """A position is a block. A last, short square moves back to overlap the one before, and so cannot add."""
    side = _SQUARES * lanes
    across, down = (columns + (side - 1)) // side, (rows + (side - 1)) // side
    for at in grid:
        start, first = at.row // (across * down) * rows * columns, at.row // across % down * side
        for j in loop(at.row % across * side, minimum(at.row % across * side + side, columns), lanes):
            for i in loop(first, minimum(first + side, rows), lanes):
                top, left = minimum(i, rows - lanes), minimum(j, columns - lanes)
                square = [source[Span(start + (top + row) * columns + left, lanes)] for row in range(lanes)]
                for row, values in enumerate(transposed_square(square)):
                    target.put(Span(start + (left + row) * rows + top, lanes), values, add)


@kernel
def interleave_rows(
    grid: Elements, source: Fixed, target: Output, columns: Scalar, *, rows: int, lanes: int
) -> None:
    """As `transpose_blocks`, for as few rows as an image has colours."""
    across = (columns + (_STRETCH - 1)) // _STRETCH
    for at in grid:
        start, first = at.row // across * rows * columns, at.row % across * _STRETCH
        for j in loop(first, minimum(first + _STRETCH, columns), lanes):
            left = minimum(j, columns - lanes)
            planes = [source[Span(start + row * columns + left, lanes)] for row in range(rows)]
            for index, values in enumerate(interleave(planes)):
                target[Span(start + left * rows + index * lanes, lanes)] = values


def transpose(
    team: Team, source: Buffer, target: Buffer, shape: tuple[int, int, int], add: bool = False
) -> None:
    """Turn each matrix of a source of (matrices, rows, columns)."""
    (matrices, rows, columns), lanes = shape, team.tape.processor.lanes
    if 0 < rows <= MOST_INTERLEAVED and columns >= lanes and not add:
        grid = Grid((matrices * -(-columns // _STRETCH),), 1)
        team.launch(interleave_rows, grid, source, target, columns, rows=rows, lanes=lanes)
        return
    if min(rows, columns) < lanes or (add and (rows % lanes or columns % lanes)):
        team.launch(elementwise.transpose, Grid((matrices, columns), rows), source, target, columns, add=add)
        return
    blocks = matrices * -(-rows // (_SQUARES * lanes)) * -(-columns // (_SQUARES * lanes))
    team.launch(transpose_blocks, Grid((blocks,), 1), source, target, rows, columns, lanes=lanes, add=add)

"""The shape of a launch: how wide a thread's vectors are, and how many threads and blocks cover a grid."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from dcaffe.devices.binding import Binding
from dcaffe.devices.buffer import BFLOAT16
from dcaffe.kernels import Elements, Grid, Rows
from dcaffe.kernels.pointers import GPU_ACCESS_BYTES

WARP = 32
BLOCK = 256
SUM_BLOCK = 512
_SUM_BLOCK_WIDTH = 16  # vectors side by side; the rest of the block takes more rows
_THREADS_PER_PROCESSOR = 2048
_WAVES = 4  # of blocks over the card, before threads take several rows each


class Geometry(NamedTuple):
    blocks: tuple[int, int]
    threads: tuple[int, int]


class Card(NamedTuple):
    processors: int
    blocks_per_processor: Callable[[int], int]  # of the kernel at hand, given a block's threads


def choose_lanes(grid: Grid, binding: Binding, floats: np.dtype) -> int:
    """The widest vectors, up to one 128-bit access, that every row and every pointer is aligned for."""
    buffers = (*binding.reads, *binding.writes)
    lanes = GPU_ACCESS_BYTES // (BFLOAT16 if any(b.dtype == BFLOAT16 for b in buffers) else floats).itemsize
    while (
        grid.channels % lanes
        or binding.pitch % lanes
        or any(buffer.address % min(lanes * buffer.dtype.itemsize, GPU_ACCESS_BYTES) for buffer in buffers)
    ):
        lanes //= 2
    return lanes


def choose_geometry(schedule: type, grid: Grid, lanes: int, card: Card) -> Geometry:
    vectors, resident = grid.channels // lanes, card.processors * _THREADS_PER_PROCESSOR
    if schedule is Rows:
        return Geometry((-(-grid.rows * WARP // BLOCK), 1), (BLOCK, 1))
    if schedule is Elements:
        rows_at_once = min(grid.rows, max(_WAVES * resident // vectors, 1))
        rows_at_once = -(-grid.rows // -(-grid.rows // rows_at_once))  # the same share for all
        return Geometry((-(-rows_at_once * vectors // BLOCK), 1), (BLOCK, 1))
    across = -(-vectors // _SUM_BLOCK_WIDTH)
    width = -(-vectors // across)
    height = min(1 << (SUM_BLOCK // width).bit_length() - 1, 1 << (grid.rows - 1).bit_length())
    # One wave that fills the card, as long as each thread has enough rows to be worth the merging.
    blocks = card.processors * card.blocks_per_processor(width * height)
    down = max(min(blocks // across, grid.rows // (4 * height)), 1)
    return Geometry((across, down), (width, height))

"""How CPU threads cover a grid: each takes a run of positions and walks their channels a vector at a time."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from dcaffe.devices.buffer import INT32
from dcaffe.devices.cpu import atomics
from dcaffe.devices.cpu.native import CACHE_LINE_FLOATS
from dcaffe.kernels import Columns, Elements, Grid, Pointer, Row, Rows, Scalar, Site, Span, Variable, Vector
from dcaffe.kernels.kernel import MAX_SUMS
from dcaffe.kernels.language import INT, fold, loop, maximum, minimum, vector, when
from dcaffe.kernels.pointers import float_type

_FLOATS_PER_STRIP = 256  # rows summed in registers; a longer walk down the columns defeats prefetching
_STRIPS_PER_SUM = 32  # sums go in levels, since one long float32 sum loses its small terms

Count = TypeVar("Count", int, Scalar)


class Vectors(NamedTuple):
    """What is compiled in of a grid: its number of axes, and the widths that a row is cut into."""

    rank: int
    lanes: int
    tail: int

    @classmethod
    def choose(cls, grid: Grid, lanes: int) -> "Vectors":
        if not grid.positions:  # a count of elements often depends on the batch, so none of it is compiled in
            return cls(0, lanes, 1)
        # A kernel that wants even vectors looks at their neighbours, which wider ones have fewer of.
        lanes = min(lanes * (1 + grid.even), grid.channels)
        while grid.even and grid.channels % lanes:
            lanes //= 2
        return cls(len(grid.positions), lanes, grid.channels % lanes)


def share_out(grid: Grid, threads: int) -> list[int]:
    """The bounds of each thread's part: of the channels, the rows, or the lines of the last axis."""
    if not grid.positions:
        lines = -(-grid.channels // CACHE_LINE_FLOATS)
        return [min(lines * t // threads * CACHE_LINE_FLOATS, grid.channels) for t in range(threads + 1)]
    count = grid.rows // (grid.positions[-1] if len(grid.positions) > 1 else 1)
    return [count * t // threads for t in range(threads + 1)]


def partial_size(channels: Count) -> Count:
    """The floats that one thread's sums take; no two threads share a cache line."""
    return 2 * MAX_SUMS * channels + CACHE_LINE_FLOATS


class Schedule:
    """Receives (start, stop, channels, *positions)."""

    def __init__(self, vectors: Vectors, receive: Callable[[str], str]) -> None:
        self._vectors = vectors
        self._start, self._stop, self.width, *self._sizes = (
            Vector(receive(INT), INT) for _ in range(3 + vectors.rank)
        )

    def sites(self, position: Sequence[Scalar], row: Scalar) -> Iterator[Site]:
        rank, lanes, tail = self._vectors
        start, stop = (vector(0), self.width) if rank else (self._start, self._stop)
        whole = stop - (stop - start) % lanes
        for channel in loop(start, whole, lanes):
            yield Site.at(position, row, channel, self.width, lanes)
        if tail:
            for channel in [whole] if rank else loop(whole, stop):
                yield Site.at(position, row, channel, self.width, tail)

    def _positions(self) -> Iterator[tuple[list[Scalar], Scalar]]:
        if not self._sizes:
            yield [], vector(0)
            return
        for line in loop(self._start, self._stop):
            if len(self._sizes) == 1:
                yield [line], line
                continue
            outer = [line]
            for size in reversed(self._sizes[1:-1]):
                outer[:1] = outer[0] // size, outer[0] % size
            for last in loop(0, self._sizes[-1]):
                yield [*outer, last], line * self._sizes[-1] + last


class CpuElements(Schedule, Elements):
    def __iter__(self) -> Iterator[Site]:
        for position, row in self._positions():
            yield from self.sites(position, row)


class CpuColumns(Schedule, Columns):
    """Also receives (thread, threads, partial sums, counter). The last thread to finish adds up all sums."""

    def __init__(self, vectors: Vectors, receive: Callable[[str], str]) -> None:
        super().__init__(vectors, receive)
        self._thread, self._threads = Vector(receive(INT), INT), Vector(receive(INT), INT)
        self._partials, self._finished = Pointer(receive("ptr"), float_type()), Pointer(receive("ptr"), INT32)

    def sums(self, terms: Callable[[Site], Sequence[Vector]]) -> Iterator[tuple[Site, list[Vector]]]:
        for at in self._first_row():
            for index in range(2 * MAX_SUMS):
                self._partials[self._partial(self._thread, index, at)] = 0.0
        count, height = 0, maximum(_FLOATS_PER_STRIP // self.width, 1)
        for block in loop(self._start, self._stop, height * _STRIPS_PER_SUM):
            for strip in loop(block, minimum(block + height * _STRIPS_PER_SUM, self._stop), height):
                count = self._add_strip(terms, strip, minimum(strip + height, self._stop))
            for at in self._first_row():
                for index in range(count):
                    recent = self._partial(self._thread, MAX_SUMS + index, at)
                    self._partials[self._partial(self._thread, index, at)] += self._partials[recent]
                    self._partials[recent] = 0.0
        with when(atomics.modify("add", self._finished, 1).equals(self._threads - 1)):
            self._finished[0] = 0
            for at in self._first_row():
                totals = [Variable(vector(0.0, lanes=at.lanes)) for _ in range(count)]
                for thread in loop(0, self._threads):
                    for index, total in enumerate(totals):
                        total.value += self._partials[self._partial(thread, index, at)]
                yield at, [total.value for total in totals]

    def _add_strip(self, terms: Callable[[Site], Sequence[Vector]], start: Scalar, stop: Scalar) -> int:
        """Add some rows to the recent sums. Return how many sums there are."""
        for at in self._first_row():
            totals = [Variable(vector(0.0, lanes=at.lanes)) for _ in range(MAX_SUMS)]
            for row in loop(start, stop):
                values = terms(Site.at([row], row, at.channel, at.width, at.lanes))
                for total, value in zip(totals, values, strict=False):
                    total.value += value
            for index in range(len(values)):
                self._partials[self._partial(self._thread, MAX_SUMS + index, at)] += totals[index].value
        return len(values)

    def _first_row(self) -> Iterator[Site]:
        return self.sites([vector(0)], vector(0))

    def _partial(self, thread: Scalar, index: int, at: Site) -> Span:
        return Span(thread * partial_size(at.width) + index * at.width + at.channel, at.lanes)


@dataclass
class _CpuRow(Row):
    schedule: Schedule
    position: Sequence[Scalar]
    index: Scalar
    vectors: Vectors

    def __iter__(self) -> Iterator[Site]:
        return self.schedule.sites(self.position, self.index)

    def reduce(
        self, combine: Callable[[Vector, Vector], Vector], identity: float, term: Callable[[Site], Vector]
    ) -> Scalar:
        widths = filter(None, (self.vectors.lanes, self.vectors.tail))
        totals = {lanes: Variable(vector(identity, lanes=lanes)) for lanes in widths}
        for at in self:
            totals[at.lanes].value = combine(totals[at.lanes].value, term(at))
        whole, *rest = (fold(combine, total.value) for total in totals.values())
        return combine(whole, rest[0]) if rest else whole

    def once(self) -> AbstractContextManager[None]:
        return nullcontext()


class CpuRows(Schedule, Rows):
    def __iter__(self) -> Iterator[Row]:
        for position, row in self._positions():
            yield _CpuRow(self, position, row, self._vectors)


SCHEDULES: dict[type, type[Schedule]] = {Elements: CpuElements, Columns: CpuColumns, Rows: CpuRows}

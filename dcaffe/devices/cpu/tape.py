"""Recorded CPU work: a list of native calls for each thread."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from dcaffe.devices.base import Segment
from dcaffe.devices.binding import Argument, Binding, to_slots
from dcaffe.devices.buffer import INT32, Buffer
from dcaffe.devices.cpu.native import Processor
from dcaffe.devices.cpu.pool import ThreadPool
from dcaffe.devices.cpu.schedule import SCHEDULES, Vectors, partial_size, share_out
from dcaffe.kernels import Columns, Grid, Kernel

_ALIGNMENT = 64
_LARGE_SCRATCH, _HEADROOM = 1 << 20, 4


def allocate(size: int, dtype: np.dtype) -> Buffer:
    """Aligned, and followed by a vector's worth of slack that the matrix product may read."""
    memory = np.zeros(size * dtype.itemsize + 2 * _ALIGNMENT, np.uint8)
    address = memory.ctypes.data
    return Buffer(address + -address % _ALIGNMENT, size, dtype, memory)


class Tape(Segment):
    def __init__(self, processor: Processor, pool: ThreadPool, scratch: dict[object, Buffer]) -> None:
        self.processor = processor
        self.pool = pool
        self.scratch = scratch
        self.words: list[list[int]] = [[] for _ in range(pool.size)]
        self.in_use: list[object] = []  # the words are bare addresses, which keep nothing alive
        self._play: Callable[[], None] | None = None

    def __call__(self) -> None:
        if self._play is None:
            self._play = self.pool.prepare(self.words)
            self.words = []
        self._play()

    @property
    def team(self) -> Team:
        return Team(self, range(self.pool.size))


@dataclass(slots=True)
class Team:
    """All of a tape's threads, or one of them."""

    tape: Tape
    threads: range

    def __len__(self) -> int:
        return len(self.threads)

    def member(self, index: int) -> Team:
        return Team(self.tape, self.threads[index : index + 1])

    def split(self, count: int) -> Iterator[tuple[Team, int, int]]:
        """Each member with the start and the end of its share, leaving out those that get none."""
        for index in range(len(self)):
            start, stop = count * index // len(self), count * (index + 1) // len(self)
            if start < stop:
                yield self.member(index), start, stop

    def barrier(self) -> None:
        if len(self) > 1:
            for thread in self.threads:
                self.tape.words[thread] += self.tape.pool.barrier_call

    def scratch(self, purpose: str, size: int) -> Buffer:
        """Memory that is this team's until the operation ends. It starts with any content."""
        key = purpose, self.threads
        if (kept := self.tape.scratch.get(key)) is None or kept.size < size:
            # Recordings keep an outgrown buffer alive, while pages that are never touched cost nothing.
            room = size * _HEADROOM if size >= _LARGE_SCRATCH else size
            kept = self.tape.scratch[key] = allocate(room, self.tape.processor.float_type)
        return kept[:size]

    def launch(self, kernel: Kernel, grid: Grid, *arguments: Argument, **constants: object) -> None:
        """Share a grid among the members. They do not wait for one another afterwards."""
        if not grid.rows * grid.channels:
            return
        vectors = Vectors.choose(grid, self.tape.processor.lanes)
        function, slots = self._bind(kernel, vectors, arguments, constants)
        bounds = share_out(grid, len(self))
        sums: list[int] = []
        if kernel.schedule is Columns:
            shared = [self.scratch("sums", len(self) * partial_size(grid.channels)), allocate(1, INT32)]
            self.tape.in_use.append(shared)
            sums = [len(self), *(buffer.address for buffer in shared)]
        for index, thread in enumerate(self.threads):
            part = [
                *bounds[index : index + 2],
                grid.channels,
                *grid.positions,
                *([index, *sums] if sums else []),
            ]
            self.tape.words[thread] += [function, len(part) + len(slots), *part, *slots]

    def call(self, routine: Kernel, *arguments: Argument, **constants: object) -> None:
        """Run a routine, a kernel that has no grid, on the first member."""
        function, slots = self._bind(routine, None, arguments, constants)
        self.tape.words[self.threads[0]] += [function, len(slots), *slots]

    def _bind(
        self,
        kernel: Kernel,
        vectors: Vectors | None,
        arguments: tuple[Argument, ...],
        constants: dict[str, object],
    ) -> tuple[int, list[int]]:
        processor = self.tape.processor
        binding = Binding(kernel, arguments)
        key = processor, vectors, binding.signature, *constants.items()
        if (function := kernel.compiled.get(key)) is None:

            def body(receive: Callable[[str], str]) -> None:
                schedule = processor if vectors is None else SCHEDULES[kernel.schedule](vectors, receive)
                kernel.body(schedule, *binding.parameters(receive, "ptr"), **constants)

            function = kernel.compiled[key] = processor.build(kernel.name, body)
        self.tape.in_use.append(binding.values)
        return function, to_slots(binding.values, processor.float_type)

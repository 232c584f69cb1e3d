"""Which operations may run side by side, worked out from the memory that each reads and writes."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from dcaffe.devices.buffer import Buffer


@dataclass(frozen=True, eq=False)
class Operation:
    launch: Callable[[int], None]  # gets a stream
    reads: Sequence[Buffer]
    writes: Sequence[Buffer]
    is_collective: bool = False


class Placement(NamedTuple):
    stream: int
    waits_for: list[int]  # earlier operations, on other streams


def dependencies(operations: Sequence[Operation]) -> list[set[int]]:
    """For each operation, the earlier ones that wrote what it uses, or read what it writes."""
    accesses: dict[int, list[tuple[int, int, bool, int]]] = defaultdict(list)
    result = []
    for number, operation in enumerate(operations):
        earlier: set[int] = set()
        for writes, buffers in ((False, operation.reads), (True, operation.writes)):
            for buffer in buffers:
                start, end = buffer.address, buffer.address + buffer.nbytes
                history = accesses[id(buffer.owner)]
                earlier.update(
                    by for low, high, wrote, by in history if low < end and start < high and (wrote or writes)
                )
                # Whoever comes later now waits for this operation, and so for those that it covers.
                if writes:
                    history[:] = [access for access in history if access[0] < start or access[1] > end]
                history.append((start, end, writes, number))
        result.append(earlier - {number})
    return result


def place(operations: Sequence[Operation], streams: int) -> list[Placement]:
    """Spread the operations over streams, so that they wait for little that they do not depend on."""
    placements: list[Placement] = []
    done_before: list[int] = []  # for each operation, the set of those that precede it or are it, as bits
    tails: list[int] = []  # the last operation of each stream
    for number, needs in enumerate(dependencies(operations)):
        required = 0
        for earlier in needs:
            required |= done_before[earlier]
        if free := [stream for stream, tail in enumerate(tails) if required >> tail & 1]:
            stream = max(free, key=tails.__getitem__)
        else:
            stream = len(tails) if len(tails) < streams else tails.index(min(tails))
        covered = done_before[tails[stream]] if stream < len(tails) else 0
        waits = []
        for earlier in sorted(needs, reverse=True):
            if not covered >> earlier & 1:
                waits.append(earlier)
                covered |= done_before[earlier]
        tails[stream : stream + 1] = [number]
        done_before.append(covered | 1 << number)
        placements.append(Placement(stream, waits))
    return placements

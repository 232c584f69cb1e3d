"""Records as a database hands them out: places in a buffer, so that none is copied or visited singly."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Integers = NDArray[np.int64]

LARGE_RECORD = 32 << 10  # From here on, a Python call per record costs less than gathering them first.


@dataclass(frozen=True, slots=True)
class Records:
    """Record i, number `indices[i]` in key order, is `lengths[i]` bytes of `buffer` from `starts[i]`."""

    buffer: Bytes
    indices: Integers
    starts: Integers
    lengths: Integers

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, position: int) -> bytes:
        start = self.starts[position]
        return self.buffer[start : start + self.lengths[position]].tobytes()

    def part(self, first: int, count: int) -> "Records":
        chosen = slice(first, first + count)
        return Records(self.buffer, self.indices[chosen], self.starts[chosen], self.lengths[chosen])


class Database(ABC):
    """Records in key order. There is at least one, and any thread may read them."""

    path: Path

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def fetch(self, indices: Integers) -> Records:
        """Return these records. Indices wrap round at the end."""

    def read(self, first: int, count: int) -> Records:
        """Return `count` records from index `first` on."""
        return self.fetch(first + np.arange(count, dtype=np.int64))


def gather_rows(buffer: Bytes, starts: Integers, length: int) -> Bytes:
    """Copy `length` bytes from each of `starts` into the rows of a matrix."""
    windows: NDArray[np.void] = np.ndarray(len(buffer) - length + 1, f"V{length}", buffer, strides=(1,))
    return windows[starts].view(np.uint8).reshape(len(starts), length)


def gather_words(buffer: Bytes, starts: Integers) -> Integers:
    """Read a little-endian 64-bit word at each of `starts`, aligned or not."""
    return gather_rows(buffer, starts, 8).view("<i8")[:, 0]

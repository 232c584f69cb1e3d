"""Batches as a device receives them: each in one block of staging memory, so that one copy moves it."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

PLACEMENT_FIELDS = 8
PLACEMENT_BYTES = 4 * PLACEMENT_FIELDS
BATCH_ALIGNMENT = 16
MAX_BATCH_BYTES = 2**31  # Offsets are int32.
_ARRAY_ALIGNMENT = 64  # In elements.


class Placement(IntEnum):
    """The columns of the placement table. The eighth is zero."""

    OFFSET = 0  # Of the record's first pixel, in `pixel_type` elements from the start of `memory`.
    HEIGHT = 1
    WIDTH = 2
    TOP = 3
    LEFT = 4
    MIRROR = 5
    LABEL = 6


@dataclass(frozen=True, slots=True, eq=False)
class Staged:
    memory: NDArray[np.uint8]

    @property
    def sizes_vary(self) -> bool:
        """Whether the next batch may well need more memory."""
        return False


AnyBatch = TypeVar("AnyBatch", bound=Staged)


@dataclass(frozen=True, slots=True, eq=False)
class Batch(Staged):
    """Raw pixels, and a table that says where each record's crop lies.

    `memory` starts with an int32 table of N rows and `PLACEMENT_FIELDS` columns. The records' pixels
    follow, uncropped and in C, H, W order. Its length is a multiple of `BATCH_ALIGNMENT`.
    """

    shape: tuple[int, int, int, int]  # N, C, H, W after cropping.
    pixel_type: np.dtype[Any]  # uint8 or float32.
    record_size: tuple[int, int] | None  # Height and width, if all the records share them.

    @property
    def sizes_vary(self) -> bool:
        return self.record_size is None

    @property
    def placements(self) -> NDArray[np.int32]:
        """A view of the table."""
        return self.memory[: self.shape[0] * PLACEMENT_BYTES].view(np.int32).reshape(-1, PLACEMENT_FIELDS)


@dataclass(frozen=True, slots=True, eq=False)
class Rows(Staged):
    """An array for each top, in Caffe's order, one after another."""

    shapes: tuple[tuple[int, ...], ...]
    dtype: np.dtype[Any]

    @staticmethod
    def parts(shapes: Sequence[Sequence[int]]) -> list[slice]:
        """Where each array lies, in elements."""
        parts, start = [], 0
        for count in map(math.prod, shapes):
            parts.append(slice(start, start + count))
            start += count + -count % _ARRAY_ALIGNMENT
        return parts

    @staticmethod
    def bytes_for(shapes: Sequence[Sequence[int]], dtype: np.dtype[Any]) -> int:
        end: int = Rows.parts(shapes)[-1].stop
        return (end + -end % _ARRAY_ALIGNMENT) * dtype.itemsize

    @property
    def arrays(self) -> list[NDArray[Any]]:
        values, parts = self.memory.view(self.dtype), self.parts(self.shapes)
        return [values[part].reshape(shape) for part, shape in zip(parts, self.shapes, strict=True)]

    def fill(self, arrays: Iterable[NDArray[Any]]) -> None:
        for target, array in zip(self.arrays, arrays, strict=True):
            target[...] = array.reshape(target.shape)

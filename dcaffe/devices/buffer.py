"""A run of elements in a device's memory."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from dcaffe.kernels.pointers import BFLOAT16, FLOAT32, FLOAT64, INT32, UINT8

__all__ = ["BFLOAT16", "FLOAT32", "FLOAT64", "INT32", "MAX_ELEMENTS", "UINT8", "Buffer"]

MAX_ELEMENTS = 2**31 - 1  # kernels count in 32 bits, as Caffe does


@dataclass(eq=False, slots=True)  # never changed, but a frozen one is slow to make
class Buffer:
    address: int
    size: int
    dtype: np.dtype
    owner: object  # keeps the allocation alive

    @classmethod
    def of(cls, array: np.ndarray) -> Buffer:
        """The memory of a contiguous array, which only the CPU can use."""
        return cls(array.ctypes.data, array.size, array.dtype, array)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __getitem__(self, part: slice) -> Buffer:
        start, stop, _ = part.indices(self.size)
        return Buffer(
            self.address + start * self.dtype.itemsize, max(stop - start, 0), self.dtype, self.owner
        )

    def view(self, dtype: np.dtype) -> Buffer:
        """The same bytes as another type."""
        return Buffer(self.address, self.nbytes // dtype.itemsize, dtype, self.owner)

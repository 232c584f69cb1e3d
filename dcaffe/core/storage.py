"""The memory behind a blob's data or its diff, and the array through which a script sees it."""

from __future__ import annotations

import functools
import math
import weakref
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from dcaffe.devices.base import Device
from dcaffe.devices.buffer import Buffer

if TYPE_CHECKING:
    from dcaffe.core.blob import Blob


class Layout(NamedTuple):
    """An array that is (outer, moved, inner) in Caffe's order lies in memory as (outer, inner, moved)."""

    outer: int
    moved: int
    inner: int

    @classmethod
    @functools.lru_cache(maxsize=1024)
    def moving(cls, shape: tuple[int, ...], first: int, end: int) -> Layout:
        """With axes `first` up to `end` last. Layouts that put elements in the same order are equal."""
        layout = cls(math.prod(shape[:first]), math.prod(shape[first:end]), math.prod(shape[end:]))
        return cls(math.prod(shape), 1, 1) if 1 in layout[1:] else layout

    @property
    def size(self) -> int:
        return self.outer * self.moved * self.inner

    @property
    def is_plain(self) -> bool:
        return self.moved == 1

    @property
    def plain(self) -> Layout:
        return Layout(self.size, 1, 1)


def rearrange(
    device: Device, source: Buffer, source_layout: Layout, target: Buffer, target_layout: Layout
) -> None:
    if source_layout == target_layout:
        device.copy(source, target)
        return
    if source_layout.is_plain:
        device.transpose(source, target, target_layout)
        return
    plain = target if target_layout.is_plain else device.allocate(source.size)
    device.transpose(source, plain, (source_layout.outer, source_layout.inner, source_layout.moved))
    if plain is not target:
        device.transpose(plain, target, target_layout)


class Storage:
    """Allocated when first used.

    Where a script cannot be given the memory itself it gets a mirror, which is copied in and out around
    each public call for as long as any array of it is alive.
    """

    def __init__(self, device: Device) -> None:
        self.device = device
        self.layout = Layout(0, 1, 1)
        self.dtype = device.float_type
        self.mirror: np.ndarray | None = None
        self.always_mirrors = False  # for arrays that are handed out before the memory has found its place
        self.is_unset = False  # the next gradient is the first of its step, so it overwrites
        self.borrowers: weakref.WeakSet[Blob] = weakref.WeakSet()
        self.loss_weight = 0.0  # what a diff holds, whatever its size
        self._is_taken = False
        self._memory: Buffer | None = None
        self._lent: weakref.ref[np.ndarray] | None = None

    @property
    def buffer(self) -> Buffer:
        if self._memory is None:
            self._memory = self.device.allocate(self.layout.size, self.dtype)
        return self._memory if self._memory.size == self.layout.size else self._memory[: self.layout.size]

    @property
    def nbytes(self) -> int:
        return self.layout.size * self.dtype.itemsize

    def resize(self, layout: Layout, dtype: np.dtype) -> None:
        if (layout, dtype) == (self.layout, self.dtype):
            return
        self.take_over()
        self.mirror, self._lent, self._is_taken = None, None, False
        same_values = self._memory is not None and (layout.size, dtype) == (self.layout.size, self.dtype)
        content = self.read() if same_values else None
        if self._memory is not None and (dtype != self.dtype or layout.size > self._memory.size):
            self._memory = None
        self.layout, self.dtype = layout, dtype
        if content is not None:
            self.write(content)
        elif self.loss_weight:
            self.hold_loss_weight(self.loss_weight)

    def hold_loss_weight(self, weight: float) -> None:
        self.loss_weight = weight
        self.device.fill(self.buffer, weight)

    def move_to(self, memory: Buffer) -> None:
        """Use other memory from now on. The content does not come along."""
        self._memory = memory

    def empty_like(self) -> Storage:
        twin = Storage(self.device)
        twin.layout, twin.dtype = self.layout, self.dtype
        return twin

    def copy(self) -> Storage:
        """Issues the copy as an operation."""
        twin = self.empty_like()
        self.device.copy(self.buffer, twin.buffer)
        return twin

    def read(self, out: np.ndarray | None = None) -> np.ndarray:
        """A flat copy in Caffe's order, of the device's `float_type`."""
        if self._is_caffes:
            return self.device.download(self.buffer, out)
        device, layout = self.device, self.layout
        out = np.empty(layout.size, device.float_type) if out is None else out
        assert out.size == layout.size and out.dtype == device.float_type
        device.produce(out, lambda plain: rearrange(device, self.buffer, layout, plain, layout.plain))
        return out

    def write(self, values: np.ndarray) -> None:
        values = np.ascontiguousarray(values, self.device.float_type)
        if self._is_caffes:
            self.device.upload(self.buffer, values)
        else:
            assert values.size == self.layout.size
            plain = self.device.reading(values)
            self.device.at_once(
                lambda: rearrange(self.device, plain, self.layout.plain, self.buffer, self.layout)
            )

    def array(self) -> np.ndarray:
        """A flat, writable array in Caffe's order."""
        if self.mirror is None:
            is_direct = self._is_caffes and not self.always_mirrors
            if is_direct and (memory := self.device.host_view(self.buffer)) is not None:
                return memory
            self.mirror = self.read()
        lent = self._lent() if self._lent else None
        if lent is None:
            # NumPy makes this array the base of all its views, so it lives as long as any of them.
            lent = np.frombuffer(self.mirror.data, self.mirror.dtype)
            self._lent = weakref.ref(lent)
        return lent

    def take_over(self) -> bool:
        """Bring what a script wrote to the device. Return whether a `hand_back` is now owed."""
        if self.mirror is None or self._is_taken:
            return False
        self.write(self.mirror)
        if self._lent is None or self._lent() is None:
            self.mirror = None
        self._is_taken = self.mirror is not None
        return self._is_taken

    def hand_back(self) -> None:
        """Show the device's values in the arrays that a script still holds."""
        if self._is_taken:
            self.read(self.mirror)
            self._is_taken = False

    def catch_up(self) -> None:
        """Refresh a mirror that was made in the midst of device work, lest it undo the rest of that."""
        if self.mirror is not None and not self._is_taken:
            self.read(self.mirror)

    @property
    def _is_caffes(self) -> bool:
        return self.layout.is_plain and self.dtype == self.device.float_type

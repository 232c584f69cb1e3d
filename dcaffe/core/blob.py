"""An array and its gradient."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from dcaffe.core.shapes import Shaped, checked_shape, describe_shape
from dcaffe.core.storage import Layout, Storage, rearrange
from dcaffe.devices import current_device
from dcaffe.devices.base import Device
from dcaffe.devices.buffer import Buffer
from dcaffe.errors import CaffeError


class Revision:
    """Counts the changes that make a net's recordings out of date: new shapes and new memory."""

    def __init__(self) -> None:
        self.number = 0


class Blob(Shaped):
    """Scripts use `data` and `diff`, in Caffe's order. Layers use `device_data` and `device_diff`.

    On the device an activation of four or more axes is channels-last; all else is in Caffe's order.
    """

    def __init__(
        self,
        shape: Sequence[int] = (0,),
        *,
        device: Device | None = None,
        revision: Revision | None = None,
        is_parameter: bool = False,
    ) -> None:
        self.device = device or current_device()
        self.data_storage, self.diff_storage = Storage(self.device), Storage(self.device)
        self.has_fixed_shape = False
        self._revision = revision or Revision()
        self._is_parameter = is_parameter
        self._shape: tuple[int, ...] = (0,)
        self._dtype = self.device.float_type
        self._arrangements: dict[Layout, Arrangement] = {}
        self.reshape(*shape)

    def __repr__(self) -> str:
        return f"<Blob {describe_shape(self._shape)}>"

    # What pycaffe offers.

    @property
    def data(self) -> np.ndarray:
        return self.data_storage.array().reshape(self._shape)

    @data.setter
    def data(self, values: np.ndarray) -> None:
        self.data[...] = values

    @property
    def diff(self) -> np.ndarray:
        # The hidden versions of a blob share its diff, and a pass that failed may have reshaped only them.
        self.diff_storage.resize(self.layout, self.diff_storage.dtype)
        return self.diff_storage.array().reshape(self._shape)

    @diff.setter
    def diff(self, values: np.ndarray) -> None:
        self.diff[...] = values

    def reshape(self, *shape: int, dtype: np.dtype | None = None) -> None:
        dtype = self._dtype if dtype is None else dtype
        if (shape, dtype) == (self._shape, self._dtype):
            return
        if self.has_fixed_shape:
            raise CaffeError(f"a learned blob of {describe_shape(self._shape)} cannot change its shape")
        self._shape, self._dtype = checked_shape(shape), dtype
        borrowers = self.data_storage.borrowers
        for blob in [self] if self in borrowers else list(borrowers):
            blob.unshare_data()  # one memory cannot have two shapes
        for storage in (self.data_storage, self.diff_storage):
            storage.resize(self.layout, dtype)
        self._arrangements.clear()
        self._revision.number += 1

    # What layers use.

    @property
    def dtype(self) -> np.dtype:
        return self._dtype

    @property
    def is_channels_last(self) -> bool:
        return len(self._shape) >= 4 and not self._is_parameter

    @property
    def stored_axes(self) -> list[int]:
        """The axes in the order of memory."""
        axes = list(range(len(self._shape)))
        return [0, *axes[2:], 1] if self.is_channels_last else axes

    def rows_before(self, axis: int) -> int:
        """How many separate runs of memory a range along the axis takes."""
        order = self.stored_axes
        return max(math.prod(self._shape[outer] for outer in order[: order.index(axis)]), 1)

    @property
    def layout(self) -> Layout:
        return Layout.moving(self._shape, 1, 2 if self.is_channels_last else 1)

    @property
    def device_data(self) -> Buffer:
        return self.data_storage.buffer

    @property
    def device_diff(self) -> Buffer:
        return self.diff_storage.buffer

    def reshape_like(self, other: Blob) -> None:
        self.reshape(*other.shape, dtype=other.dtype)

    def axis(self, index: int) -> int:
        """An axis counted from the front, given one that may count from the back."""
        if not -len(self._shape) <= index < len(self._shape):
            raise CaffeError(f"axis {index} is out of range for a blob of {describe_shape(self._shape)}")
        return index % len(self._shape)

    def arranged(self, first: int = 0, end: int = 0) -> Arrangement:
        """This blob with axes `first` up to `end` last in memory; by default, in Caffe's order."""
        layout = Layout.moving(self._shape, first, end)
        if layout not in self._arrangements:
            self._arrangements[layout] = Arrangement(self.device, layout)
        return self._arrangements[layout].of(self.data_storage, self.diff_storage)

    def as_stored(self) -> Arrangement:
        return self.arranged(1, 2) if self.is_channels_last else self.arranged()

    def share_data(self, owner: Blob) -> None:
        """Use the memory of a blob of the same size, until either is reshaped."""
        if self.data_storage is not owner.data_storage:
            self._use_data(owner.data_storage)
            self.data_storage.borrowers.add(self)

    def unshare_data(self) -> None:
        self._use_data(self.data_storage.empty_like())

    def become_alias(self, owner: Blob) -> None:
        """Take another blob's shape and data, and keep a diff of one's own."""
        self.reshape_like(owner)
        self.share_data(owner)

    def share_diff(self, owner: Blob) -> None:
        if self.diff_storage is not owner.diff_storage:
            self.diff_storage = owner.diff_storage
            self._revision.number += 1

    def adds_to_diff(self) -> bool:
        """Ask once for each gradient of a parameter: whether to add it to the diff or to overwrite that."""
        adds, self.diff_storage.is_unset = not self.diff_storage.is_unset, False
        return adds

    def _use_data(self, storage: Storage) -> None:
        self.data_storage.borrowers.discard(self)
        self.data_storage = storage
        self._revision.number += 1


class Arrangement:
    """A blob in the order that a layer needs. Where it already lies so, this costs nothing."""

    def __init__(self, device: Device, layout: Layout) -> None:
        self._device, self._layout = device, layout
        self._copies: dict[str, Buffer] = {}

    def of(self, data: Storage, diff: Storage) -> Arrangement:
        self._storages = {"data": data, "diff": diff}
        return self

    def data(self) -> Buffer:
        return self._read("data")

    def diff(self) -> Buffer:
        return self._read("diff")

    def last_data(self) -> Buffer:
        """The data as the forward pass read or wrote it, without arranging it again."""
        return self._buffer("data")

    def last_diff(self) -> Buffer:
        return self._buffer("diff")

    @contextmanager
    def writing(self, which: str) -> Iterator[Buffer]:
        """A buffer to fill with the "data" or the "diff"."""
        storage, buffer = self._storages[which], self._buffer(which)
        yield buffer
        if storage.layout != self._layout:
            rearrange(self._device, buffer, self._layout, storage.buffer, storage.layout)

    def _read(self, which: str) -> Buffer:
        storage, buffer = self._storages[which], self._buffer(which)
        if storage.layout != self._layout:
            rearrange(self._device, storage.buffer, storage.layout, buffer, self._layout)
        return buffer

    def _buffer(self, which: str) -> Buffer:
        storage = self._storages[which]
        if storage.layout == self._layout:
            return storage.buffer
        if which not in self._copies:
            self._copies[which] = self._device.allocate(self._layout.size, storage.dtype)
        return self._copies[which]


@contextmanager
def writing_diff(arrangement: Arrangement, wanted: bool) -> Iterator[Buffer | None]:
    """A buffer for a bottom's diff, or None where that is not wanted."""
    if wanted:
        with arrangement.writing("diff") as buffer:
            yield buffer
    else:
        yield None


def mirrored_storages(blobs: Sequence[Blob]) -> list[Storage]:
    return [
        storage
        for blob in blobs
        for storage in (blob.data_storage, blob.diff_storage)
        if storage.mirror is not None
    ]

"""Letting the data and diffs that nobody will read again lend their memory to later ones."""

from collections import deque
from collections.abc import Collection, Iterable, Sequence
from itertools import compress

from dcaffe.core.blob import Blob
from dcaffe.core.storage import Storage
from dcaffe.devices.base import Device
from dcaffe.devices.buffer import UINT8, Buffer
from dcaffe.net.steps import Step

_CACHED_BYTES = 4 << 20


def _may_share(first: int, second: int) -> bool:
    """Threads divide a blob by its size. One that stays in their caches is slow to divide differently."""
    return min(first, second) > _CACHED_BYTES or 8 * abs(first - second) <= first


class MemoryPlan:
    """Which of a few blocks each short-lived storage of a whole pass uses. Planning allocates nothing."""

    def __init__(self, steps: Sequence[Step], visible: Collection[Blob], steps_in_flight: int) -> None:
        self.block_sizes: list[int] = []
        self.blocks: dict[Storage, int] = {}
        self._living: set[Storage] = set()
        self._free: list[int] = []
        self._draining: deque[list[int]] = deque([] for _ in range(steps_in_flight))
        kept = {*visible, *(blob for step in steps for blob in compress(step.top, step.loss_weights))}
        self._plan_data(steps, {blob.data_storage for blob in kept})
        self._plan_diffs(steps, {blob.diff_storage for blob in kept})

    def apply(self, device: Device) -> None:
        blocks: list[Buffer] = [device.allocate(size, UINT8) for size in self.block_sizes]
        for storage, block in self.blocks.items():
            storage.move_to(blocks[block].view(storage.dtype))

    def _plan_data(self, steps: Sequence[Step], private: set[Storage]) -> None:
        """Data that backward does not need lives from its writer to its last reader."""
        last_use = {blob.data_storage: step for step in steps for blob in (*step.bottom, *step.top)}
        for step in steps:
            private.update(blob.data_storage for blob in step.bottom if step.reads_bottom)
            private.update(blob.data_storage for blob in step.top if step.reads_top or not step.bottom)
        for step in steps:
            self._begin(blob.data_storage for blob in step.top if blob.data_storage not in private)
            storages = (blob.data_storage for blob in (*step.bottom, *step.top))
            self._end(storage for storage in storages if last_use[storage] is step)

    def _plan_diffs(self, steps: Sequence[Step], private: set[Storage]) -> None:
        """A diff lives from the step that writes it, its blob's reader, to the step that made the blob."""
        for step in (step for step in reversed(steps) if step.needs_backward):
            # A step that works in place may pass on a diff of zeros that no reader wrote. That must stay so.
            private.update(blob.diff_storage for blob in step.top if blob.diff_storage not in self._living)
            written = compress(step.bottom, step.propagate_down)
            self._begin(blob.diff_storage for blob in written if blob.diff_storage not in private)
            passed_on = {blob.diff_storage for blob in step.bottom}
            self._end(blob.diff_storage for blob in step.top if blob.diff_storage not in passed_on)

    def _begin(self, storages: Iterable[Storage]) -> None:
        for storage in storages:
            if storage not in self._living:
                self._living.add(storage)
                self.blocks[storage] = self._take(storage.nbytes)

    def _end(self, storages: Iterable[Storage]) -> None:
        """Close a step. Its blocks come free once it can no longer overlap with their next user."""
        ended = [storage for storage in dict.fromkeys(storages) if storage in self._living]
        self._living.difference_update(ended)
        self._draining.append([self.blocks[storage] for storage in ended])
        self._free += self._draining.popleft()

    def _take(self, nbytes: int) -> int:
        """The smallest free block that fits, or else the largest, grown. Of equals the latest, in cache."""
        sizes = self.block_sizes
        usable = [free for free in self._free if _may_share(sizes[free], nbytes)]
        if not usable:
            sizes.append(nbytes)
            return len(sizes) - 1
        block = min(reversed(usable), key=lambda free: (sizes[free] < nbytes, abs(sizes[free] - nbytes)))
        self._free.remove(block)
        sizes[block] = max(sizes[block], nbytes)
        return block

"""The stream of batches that a source layer consumes."""

import weakref
from collections import deque
from typing import Generic

from dcaffe.core import timeline
from dcaffe.data.batches import AnyBatch
from dcaffe.data.prefetch import Loaded, Loader, Prefetcher
from dcaffe.data.sampling import Position
from dcaffe.data.staging import Allocator, Block
from dcaffe.data.workers import Workers
from dcaffe.errors import CaffeError

_LENT_BATCHES = 2  # A device may still be copying these.
_GROUP_BYTES = 2 << 20  # Small batches are loaded together, up to this much.
_MAX_GROUP = 32
_PATIENCE_SECONDS = 2.0  # Neither the garbage collector nor an exit may hang on a stalled disk.


class BatchReader(Generic[AnyBatch]):
    """One rank's batches from a loader, prefetched into staging memory. For one thread at a time.

    `allocate(nbytes)` gives that memory, and is called only inside `peek` and `take`.
    """

    def __init__(self, loader: Loader[AnyBatch], allocate: Allocator) -> None:
        self._loader, self._allocate = loader, allocate
        self._origin = Position()
        self._taken = 0  # Batches since `_origin`.
        self._next: Loaded[AnyBatch] | None = None
        self._blocks: list[Block] = []
        self._lent: deque[Block] = deque()
        self._prefetcher: Prefetcher[AnyBatch] | None = None

    def peek(self) -> AnyBatch:
        """Return the batch that `take` will return next. This starts no prefetching."""
        if self._next is None:
            with timeline.timed(timeline.DATA):
                self._next = self._receive(self._prefetcher) if self._prefetcher else self._load_now()
        batch, block = self._next
        if block.overflowed:
            batch = block.grow_to_hold(batch, self._allocate)
            self._next = batch, block
        return batch

    def take(self) -> AnyBatch:
        """Consume the next batch. Its memory stays untouched until the second `take` after this one."""
        batch = self.peek()
        prefetcher = self._prefetcher or self._start()
        assert self._next is not None
        self._lent.append(self._next[1])
        self._next = None
        self._taken += 1
        if len(self._lent) > _LENT_BATCHES:
            prefetcher.give(self._lent.popleft())
        return batch

    def seek(self, samples: int, rank: int, size: int, seed: int) -> None:
        """Go on as rank `rank` of `size`, having consumed `samples` samples of the run with this seed."""
        if samples < 0 or not 0 <= rank < size:
            raise CaffeError(
                f"{self._loader.source}: cannot seek to sample {samples} of rank {rank} out of {size}"
            )
        self._stop()
        self._origin, self._taken, self._next = Position(samples, rank, size, seed), 0, None

    def _receive(self, prefetcher: Prefetcher[AnyBatch]) -> Loaded[AnyBatch]:
        if prefetcher.ready.empty() and not prefetcher.running:  # Threads do not survive a fork.
            self._stop()
            return self._load_now()
        loaded = prefetcher.ready.get()
        if isinstance(loaded, BaseException):
            self._stop()
            raise loaded
        return loaded

    def _load_now(self) -> Loaded[AnyBatch]:
        loader = self._loader
        position = self._origin.after(self._taken * loader.batch_size)
        loader.check(position)
        (block,) = self._idle_blocks(1)
        with Workers() as workers:
            (batch,) = loader.load_group(position, [block], workers)
        return batch, block

    def _start(self) -> Prefetcher[AnyBatch]:
        """Prefetch what follows the batch in `_next`."""
        assert self._next is not None
        loader = self._loader
        group = min(max(_GROUP_BYTES // max(len(self._next[0].memory), 1), 1), _MAX_GROUP)
        prefetcher = Prefetcher(loader, self._origin.after((self._taken + 1) * loader.batch_size), group)
        self._finalizer = weakref.finalize(self, prefetcher.stop, _PATIENCE_SECONDS)
        self._prefetcher = prefetcher
        # One group is loaded while another is consumed.
        for block in self._idle_blocks(2 * group + max(_LENT_BATCHES - len(self._lent) - 1, 0)):
            prefetcher.give(block)
        return prefetcher

    def _stop(self) -> None:
        if self._prefetcher is not None:
            self._prefetcher.stop()
            self._finalizer.detach()
            self._prefetcher = None

    def _idle_blocks(self, count: int) -> list[Block]:
        """Return blocks that hold no live batch, old ones first. The prefetcher must have none."""
        busy = {*self._lent, self._next[1]} if self._next else set(self._lent)
        self._blocks += [Block() for _ in range(count + len(busy) - len(self._blocks))]
        return [block for block in self._blocks if block not in busy][:count]

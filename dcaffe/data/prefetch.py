"""Loaders, and the thread that runs one ahead of the training step."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from queue import SimpleQueue
from typing import Generic

from dcaffe.data.batches import BATCH_ALIGNMENT, MAX_BATCH_BYTES, AnyBatch
from dcaffe.data.sampling import Position
from dcaffe.data.staging import Block
from dcaffe.data.workers import Workers
from dcaffe.errors import CaffeError

Loaded = tuple[AnyBatch, Block]


class Loader(ABC, Generic[AnyBatch]):
    """Loads the batch at any position of a source. What it gives never depends on what it gave before."""

    def __init__(self, source: str, batch_size: int) -> None:
        if batch_size < 1:
            raise CaffeError(f"{source}: batch_size must be at least 1, not {batch_size}")
        self.source, self.batch_size = source, batch_size

    @abstractmethod
    def __len__(self) -> int:
        """The samples in an epoch."""

    @abstractmethod
    def check(self, position: Position) -> None:
        """Judge a batch's size by its first sample, which refuses an absurd batch_size before any work."""

    @abstractmethod
    def load(self, position: Position, block: Block, workers: Workers) -> AnyBatch: ...

    def load_group(self, position: Position, blocks: Sequence[Block], workers: Workers) -> Iterator[AnyBatch]:
        """Yield a batch in each block."""
        for number, block in enumerate(blocks):
            yield self.load(position.after(number * self.batch_size), block, workers)

    def _batch_bytes(self, nbytes: int) -> int:
        if nbytes > MAX_BATCH_BYTES:
            raise CaffeError(
                f"{self.source}: a batch of {self.batch_size} records takes {nbytes} bytes, and the "
                f"limit is {MAX_BATCH_BYTES}. Lower batch_size, and raise iter_size to make up for it"
            )
        return nbytes + -nbytes % BATCH_ALIGNMENT


class Prefetcher(Generic[AnyBatch]):
    """Fills the blocks that it is given with consecutive batches, and sleeps when it has none.

    It is woken only for `group` blocks at a time, since a wake-up costs more than a small batch.
    """

    def __init__(self, loader: Loader[AnyBatch], position: Position, group: int) -> None:
        # An error is the last entry.
        self.ready: SimpleQueue[Loaded[AnyBatch] | BaseException] = SimpleQueue()
        self._group = group
        self._spare: list[Block] = []
        self._orders: SimpleQueue[list[Block]] = SimpleQueue()
        self._stopping = False
        self._thread = threading.Thread(
            target=self._run, args=(loader, position), name="dcaffe-prefetch", daemon=True
        )
        self._thread.start()

    @property
    def running(self) -> bool:
        """False after an error or `stop`, and in a forked child."""
        return self._thread.is_alive()

    def give(self, block: Block) -> None:
        self._spare.append(block)
        if len(self._spare) == self._group:
            self._orders.put(self._spare)
            self._spare = []

    def stop(self, timeout: float | None = None) -> None:
        """End the thread. Unless the wait times out, no block is written afterwards."""
        self._stopping = True
        self._orders.put([])
        if self._thread is not threading.current_thread():  # The garbage collector runs on any thread.
            self._thread.join(timeout)

    def _run(self, loader: Loader[AnyBatch], position: Position) -> None:
        try:
            with Workers() as workers:
                while (blocks := self._orders.get()) and not self._stopping:
                    for loaded in zip(loader.load_group(position, blocks, workers), blocks, strict=True):
                        self.ready.put(loaded)
                        if self._stopping:
                            return
                    position = position.after(len(blocks) * loader.batch_size)
        except BaseException as error:
            self.ready.put(error)

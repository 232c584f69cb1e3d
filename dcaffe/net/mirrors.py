"""Keeping the arrays that a script holds in step with the device."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from dcaffe.core.blob import Blob, mirrored_storages
from dcaffe.core.storage import Storage


class Mirrors:
    """`lent` are the blobs whose arrays a script can hold."""

    def __init__(self, lent: Sequence[Blob]) -> None:
        self._lent = lent
        self._taken: list[Storage] | None = None

    @contextmanager
    def synchronized(self) -> Iterator[None]:
        """Around device work: take in what a script wrote to its arrays, and afterwards update those.

        Where uses nest, only the outermost acts, and the arrays lag behind until it ends.
        """
        if self._taken is not None:
            yield
            return
        self._take_over()
        try:
            yield
        finally:
            self._hand_back()

    @contextmanager
    def released(self) -> Iterator[None]:
        """Around a script's callback, in the midst of `synchronized`."""
        self._hand_back()
        try:
            yield
        finally:
            self._take_over()

    def _take_over(self) -> None:
        self._taken = [storage for storage in mirrored_storages(self._lent) if storage.take_over()]

    def _hand_back(self) -> None:
        taken, self._taken = self._taken or [], None
        for storage in mirrored_storages(self._lent):
            storage.catch_up()
        for storage in taken:
            storage.hand_back()

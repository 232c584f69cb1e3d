"""Whole-file reads and all-or-nothing writes, whose failures name the file."""

import glob
import os
import stat
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import reduce
from pathlib import Path
from typing import TypeAlias

from dcaffe.errors import CaffeError

FilePath: TypeAlias = str | os.PathLike[str]

_NAME_IN_TEMPORARY = 48
_ABANDONED_SECONDS = 600
_CHECKSUM_BYTES = 1 << 22


class errors_in:
    """Put `place` in front of the message of a CaffeError raised inside."""

    def __init__(self, place: FilePath) -> None:
        self._place = place

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, CaffeError):
            error.args = (f"{os.fspath(self._place)}: {error}",)


def read_bytes(path: FilePath, at_most: int = -1) -> bytes:
    """Return the file's content."""
    file = Path(path)
    try:
        with file.open("rb") as stream:
            status = os.fstat(stream.fileno())
            if stat.S_ISCHR(status.st_mode) or stat.S_ISBLK(status.st_mode):  # /dev/zero has no end
                raise CaffeError(f"{file}: this is a device, not a file")
            return stream.read(-1 if 0 < status.st_size < at_most else at_most)  # It reserves that much.
    except ValueError:
        raise CaffeError(f"{os.fspath(path)!r} is not a possible name for a file") from None
    except FileNotFoundError:
        searched = "" if file.is_absolute() else f" (relative paths start from {Path.cwd()})"
        raise CaffeError(f"{file}: no such file{searched}") from None
    except IsADirectoryError:
        raise CaffeError(f"{file}: this is a folder, not a file") from None
    except OSError as error:
        raise CaffeError(f"{file}: cannot be read: {error.strerror or error}") from None


def make_folder(folder: Path, failure: str) -> None:
    """With its parents, unless it is there. `failure` goes before the cause in the message."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise CaffeError(f"{folder}: {failure}: {error.strerror}") from None


def write_chunks(path: FilePath, chunks: Iterable[bytes | memoryview]) -> None:
    """Write the chunks one after another, atomically."""
    write_together({path: chunks})


def write_together(
    contents: Mapping[FilePath, Iterable[bytes | memoryview]], make_room: Callable[[], None] = lambda: None
) -> None:
    """Only when all the files are whole and on disk, call `make_room` and give them their names, in order."""
    with ExitStack() as stack:
        for path in reversed(list(contents)):
            temporary = stack.enter_context(atomic_write(path))
            with temporary.open("wb") as file:
                file.writelines(contents[path])
                file.flush()
                os.fsync(file.fileno())
        make_room()


@contextmanager
def atomic_write(path: FilePath) -> Iterator[Path]:
    """Yield a temporary file to fill, which takes the name `path` once it is whole and on disk."""
    final = Path(path)
    # Hidden, and with its own suffix, so that no search for snapshots finds what a kill -9 leaves.
    # Not from tempfile, whose files only their owner may read.
    temporary = final.parent / f".{final.name[:_NAME_IN_TEMPORARY]}.{os.urandom(6).hex()}.tmp"
    try:
        temporary.touch(exist_ok=False)
        yield temporary
        _sync(temporary)
        temporary.replace(final)
    except OSError as error:
        raise CaffeError(f"{final}: cannot be written: {error.strerror or error}") from None
    finally:
        with suppress(OSError):
            temporary.unlink()
    with suppress(OSError):  # Some network file systems cannot sync a folder.
        _sync(final.parent)


def remove_abandoned_writes(prefix: Path) -> None:
    """Delete what killed processes left of the files whose paths begin so."""
    for temporary in prefix.parent.glob(f".{glob.escape(prefix.name[:_NAME_IN_TEMPORARY])}*.tmp"):
        with suppress(OSError):
            if time.time() - temporary.stat().st_mtime > _ABANDONED_SECONDS:
                temporary.unlink()


def checksum(chunks: Iterable[bytes | memoryview]) -> int:
    return reduce(lambda total, chunk: zlib.crc32(chunk, total), chunks, 0)


def file_checksum(path: FilePath) -> int:
    try:
        with Path(path).open("rb") as file:
            return checksum(iter(lambda: file.read(_CHECKSUM_BYTES), b""))
    except OSError as error:
        raise CaffeError(f"{path}: cannot be read: {error.strerror or error}") from None


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)

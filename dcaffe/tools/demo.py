"""Writes a small training job that needs no download: two LMDBs, a net and a solver."""

import os
import re
from pathlib import Path
from string import Template

from google.protobuf.text_encoding import CEscape

from dcaffe.data.database import open_database, write_lmdb
from dcaffe.errors import CaffeError
from dcaffe.formats.files import make_folder, read_bytes, write_chunks
from dcaffe.tools.mnist import read_mnist, to_records

_SHIPPED = Path(__file__).with_name("demo_data")
_QUOTED_PATH = re.compile(rb'^( *(?:source|net|snapshot_prefix): )"(?:[^"\\\n]|\\.)*"', re.MULTILINE)


def write_demo(folder: Path) -> Path:
    """Write the job into `folder` and return the solver's path.

    The demo knows its earlier files by their content. Anything else under one of its names, an edited
    prototxt included, is the user's: then nothing is written.
    """
    solver, net = folder / "solver.prototxt", folder / "train_test.prototxt"
    databases = {folder / f"{part}_lmdb": _shipped_records(part) for part in ("train", "test")}
    train_database, test_database = databases
    texts = {
        net: _fill_in(net.name, train_database=train_database, test_database=test_database),
        solver: _fill_in(solver.name, net=net, snapshot_prefix=folder / "fashion_lenet"),
    }

    make_folder(folder, "cannot be made a folder")
    missing = [path for path in databases if not os.path.lexists(path)]
    foreign = [path for path in databases if path not in missing and not _holds(path, databases[path])]
    foreign += [path for path in texts if os.path.lexists(path) and not _reads_like(path, texts[path])]
    if foreign:
        raise CaffeError(
            f"{foreign[0]}: exists, and is not as the demo wrote it. Move it away, or choose another folder"
        )

    for path in missing:
        write_lmdb(path, databases[path])
    for path, text in texts.items():
        write_chunks(path, [text])
    return solver


def _shipped_records(part: str) -> list[bytes]:
    images, labels = _SHIPPED / f"{part}-images-idx3-ubyte.gz", _SHIPPED / f"{part}-labels-idx1-ubyte.gz"
    return list(to_records(*read_mnist(images, labels)))


def _fill_in(template: str, **paths: Path) -> bytes:
    escaped = {name: _escape(path.absolute()) for name, path in paths.items()}
    return Template(read_bytes(_SHIPPED / template).decode()).substitute(escaped).encode()


def _escape(path: Path) -> str:
    try:
        return CEscape(str(path).encode(), as_utf8=False)
    except UnicodeEncodeError:
        raise CaffeError(f"{str(path.parent)!a}: a prototxt cannot name a folder that is not UTF-8") from None


def _holds(path: Path, expected: list[bytes]) -> bool:
    try:
        database = open_database(path)
        if len(database) != len(expected):
            return False
        records = database.read(0, len(expected))
    except CaffeError:
        return False
    return all(records[index] == record for index, record in enumerate(expected))


def _reads_like(path: Path, expected: bytes) -> bool:
    """Compare all but the folders in the file's paths, which go stale when the demo is moved."""
    return path.is_file() and _without_folders(read_bytes(path)) == _without_folders(expected)


def _without_folders(text: bytes) -> bytes:
    return _QUOTED_PATH.sub(lambda field: field[1] + field[0].rpartition(b"/")[2], text)

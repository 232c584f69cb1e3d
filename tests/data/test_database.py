import os
import random
import shutil
from pathlib import Path

import lmdb
import numpy as np
import pytest

from dcaffe.data.database import open_database, write_lmdb
from dcaffe.errors import CaffeError
from tests.stored import read_all


@pytest.mark.parametrize("options", [{}, {"lib_version": 1}], ids=["lmdb 0.9", "lmdb 1.0"])
def test_reads_what_lmdb_reads_after_random_edits(tmp_path, options):
    rng = random.Random(0)
    try:
        environment = lmdb.open(str(tmp_path), map_size=1 << 28, sync=False, **options)
    except (TypeError, lmdb.Error):
        pytest.skip("this lmdb package cannot write that format")
    with environment:
        keys = [rng.randbytes(rng.randint(4, 300)) for _ in range(3000)]
        for _ in range(3):
            with environment.begin(write=True) as transaction:
                for key in rng.sample(keys, 2000):
                    transaction.put(key, rng.randbytes(rng.choice([0, 1, 30, 801, 2030, 9000])))
                for key in rng.sample(keys, 700):
                    transaction.delete(key)
            with environment.begin() as transaction:
                assert read_all(tmp_path) == [value for _, value in transaction.cursor()]
        assert environment.stat()["depth"] >= 3


@pytest.mark.parametrize(("first", "step"), [(0, 1), (4990, 3), (10**12 + 7, 8), (2, 5001)])
def test_reads_from_any_index_and_wraps_round(make_lmdb, first, step):
    database = open_database(make_lmdb(b"%050d" % index for index in range(5000)))
    records = database.fetch(first + step * np.arange(40))
    expected = [(first + k * step) % 5000 for k in range(40)]
    assert [int(records[k]) for k in range(40)] == records.indices.tolist() == expected


def test_reading_writes_nothing(make_lmdb):
    path = make_lmdb([b"a"])
    before = path.stat().st_mtime_ns, (path / "data.mdb").stat().st_mtime_ns
    path.chmod(0o555)
    assert read_all(path) == [b"a"]
    assert [entry.name for entry in path.iterdir()] == ["data.mdb"]
    assert (path.stat().st_mtime_ns, (path / "data.mdb").stat().st_mtime_ns) == before


def test_a_rebuilt_database_is_read_afresh_beside_the_old_one(make_lmdb):
    path = make_lmdb([b"old"])
    old, twin = open_database(path), open_database(path)
    shutil.rmtree(path)
    write_lmdb(path, [b"new", b"newer"])
    assert read_all(path) == [b"new", b"newer"]
    assert old.read(0, 1)[0] == twin.read(0, 1)[0] == b"old"


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs /proc")
def test_dropping_the_reader_releases_the_file(make_lmdb, make_reader):
    path = make_lmdb([b"\x08\x01\x10\x01\x18\x01\x22\x01x"])
    reader = make_reader(path, 2)
    batch = reader.take()
    assert str(path) in Path("/proc/self/maps").read_text()
    del reader
    assert str(path) not in Path("/proc/self/maps").read_text()
    assert batch.memory[64] == ord("x")


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({}, "the folder is empty"),
        ({"cat.jpg": b""}, "has no data.mdb"),
        ({"CURRENT": b"MANIFEST-000002\n"}, "cannot read MANIFEST-000002"),
        ({"data.mdb": b""}, "data.mdb is empty"),
        ({"data.mdb": b"text"}, "not an LMDB"),
        ({"data.mdb": b"text" * 5000}, "not an LMDB"),
    ],
)
def test_other_folders_are_refused(tmp_path, files, cause):
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    with pytest.raises(CaffeError, match=cause) as error:
        open_database(tmp_path)
    assert str(tmp_path) in str(error.value)


def test_paths_without_records_are_refused(tmp_path, make_lmdb):
    empty = make_lmdb([])
    for path, cause in [
        (tmp_path / "absent", "absent: no such database"),
        (empty, "holds no records"),
        (empty / "data.mdb", "is a folder that holds data.mdb"),
        ("", "`source` is empty"),
    ]:
        with pytest.raises(CaffeError, match=cause):
            open_database(path)


def test_named_tables_are_refused(tmp_path):
    with lmdb.open(str(tmp_path), max_dbs=1) as environment:
        environment.open_db(b"images")
    with pytest.raises(CaffeError, match="not a Caffe database"):
        read_all(tmp_path)


@pytest.mark.parametrize("record_size", [100, 20_000])
@pytest.mark.parametrize("kept", [0.002, 0.5, 0.999])
def test_a_truncated_file_is_refused_on_opening(make_lmdb, record_size, kept):
    file = make_lmdb([bytes(record_size)] * 2000) / "data.mdb"
    os.truncate(file, min(int(file.stat().st_size * kept), file.stat().st_size - 4096))
    with pytest.raises(CaffeError, match="truncated"):
        open_database(file.parent)


def test_damaged_pages_give_errors_or_records_inside_the_file(make_lmdb):
    file = make_lmdb(bytes(size) for size in [300, 5000, 40] * 30) / "data.mdb"
    whole = file.read_bytes()
    structure = [at for at, byte in enumerate(whole) if byte and not 48 <= byte < 58]
    rng = random.Random(0)
    refused = 0
    for _ in range(600):
        damaged = bytearray(whole)
        for at in rng.sample(structure, 3):
            damaged[min(at + rng.randrange(8), len(whole) - 1)] = rng.choice([0, 0xFF, rng.randrange(256)])
        file.write_bytes(damaged)
        try:
            records = open_database(file.parent).read(0, 90)
        except CaffeError:
            refused += 1
        else:
            assert records.starts.min() >= 0 and (records.starts + records.lengths).max() <= len(whole)
    assert 0 < refused < 600


def test_writing_numbers_the_keys_and_grows_the_map(tmp_path):
    path = tmp_path / "new" / "db"
    write_lmdb(path, (bytes([index]) * (1 << 20) for index in range(40)))
    with lmdb.open(str(path), readonly=True) as environment, environment.begin() as transaction:
        assert [(key, value[-1]) for key, value in transaction.cursor()] == [
            (b"%08d" % i, i) for i in range(40)
        ]


def test_writing_refuses_an_existing_path(make_lmdb):
    path = make_lmdb([b"precious"])
    with pytest.raises(CaffeError, match="already exists"):
        write_lmdb(path, [b"other"])
    with pytest.raises(CaffeError, match="cannot write"):
        write_lmdb(path / "data.mdb" / "db", [b"other"])
    assert read_all(path) == [b"precious"]


def test_a_failed_write_leaves_nothing(tmp_path):
    def records():
        yield bytes(17 << 20)
        raise CaffeError("broken image")

    with pytest.raises(CaffeError, match="broken image"):
        write_lmdb(tmp_path / "db", records())
    assert not list(tmp_path.iterdir())


def test_a_database_that_the_script_has_open_is_read(make_lmdb):
    path = make_lmdb([b"a", b"b"])
    with lmdb.open(str(path)) as environment, environment.begin() as transaction:
        assert read_all(path) == [b"a", b"b"]
        assert transaction.get(b"00000001") == b"b"


def test_a_copy_with_a_hole_in_it_is_an_error(make_lmdb):
    file = make_lmdb([b"x" * 800] * 400) / "data.mdb"
    with file.open("r+b") as stream:
        stream.seek(file.stat().st_size // 2)
        stream.write(bytes(1 << 16))
    with pytest.raises(CaffeError, match="damaged"):
        read_all(file.parent)

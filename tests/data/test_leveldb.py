"""LevelDB's files, held to the library itself where its binding is installed."""

import random
import shutil
import subprocess
import sys

import numpy as np
import pytest

from dcaffe.data.database import open_database, write_database
from dcaffe.errors import CaffeError
from tests.stored import read_all


@pytest.fixture
def plyvel():
    return pytest.importorskip("plyvel")


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.mark.parametrize("buffer_size", [1 << 16, 1 << 28], ids=["levels of tables", "log only"])
def test_the_newest_write_of_each_key_is_read_while_the_library_holds_the_lock(tmp_path, plyvel, buffer_size):
    rng, expected = random.Random(0), {}
    with plyvel.DB(str(tmp_path), create_if_missing=True, write_buffer_size=buffer_size) as library:
        for step in range(3000):
            key = b"%d" % rng.randrange(900)
            if rng.random() < 0.2:
                library.delete(key)
                expected.pop(key, None)
            else:
                expected[key] = rng.randbytes(rng.randrange(300 if step % 200 else 50_000)) * 2
                library.put(key, expected[key])
            if step == 1500 and buffer_size == 1 << 16:
                library.compact_range()
    before = contents(tmp_path)
    assert any(name.endswith(".ldb") for name in before) == (buffer_size == 1 << 16)
    assert read_all(tmp_path) == [expected[key] for key in sorted(expected)]
    assert contents(tmp_path) == before
    with plyvel.DB(str(tmp_path), write_buffer_size=1 << 28):
        assert open_database(tmp_path).read(0, 1)[0] == expected[min(expected)]


@pytest.mark.parametrize("slack", range(-12, 28, 2))
def test_values_are_found_wherever_the_log_pages_end(tmp_path, plyvel, slack):
    values = [random.Random(size).randbytes(size) for size in (32768 - 32 - slack, 5, 0, 70_000)]
    with plyvel.DB(str(tmp_path), create_if_missing=True) as library:
        for key, value in enumerate(values):
            library.put(b"%d" % key, value)
    assert read_all(tmp_path) == values


def test_the_library_reads_and_extends_what_is_written(tmp_path, plyvel):
    values = [bytes([index % 256]) * (index % 7 * 3000) for index in range(2000)]
    write_database(tmp_path / "db", values, "leveldb")
    assert len(list((tmp_path / "db").glob("*.ldb"))) > 1
    with plyvel.DB(str(tmp_path / "db"), paranoid_checks=True) as library:
        assert list(library.iterator(verify_checksums=True)) == [
            (b"%08d" % i, v) for i, v in enumerate(values)
        ]
        assert library.get(b"00001234") == values[1234]
        library.put(b"00000000", b"newer")
    assert read_all(tmp_path / "db") == [b"newer", *values[1:]]


def test_reading_wraps_round_and_starts_before_the_end_is_known(tmp_path):
    write_database(tmp_path / "db", (b"%01000d" % index for index in range(100)), "leveldb")
    records = open_database(tmp_path / "db").fetch(90 + 7 * np.arange(4))
    assert [int(records[k]) for k in range(4)] == records.indices.tolist() == [90, 97, 4, 11]

    table = tmp_path / "db" / "000002.ldb"
    table.write_bytes(table.read_bytes().replace(b"0" * 998 + b"80", b"0" * 998 + b"81"))
    database = open_database(tmp_path / "db")
    for _ in range(2):
        assert int(database.read(3, 1)[0]) == 3
        with pytest.raises(CaffeError, match=r"000002\.ldb is damaged"):
            len(database)


def test_damage_is_an_error_and_never_other_records(tmp_path):
    values, rng = [b"%050d" % index for index in range(30)], random.Random(0)
    write_database(tmp_path / "db", values, "leveldb")
    refused = 0
    for name, whole in contents(tmp_path / "db").items():
        for _ in range(60):
            at = rng.randrange(len(whole))
            (tmp_path / "db" / name).write_bytes(whole[:at] + rng.choice([b"", b"\xee" + whole[at + 1 :]]))
            try:
                assert read_all(tmp_path / "db") == values
            except CaffeError as error:
                assert str(error).startswith(str(tmp_path / "db"))
                refused += 1
        (tmp_path / "db" / name).write_bytes(whole)
    assert refused > 150
    shutil.move(tmp_path / "db" / "000002.ldb", tmp_path)
    with pytest.raises(CaffeError, match=r"000002\.ldb is missing"):
        open_database(tmp_path / "db")


def test_an_unfinished_last_write_is_left_out_with_a_warning(tmp_path, plyvel, caplog):
    with plyvel.DB(str(tmp_path), create_if_missing=True) as library:
        library.put(b"a", b"whole")
        library.put(b"b", b"cut short")
    (log,) = tmp_path.glob("*.log")
    log.write_bytes(log.read_bytes()[:-3])
    assert read_all(tmp_path) == [b"whole"]
    assert "may be incomplete" in caplog.text


def test_a_missing_extra_gives_the_install_command(tmp_path):
    write_database(tmp_path / "db", [b"x"], "leveldb")
    script = "import sys; sys.modules['cramjam'] = None; from dcaffe_launch.cli import main; main()"
    command = [sys.executable, "-c", script, "compute_image_mean", tmp_path / "db"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1
    assert 'pip install ".[leveldb]"' in line

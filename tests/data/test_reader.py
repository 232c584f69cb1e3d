"""Order, augmentation, staging memory and the life of the prefetch thread."""

import subprocess
import sys
import threading

import numpy as np
import pytest

from dcaffe.data.batches import Placement
from dcaffe.errors import CaffeError
from dcaffe.proto.caffe_pb2 import Datum

AUGMENTED = {"crop_size": 4, "mirror": True}


def numbered(count, height=7, width=9):
    return [
        Datum(channels=1, height=height, width=width, data=bytes([i % 256]) * (height * width), label=i)
        for i in range(count)
    ]


def labels(batch):
    return batch.placements[:, Placement.LABEL].tolist()


def samples(reader, batches):
    """Return the top, left, mirror and label of each sample of the next batches."""
    columns = [Placement.TOP, Placement.LEFT, Placement.MIRROR, Placement.LABEL]
    return np.concatenate([reader.take().placements[:, columns] for _ in range(batches)])


def test_peek_consumes_nothing_and_starts_no_thread(make_lmdb, make_reader):
    threads = set(threading.enumerate())
    reader = make_reader(make_lmdb(numbered(5)), 2)
    assert labels(reader.peek()) == labels(reader.peek()) == [0, 1]
    assert set(threading.enumerate()) <= threads
    for expected in [0, 1], [2, 3], [4, 0]:
        assert reader.peek() is (batch := reader.take())
        assert labels(batch) == expected


@pytest.mark.parametrize("size", [2, 3, 8])
def test_ranks_together_equal_one_rank_with_their_whole_batch(make_lmdb, make_reader, size):
    path = make_lmdb(numbered(101))
    alone = make_reader(path, 5 * size, **AUGMENTED)
    alone.seek(0, 0, 1, seed=7)
    expected = samples(alone, 80)
    assert expected[:, 3].tolist() == [i % 101 for i in range(400 * size)]
    for rank in range(size):
        reader = make_reader(path, 5, **AUGMENTED)
        reader.take()
        reader.seek(0, rank, size, seed=7)
        np.testing.assert_array_equal(samples(reader, 80), expected[rank::size])


def test_seeking_resumes_a_run_whatever_its_records_are_stored_as(make_lmdb, make_reader):
    unbroken = samples(make_reader(make_lmdb(numbered(11)), 3, **AUGMENTED), 100)
    floats = [Datum(channels=1, height=7, width=9, float_data=[0] * 63, label=i) for i in range(11)]
    resumed = make_reader(make_lmdb(floats), 4, **AUGMENTED)
    resumed.seek(100, 0, 1, 0)
    np.testing.assert_array_equal(samples(resumed, 50), unbroken[100:])


def test_training_crops_are_uniform_and_follow_the_seed(make_lmdb, make_reader):
    reader = make_reader(make_lmdb(numbered(1)), 480, **AUGMENTED)
    drawn = samples(reader, 100)
    choices, counts = np.unique(drawn[:, :3], axis=0, return_counts=True)
    assert choices.tolist() == [[top, left, m] for top in range(4) for left in range(6) for m in range(2)]
    assert counts.min() > 850 and counts.max() < 1150
    for seed in 1, -1, 2**63:
        reader.seek(0, 0, 1, seed)
        assert (samples(reader, 1) == drawn[:480]).all(axis=1).mean() < 0.1


def test_test_crops_are_centred_but_still_mirrored(make_lmdb, make_reader):
    path = make_lmdb(numbered(1))
    drawn = samples(make_reader(path, 50, training=False, **AUGMENTED), 2)
    assert np.unique(drawn[:, :3], axis=0).tolist() == [[1, 2, 0], [1, 2, 1]]
    assert not samples(make_reader(path, 50), 2).any()


@pytest.mark.parametrize("side", [8, 900], ids=["grouped", "singly"])
def test_a_batch_outlives_the_next_take_even_across_seeks(make_lmdb, make_reader, side):
    reader = make_reader(make_lmdb(numbered(13, side, side)), 2)
    previous = reader.take()
    for step in range(1, 150 if side == 8 else 30):
        kept = previous.memory.copy()
        if step % 70 in (5, 6, 20):
            reader.seek(step, 0, 1, 0)
        batch = reader.take()
        upcoming = reader.peek()
        assert not any(np.shares_memory(previous.memory, other.memory) for other in (batch, upcoming))
        assert np.array_equal(previous.memory, kept)
        previous = batch


def test_staging_blocks_are_reused_and_allocated_by_the_caller_only(make_lmdb, make_reader):
    blocks, threads = [], set()

    def allocate(nbytes):
        threads.add(threading.current_thread())
        blocks.append(np.empty(nbytes, np.uint8))
        return blocks[-1]

    reader = make_reader(make_lmdb(numbered(9)), 4, allocate=allocate)
    for step in range(1000):
        if step % 100 == 0:
            reader.seek(0, 0, 1, 0)
        assert reader.take().memory.ctypes.data in {block.ctypes.data for block in blocks}
    assert len(blocks) < 70
    assert threads == {threading.current_thread()}


def test_an_error_is_raised_by_the_take_of_its_batch(make_lmdb, make_reader):
    reader = make_reader(make_lmdb([*numbered(21), b"\xff"]), 2)
    assert [labels(reader.take()) for _ in range(10)] == [[i, i + 1] for i in range(0, 20, 2)]
    for _ in range(2):
        with pytest.raises(CaffeError, match="record 21 is not a Caffe Datum"):
            reader.take()
    reader.seek(4, 0, 1, 0)
    assert [labels(reader.take()) for _ in range(2)] == [[4, 5], [6, 7]]


def test_dropping_a_reader_ends_its_threads(make_lmdb, make_reader):
    path = make_lmdb(numbered(3, 1500, 1500))
    threads = set(threading.enumerate())
    reader = make_reader(path, 2)
    for _ in range(3):
        reader.take()
    assert set(threading.enumerate()) - threads
    del reader
    assert set(threading.enumerate()) <= threads


SCRIPT = """
import os, sys, threading, numpy as np
from dcaffe.data.database import open_database
from dcaffe.data.database_loader import DatabaseLoader
from dcaffe.data.reader import BatchReader
from dcaffe.data.sampling import Order
from dcaffe.data.transformation import Transformation
from dcaffe.proto.caffe_pb2 import TransformationParameter

transformation = Transformation(TransformationParameter(), True)
loader = DatabaseLoader(open_database(sys.argv[1]), 2, transformation, Order())
reader = BatchReader(loader, lambda n: np.empty(n, "u1"))
reader.take()

def train():
    print(*(reader.take().placements[0, 6] for _ in range(8)), flush=True)
"""


@pytest.mark.parametrize(
    "ending",
    [
        "train()",
        "threading.Thread(target=lambda: (threading.main_thread().join(), train())).start()",
        "os.wait() if os.fork() else train()",
    ],
    ids=["exit while prefetching", "after the main thread", "forked child"],
)
def test_a_process_reads_on_and_exits_cleanly(make_lmdb, ending):
    command = [sys.executable, "-Wignore", "-c", SCRIPT + ending, make_lmdb(numbered(3, 1500, 1500))]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stdout, result.stderr) == (0, "2 1 0 2 1 0 2 1\n", "")

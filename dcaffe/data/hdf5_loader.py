"""The HDF5Data layer's batches: rows that run on from one file to the next."""

import math
import os
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial

import numpy as np

from dcaffe.core.layer import require
from dcaffe.data.batches import Rows
from dcaffe.data.hdf5_files import RowFile
from dcaffe.data.images import describe
from dcaffe.data.prefetch import Loader
from dcaffe.data.records import Integers
from dcaffe.data.sampling import Position, permutation, runs
from dcaffe.data.staging import Block
from dcaffe.data.text import numbered_lines
from dcaffe.data.workers import Workers
from dcaffe.formats.files import errors_in
from dcaffe.formats.hdf5 import SIGNATURE
from dcaffe.proto.caffe_pb2 import HDF5DataParameter

_OPEN_FILES = 2


class Hdf5Loader(Loader[Rows]):
    """As in Caffe, `shuffle` draws an order of the files, and of the rows within each, for every epoch."""

    def __init__(self, param: HDF5DataParameter, names: Sequence[str], dtype: np.dtype) -> None:
        super().__init__(param.source, param.batch_size)
        self._shuffle, self._dtype = param.shuffle, dtype
        self._open = lru_cache(_OPEN_FILES)(partial(RowFile, names=names, shuffled=param.shuffle))
        self._permutation = lru_cache(2 * _OPEN_FILES)(permutation)
        self._paths: list[str] = []
        row_shapes: list[tuple[int, ...]] = []
        counts = []
        for line, path in _listed_files(param.source):
            with errors_in(f"{param.source}:{line}"):
                file = self._open(path)
                row_shapes = row_shapes or file.row_shapes
                for name, shape, first in zip(names, file.row_shapes, row_shapes, strict=True):
                    require(
                        math.prod(shape) == math.prod(first),
                        f'{path}: a row of "{name}" is {describe(shape) or 1}, '
                        f"but in the first file it is {describe(first) or 1}",
                    )
            self._paths.append(path)
            counts.append(file.row_count)
        require(sum(counts), f"{param.source}: lists no file that has any rows")
        self._counts = np.array(counts, np.int64)
        self._shapes = tuple((self.batch_size, *shape) for shape in row_shapes)

    def __len__(self) -> int:
        return int(self._counts.sum())

    def check(self, position: Position) -> None:
        self._batch_bytes(Rows.bytes_for(self._shapes, self._dtype))

    def load(self, position: Position, block: Block, workers: Workers) -> Rows:
        return next(self.load_group(position, [block], workers))

    def load_group(self, position: Position, blocks: Sequence[Block], workers: Workers) -> Iterator[Rows]:
        """A call into HDF5 costs more than a small batch, so each file is asked once for all the batches."""
        nbytes, count = Rows.bytes_for(self._shapes, self._dtype), len(blocks) * self.batch_size
        batches = [Rows(block.reserve(nbytes), self._shapes, self._dtype) for block in blocks]
        gathered = batches[0].arrays if len(batches) == 1 else self._room(count)
        self._gather(*self._locate(position, count), gathered)
        for number, batch in enumerate(batches):
            if len(batches) > 1:
                batch.fill(values[number * self.batch_size :][: self.batch_size] for values in gathered)
            yield batch

    def _room(self, rows: int) -> list[np.ndarray]:
        return [np.empty((rows, *shape[1:]), self._dtype) for shape in self._shapes]

    def _gather(self, files: Integers, rows: Integers, targets: Sequence[np.ndarray]) -> None:
        if (files == files[0]).all():
            self._open(self._paths[files[0]]).read(rows, targets)
            return
        for file in dict.fromkeys(files.tolist()):
            (samples,) = (files == file).nonzero()
            parts = self._room(len(samples))
            self._open(self._paths[file]).read(rows[samples], parts)
            for target, values in zip(targets, parts, strict=True):
                target[samples] = values

    def _locate(self, position: Position, count: int) -> tuple[Integers, Integers]:
        """Return the file and the row of each of the next samples."""
        epochs, offsets = np.divmod(position.indices(count), len(self))
        if not self._shuffle:
            return _split(offsets, self._counts)
        files, rows = np.empty_like(offsets), np.empty_like(offsets)
        for epoch, part in runs(epochs):
            order = self._permutation(len(self._counts), position.seed, epoch)
            turns, rows[part] = _split(offsets[part], self._counts[order])
            files[part] = order[turns]
            for file, in_file in runs(files[part]):
                row_order = self._permutation(int(self._counts[file]), position.seed, epoch, file + 1)
                rows[part][in_file] = row_order[rows[part][in_file]]
        return files, rows


def _split(offsets: Integers, counts: Integers) -> tuple[Integers, Integers]:
    """Find each offset among runs of these lengths: which run, and how far into it."""
    ends = counts.cumsum()
    turns = ends.searchsorted(offsets, "right")
    return turns, offsets - (ends - counts)[turns]


def _listed_files(source: str) -> Iterator[tuple[int, str]]:
    """Caffe also lets spaces separate the names."""
    if os.path.isfile(source):  # noqa: PTH113
        with open(source, "rb") as file:  # noqa: PTH123
            is_data = file.read(len(SIGNATURE)) == SIGNATURE
        require(
            not is_data, f"{source}: `source` should be a text file that lists HDF5 files, not one of them"
        )
    for number, line in numbered_lines(source):
        is_several = not os.path.lexists(line) and os.path.lexists(line.split()[0])
        for path in line.split() if is_several else [line]:
            yield number, path

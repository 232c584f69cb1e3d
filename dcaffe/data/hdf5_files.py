"""HDF5 files of rows, read and written a batch at a time. h5py is slow to import, so that waits."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dcaffe.core.layer import require
from dcaffe.data.records import Integers
from dcaffe.errors import CaffeError
from dcaffe.formats import hdf5, limits
from dcaffe.formats.files import errors_in, read_bytes

_SHUFFLE_CACHE_BYTES = 256 << 20  # A compressed dataset up to this size is unpacked only once an epoch.
_MAX_CACHE_BYTES = 1 << 30
_CHUNK_BYTES = 256 << 10


class RowFile:
    """The datasets `names` of a file, which all have the same number of rows."""

    def __init__(self, path: str, names: Sequence[str], shuffled: bool) -> None:
        if not os.path.isfile(path):  # noqa: PTH113  A name that is too long is not a file either.
            read_bytes(path)  # Raises what is wrong.
        self._path = path
        with _reporting(path, "read as HDF5"):
            file = _open(path, "r")
            self._datasets = [_open_dataset(file, name, shuffled) for name in names]
            counts = {name: len(dataset) for name, dataset in zip(names, self._datasets, strict=True)}
            listed = ", ".join(f'"{name}" has {count}' for name, count in counts.items())
            require(len(set(counts.values())) == 1, f"its datasets need the same number of rows: {listed}")
        self.row_count = counts[names[0]]
        self.row_shapes: list[tuple[int, ...]] = [dataset.shape[1:] for dataset in self._datasets]

    def read(self, rows: Integers, targets: Sequence[NDArray[Any]]) -> None:
        """Put these rows of each dataset into a contiguous array."""
        steps = np.diff(rows) if len(rows) > 1 else np.ones(1, np.int64)
        places: Integers | slice = slice(None)
        chosen: Integers | slice = slice(rows[0], rows[-1] + 1, steps[0])
        if steps.min() <= 0 or steps.min() != steps.max():  # HDF5 reads rows in order, and each only once.
            chosen, places = np.unique(rows, return_inverse=True)
        with _reporting(self._path, "read"):
            for dataset, target, shape in zip(self._datasets, targets, self.row_shapes, strict=True):
                shaped = target.reshape(-1, *shape)
                if isinstance(chosen, slice) and dataset.dtype == target.dtype:
                    dataset.read_direct(shaped, chosen)
                else:
                    shaped[...] = dataset[chosen][places]


def append_rows(path: Path, arrays: Mapping[str, NDArray[Any]], keep: int | None) -> None:
    """Add to each dataset, after its first `keep` rows or after all. The file is whole again afterwards."""
    with _reporting(path, "written"), _open(path, "w" if keep == 0 else "a") as file:
        for name, array in arrays.items():
            row_shape = array.shape[1:]
            if name not in file:
                chunk = max(_CHUNK_BYTES // array[0].nbytes, 1), *row_shape
                file.create_dataset(
                    name, (0, *row_shape), array.dtype, maxshape=(None, *row_shape), chunks=chunk
                )
            dataset = file[name]
            require(
                dataset.shape[1:] == row_shape,
                f'"{name}" has rows of shape {dataset.shape[1:]}, and cannot take rows of {row_shape}',
            )
            first = len(dataset) if keep is None else min(keep, len(dataset))
            dataset.resize(first + len(array), axis=0)
            dataset[first:] = array


def _open(path: str | Path, mode: str) -> Any:
    """Locks fail on many cluster file systems. Under this driver, a script's own handles do not clash."""
    import h5py

    return h5py.File(path, mode, driver="stdio", locking=False)


def _open_dataset(file: Any, name: str, shuffled: bool) -> Any:
    import h5py

    dataset = file.get(name)
    if not isinstance(dataset, h5py.Dataset):
        raise CaffeError(
            f'has no dataset "{name}" for the top of that name. It holds: {", ".join(map(str, file))}'
        )
    require(dataset.dtype.kind in "biuf", f'"{name}" holds {dataset.dtype}, not numbers')
    require(dataset.shape, f'"{name}" has no axes, so it has no rows')
    require(all(dataset.shape[1:]), f'the rows of "{name}" are empty')
    if not (dataset.is_virtual or dataset.external):
        with errors_in(f'"{name}"'):
            # Rows are streamed. What is held whole is a chunk, and a shuffled order of the rows.
            held = max(math.prod(dataset.chunks or ()) * dataset.dtype.itemsize, dataset.shape[0])
            limits.require_plausible_size(held, dataset.file.id.get_filesize())
    if dataset.chunks is None:
        return dataset
    # The cache must hold all the chunks that one row lies in, or each is unpacked again for every batch.
    across = math.prod(
        -(-size // part) for size, part in zip(dataset.shape[1:], dataset.chunks[1:], strict=True)
    )
    chunk_bytes = math.prod(dataset.chunks) * dataset.dtype.itemsize
    nbytes = min(max(2 * across * chunk_bytes, _SHUFFLE_CACHE_BYTES * shuffled), _MAX_CACHE_BYTES)
    access = h5py.h5p.create(h5py.h5p.DATASET_ACCESS)
    access.set_chunk_cache(min(8 * nbytes // chunk_bytes, 1 << 18) | 1, nbytes, 0.0)
    del dataset  # While it is open, it keeps the cache that it has.
    return h5py.Dataset(h5py.h5d.open(file.id, name.encode(), access), readonly=True)


@contextmanager
def _reporting(path: str | Path, action: str) -> Iterator[None]:
    with errors_in(path):
        try:
            yield
        except CaffeError:
            raise
        except hdf5.ERRORS as error:
            raise CaffeError(f"cannot be {action}: {error}") from None

"""A log as the two CSV files of Caffe's parse_log.py."""

import csv
import heapq
from bisect import bisect_right
from collections.abc import Iterator
from itertools import groupby, repeat
from operator import itemgetter
from pathlib import Path

from dcaffe.errors import CaffeError
from dcaffe.formats.files import atomic_write, make_folder
from dcaffe.report.history import Curve, History, curves_of, read_history
from dcaffe.report.lines import RATE, Kind

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def write_tables(log: Path, folder: Path, delimiter: str = ",") -> list[Path]:
    """Write `LOG.train` and `LOG.test` into the folder, and return their paths."""
    delimiter = "\t" if delimiter == r"\t" else delimiter
    if len(delimiter) != 1 or delimiter in '"\r\n':
        raise CaffeError(f"the delimiter must be one character, and no quote or line end; not {delimiter!r}")
    history = read_history(log)
    make_folder(folder, "cannot create the folder")
    tables = {
        folder / f"{log.name}.train": curves_of(history, Kind.TRAIN_OUTPUT) or curves_of(history, Kind.LOSS),
        folder / f"{log.name}.test": curves_of(history, Kind.TEST_OUTPUT),
    }
    for path, columns in tables.items():
        with atomic_write(path) as temporary, temporary.open("w", encoding="utf-8", newline="") as file:
            writer = csv.writer(file, delimiter=delimiter)
            writer.writerow(["NumIters", "Seconds", "LearningRate", *(_as_text(q.label) for q in columns)])
            writer.writerows(_rows(columns, history.get(RATE)))
    return list(tables)


def _rows(columns: History, rates: Curve | None) -> Iterator[list[object]]:
    """One for each iteration. A cell without a reading stays empty."""
    points = [
        zip(curve.iterations, repeat(column), curve.seconds, curve.values)
        for column, curve in enumerate(columns.values())
    ]
    for iteration, readings in groupby(heapq.merge(*points), key=itemgetter(0)):
        cells = {column: (seconds, value) for _, column, seconds, value in readings}
        earliest = min(seconds for seconds, _ in cells.values())
        values = (cells[column][1] if column in cells else "" for column in range(len(columns)))
        yield [iteration, round(earliest, 6), _rate_at(iteration, rates), *values]


def _rate_at(iteration: int, rates: Curve | None) -> float:
    """The last one logged up to this iteration, or else the first."""
    if rates is None:
        return float("nan")
    return rates.values[max(bisect_right(rates.iterations, iteration) - 1, 0)]


def _as_text(name: str) -> str:
    """Keep a spreadsheet from taking a blob's name for a formula."""
    return f"'{name}" if name.lstrip(" ").startswith(_FORMULA_STARTS) else name

"""The snapshots under a solver's prefix: their names, which is the newest, and which may go."""

import glob
import logging
import math
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from dcaffe.errors import CaffeError
from dcaffe.formats.files import make_folder, remove_abandoned_writes
from dcaffe.formats.solverstate import peek_progress
from dcaffe.proto.caffe_pb2 import SolverParameter

logger = logging.getLogger(__name__)


class Pair(NamedTuple):
    model: str
    state: str


class _Found(NamedTuple):
    """Caffe's states have serial 0, so they go by iteration. An unreadable one might be the newest."""

    serial: float
    iteration: int
    run: int | None
    pair: Pair


class SnapshotFolder:
    def __init__(self, param: SolverParameter, solver_path: str) -> None:
        prefix, solver = param.snapshot_prefix, Path(solver_path)
        if not prefix:
            prefix = str(solver.with_suffix(""))
        elif prefix.endswith(os.sep) or os.path.isdir(prefix):  # noqa: PTH112  Path's may raise
            prefix = str(Path(prefix, solver.stem))
        self.prefix = prefix
        self._stem = Path(f"{prefix}_iter_")
        self.path = self._stem.parent

    def pair(self, iteration: int | str, hdf5: bool) -> Pair:
        return Pair(
            *(f"{self.prefix}_iter_{iteration}.{end}{'.h5' * hdf5}" for end in ("caffemodel", "solverstate"))
        )

    def make(self) -> None:
        if "\0" in self.prefix:
            raise CaffeError(f"snapshot_prefix {self.prefix!r} is not a possible name for a file")
        make_folder(self.path, "cannot make this folder for snapshots")
        if not os.access(self.path, os.W_OK | os.X_OK):
            raise CaffeError(f"{self.path}: snapshots cannot be written here; change snapshot_prefix")
        longest = Path(self.pair(2**31, hdf5=True).state).name
        if 0 < os.pathconf(self.path, "PC_NAME_MAX") < len(os.fsencode(longest)):
            raise CaffeError(f"{self.prefix}: snapshots' names would be too long; change snapshot_prefix")
        remove_abandoned_writes(self._stem)

    def states(self) -> list[str]:
        """The newest first. That is not the highest iteration, if an older run went further."""
        return [found.pair.state for found in self._survey()]

    def prune(self, run: int, keep: int) -> None:
        """Delete all but the newest of one run's snapshots."""
        for found in [found for found in self._survey() if found.run == run][keep:]:
            try:
                for name in reversed(found.pair):
                    Path(name).unlink(missing_ok=True)
            except OSError as error:
                logger.warning("%s: cannot delete this old snapshot: %s", error.filename, error.strerror)

    def set_aside(self, names: Sequence[str]) -> None:
        """Move the files that have these names into a folder, where a pair still resumes."""
        files = [Path(name) for name in names]
        if not (present := [file for file in files if file.exists()]):
            return
        number = 1
        while any((self.path / f"replaced-{number}" / file.name).exists() for file in files):
            number += 1
        folder = self.path / f"replaced-{number}"
        try:
            folder.mkdir(exist_ok=True)
            for file in reversed(present):
                file.rename(folder / file.name)
        except OSError as error:
            raise CaffeError(
                f"{present[0]}: cannot move this earlier snapshot aside: {error.strerror}"
            ) from None
        logger.warning("An earlier run's %s is now in %s", present[0].name, folder)

    def _survey(self) -> list[_Found]:
        found = []
        for file in self.path.glob(f"{glob.escape(self._stem.name)}*.solverstate*"):
            if name := re.fullmatch(r"(\d+)\.solverstate(\.h5)?", file.name.removeprefix(self._stem.name)):
                serial, run = math.inf, None
                with suppress(CaffeError):
                    progress = peek_progress(file)
                    serial, run = (0, None) if progress is None else (progress.serial, progress.run)
                found.append(_Found(serial, int(name[1]), run, self.pair(name[1], hdf5=bool(name[2]))))
        return sorted(found, key=lambda entry: entry[:2], reverse=True)

"""pycaffe's two functions for the log."""

import logging
import os
import tempfile
from pathlib import Path

from dcaffe.core.ranks import solver_rank
from dcaffe.report import configure_logging
from dcaffe.report.glog import ERROR, FATAL
from dcaffe.report.script_log import severity_in_environment


def init_log(level: int | None = None, stderr: bool = True) -> None:
    """Write glog's lines of severity `level` and up, whatever `logging` was set up to do.

    They also go to a file if `GLOG_log_dir` names a folder. Without `stderr` all but errors go to the file
    alone, which by default is in the temporary folder.
    """
    level = severity_in_environment() if level is None else level
    folder = os.environ.get("GLOG_log_dir") or (None if stderr else tempfile.gettempdir())  # noqa: SIM112
    configure_logging(
        min_severity=FATAL if solver_rank() else level,
        log_dir=Path(folder) if folder else None,
        stderr_severity=0 if stderr else ERROR,
    )


def log(message: object) -> None:
    """Add a line to the log, under the caller's file name and line."""
    logging.getLogger("dcaffe.script").info("%s", message, stacklevel=2)

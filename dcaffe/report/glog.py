"""The log in glog's line format, which Caffe's parsers and users' scripts read."""

import logging
import os
import socket
import sys
import threading
from datetime import datetime
from pathlib import Path

from dcaffe.errors import CaffeError
from dcaffe.formats.files import make_folder

# glog's severities 0 to 3 (INFO, WARNING, ERROR, FATAL) as levels of `logging`.
SEVERITIES = (logging.INFO, logging.WARNING, logging.ERROR, logging.CRITICAL)
ERROR, FATAL = 2, 3


class GlogFormatter(logging.Formatter):
    """Writes `I0102 15:01:11.570643  7593 solver.py:272] message`."""

    def format(self, record: logging.LogRecord) -> str:
        severity = "IWEF"[sum(record.levelno >= level for level in SEVERITIES[1:])]
        moment = datetime.fromtimestamp(record.created)
        source = f"{record.filename}:{record.lineno}"
        prefix = f"{severity}{moment:%m%d %H:%M:%S.%f} {threading.get_native_id():5d} {source}]"
        return f"{prefix} {super().format(record)}"


class _ConsoleFormatter(GlogFormatter):
    """Leaves the prefix off the message that ends a run, so that it starts with the file at fault."""

    def format(self, record: logging.LogRecord) -> str:
        return record.getMessage() if record.levelno >= logging.CRITICAL else super().format(record)


class _LogFile(logging.FileHandler):
    """A file named as glog names them. It appears with the first line, and `dcaffe.INFO` links to it."""

    def __init__(self, folder: Path) -> None:
        user = os.environ.get("USER", "unknown")
        stamp = f"{datetime.now():%Y%m%d-%H%M%S}.{os.getpid()}"
        name = f"dcaffe.{socket.gethostname()}.{user}.log.INFO.{stamp}"
        super().__init__(folder / name, encoding="utf-8", delay=True)
        self.setFormatter(GlogFormatter())

    def emit(self, record: logging.LogRecord) -> None:
        if self.stream is None:
            self._link_as_latest()
        super().emit(record)

    def _link_as_latest(self) -> None:
        path = Path(self.baseFilename)
        link = path.with_name("dcaffe.INFO")
        try:
            link.unlink(missing_ok=True)
            link.symlink_to(path.name)
        except OSError:
            pass  # Some file systems have no links; the log itself is unharmed.


def configure_logging(
    *,
    verbose: bool = False,
    min_severity: int = 0,
    log_dir: Path | None = None,
    stderr_severity: int = 0,
) -> None:
    """Send dcaffe's log to stderr and, given `log_dir`, to a file there. A later call replaces this one.

    Lines below `min_severity` are dropped, and those below `stderr_severity` go to the file alone.
    `verbose` adds the layer-by-layer detail.
    """
    console = logging.StreamHandler(sys.stderr)
    console.setFormatter(_ConsoleFormatter())
    handlers: list[logging.Handler] = [console]
    if log_dir is not None:
        _require_writable_folder(log_dir)
        handlers.append(_LogFile(log_dir))
        console.setLevel(level_of(stderr_severity, verbose))

    logger = logging.getLogger("dcaffe")
    for handler in logger.handlers:
        handler.close()
    logger.handlers = handlers
    logger.setLevel(level_of(min_severity, verbose))
    logger.propagate = False


def console_at_info() -> logging.Handler | None:
    """The handler that `configure_logging` gave stderr, unless it shows more or less than by default."""
    logger = logging.getLogger("dcaffe")
    for handler in logger.handlers:
        if isinstance(handler.formatter, _ConsoleFormatter):
            return handler if max(logger.level, handler.level) == logging.INFO else None
    return None


def level_of(severity: int, verbose: bool = False) -> int:
    """The level of `logging` that lets one of glog's severities through."""
    if severity <= 0:
        return logging.DEBUG if verbose else logging.INFO
    return SEVERITIES[min(severity, len(SEVERITIES) - 1)]


def _require_writable_folder(folder: Path) -> None:
    make_folder(folder, "cannot create the log folder")
    if not os.access(folder, os.W_OK):
        raise CaffeError(f"{folder}: the log folder is not writable")

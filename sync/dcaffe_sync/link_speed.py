"""How fast the links between ranks are said to be, in bytes per second."""

from contextlib import suppress
from pathlib import Path

HOST_MEMORY = 3e9  # a sum through the shared window passes over its bytes several times
BETWEEN_CARDS = 100e9
_INFINIBAND = 12e9
_FASTEST_TCP = 0.6e9  # as much as one thread moves


def between_hosts() -> float:
    if any(Path("/sys/class/infiniband").glob("*")):
        return _INFINIBAND
    speeds = []
    for file in Path("/sys/class/net").glob("*/speed"):
        with suppress(OSError, ValueError):  # an interface that is down or virtual has none
            speeds.append(int(file.read_text()) * 1e6 / 8)
    return min(max((speed for speed in speeds if speed > 0), default=_FASTEST_TCP), _FASTEST_TCP)

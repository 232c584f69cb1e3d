"""Sharing a host's cores among its ranks, so that their threads do not compete."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path


def count_withheld(local_masks: Sequence[frozenset[int]]) -> int:
    """How many of the CPUs that the launcher may use it has given to no rank."""
    with suppress(AttributeError, OSError):  # Not every system tells.
        return len(os.sched_getaffinity(os.getppid()).difference(*local_masks))
    return 0


def take_share(local_masks: Sequence[frozenset[int]], local_rank: int) -> None:
    """Confine this thread, and those it starts later, to this rank's share of the host."""
    cpus = share_of(local_masks, local_rank)
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, cpus)
    else:
        os.environ.setdefault("OMP_NUM_THREADS", str(len(cpus)))


def share_of(local_masks: Sequence[frozenset[int]], local_rank: int) -> list[int]:
    """Divide a rank's CPUs among the ranks that were given the same ones.

    `local_masks` holds the allowed CPUs of each rank on the host. A rank that the launcher bound to cores
    of its own keeps them all. With more ranks than CPUs, each gets one, in turn.
    """
    mask = local_masks[local_rank]
    rivals = [rank for rank, other in enumerate(local_masks) if other == mask]
    place = rivals.index(local_rank)
    cpus = sorted(mask, key=_position)
    if len(rivals) > len(cpus):
        return [cpus[place % len(cpus)]]
    return cpus[place * len(cpus) // len(rivals) : (place + 1) * len(cpus) // len(rivals)]


def _position(cpu: int) -> tuple[int, int, int]:
    """A sort key that keeps the threads of a core, and the cores of a socket, together."""
    topology = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology")
    try:
        socket, core = (int((topology / name).read_text()) for name in ("physical_package_id", "core_id"))
    except (OSError, ValueError):
        return 0, cpu, cpu
    return socket, core, cpu

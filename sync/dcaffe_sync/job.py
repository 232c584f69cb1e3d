"""Joining the job that the launcher started, and ending all of it when one rank fails."""

from __future__ import annotations

import atexit
import faulthandler
import logging
import os
import signal
import sys
import time
import traceback
from contextlib import suppress
from functools import cache, partial
from typing import TYPE_CHECKING, NoReturn

from dcaffe.core.group import SingleRank
from dcaffe.core.ranks import set_solver_count, set_solver_rank
from dcaffe.devices import allowed_cpus
from dcaffe.errors import CaffeError
from dcaffe_sync import cores
from dcaffe_sync.launcher import Launch, choose_mpi_library, find_launch
from dcaffe_sync.mesh import link_ranks
from dcaffe_sync.watchdog import FAILURE_STATUS, STALL_SECONDS, Watchdog, exit_after

if TYPE_CHECKING:
    from dcaffe_sync.mpi_group import MpiGroup
    from dcaffe_sync.peers import Peers

logger = logging.getLogger("dcaffe.sync")

# How long a failed rank waits to hear whether others have met the same fault.
_GRACE_SECONDS = 1.5
# A launcher may drop output that it has not passed on by the time of an abort.
_DRAIN_SECONDS = 0.1
_EXIT_SECONDS = 5

_watchdogs: dict[Peers | Alone, Watchdog] = {}


class Alone(SingleRank):
    """The world of a process that has no peers, and so no use for MPI."""

    local_rank = 0
    local_size = 1

    def barrier(self) -> None:
        pass


@cache
def world() -> MpiGroup | Alone:
    """Return the ranks of this job, joining them on the first call.

    From then on this process keeps to its share of the host's cores, only rank 0 logs, and an uncaught
    exception, a death or a stall ends the whole job. So call it before building a net.
    """
    launch = find_launch()
    if launch is None:
        return Alone()
    if launch.size == 1:
        _warn_of_binding([allowed_cpus()])
        return Alone()
    exit_after(STALL_SECONDS, show_stack=True)  # No watchdog can run until all ranks have come.
    group = _connect(launch)
    sys.excepthook = lambda _type, error, _traceback: fail(error)
    set_solver_count(group.size)
    set_solver_rank(group.rank)
    leave_log_to_rank_0(group.rank)
    masks = group.gather(allowed_cpus())
    local_masks = [masks[rank] for rank in group.local_ranks]
    _warn_of_binding(local_masks)
    cores.take_share(local_masks, group.local_rank)
    _watchdogs[group] = Watchdog(link_ranks(group), abort=partial(_abort, group))
    faulthandler.cancel_dump_traceback_later()
    atexit.register(_leave, group)
    return group


def watchdog_of(group: Peers | Alone) -> Watchdog:
    """The first call for a group that a script has formed itself is a collective one."""
    if group not in _watchdogs:
        _watchdogs[group] = Watchdog(None if isinstance(group, Alone) else link_ranks(group))
    return _watchdogs[group]


def leave_log_to_rank_0(rank: int) -> None:
    if rank != 0:
        logging.getLogger("dcaffe").setLevel(logging.CRITICAL)


def fail(error: BaseException) -> NoReturn:
    """End the job with a non-zero status. However many ranks call this, only the lowest shows its cause."""
    group = world()
    if isinstance(group, Alone):
        logger.critical(_explain(error))
    elif group.announce_failure(_GRACE_SECONDS):
        if group.rank == 0:
            logger.critical(_explain(error))
        _leave(group)
    else:
        # The healthy ranks are waiting in a collective call, and only an abort reaches them there.
        watchdog_of(group).end_job(f"rank {group.rank} on {group.host}: {_explain(error)}")
    _exit_promptly()


def _warn_of_binding(local_masks: list[frozenset[int]]) -> None:
    """Open MPI binds ranks although nobody asked it to."""
    if "OMPI_COMM_WORLD_SIZE" in os.environ and (idle := cores.count_withheld(local_masks)):
        logger.warning(
            "Open MPI's binding leaves %d of the CPUs idle. To use all, give it `--bind-to none`.", idle
        )


def _leave(group: MpiGroup) -> None:
    watchdog = watchdog_of(group)
    watchdog.observer.is_leaving = True
    group.close()
    watchdog.retire()


def _abort(group: MpiGroup) -> None:
    time.sleep(_DRAIN_SECONDS)
    _discard_stderr()  # MPI's own account of the abort would bury the cause.
    group.abort(FAILURE_STATUS)


def _explain(error: BaseException) -> str:
    """One message for a fault that the user can mend; a traceback for one in somebody's code."""
    if isinstance(error, CaffeError):
        return str(error)
    if isinstance(error, OSError) and error.filename is not None:
        return f"{error.filename}: {error.strerror}"
    return "".join(traceback.format_exception(error)).rstrip()


def _connect(launch: Launch) -> MpiGroup:
    choose_mpi_library()
    try:
        from dcaffe_sync.mpi_group import MpiGroup
    except (ImportError, RuntimeError) as error:
        cause = "; ".join(str(error).splitlines())
        _refuse(launch, f"MPI cannot start ({cause}).")
    group = MpiGroup()
    if group.size != launch.size:
        group.close()
        _refuse(launch, f"the launcher started {launch.size} tasks, but MPI sees a job of {group.size}.")
    return group


def _refuse(launch: Launch, problem: str) -> NoReturn:
    """End a job whose ranks cannot talk to each other."""
    speaks = launch.rank == 0
    if not speaks:
        time.sleep(_GRACE_SECONDS)  # An early exit may make the launcher kill rank 0 before it has spoken.
    # MPICH's launcher waits for ever for a rank that exits before MPI_Init, unless it is told. If it has
    # not ended this rank by now, then rank 0 is healthy and has nothing to say.
    launcher_socket = os.environ.get("PMI_FD") if "mpi4py.MPI" not in sys.modules else None
    if speaks or launcher_socket:
        logger.critical("%s %s", problem, launch.advice)
    if launcher_socket:
        time.sleep(_DRAIN_SECONDS)
        with suppress(OSError):
            os.write(int(launcher_socket), f"cmd=abort exitcode={FAILURE_STATUS}\n".encode())
    _exit_promptly()


def _discard_stderr() -> None:
    sys.stdout.flush()
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())


def _exit_promptly() -> NoReturn:
    """Exit in order, or MPICH's launcher reports a crash; but do not wait long for a device that is stuck."""
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(_EXIT_SECONDS)
    sys.exit(FAILURE_STATUS)

"""The group of a script that, in pycaffe's way, says itself which rank of how many it is."""

import multiprocessing
from functools import cache

from dcaffe.core.ranks import is_place_known, solver_count, solver_rank
from dcaffe.devices import allowed_cpus
from dcaffe.errors import CaffeError
from dcaffe_sync import cores
from dcaffe_sync.job import Alone, leave_log_to_rank_0, world
from dcaffe_sync.launcher import find_launch
from dcaffe_sync.local_group import LocalGroup
from dcaffe_sync.peers import Peers

_cpus_at_first = cache(allowed_cpus)


def settle_in() -> None:
    """Take this rank's share of the cores, which must be done before its net is built."""
    if _is_launched():
        _launched_group()
    elif is_place_known() and solver_rank() < solver_count():
        cores.take_share([_cpus_at_first()] * solver_count(), solver_rank())
        leave_log_to_rank_0(solver_rank())


def join(secret: bytes) -> Peers | Alone:
    """The launcher's ranks, or else the processes on this host that have the same secret."""
    if _is_launched():
        return _launched_group()
    if (solver_rank(), solver_count()) == (0, 1):
        return Alone()
    group = LocalGroup(secret, solver_rank(), solver_count())
    leave_log_to_rank_0(group.rank)
    return group


def _is_launched() -> bool:
    """The children of a launched process inherit its variables, but not its place in the job."""
    launch = find_launch()
    return launch is not None and launch.size > 1 and multiprocessing.parent_process() is None


def _launched_group() -> Peers | Alone:
    is_claimed, rank, count = is_place_known(), solver_rank(), solver_count()
    group = world()
    if is_claimed and (rank, count) != (group.rank, group.size):
        raise CaffeError(
            f"the script says that it is rank {rank} of {count}, "
            f"but the launcher started it as rank {group.rank} of {group.size}."
        )
    return group

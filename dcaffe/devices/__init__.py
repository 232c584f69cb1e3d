"""The choice of device. A net stays on the one that was current when it was built."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from dcaffe.errors import CaffeError

if TYPE_CHECKING:
    from dcaffe.devices.base import Device

PRECISIONS = ("fp32", "tf32", "bf16", "fp64")


@dataclass
class _Choice:
    use_gpu: bool = False
    gpu: int = 0
    precision: str | None = None
    threads: int | None = None


_choice = _Choice()
_cpus: dict[tuple[int, bool], Device] = {}


def set_mode_cpu() -> None:
    _choice.use_gpu = False


def set_mode_gpu() -> None:
    _choice.use_gpu = True


def set_device(gpu: int) -> None:
    _choice.gpu = gpu


def set_precision(precision: str) -> None:
    """Choose the arithmetic of the nets built from now on. A CPU takes "tf32" and "bf16" for "fp32"."""
    _choice.precision = _checked(precision, "precision")


@contextmanager
def precision_set_to(precision: str) -> Iterator[None]:
    before, _choice.precision = _choice.precision, _checked(precision, "precision")
    try:
        yield
    finally:
        _choice.precision = before


def set_thread_count(threads: int) -> None:
    if threads < 1:
        raise CaffeError(f"the thread count must be at least 1, not {threads}")
    _choice.threads = threads


def current_device() -> Device:
    precision = _choice.precision or _checked(
        os.environ.get("DCAFFE_PRECISION") or "tf32", "DCAFFE_PRECISION"
    )
    if _choice.use_gpu:
        return _gpu(_choice.gpu, precision)
    return _cpu(_choice.threads or _default_thread_count(), double=precision == "fp64")


def allowed_cpus() -> frozenset[int]:
    if hasattr(os, "sched_getaffinity"):
        return frozenset(os.sched_getaffinity(0))
    return frozenset(range(os.cpu_count() or 1))


def _checked(precision: str, name: str) -> str:
    if precision not in PRECISIONS:
        raise CaffeError(f'{name} must be one of {", ".join(PRECISIONS)}, not "{precision}"')
    return precision


def _default_thread_count() -> int:
    cores = len(allowed_cpus())
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return min(int(asked), cores) if asked.isdecimal() and int(asked) else cores


def _cpu(threads: int, double: bool) -> Device:
    if (threads, double) not in _cpus:
        from dcaffe.devices.cpu.device import CpuDevice
        from dcaffe.devices.cpu.native import host_processor

        # Threads that get here together must all leave with the same device.
        _cpus.setdefault((threads, double), CpuDevice(threads, host_processor(double)))
    return _cpus[threads, double]


@functools.cache
def _gpu(index: int, precision: str) -> Device:
    from dcaffe.devices.discovery import require_gpu

    require_gpu(index)
    from dcaffe.devices.cuda.device import CudaDevice

    return CudaDevice(index, precision)

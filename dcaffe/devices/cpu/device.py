"""The CPU as a Device."""

import ctypes
import threading
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from dcaffe.devices.base import Inlet
from dcaffe.devices.binding import Argument
from dcaffe.devices.buffer import INT32, UINT8, Buffer
from dcaffe.devices.cpu.convolution import fastest_convolution
from dcaffe.devices.cpu.linear import InnerProduct
from dcaffe.devices.cpu.native import Processor, host_processor
from dcaffe.devices.cpu.pool import ThreadPool
from dcaffe.devices.cpu.tape import Tape, Team, allocate
from dcaffe.devices.cpu.transposition import transpose
from dcaffe.devices.host_memory import HostDevice
from dcaffe.devices.linear import ConvolutionShape, Linear, ProductShape
from dcaffe.errors import CaffeError
from dcaffe.kernels import Grid, Kernel

_SHARED_COPY_BYTES = 2 << 20  # worth issuing to all threads


class _CpuInlet:
    def __init__(self, device: HostDevice[Tape]) -> None:
        self._device = device
        self._target: Buffer | None = None

    def allocate(self, nbytes: int) -> NDArray[np.uint8]:
        return np.empty(nbytes, np.uint8)

    def send(self, memory: NDArray[np.uint8], target: Buffer) -> None:
        if memory.size >= _SHARED_COPY_BYTES:
            self._device.at_once(lambda: self._device.copy(Buffer.of(memory).view(INT32), target.view(INT32)))
            return
        if target is not self._target:
            self._target, self._bytes = target, self._device.host_view(target.view(UINT8)).data
        self._bytes[: memory.size] = memory.data


class _Scratch(threading.local):
    """Each recording thread has its own, so that none outgrows a buffer amid another's operation."""

    def __init__(self) -> None:
        self.buffers: dict[object, Buffer] = {}


class CpuDevice(HostDevice[Tape]):
    def __init__(self, threads: int, processor: Processor | None = None) -> None:
        super().__init__()
        self._processor = processor or host_processor()
        self.float_type = self.activation_type = self._processor.float_type
        self._number = ctypes.c_double if self._processor.double else ctypes.c_float
        self._pool = ThreadPool(self._processor, threads)
        self._scratch = _Scratch()
        self.arithmetic = f"{self.description}, {self._processor.target}"
        self.nominal_flops = 10e9 * self._processor.lanes * threads

    @property
    def description(self) -> str:
        return (
            f"CPU, {self._pool.size} thread{'s' * (self._pool.size > 1)}" + ", fp64" * self._processor.double
        )

    def allocate(self, size: int, dtype: np.dtype | None = None) -> Buffer:
        dtype = self.float_type if dtype is None else dtype
        try:
            return allocate(size, dtype)
        except MemoryError:
            raise CaffeError(
                f"out of memory: no room for {size * dtype.itemsize / 2**20:.0f} MiB more"
            ) from None

    def reading(self, array: np.ndarray) -> Buffer:
        return Buffer.of(array)

    def produce(self, out: np.ndarray, issue: Callable[[Buffer], None]) -> None:
        self.at_once(lambda: issue(Buffer.of(out)))

    def set_number(self, buffer: Buffer, value: float) -> None:
        # A step leaves the caches cold, and then NumPy's way to the same place takes 0.1 ms.
        self._number.from_address(buffer.address).value = value

    def inlet(self) -> Inlet:
        return _CpuInlet(self)

    def launch(self, kernel: Kernel, grid: Grid, *arguments: Argument, **constants: object) -> None:
        self._perform(lambda team: team.launch(kernel, grid, *arguments, **constants))

    def convolution(self, shape: ConvolutionShape) -> Linear:
        return fastest_convolution(self._perform, shape, self.float_type)

    def inner_product(self, shape: ProductShape) -> Linear:
        return InnerProduct(self._perform, shape)

    def _turn(self, source: Buffer, target: Buffer, shape: tuple[int, int, int], add: bool) -> None:
        self._perform(lambda team: transpose(team, source, target, shape, add))

    def _new_segment(self) -> Tape:
        return Tape(self._processor, self._pool, self._scratch.buffers)

    def _perform(self, operation: Callable[[Team], None]) -> None:
        def write(tape: Tape) -> None:
            if any(tape.words):
                tape.team.barrier()
            operation(tape.team)

        self.issue(write)

"""Compiling a kernel for its arguments, and launching it."""

import ctypes
from collections.abc import Callable, Sequence

import numpy as np
from cupy.cuda import driver

from dcaffe.devices.binding import Binding
from dcaffe.devices.cuda.geometry import Geometry
from dcaffe.devices.cuda.schedule import kernel_source
from dcaffe.kernels import Kernel
from dcaffe.kernels.compiler import compile_module, gpu_target, name_module


class Launcher:
    """Holds the code that is loaded on one card."""

    def __init__(self, float_type: np.dtype) -> None:
        self._float_type = float_type
        self._functions: dict[str, int] = {}

    def function(
        self, kernel: Kernel, rank: int, lanes: int, binding: Binding, constants: dict[str, object]
    ) -> int:
        key = self, rank, lanes, binding.signature, *constants.items()
        if key not in kernel.compiled:
            source = kernel_source(kernel, rank, lanes, binding, constants, self._float_type)
            symbol, source = name_module(source, kernel.name)
            if symbol not in self._functions:
                module = driver.moduleLoadData(compile_module(source, gpu_target()))
                self._functions[symbol] = driver.moduleGetFunction(module, symbol)
            kernel.compiled[key] = self._functions[symbol]
        return int(kernel.compiled[key])


def blocks_per_processor(function: int, threads: int) -> int:
    return int(driver.occupancyMaxActiveBlocksPerMultiprocessor(function, threads, 0))


def prepare_launch(function: int, geometry: Geometry, values: Sequence[int]) -> Callable[[int], None]:
    """The driver takes a pointer to each argument, and as many bytes from there as the kernel declares."""
    slots = (ctypes.c_int64 * len(values))(*values)
    pointers = (ctypes.c_void_p * len(values))(*(ctypes.addressof(slots) + 8 * n for n in range(len(values))))

    def launch(stream: int, _memory: object = slots) -> None:
        driver.launchKernel(
            function, *geometry.blocks, 1, *geometry.threads, 1, 0, stream, ctypes.addressof(pointers), 0
        )

    return launch

"""A device for nets that will never run. It compiles nothing, and untouched memory costs nothing."""

import numpy as np
from numpy.typing import NDArray

from dcaffe.devices.base import Inlet, Segment
from dcaffe.devices.binding import Argument
from dcaffe.devices.buffer import Buffer
from dcaffe.devices.host_memory import HostDevice
from dcaffe.devices.linear import ConvolutionShape, Linear, ProductShape
from dcaffe.kernels import Grid, Kernel


class _Idle(Linear, Segment):
    def __call__(self, *arguments: object, **options: object) -> None:
        pass

    forward = backward = send = __call__

    def allocate(self, nbytes: int) -> NDArray[np.uint8]:
        return np.empty(nbytes, np.uint8)


class IdleDevice(HostDevice[Segment]):
    @property
    def description(self) -> str:
        return "no device"

    def allocate(self, size: int, dtype: np.dtype | None = None) -> Buffer:
        return Buffer.of(np.zeros(size, self.float_type if dtype is None else dtype))

    def launch(self, kernel: Kernel, grid: Grid, *arguments: Argument, **constants: object) -> None:
        pass

    def inlet(self) -> Inlet:
        return _Idle()

    def convolution(self, shape: ConvolutionShape) -> Linear:
        return _Idle()

    def inner_product(self, shape: ProductShape) -> Linear:
        return _Idle()

    def _new_segment(self) -> Segment:
        return _Idle()

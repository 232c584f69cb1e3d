"""What devices have in common whose buffers lie in NumPy arrays."""

from typing import cast

import numpy as np

from dcaffe.devices.base import BaseDevice, S
from dcaffe.devices.buffer import Buffer


class HostDevice(BaseDevice[S]):
    kind = "cpu"

    def host_view(self, buffer: Buffer) -> np.ndarray:
        """It keeps the memory alive."""
        memory = cast(np.ndarray, buffer.owner).view(np.uint8)
        return memory[buffer.address - memory.ctypes.data :][: buffer.nbytes].view(buffer.dtype)

    def upload(self, buffer: Buffer, array: np.ndarray) -> None:
        self.host_view(buffer.view(array.dtype))[: array.size] = array.reshape(-1)

    def download(self, buffer: Buffer, out: np.ndarray | None = None) -> np.ndarray:
        if out is None:
            return self.host_view(buffer).copy()
        out[...] = self.host_view(buffer)
        return out

    def synchronize(self) -> None:
        pass  # operations have finished when they return

"""Axpy, from the fork that introduced squeeze-and-excitation nets."""

import math
from collections.abc import Sequence

from dcaffe.core.blob import writing_diff
from dcaffe.core.layer import Blobs, DeviceLayer, register_layer, require
from dcaffe.core.shapes import describe_shapes
from dcaffe.kernels import Grid, channelwise


@register_layer("Axpy")
class Axpy(DeviceLayer):
    """a * x + y, where a has one number for each channel of each image."""

    bottom_counts = range(3, 4)

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        a, x, y = bottom
        shapes = describe_shapes(bottom)
        require(
            len(x.shape) >= 2
            and x.shape == y.shape
            and a.shape[:2] == x.shape[:2]
            and set(a.shape[2:]) <= {1},
            f"its bottoms must be N x C and twice N x C x H x W, but are {shapes}",
        )
        (self._images, self._channels), self._pixels = x.shape[:2], math.prod(x.shape[2:])
        top[0].reshape_like(x)

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        a, x, y = (blob.arranged(1, 2).data() for blob in bottom)
        with top[0].arranged(1, 2).writing("data") as result:
            grid = Grid((self._images, self._pixels), self._channels)
            self.device.launch(channelwise.axpy, grid, a, x, y, result)

    def backward(self, top: Blobs, propagate_down: Sequence[bool], bottom: Blobs) -> None:
        (a, x, _), dy = (blob.arranged(1, 2) for blob in bottom), top[0].arranged(1, 2).diff()
        with writing_diff(a, propagate_down[0]) as da, writing_diff(x, propagate_down[1]) as dx:
            arguments = a.last_data(), x.last_data(), dy, da, dx, self._pixels
            self.device.launch(channelwise.axpy_backward, Grid((self._images,), self._channels), *arguments)
        if propagate_down[2]:
            self.device.copy(top[0].device_diff, bottom[2].device_diff)

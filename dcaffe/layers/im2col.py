"""Im2col."""

import math
from collections.abc import Sequence

import numpy as np

from dcaffe.core.layer import Blobs, DeviceLayer, register_layer, require
from dcaffe.devices.taps import tap_sources, tap_targets
from dcaffe.kernels import Grid, elementwise
from dcaffe.layers.windows import Window


@register_layer("Im2col")
class Im2col(DeviceLayer):
    """Gives each tap of a convolution's window a channel of its own. A row of its grids is one channel."""

    backward_reads_bottom = False

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        self.window = Window(self.param.convolution_param, bottom[0])
        self._rank = len(bottom[0].shape)

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        axis, full = self.window.axis, bottom[0].shape
        require(len(full) == self._rank > axis + 1, "its bottom needs spatial axes, and always equally many")
        shape = self.window.over(full, outputs=1, groups=1)
        top[0].reshape(*full[:axis], shape.channels * shape.taps, *shape.output_size, dtype=bottom[0].dtype)
        self._rows, self._pixels = shape.images * shape.channels, math.prod(shape.input_size)
        sources = tap_sources(shape)
        targets = tap_targets(shape, sources, np.arange(sources.size).reshape(sources.shape))
        self._sources, self._targets = self.device.constant(sources), self.device.constant(targets)

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        x, grid = bottom[0].arranged().data(), Grid((self._rows,), self._sources.size)
        with top[0].arranged().writing("data") as y:
            self.device.launch(
                elementwise.gather, grid, x, self._rows, self._pixels, self._sources, y, add=False
            )

    def backward(self, top: Blobs, propagate_down: Sequence[bool], bottom: Blobs) -> None:
        if not propagate_down[0]:
            return
        dy, grid = top[0].arranged().diff(), Grid((self._rows,), self._pixels)
        with bottom[0].arranged().writing("diff") as dx:
            for start in range(0, self._targets.size, self._pixels):  # tap by tap
                arguments = dy, self._rows, self._sources.size, self._targets[start:], dx
                self.device.launch(elementwise.gather, grid, *arguments, add=start > 0)

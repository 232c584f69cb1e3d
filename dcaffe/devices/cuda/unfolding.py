"""Convolutions of more axes than cuDNN takes: each window is copied into a row, and cuBLAS does the rest."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from dcaffe.devices.buffer import MAX_ELEMENTS, Buffer
from dcaffe.devices.cuda.cublas import Factor
from dcaffe.devices.linear import ConvolutionShape, Linear
from dcaffe.devices.packing import NOTHING
from dcaffe.devices.taps import tap_sources, tap_targets
from dcaffe.errors import CaffeError
from dcaffe.kernels import Grid, elementwise

if TYPE_CHECKING:
    from dcaffe.devices.cuda.device import CudaDevice

_ELEMENTS_AT_ONCE = 2**24  # or one image's rows, if those are more


def _window_pixels(shape: ConvolutionShape, transposed: bool) -> np.ndarray:
    """For each output pixel and tap, its input pixel. Transposed: for each input pixel, its output pixel."""
    sources = tap_sources(shape)
    return (tap_targets(shape, sources, np.arange(sources.shape[1])) if transposed else sources).T


class _Windows:
    """A row of (channels, taps) for each pixel, made for some images at a time."""

    def __init__(self, device: CudaDevice, shape: ConvolutionShape, transposed: bool) -> None:
        self._device, self._images, self._groups = device, shape.images, shape.groups
        channels = shape.outputs if transposed else shape.channels
        self._pixels = (shape.input_pixels if transposed else shape.output_pixels) // shape.images
        self.depth = channels // shape.groups * shape.taps
        size = self._pixels * channels * shape.taps
        if size > MAX_ELEMENTS:
            raise CaffeError(f"on a GPU, the windows of one image must have at most {MAX_ELEMENTS} elements")
        pixels = _window_pixels(shape, transposed)[:, None, :]
        table = np.where(pixels == NOTHING, NOTHING, pixels * channels + np.arange(channels)[:, None])
        self._table = device.constant(table.astype(np.int32))
        self._at_once = min(max(_ELEMENTS_AT_ONCE // size, 1), shape.images)
        self._rows = device.allocate(self._at_once * size)

    def of(self, images: Buffer) -> Iterator[tuple[range, int, Factor]]:
        """Each run of pixels and each group, with its matrix, which is good until the next."""
        size = images.size // self._images
        for first in range(0, self._images, self._at_once):
            count = min(self._at_once, self._images - first)
            source, grid = images[first * size :], Grid((count,), self._table.size)
            self._device.launch(
                elementwise.gather, grid, source, count, size, self._table, self._rows, add=False
            )
            pixels = range(first * self._pixels, (first + count) * self._pixels)
            for group in range(self._groups):
                yield pixels, group, Factor(self._rows[group * self.depth :], self._groups * self.depth)


class UnfoldedConvolution(Linear):
    """It multiplies in the weights' type, whatever that of the activations."""

    def __init__(self, device: CudaDevice, shape: ConvolutionShape) -> None:
        self._device, self._shape = device, shape
        self._x = _Windows(device, shape, transposed=False)
        self._top = device.allocate(shape.output_pixels * shape.outputs)  # and later its diff

    def forward(self, x: Buffer, weights: Buffer, bias: Buffer | None, y: Buffer, relu: bool) -> None:
        shape = self._shape
        self._multiply(self._x, x, weights, self._top, shape.group_outputs)
        grid = Grid((shape.output_pixels,), shape.outputs)
        self._device.launch(elementwise.bias_forward, grid, self._top, shape.outputs, bias, y, relu=relu)

    def backward(
        self, x: Buffer, weights: Buffer, dy: Buffer, dx: Buffer | None, dw: Buffer | None, add: bool
    ) -> None:
        device, shape, outputs, depth = self._device, self._shape, self._shape.group_outputs, self._x.depth
        if dw is not None:
            device.copy(dy, self._top)
            for pixels, group, rows in self._x.of(x):
                top = Factor(self._top[pixels.start * shape.outputs + group * outputs :], shape.outputs)
                filters = Factor(dw[group * outputs * depth :], depth)
                device.multiply(top.T, rows, filters, (outputs, depth, len(pixels)), add or pixels.start > 0)
        if dx is not None:
            windows, order, turned, bottom = self._for_dx
            grid = Grid((shape.groups,), order.size)
            device.launch(
                elementwise.gather, grid, weights, shape.groups, order.size, order, turned, add=False
            )
            self._multiply(windows, dy, turned, bottom, shape.group_channels)
            device.copy(bottom, dx)

    @functools.cached_property
    def _for_dx(self) -> tuple[_Windows, Buffer, Buffer, Buffer]:
        """dy's windows, the table that swaps a group's outputs and channels, and room for that and for dx."""
        device, shape = self._device, self._shape
        order = np.arange(shape.group_outputs * self._x.depth, dtype=np.int32)
        return (
            _Windows(device, shape, transposed=True),
            device.constant(order.reshape(shape.group_outputs, -1, shape.taps).swapaxes(0, 1)),
            device.allocate(shape.groups * order.size),
            device.allocate(shape.input_pixels * shape.channels),
        )

    def _multiply(
        self, windows: _Windows, images: Buffer, weights: Buffer, result: Buffer, width: int
    ) -> None:
        """`width` is the number of a group's results at one pixel."""
        pitch = width * self._shape.groups
        for pixels, group, rows in windows.of(images):
            filters = Factor(weights[group * width * windows.depth :], windows.depth)
            target = Factor(result[pixels.start * pitch + group * width :], pitch)
            self._device.multiply(rows, filters.T, target, (len(pixels), width, windows.depth))

"""Choosing how the CPU does a convolution."""

import numpy as np

from dcaffe.devices.buffer import FLOAT32, Buffer
from dcaffe.devices.cpu.depthwise import DepthwiseConvolution, is_depthwise
from dcaffe.devices.cpu.direct import DirectConvolution
from dcaffe.devices.cpu.linear import InnerProduct, Perform
from dcaffe.devices.cpu.phased import PhasedConvolution, phasing_cost
from dcaffe.devices.cpu.winograd import WinogradConvolution
from dcaffe.devices.cpu.winograd_tiling import backward_tiling, direct_cost, forward_tiling
from dcaffe.devices.linear import ConvolutionShape, Linear, ProductShape
from dcaffe.devices.packing import phased_shape


def fastest_convolution(perform: Perform, shape: ConvolutionShape, dtype: np.dtype) -> Linear:
    if shape.is_matrix_product:
        return InnerProduct(perform, ProductShape(shape.output_pixels, shape.channels, shape.outputs))
    if is_depthwise(shape):
        return DepthwiseConvolution(perform, shape, dtype)
    if dtype == FLOAT32:  # whoever asks for float64 wants every digit
        if tiling := forward_tiling(shape):
            tiled = WinogradConvolution(perform, shape, tiling)
            if tiling.cost(shape) < direct_cost(shape):
                return tiled
            return _DirectForward(DirectConvolution(perform, shape, dtype), tiled, shape)
        if shape.groups == max(shape.dilation) == 1 < max(shape.stride):
            tiling = forward_tiling(phased := phased_shape(shape))
            if tiling and tiling.cost(phased) + phasing_cost(phased) < direct_cost(shape):
                return PhasedConvolution(perform, shape, tiling)
    return DirectConvolution(perform, shape, dtype)


class _DirectForward(Linear):
    """Tiles may still pay in backward, where they are larger and a direct product also covers the border."""

    def __init__(self, direct: Linear, tiled: Linear, shape: ConvolutionShape) -> None:
        self._direct, self._tiled, self._shape = direct, tiled, shape

    def forward(self, x: Buffer, weights: Buffer, bias: Buffer | None, y: Buffer, relu: bool) -> None:
        self._direct.forward(x, weights, bias, y, relu)

    def backward(
        self, x: Buffer, weights: Buffer, dy: Buffer, dx: Buffer | None, dw: Buffer | None, add: bool
    ) -> None:
        shape = self._shape
        direct = direct_cost(shape) * (1 + shape.input_pixels / shape.output_pixels)
        is_tiled = dx is not None and dw is not None and 2 * backward_tiling(shape).cost(shape) < direct
        (self._tiled if is_tiled else self._direct).backward(x, weights, dy, dx, dw, add)

    def derive_from_input(self, x: Buffer) -> None:
        self._direct.derive_from_input(x)

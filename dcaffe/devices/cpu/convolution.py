"""Choosing how the CPU does a convolution."""

import numpy as np

from dcaffe.devices.buffer import FLOAT32
from dcaffe.devices.cpu.depthwise import DepthwiseConvolution, is_depthwise
from dcaffe.devices.cpu.direct import DirectConvolution
from dcaffe.devices.cpu.linear import InnerProduct, Perform
from dcaffe.devices.cpu.phased import PhasedConvolution, phasing_cost
from dcaffe.devices.cpu.winograd import WinogradConvolution
from dcaffe.devices.cpu.winograd_tiling import direct_cost, forward_tiling
from dcaffe.devices.linear import ConvolutionShape, Linear, ProductShape
from dcaffe.devices.packing import phased_shape


def fastest_convolution(perform: Perform, shape: ConvolutionShape, dtype: np.dtype) -> Linear:
    if shape.is_matrix_product:
        return InnerProduct(perform, ProductShape(shape.output_pixels, shape.channels, shape.outputs))
    if is_depthwise(shape):
        return DepthwiseConvolution(perform, shape, dtype)
    if dtype == FLOAT32:  # whoever asks for float64 wants every digit
        if (tiling := forward_tiling(shape)) and tiling.cost(shape) < direct_cost(shape):
            return WinogradConvolution(perform, shape, tiling)
        if shape.groups == max(shape.dilation) == 1 < max(shape.stride):
            tiling = forward_tiling(phased := phased_shape(shape))
            if tiling and tiling.cost(phased) + phasing_cost(phased) < direct_cost(shape):
                return PhasedConvolution(perform, shape, tiling)
    return DirectConvolution(perform, shape, dtype)

"""Convolutions on a GPU: cuDNN, between the copies that put its operands in the form it is fastest with."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import TYPE_CHECKING, Literal

from dcaffe.devices.buffer import Buffer
from dcaffe.devices.cuda.autotune import TunedPlan
from dcaffe.devices.cuda.cudnn_graphs import Problem
from dcaffe.devices.cuda.packing import pack_convolution
from dcaffe.devices.linear import ConvolutionShape, Linear
from dcaffe.devices.packing import Packing
from dcaffe.errors import CaffeError
from dcaffe.kernels import Grid, elementwise
from dcaffe.kernels.pointers import GPU_ACCESS_BYTES

if TYPE_CHECKING:
    from dcaffe.devices.cuda.device import CudaDevice

# What a pass of our own over the output costs, to weigh against cuDNN's fused plans.
_LAUNCH_SECONDS, _BYTES_PER_SECOND = 2e-6, 2.5e12


class _Packed:
    """One tensor as cuDNN gets it. Where that is how the tensor already lies, nothing is copied."""

    def __init__(self, device: CudaDevice, packing: Packing) -> None:
        self._device, self._packing, self._is_identity = device, packing, packing.is_identity

    def stand_in(self, original: Buffer) -> Buffer:
        return original if self._is_identity and original.dtype == self._device.activation_type else self.copy

    def pack(self, original: Buffer) -> Buffer:
        if (packed := self.stand_in(original)) is not original:
            self._gather(self._packing, original, packed, add=False)
        return packed

    def unpack(self, packed: Buffer, original: Buffer, add: bool = False) -> None:
        if packed is not original:
            self._gather(self._packing.inverse(), packed, original, add)

    @functools.cached_property
    def copy(self) -> Buffer:
        size = self._packing.packed_rows * self._packing.table.size
        return self._device.allocate(size, self._device.activation_type)

    def _gather(self, packing: Packing, source: Buffer, target: Buffer, add: bool) -> None:
        if self._is_identity:
            self._device.copy(source, target, add)
        else:
            packing.issue(self._device.launch, self._device.constant(packing.table), source, target, add)


class Convolution(Linear):
    def __init__(self, device: CudaDevice, shape: ConvolutionShape) -> None:
        self._device, self._original = device, shape
        packed = pack_convolution(shape, GPU_ACCESS_BYTES // device.activation_type.itemsize)
        self._shape = packed.shape
        self._x, self._dx = _Packed(device, packed.x), _Packed(device, packed.x)
        self._weights, self._dw = _Packed(device, packed.weights), _Packed(device, packed.weights)
        self._y = _Packed(device, packed.y)  # the top, and later its diff
        self._bias = _Packed(device, replace(packed.y, rows=1, packed_rows=1))

    def forward(self, x: Buffer, weights: Buffer, bias: Buffer | None, y: Buffer, relu: bool) -> None:
        output = self._y.stand_in(y)
        tensors = [self._x.pack(x), self._weights.pack(weights), output]
        plain = self._plan("y")
        if bias is None and not relu:
            self._run(plain, tensors, output)
            self._y.unpack(output, y)
            return
        problem = Problem(self._shape, self._device.precision, "y", bias is not None, relu)
        may_fuse = output is y and problem.precision != "fp64"  # where digits count for more than time
        fused = self._device.best_plan(problem) if may_fuse else None
        if fused and fused.seconds < plain.seconds + _LAUNCH_SECONDS + 2 * y.nbytes / _BYTES_PER_SECOND:
            self._run(fused, tensors if bias is None else [*tensors, self._bias.pack(bias)], y)
            return
        self._run(plain, tensors, output)
        grid = Grid((self._original.output_pixels,), self._original.outputs)
        self._device.launch(elementwise.bias_forward, grid, output, self._shape.outputs, bias, y, relu=relu)

    def backward(
        self, x: Buffer, weights: Buffer, dy: Buffer, dx: Buffer | None, dw: Buffer | None, add: bool
    ) -> None:
        top = self._y.pack(dy)
        if dx is not None:
            result = self._dx.stand_in(dx)
            self._run(self._plan("dx"), [result, self._weights.stand_in(weights), top], result)
            self._dx.unpack(result, dx)
        if dw is not None:
            result = self._dw.copy if add else self._dw.stand_in(dw)
            self._run(self._plan("dw"), [self._x.stand_in(x), result, top], result)
            self._dw.unpack(result, dw, add)

    def derive_from_input(self, x: Buffer) -> None:
        self._x.pack(x)

    def derive_from_weights(self, weights: Buffer) -> None:
        self._weights.pack(weights)

    def _plan(self, result: Literal["y", "dx", "dw"]) -> TunedPlan:
        if plan := self._device.best_plan(Problem(self._shape, self._device.precision, result)):
            return plan
        raise CaffeError(
            f"cuDNN has no deterministic {self._device.precision} plan for {result} of {self._original}"
        )

    def _run(self, plan: TunedPlan, tensors: list[Buffer], result: Buffer) -> None:
        workspace = self._device.workspace(plan.workspace_bytes)
        launch = functools.partial(plan.execute, [tensor.address for tensor in tensors], workspace.address)
        self._device.enqueue(
            launch, [tensor for tensor in tensors if tensor is not result], [result, workspace]
        )

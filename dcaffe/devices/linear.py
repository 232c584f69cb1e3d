"""The matrix work that each device does in its own way: convolutions and inner products."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property

from dcaffe.devices.buffer import Buffer


@dataclass(frozen=True)
class ConvolutionShape:
    """Images are channels-last. Weights are in Caffe's order: (outputs, channels / groups, *window)."""

    images: int
    channels: int
    outputs: int
    groups: int
    input_size: tuple[int, ...]
    window: tuple[int, ...]
    stride: tuple[int, ...]
    pad: tuple[int, ...]
    dilation: tuple[int, ...]

    @cached_property
    def output_size(self) -> tuple[int, ...]:
        axes = zip(self.input_size, self.window, self.stride, self.pad, self.dilation, strict=True)
        return tuple(
            (size + 2 * pad - gap * (taps - 1) - 1) // step + 1 for size, taps, step, pad, gap in axes
        )

    @property
    def taps(self) -> int:
        return math.prod(self.window)

    @property
    def input_pixels(self) -> int:
        return self.images * math.prod(self.input_size)

    @property
    def output_pixels(self) -> int:
        return self.images * math.prod(self.output_size)

    @property
    def group_channels(self) -> int:
        return self.channels // self.groups

    @property
    def group_outputs(self) -> int:
        return self.outputs // self.groups

    @property
    def is_matrix_product(self) -> bool:
        """Whether each output pixel is its own input pixel times the weights."""
        return self.taps == self.groups == math.prod(self.stride) == 1 and not any(self.pad)


@dataclass(frozen=True)
class ProductShape:
    """(rows, inputs) times weights of (outputs, inputs), or of (inputs, outputs) if `transposed`."""

    rows: int
    inputs: int
    outputs: int
    transposed: bool = False


class Linear(ABC):
    """One use of a layer's weights. Weights, biases and their gradients have the device's `float_type`."""

    @abstractmethod
    def forward(self, x: Buffer, weights: Buffer, bias: Buffer | None, y: Buffer, relu: bool) -> None: ...

    @abstractmethod
    def backward(
        self, x: Buffer, weights: Buffer, dy: Buffer, dx: Buffer | None, dw: Buffer | None, add: bool
    ) -> None:
        """Overwrite `dx`, and add to `dw` if `add`. It may use what the last `forward` derived."""

    def derive_from_input(self, x: Buffer) -> None:  # noqa: B027 - most derive nothing
        """Let a convolution's `backward` give `dw` with no `forward` before it."""

    def derive_from_weights(self, weights: Buffer) -> None:  # noqa: B027
        """Let a convolution's `backward` give `dx` with no `forward` before it."""

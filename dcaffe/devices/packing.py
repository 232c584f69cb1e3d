"""Tables that copy a convolution's operands into another form, such as that of a stride of 1."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from dcaffe.devices.buffer import Buffer
from dcaffe.devices.linear import ConvolutionShape
from dcaffe.kernels import Grid, elementwise

NOTHING = -1  # in a table: a zero of the padding


@dataclass(frozen=True)
class Packing:
    """Element j of a packed row is element table[j] of the original row."""

    rows: int
    width: int
    table: np.ndarray
    packed_rows: int

    @property
    def is_identity(self) -> bool:
        return self.rows == self.packed_rows and np.array_equal(self.table, np.arange(self.width))

    def issue(
        self, launch: Callable[..., None], table: Buffer, source: Buffer, target: Buffer, add: bool
    ) -> None:
        """`table` is this one's, on the device."""
        grid = Grid((self.packed_rows,), table.size)
        launch(elementwise.gather, grid, source, self.rows, self.width, table, target, add=add)

    def inverse(self) -> "Packing":
        table = np.full(self.width, NOTHING, np.int32)
        used = np.flatnonzero(self.table != NOTHING)
        table[self.table[used]] = used
        return Packing(self.packed_rows, self.table.size, table, self.rows)


def phased_shape(shape: ConvolutionShape) -> ConvolutionShape:
    """A convolution of one group and no dilation, with each block of stride x stride pixels taken as one."""
    window = tuple(-(-taps // stride) for taps, stride in zip(shape.window, shape.stride, strict=True))
    size = tuple(pixels + taps - 1 for pixels, taps in zip(shape.output_size, window, strict=True))
    channels, ones, zeros = shape.channels * math.prod(shape.stride), (1,) * len(size), (0,) * len(size)
    return replace(shape, channels=channels, input_size=size, window=window, stride=ones, pad=zeros)


def phased_image(shape: ConvolutionShape) -> np.ndarray:
    pixels = numbered(*shape.input_size, shape.channels)
    return _in_blocks(pixels, shape.pad, phased_shape(shape).input_size, shape.stride)


def phased_filter(shape: ConvolutionShape) -> np.ndarray:
    phased = phased_shape(shape)
    return _in_blocks(channels_last_filter(shape), phased.pad, phased.window, shape.stride)


def channels_last_filter(shape: ConvolutionShape) -> np.ndarray:
    return np.moveaxis(numbered(shape.group_channels, *shape.window), 0, -1)


def numbered(*shape: int) -> np.ndarray:
    return np.arange(math.prod(shape), dtype=np.int32).reshape(shape)


def _in_blocks(
    table: np.ndarray, pad: tuple[int, ...], blocks: tuple[int, ...], block: tuple[int, ...]
) -> np.ndarray:
    """From (*size, channels) to (*blocks, all the pixels and channels of a block)."""
    covered = [count * side for count, side in zip(blocks, block, strict=True)]
    padded = np.pad(table, [*zip(pad, covered, strict=True), (0, 0)], constant_values=NOTHING)
    split = padded[tuple(map(slice, covered))].reshape(*np.column_stack([blocks, block]).ravel(), -1)
    axes = range(2 * len(blocks))
    return split.transpose(*axes[::2], *axes[1::2], -1).reshape(*blocks, -1)

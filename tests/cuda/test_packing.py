"""A packed convolution computes exactly what the original does, for random shapes."""

import numpy as np
import pytest

from dcaffe.devices.cuda.packing import pack_convolution
from dcaffe.devices.linear import ConvolutionShape
from dcaffe.devices.packing import NOTHING
from tests.devices.test_linear import shape_of
from tests.reference import convolve


def random_shape(random):
    """Half are like a net's first layer, which is the kind that is cut into blocks."""
    axes, is_stem = random.integers(1, 4), random.random() < 0.5

    def per_axis(low, high):
        return random.integers(low, high + 1, axes)

    groups = 1 if is_stem else int(random.choice([1, 1, 2, 3]))
    channels, outputs = (groups * int(random.integers(1, most + 1)) for most in (3 if is_stem else 9, 9))
    stride, pad = per_axis(2 if is_stem else 1, 3), per_axis(0, 3)
    window = stride + per_axis(0, 2) if is_stem else per_axis(1, 3)
    dilation = per_axis(1, 1 if is_stem else 2)
    size = np.maximum(dilation * (window - 1) + 1 - 2 * pad, 1) + per_axis(0, 5)
    geometry = (tuple(values.tolist()) for values in (size, window, stride, pad, dilation))
    return ConvolutionShape(int(random.integers(1, 4)), channels, outputs, groups, *geometry)


def apply(packing, values):
    rows = np.zeros((max(packing.rows, packing.packed_rows), packing.width))
    rows[: packing.rows] = values.reshape(packing.rows, packing.width)
    return np.where(packing.table == NOTHING, 0, rows[: packing.packed_rows, packing.table])


def layouts(shape):
    """Of x, Caffe's weights and y."""
    return [
        (shape.images, *shape.input_size, shape.channels),
        (shape.outputs, shape.group_channels, *shape.window),
        (shape.images, *shape.output_size, shape.outputs),
    ]


@pytest.mark.parametrize("lanes", [4, 8])
@pytest.mark.parametrize("seed", range(40))
def test_all_three_passes_survive_packing(seed, lanes):
    random = np.random.default_rng(seed)
    shape = random_shape(random)
    packed = pack_convolution(shape, lanes)
    x, weights, dy = (random.integers(-9, 10, layout) for layout in layouts(shape))

    x_layout, (outputs, channels, *window), y_layout = layouts(packed.shape)
    y, dx, dw = convolve(
        packed.shape,
        apply(packed.x, x).reshape(x_layout),
        np.moveaxis(apply(packed.weights, weights).reshape(outputs, *window, channels), -1, 1),
        apply(packed.y, dy).reshape(y_layout),
    )
    results = (packed.y, y), (packed.x, dx), (packed.weights, np.moveaxis(dw, 1, -1))
    for (packing, result), expected in zip(results, convolve(shape, x, weights, dy), strict=True):
        assert np.array_equal(apply(packing.inverse(), result).ravel(), expected.ravel())

    assert len(packed.shape.window) >= 2
    if shape.groups == 1:
        assert packed.shape.channels % lanes == packed.shape.outputs % lanes == 0


def test_a_stem_becomes_a_convolution_of_stride_one_over_blocks():
    packed = pack_convolution(shape_of(2, 3, 64, (224, 224), 7, stride=2, pad=3), 8).shape
    assert (packed.stride, packed.window, packed.channels) == ((1, 1), (4, 4), 16)
    assert packed.output_size == (112, 112)


def test_whole_vectors_need_no_copy():
    packed = pack_convolution(shape_of(2, 16, 24, (5, 5), 1), 8)
    assert packed.x.is_identity and packed.weights.is_identity and packed.y.is_identity
    assert not pack_convolution(shape_of(2, 16, 20, (5, 5), 1), 8).weights.is_identity

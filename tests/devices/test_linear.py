"""Convolutions and inner products against float64, on each device, thread count and vector width."""

import math
import platform

import numpy as np
import pytest

from dcaffe.devices.buffer import MAX_ELEMENTS
from dcaffe.devices.cpu import convolution
from dcaffe.devices.cpu.device import CpuDevice
from dcaffe.devices.cpu.native import Processor, host_processor
from dcaffe.devices.cpu.winograd import _Pass
from dcaffe.devices.cpu.winograd_tiling import Tiling, backward_tiling, forward_tiling
from dcaffe.devices.linear import ConvolutionShape, ProductShape
from dcaffe.devices.packing import phased_shape
from dcaffe.kernels.compiler import Target
from tests.reference import convolve, relative_error


def shape_of(images, channels, outputs, size, window, stride=1, pad=0, dilation=1, groups=1):
    per_axis = (
        value if isinstance(value, tuple) else (value,) * len(size)
        for value in (window, stride, pad, dilation)
    )
    return ConvolutionShape(images, channels, outputs, groups, size, *per_axis)


DIRECT = [
    shape_of(3, 1, 20, (12, 11), 5),
    shape_of(2, 3, 32, (9, 10), 5, pad=2),
    shape_of(2, 3, 24, (23, 27), 11, stride=4),
    shape_of(1, 3, 16, (16, 15), 7, stride=2, pad=3),
    shape_of(2, 40, 70, (7, 6), 1),
    shape_of(2, 32, 64, (7, 8), 1, stride=2),
    shape_of(2, 33, 17, (9, 8), (3, 2), stride=(2, 3), pad=(1, 0)),
    shape_of(2, 8, 12, (11, 9), 3, stride=2, pad=2, dilation=2, groups=4),
    shape_of(2, 6, 16, (7, 6), 3, pad=1, groups=2),
    shape_of(2, 6, 6, (6, 6), 3, pad=1, groups=6),
    shape_of(3, 10, 12, (4, 7), (4, 3)),
    shape_of(2, 5, 7, (13,), 3, stride=2),
    shape_of(1, 4, 9, (5, 6, 4), (2, 3, 3), pad=1),
    shape_of(1, 300, 280, (3, 3), 2),
    shape_of(2, 400, 26, (5, 4), 1, stride=2, pad=1, groups=2),
    shape_of(3, 3, 5, (3, 2, 3, 2, 2), 2),
    shape_of(2, 128, 10, (6, 7), 3, pad=(2, 0), dilation=2, groups=2),
    shape_of(3, 4, 6, (4, 5, 3, 6), (2, 3, 1, 2), (1, 2, 2, 3), (0, 1, 0, 2), (2, 1, 1, 2), groups=2),
]
DEPTHWISE = [
    shape_of(2, 19, 19, (9, 14), 3, pad=1, groups=19),
    shape_of(3, 19, 19, (12, 11), 3, stride=2, pad=1, groups=19),
    shape_of(2, 8, 24, (11, 9), (2, 5), stride=(3, 2), pad=(0, 7), dilation=(1, 4), groups=8),
    shape_of(1, 3, 3, (41, 50), 20, stride=10, pad=5, groups=3),
]
TILES = {
    shape_of(8, 20, 50, (12, 12), 5): 4,
    shape_of(6, 32, 32, (15, 18), 5, pad=2): 4,
    shape_of(2, 16, 8, (7, 6), 5, pad=1): 2,
    shape_of(1, 17, 29, (41, 37), 3, pad=1): 6,
    shape_of(5, 48, 64, (13, 13), 3, pad=1, groups=2): 4,
    shape_of(4, 128, 96, (14, 14), 3, pad=1): 4,
    shape_of(3, 24, 40, (13, 14), 3, pad=1): 5,
    shape_of(2, 16, 20, (9, 7), 5, pad=2): 3,
    shape_of(7, 96, 128, (5, 4), 3, pad=1): 2,
    shape_of(4, 64, 80, (70, 75), 3, pad=3): 6,
}
MOSAICS = {
    shape_of(12, 16, 24, (13, 6), 3, pad=1): Tiling(6, (2, 3)),
    shape_of(6, 32, 16, (5, 9), 5, pad=2, groups=2): Tiling(4, (3, 1)),
    shape_of(4, 16, 16, (4, 5), 3, pad=3): Tiling(5, (2, 2)),
    shape_of(4, 16, 16, (6, 5), 3): Tiling(4, (1, 2)),
    shape_of(4, 16, 8, (11, 14), 3, pad=(2, 4), dilation=(2, 3)): Tiling(5, (2, 1)),
    shape_of(2, 16, 8, (9, 5), 3, pad=(1, 6), dilation=(4, 6)): Tiling(6, (1, 2)),
}
PHASED = {
    shape_of(2, 3, 24, (24, 30), 11, stride=4): 5,
    shape_of(3, 10, 12, (16, 15), 7, stride=2, pad=3): 4,
    shape_of(2, 16, 20, (9, 14), (3, 5), stride=(2, 3), pad=(1, 4)): 5,
}
TILES |= dict.fromkeys(MOSAICS, 2)
WINOGRAD = [*TILES, *PHASED]
LIMITS = {np.dtype(np.float32): 2e-5, np.dtype(np.float64): 1e-14}


@pytest.fixture
def chosen_tiles(monkeypatch):
    """Every kind of tile gets tested, whichever the cost model would pick for such small inputs."""
    steps = TILES | {phased_shape(shape): step for shape, step in PHASED.items()}
    monkeypatch.setattr(convolution, "direct_cost", lambda shape: math.inf)
    monkeypatch.setattr(convolution, "forward_tiling", lambda shape: shape in steps and Tiling(steps[shape]))
    monkeypatch.setattr(
        "dcaffe.devices.cpu.winograd.backward_tiling",
        lambda shape, _: MOSAICS.get(shape, Tiling(steps[shape])),
    )


def check(device, linear, x, weights, dy, expected):
    y, dx, dw = expected
    random = np.random.default_rng(1)
    bias, earlier = (random.standard_normal(size, x.dtype) for size in (dy.shape[-1], weights.shape))
    inputs = [device.constant(array) for array in (x, weights, bias, dy)]
    results = [device.constant(np.full(array.size, np.nan, x.dtype)) for array in (dy, dy, x, weights)]
    results.append(device.constant(earlier))

    def issue():
        linear.forward(*inputs[:2], None, results[0], relu=False)
        linear.forward(*inputs[:3], results[1], relu=True)
        linear.backward(*inputs[:2], inputs[3], results[2], results[3], add=False)
        linear.backward(*inputs[:2], inputs[3], None, results[4], add=True)

    replay = device.record(issue)
    replay()
    replay()
    for result, wanted in zip(results, [y, np.maximum(y + bias, 0), dx, dw, earlier + 2 * dw], strict=True):
        assert relative_error(device.download(result), wanted) < LIMITS[device.float_type]


def operands(shape, random, dtype):
    sizes = [
        (shape.images, *shape.input_size, shape.channels),
        (shape.outputs, shape.group_channels, *shape.window),
        (shape.images, *shape.output_size, shape.outputs),
    ]
    return [random.standard_normal(size, dtype) for size in sizes]


def check_convolution(device, shape, random):
    x, weights, dy = operands(shape, random, device.float_type)
    check(device, device.convolution(shape), x, weights, dy, convolve(shape, x, weights, dy))


def check_deconvolution(device, shape, random):
    dy, weights, x = operands(shape, random, device.float_type)
    dx, y, dw = convolve(shape, dy, weights, x)
    check(device, device.deconvolution(shape), x, weights, dy, (y, dx, dw))

    # A first layer wants no bottom diff, so no pass of the convolution's has seen its top diff.
    result = device.allocate(weights.size)
    device.deconvolution(shape).backward(*map(device.constant, (x, weights, dy)), None, result, add=False)
    assert relative_error(device.download(result), dw) < LIMITS[device.float_type]


def test_winograd_is_chosen_only_where_it_pays():
    def method(*arguments, **settings):
        return type(CpuDevice(1).convolution(shape_of(*arguments, **settings))).__name__

    assert method(64, 20, 50, (12, 12), 5) == method(16, 64, 192, (56, 56), 3, pad=1) == "WinogradConvolution"
    assert method(32, 3, 96, (227, 227), 11, stride=4) == "PhasedConvolution"
    assert method(1, 512, 512, (4, 4), 3, pad=1) == "_DirectForward"  # the filters' transform costs more
    tiled = convolution.WinogradConvolution, convolution.PhasedConvolution
    assert not any(isinstance(CpuDevice(1).convolution(shape), tiled) for shape in DIRECT)


def test_each_pass_takes_the_cheapest_tile_that_it_may():
    shapes = shape_of(64, 20, 50, (12, 12), 5), shape_of(16, 64, 192, (56, 56), 3, pad=1)
    assert [backward_tiling(shape).step for shape in shapes] == [4, 6]
    assert [forward_tiling(shape).step for shape in shapes] == [3, 4]


def test_each_thread_gets_whole_mosaics():
    shape = shape_of(32, 256, 384, (13, 13), 3, pad=1)
    assert backward_tiling(shape, 2).images == 16
    assert backward_tiling(shape, 3).images == backward_tiling(shape, 64).images == 1


def test_the_planes_of_a_huge_batch_stay_within_32_bits():
    shape = shape_of(40, 1024, 1024, (128, 128), 5, pad=2)
    plan, team = _Pass(shape, backward_tiling(shape, 64)), CpuDevice(64)._new_segment().team
    runs = [tiles for _, chunks in plan.crews(team) for tiles in chunks]
    assert [tile for tiles in runs for tile in tiles] == list(range(40 * 32 * 32))
    assert max(map(len, runs)) * plan.planes * shape.channels < MAX_ELEMENTS


def test_a_deep_forward_pass_rounds_little_and_keeps_images_apart(random):
    device, shape = CpuDevice(1), shape_of(4, 256, 64, (30, 30), 3, pad=1)
    x, weights, dy = operands(shape, random, np.float32)
    exact = convolve(shape, x, weights, dy)[0][1:]
    x[0], y = np.nan, device.allocate(dy.size)
    device.convolution(shape).forward(device.constant(x), device.constant(weights), None, y, relu=False)
    error = device.download(y).reshape(dy.shape)[1:] - exact
    assert np.linalg.norm(error) < 3 * 0.6e-6 * np.linalg.norm(exact)  # a direct sum in float32 gives 0.6e-6


def test_a_deconvolution_keeps_images_apart(random):
    device, shape = CpuDevice(1), shape_of(16, 64, 64, (7, 7), 3, pad=1)
    assert backward_tiling(shape, 1).images > 1
    like_y, weights, x = operands(shape, random, np.float32)
    exact = convolve(shape, like_y, weights, x)[1][1:]
    x[0], y = np.nan, device.allocate(like_y.size)
    device.deconvolution(shape).forward(device.constant(x), device.constant(weights), None, y, relu=False)
    assert relative_error(device.download(y).reshape(like_y.shape)[1:], exact) < LIMITS[device.float_type]


@pytest.mark.parametrize("shape", DIRECT + DEPTHWISE + WINOGRAD)
def test_convolution(device, shape, random, chosen_tiles):
    check_convolution(device, shape, random)


@pytest.mark.parametrize("shape", DIRECT + DEPTHWISE + WINOGRAD[:4] + WINOGRAD[-4:])
def test_deconvolution(device, shape, random, chosen_tiles):
    check_deconvolution(device, shape, random)


@pytest.mark.parametrize("threads", [1, 3, 16])
def test_any_number_of_threads(threads, random, chosen_tiles):
    device = CpuDevice(threads)
    for shape in DIRECT[1::3] + DEPTHWISE[:3] + WINOGRAD:
        check_convolution(device, shape, random)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="runs x86 code")
@pytest.mark.parametrize("lanes", [4, 16])
def test_other_vector_widths(lanes, random, chosen_tiles):
    processor = Processor(Target(host_processor().target.triple, "x86-64-v2", ""))
    processor.lanes, processor.registers = lanes, 32  # LLVM splits vectors that are wider than the machine's
    device = CpuDevice(2, processor)
    for shape in (DIRECT[0], DIRECT[6], WINOGRAD[0]):
        check_convolution(device, shape, random)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    "sizes", [(1, 5, 3), (64, 800, 500), (7, 1031, 10), (3000, 12, 20), (301, 197, 53), (20, 70, 131)]
)
def test_inner_product(device, sizes, transposed, random):
    rows, inputs, outputs = sizes
    x, weights, dy = (
        random.standard_normal(s, device.float_type)
        for s in [(rows, inputs), (inputs, outputs), (rows, outputs)]
    )
    exact = x.astype(np.float64)
    y, dx, dw = exact @ weights, dy @ weights.T.astype(np.float64), exact.T @ dy
    if not transposed:
        weights, dw = weights.T, dw.T
    check(device, device.inner_product(ProductShape(*sizes, transposed)), x, weights, dy, (y, dx, dw))


@pytest.mark.parametrize("shape", [(1, 3, 50), (2, 2, 1027), (2, 8, 16), (3, 67, 9), (1, 130, 201)])
@pytest.mark.parametrize("add", [False, True])
def test_transposition(device, shape, add, random):
    source, earlier = random.standard_normal((2, *shape), np.float32)
    target = device.constant(earlier)
    device.transpose(device.constant(source), target, shape, add)
    assert np.array_equal(device.download(target), source.transpose(0, 2, 1).ravel() + add * earlier.ravel())


@pytest.mark.parametrize("seed", range(12))
def test_tiles_cover_any_padding_and_dilation(seed, monkeypatch):
    monkeypatch.setattr(convolution, "direct_cost", lambda shape: math.inf)
    random = np.random.default_rng(seed)
    pad, dilation = random.integers(8, size=2), random.integers(1, 6, size=2)
    size = np.maximum(2 * dilation + 1 - 2 * pad, 1) + random.integers(12, size=2)
    size, pad, dilation = (tuple(values.tolist()) for values in (size, pad, dilation))
    check_convolution(CpuDevice(1), shape_of(6, 16, 8, size, 3, pad=pad, dilation=dilation), random)


def test_tiles_serve_a_backward_pass_whose_forward_pass_is_direct(random, monkeypatch):
    device, shape = CpuDevice(2), shape_of(7, 20, 50, (12, 12), 5)
    monkeypatch.delattr(convolution.DirectConvolution, "_input_gradient")
    assert not isinstance(device.convolution(shape), convolution.WinogradConvolution)
    check_convolution(device, shape, random)

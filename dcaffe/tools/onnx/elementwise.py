"""Converters of the layers that work element by element."""

import operator
from functools import reduce

from dcaffe.core.layer import DeviceLayer, require
from dcaffe.layers.eltwise import Sum
from dcaffe.layers.functions import log_of_base
from dcaffe.layers.scale import Bias, Scale
from dcaffe.tools.onnx.builder import FLOAT, Builder, Value, register_converter

_NAMESAKES = {"AbsVal": "Abs", "BNLL": "Softplus", "Sigmoid": "Sigmoid", "TanH": "Tanh"}


def _namesake(graph: Builder, layer: DeviceLayer, x: Value) -> Value:
    return x.op(_NAMESAKES[layer.type])


for _type in _NAMESAKES:
    register_converter(_type)(_namesake)


@register_converter("ReLU")
def relu(graph: Builder, layer: DeviceLayer, x: Value) -> Value:
    slope = layer.param.relu_param.negative_slope
    return x.op("LeakyRelu", alpha=slope) if slope else x.op("Relu")


@register_converter("ReLU6")
def relu6(graph: Builder, layer: DeviceLayer, x: Value) -> Value:
    slope = layer.param.relu6_param.negative_slope
    return x.op("LeakyRelu", alpha=slope).op("Min", 6.0) if slope else x.op("Clip", 0.0, 6.0)


@register_converter("PReLU")
def prelu(graph: Builder, layer: DeviceLayer, x: Value) -> Value:
    return x.op("PRelu", graph.learned(layer.blobs[0], [-1, *[1] * (x.rank - 2)]))


@register_converter("ELU")
def elu(graph: Builder, layer: DeviceLayer, x: Value) -> Value:
    return x.op("Elu", alpha=layer.param.elu_param.alpha)


@register_converter("Swish")
def swish(graph: Builder, layer: DeviceLayer, x: Value) -> Value:
    return x * (x * layer.param.swish_param.beta).op("Sigmoid")


@register_converter("Clip")
def clip(graph: Builder, layer: DeviceLayer, x: Value) -> Value:
    param = layer.param.clip_param
    return x.op("Clip", param.min, max(param.min, param.max))  # where the bounds cross, Caffe's lower wins


@register_converter("Threshold")
def threshold(graph: Builder, layer: DeviceLayer, x: Value) -> Value:
    return x.op("Greater", layer.param.threshold_param.threshold).op("Cast", to=FLOAT)


@register_converter("Exp")
def exp(graph: Builder, layer: DeviceLayer, x: Value) -> Value:
    param = layer.param.exp_param
    return ((x * param.scale + param.shift) * log_of_base(param.base)).op("Exp")


@register_converter("Log")
def log(graph: Builder, layer: DeviceLayer, x: Value) -> Value:
    param = layer.param.log_param
    return (x * param.scale + param.shift).op("Log") / log_of_base(param.base)


@register_converter("Power")
def power(graph: Builder, layer: DeviceLayer, x: Value) -> Value:
    param = layer.param.power_param
    return (x * param.scale + param.shift) ** param.power


@register_converter("Dropout")
def dropout(graph: Builder, layer: DeviceLayer, x: Value) -> Value:
    require(not layer.training, "with phase: TRAIN it draws random numbers, which have no ONNX form")
    return x


@register_converter("Eltwise")
def eltwise(graph: Builder, layer: DeviceLayer, *bottoms: Value) -> Value:
    param = layer.param.eltwise_param
    if isinstance(layer, Sum):
        terms: list[Value] = [x * weight for x, weight in zip(bottoms, layer.coefficients, strict=True)]
        return reduce(operator.add, terms)
    return (
        reduce(operator.mul, bottoms) if param.operation == param.PROD else bottoms[0].op("Max", *bottoms[1:])
    )


@register_converter("Scale")
def scale(graph: Builder, layer: Scale, x: Value, *given: Value) -> Value:
    factor, *biases = _operands(graph, layer, x, given)
    return sum(biases, x * factor)


@register_converter("Bias")
def bias(graph: Builder, layer: Bias, x: Value, *given: Value) -> Value:
    return sum(_operands(graph, layer, x, given), x)


def _operands(graph: Builder, layer: Scale | Bias, x: Value, given: tuple[Value, ...]) -> list[Value]:
    """Caffe aligns an operand at `axis`, and ONNX at the last axis."""
    after = x.rank - layer.axes[1]
    learned = [graph.learned(blob, blob.shape + (1,) * after) for blob in layer.blobs]
    return [*(_extended(value, after) for value in given), *learned]


@register_converter("Axpy")
def axpy(graph: Builder, layer: DeviceLayer, a: Value, x: Value, y: Value) -> Value:
    return (a if a.rank == x.rank else a.op("Reshape", [0, 0, *[1] * (x.rank - 2)])) * x + y


def _extended(x: Value, axes: int) -> Value:
    return x.op("Unsqueeze", list(range(x.rank, x.rank + axes))) if axes else x

"""Elementary functions of each element."""

import math

from dcaffe.core.layer import Blobs, WithoutGradient, register_layer, require
from dcaffe.kernels import Vector, exp, log, maximum, minimum, power, sqrt, where
from dcaffe.kernels.elementwise import sign
from dcaffe.kernels.language import vector
from dcaffe.layers.neurons import NeuronLayer

_MOST_FACTORS = 8  # a whole power up to this is a product


@register_layer("AbsVal")
class AbsVal(NeuronLayer):
    def value(self, x: Vector) -> Vector:
        return abs(x)

    def gradient(self, x: Vector, dy: Vector) -> Vector:
        return dy * sign(x)


@register_layer("Clip")
class Clip(NeuronLayer):
    def value(self, x: Vector) -> Vector:
        return maximum(minimum(x, self.param.clip_param.max), self.param.clip_param.min)

    def gradient(self, x: Vector, dy: Vector) -> Vector:
        return where((x >= self.param.clip_param.min) & (x <= self.param.clip_param.max), dy, 0.0)


@register_layer("Threshold")
class Threshold(WithoutGradient, NeuronLayer):
    def value(self, x: Vector) -> Vector:
        return where(x > self.param.threshold_param.threshold, 1.0, 0.0)


@register_layer("Exp")
class Exp(NeuronLayer):
    """y = base^(shift + scale * x)."""

    backward_reads_top = True

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        super().setup(bottom, top)
        param = self.param.exp_param
        self._scale, self._shift = (log_of_base(param.base) * term for term in (param.scale, param.shift))

    def value(self, x: Vector) -> Vector:
        return exp(x * self._scale + self._shift)

    def gradient(self, y: Vector, dy: Vector) -> Vector:
        return dy * y * self._scale


@register_layer("Log")
class Log(NeuronLayer):
    """y = the logarithm of shift + scale * x, to the base."""

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        super().setup(bottom, top)
        require(self.param.log_param.base != 1, "there is no logarithm to the base 1")
        self._factor = 1 / log_of_base(self.param.log_param.base)

    def value(self, x: Vector) -> Vector:
        param = self.param.log_param
        return log(x * param.scale + param.shift) * self._factor

    def gradient(self, x: Vector, dy: Vector) -> Vector:
        param = self.param.log_param
        return dy * (param.scale * self._factor) / (x * param.scale + param.shift)


@register_layer("Power")
class Power(NeuronLayer):
    """y = (shift + scale * x)^power."""

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        super().setup(bottom, top)
        require(math.isfinite(self.param.power_param.power), "the power must be finite")

    def value(self, x: Vector) -> Vector:
        param = self.param.power_param
        return _raised(x * param.scale + param.shift, param.power)

    def gradient(self, x: Vector, dy: Vector) -> Vector:
        param = self.param.power_param
        if not (slope := param.power * param.scale):
            return vector(0.0, lanes=x.lanes)
        return dy * slope * _raised(x * param.scale + param.shift, param.power - 1)


def log_of_base(base: float) -> float:
    require(base == -1 or 0 < base < math.inf, f"the base must be above 0, or -1 for e, not {base:g}")
    return 1.0 if base == -1 else math.log(base)


def _raised(x: Vector, exponent: float) -> Vector:
    """Like C's pow, which takes a negative x if the exponent is whole."""
    if exponent < 0:
        return 1 / _raised(x, -exponent)
    if not exponent.is_integer():
        return sqrt(x) if exponent == 0.5 else power(x, exponent)
    if exponent <= _MOST_FACTORS:
        return math.prod([x] * int(exponent), start=vector(1.0, lanes=x.lanes))
    magnitude = power(abs(x), exponent)
    return magnitude * sign(x) if exponent % 2 else magnitude

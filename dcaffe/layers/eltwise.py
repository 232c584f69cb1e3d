"""Eltwise."""

import math
from collections.abc import Sequence

from dcaffe.core.layer import MANY, Blobs, DeviceLayer, register_layer, require
from dcaffe.core.shapes import describe_shapes
from dcaffe.kernels import Grid, Vector, elementwise, where
from dcaffe.proto.caffe_pb2 import EltwiseParameter, LayerParameter

_MOST_BOTTOMS = 512  # they go into one kernel, whose compile time grows faster than their number


@register_layer("Eltwise")
def create_eltwise(param: LayerParameter) -> DeviceLayer:
    operations = {EltwiseParameter.SUM: Sum, EltwiseParameter.PROD: Product, EltwiseParameter.MAX: Maximum}
    return operations[param.eltwise_param.operation](param)


class _Eltwise(DeviceLayer):
    """Combines bottoms of one shape. `gradients` gets the bottoms too if `backward_reads_bottom`."""

    bottom_counts = range(2, MANY)
    works_in_place = True

    def value(self, *x: Vector) -> Vector:
        raise NotImplementedError

    def gradients(self, dy: Vector, *x: Vector) -> list[Vector]:
        raise NotImplementedError

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        param = self.param.eltwise_param
        require(len(bottom) <= _MOST_BOTTOMS, f"it takes at most {_MOST_BOTTOMS} bottoms: chain several")
        require(len(param.coeff) in (0, len(bottom)), "give one coeff for each bottom, or none")
        require(not param.coeff or param.operation != param.PROD, "only a SUM takes coeff")
        self.coefficients = list(param.coeff) or [1.0] * len(bottom)

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        shapes = describe_shapes(bottom)
        require(
            len({blob.shape for blob in bottom}) == 1, f"its bottoms must have one shape, but are {shapes}"
        )
        top[0].reshape_like(bottom[0])

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        inputs = [blob.device_data for blob in bottom]
        kernel = elementwise.apply.given(function=self.value)
        self.device.launch(kernel, Grid((), top[0].count), inputs, [top[0].device_data])

    def backward(self, top: Blobs, propagate_down: Sequence[bool], bottom: Blobs) -> None:
        inputs = [top[0].device_diff, *(blob.device_data for blob in bottom if self.backward_reads_bottom)]
        outputs = [
            blob.device_diff if wanted else None for blob, wanted in zip(bottom, propagate_down, strict=True)
        ]
        self.device.launch(
            elementwise.apply.given(function=self.gradients), Grid((), top[0].count), inputs, outputs
        )


class Sum(_Eltwise):
    backward_reads_bottom = False

    def value(self, *x: Vector) -> Vector:
        first, *rest = (term * weight for term, weight in zip(x, self.coefficients, strict=True))
        return sum(rest, first)

    def gradients(self, dy: Vector, *x: Vector) -> list[Vector]:
        return [dy * weight for weight in self.coefficients]


class Product(_Eltwise):
    def value(self, *x: Vector) -> Vector:
        return math.prod(x[1:], start=x[0])

    def gradients(self, dy: Vector, *x: Vector) -> list[Vector]:
        return [self.value(dy, *x[:index], *x[index + 1 :]) for index in range(len(x))]


class Maximum(_Eltwise):
    def value(self, *x: Vector) -> Vector:
        return self._winner(x)[0]

    def gradients(self, dy: Vector, *x: Vector) -> list[Vector]:
        _, winner = self._winner(x)
        return [where(winner.equals(index), dy, 0.0) for index in range(len(x))]

    @staticmethod
    def _winner(x: Sequence[Vector]) -> tuple[Vector, Vector]:
        """As in Caffe, the second bottom wins a tie with the first, and later ones lose ties."""
        best, winner = where(x[0] > x[1], x[0], x[1]), where(x[0] > x[1], 0, 1)
        for index, value in enumerate(x[2:], start=2):
            best, winner = where(value > best, value, best), where(value > best, index, winner)
        return best, winner

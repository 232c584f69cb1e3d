"""What Convolution and InnerProduct have in common."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from dcaffe.core.blob import Arrangement, Blob, writing_diff
from dcaffe.core.layer import Blobs, DeviceLayer
from dcaffe.devices.buffer import Buffer
from dcaffe.devices.linear import Linear
from dcaffe.kernels import Grid, elementwise

Shape = TypeVar("Shape")


class LinearLayer(DeviceLayer):
    """Each top is its bottom times the weights, plus a bias. Both passes can take on a following ReLU."""

    outputs: int
    _shape: object = None

    def arrange(self, blob: Blob) -> Arrangement:
        """A bottom or a top, with the axis that the weights act on last."""
        raise NotImplementedError

    def plan_products(self, make: Callable[[Shape], Linear], shape: Shape, bottom: Blobs) -> None:
        """One for each bottom, or none for an empty batch.

        They stay while the shape does, since backward uses what forward derived.
        """
        if shape != self._shape:
            self._products = [make(shape) for blob in bottom if blob.count]
            self._shape = shape

    def forward(
        self, bottom: Blobs, top: Blobs, relu: bool = False, stand_ins: Sequence[Buffer] = ()
    ) -> None:
        """`stand_ins` take the place of the weights and the bias."""
        weights, *rest = stand_ins or [blob.device_data for blob in self.blobs]
        bias = rest[0] if rest else None
        for product, x, y in zip(self._products, bottom, top, strict=False):
            with self.arrange(y).writing("data") as output:
                product.forward(self.arrange(x).data(), weights, bias, output, relu)

    def backward(self, top: Blobs, propagate_down: Sequence[bool], bottom: Blobs) -> None:
        for blob in top[: len(self._products)]:
            self.bias_backward(blob, relu=False)
        self.product_backward(top, propagate_down, bottom)

    def bias_backward(self, top: Blob, relu: bool) -> None:
        """Take the diff back through any ReLU, and sum it for the bias."""
        dy = self.arrange(top).diff()
        rectified = self.arrange(top).last_data() if relu else None
        grid = Grid((top.count // self.outputs,), self.outputs)
        bias_diff, add = self.gradient_target(1)
        if bias_diff is not None:
            self.device.launch(elementwise.bias_backward, grid, dy, rectified, bias_diff, add=add)
        elif rectified is not None:
            self.device.launch(elementwise.rectify_backward, grid, dy, rectified)

    def product_backward(self, top: Blobs, propagate_down: Sequence[bool], bottom: Blobs) -> None:
        for product, x, y, wanted in zip(self._products, bottom, top, propagate_down, strict=False):
            inputs, weights, dy = self.arrange(x), self.blobs[0].device_data, self.arrange(y).last_diff()
            weights_diff, add = self.gradient_target(0)
            with writing_diff(inputs, wanted) as dx:
                product.backward(inputs.last_data(), weights, dy, dx, weights_diff, add)

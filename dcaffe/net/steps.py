"""The units of a net's execution plan: single layers, and runs of layers that are done as one."""

from collections.abc import Mapping, Sequence

from dcaffe.core.blob import Blob
from dcaffe.kernels import Grid, elementwise
from dcaffe.layers.batch_norm import BatchNorm
from dcaffe.layers.concat import Concat
from dcaffe.layers.convolution import Convolution
from dcaffe.layers.linear import LinearLayer
from dcaffe.net.node import Node


class Step:
    """One layer. Its blobs are the node's, until the plan swaps in versions of those written in place."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        first, last = nodes[0], nodes[-1]
        self.nodes = nodes
        self.layer, self.place = first.layer, first.place
        self.bottom, self.propagate_down = list(first.bottom), list(first.propagate_down)
        self.top, self.loss_weights = list(last.top), last.loss_weights
        self.needs_backward = last.needs_backward
        self.reads_bottom = self.needs_backward and self.layer.backward_reads_bottom
        self.reads_top = self.needs_backward and self.layer.backward_reads_top

    def reshape(self) -> None:
        self.layer.reshape(self.bottom, self.top)

    def forward(self) -> None:
        self.layer.forward(self.bottom, self.top)

    def backward(self) -> None:
        self.layer.backward(self.top, self.propagate_down, self.bottom)


class RectifiedLinear(Step):
    """Convolution or InnerProduct, and a ReLU."""

    layer: LinearLayer

    def __init__(self, nodes: Sequence[Node]) -> None:
        super().__init__(nodes)
        self.reads_top = self.needs_backward

    def forward(self) -> None:
        self.layer.forward(self.bottom, self.top, relu=True)

    def backward(self) -> None:
        if self.reads_top:
            self.layer.bias_backward(self.top[0], relu=True)
        self.layer.product_backward(self.top, self.propagate_down, self.bottom)

    def hand_over_relu(self) -> LinearLayer:
        """The reader of the top will mask its diff and sum that for the bias, so the top need not be kept."""
        self.reads_top = False
        return self.layer


class PoolingOfRectified(Step):
    """A maximum is positive just where its ReLU let it through, so the smaller, pooled diff can be masked."""

    def __init__(self, node: Node, source: RectifiedLinear) -> None:
        super().__init__([node])
        self._source, self.reads_top = source.hand_over_relu(), True

    def backward(self) -> None:
        self._source.bias_backward(self.top[0], relu=True)
        super().backward()


class ConcatOfRectified(Step):
    """Masks the diffs of some bottoms, given by their positions, while it copies them."""

    layer: Concat

    def __init__(self, node: Node, sources: Mapping[int, RectifiedLinear]) -> None:
        super().__init__([node])
        self._sources = {position: source.hand_over_relu() for position, source in sources.items()}
        self.reads_top = True

    def backward(self) -> None:
        whole, start = self.top[0], 0
        others = [wanted and at not in self._sources for at, wanted in enumerate(self.propagate_down)]
        self.layer.backward(self.top, others, self.bottom)
        for position, part in enumerate(self.bottom):
            if position in self._sources:
                bias_diff, add = self._sources[position].gradient_target(1)
                grid = Grid((part.count // part.shape[1],), part.shape[1])
                band = whole.device_diff[start:], whole.device_data[start:], whole.shape[1]
                self.layer.device.launch(
                    elementwise.band_backward, grid, *band, part.device_diff, bias_diff, add=add
                )
            start += part.shape[1]


class NormalizedBlock(Step):
    """BatchNorm and any of: Scale; the sum with a shortcut, which is the second bottom; ReLU; Split."""

    layer: BatchNorm

    def __init__(self, nodes: Sequence[Node], scale: Node | None, shortcut: Blob | None, relu: bool) -> None:
        super().__init__(nodes)
        self.scale, self.relu = scale.layer if scale else None, relu
        if shortcut is not None:
            self.bottom.append(shortcut)
            self.propagate_down.append(True)
            self.reads_top = self.needs_backward and relu

    def reshape(self) -> None:
        self.layer.reshape(self.bottom[:1], self.top[:1])
        for node in self.nodes[1:]:  # they only check their shapes, and stay ready to run alone
            node.layer.reshape([self.top[0], *self.bottom[1:]][: len(node.bottom)], self.top[:1])
        for copy in self.top[1:]:
            copy.become_alias(self.top[0])

    def forward(self) -> None:
        self.layer.forward(self.bottom[:1], self.top, self.scale, self._shortcut, self.relu)

    def backward(self) -> None:
        self.layer.backward(
            self.top, self.propagate_down, self.bottom[:1], self.scale, self._shortcut, self.relu
        )

    @property
    def _shortcut(self) -> Blob | None:
        return self.bottom[1] if len(self.bottom) > 1 else None


class NormalizedConvolution(Step):
    """Convolution and a NormalizedBlock of fixed statistics, with no shortcut and no backward pass."""

    layer: Convolution

    def __init__(self, convolution: Node, block: NormalizedBlock) -> None:
        super().__init__([convolution, *block.nodes])
        self._block = block
        block.bottom = block.top = self.top  # one list, so that the block sees what the plan swaps in

    def reshape(self) -> None:
        super().reshape()
        self._block.reshape()

    def forward(self) -> None:
        block, parameters = self._block, [blob.device_data for blob in self.layer.blobs]
        if parameters[0].size < self.top[0].count:  # make the one pass over whichever is smaller
            self.layer.forward(
                self.bottom, self.top, block.relu, block.layer.fold_into(parameters, block.scale)
            )
        else:
            super().forward()
            block.forward()

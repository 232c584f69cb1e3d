"""Finding the runs of layers that can be done as one step."""

from collections.abc import Callable, Collection, Iterator, Sequence

from dcaffe.core.blob import Blob
from dcaffe.layers.batch_norm import BatchNorm
from dcaffe.layers.concat import Concat
from dcaffe.layers.convolution import Convolution, Deconvolution
from dcaffe.layers.eltwise import Sum
from dcaffe.layers.linear import LinearLayer
from dcaffe.layers.neurons import ReLU
from dcaffe.layers.pooling import Pooling
from dcaffe.layers.scale import Scale
from dcaffe.layers.split import Split
from dcaffe.net.node import Node
from dcaffe.net.steps import (
    ConcatOfRectified,
    NormalizedBlock,
    NormalizedConvolution,
    PoolingOfRectified,
    RectifiedLinear,
    Step,
)
from dcaffe.proto.caffe_pb2 import PoolingParameter


def fuse(nodes: Sequence[Node], inspectable: bool, cuts: Collection[int]) -> list[Step]:
    """In an inspectable net only neighbours that work in place fuse. No step spans a cut, a node's index."""
    readers: dict[Node, Node] = {}  # of each node's first top
    writers: dict[Blob, Node] = {}
    for node in nodes:
        readers.update((writers[blob], node) for blob in node.bottom if writers[blob].top[0] is blob)
        writers.update(dict.fromkeys(node.top, node))

    taken: set[Node] = set()

    def successor(last: Node) -> Node | None:
        """The reader that may be done in one step with `last`."""
        reader = readers.get(last)
        if reader is None or reader.index in cuts:
            return None
        if len(last.top) != 1 or any(last.loss_weights) or reader.layer.param.propagate_down:
            return None
        if inspectable and not (reader.top == reader.bottom == last.top and reader.index == last.index + 1):
            return None
        return reader

    def extend(chain: list[Node], suits: Callable[[Node], bool]) -> Node | None:
        reader = successor(chain[-1])
        if reader is None or reader in taken or not suits(reader):
            return None
        chain.append(reader)
        return reader

    def is_relu_free_to_mask(node: Node) -> bool:
        """A fused ReLU masks its top's diff, which must not be a loss weight or one that a script set."""
        is_expendable = node in readers or node.top == node.bottom or not node.needs_backward
        return _is_plain_relu(node) and is_expendable and not any(node.loss_weights)

    steps: dict[Node, Step] = {}  # by their first nodes
    # From the end, so that of two branches that meet in a sum the later one, whose output is fresh, takes it.
    for node in reversed(nodes):
        chain = [node]
        if isinstance(node.layer, LinearLayer) and extend(chain, is_relu_free_to_mask):
            step: Step = RectifiedLinear(chain)
        elif (reader := successor(node)) and (folded := _folded(node, steps.get(reader))):
            step, chain = folded, list(folded.nodes)
        elif isinstance(node.layer, BatchNorm):
            scale = None if node.layer.has_scale else extend(chain, _is_channel_scale)
            normalized = chain[-1].top[0]
            addition = extend(chain, _is_plain_sum)
            relu = extend(chain, _is_plain_relu)
            shortcut = None
            if addition:
                shortcut = next(blob for blob in addition.bottom if blob is not normalized)
                extend(chain, lambda reader: isinstance(reader.layer, Split))
            step = NormalizedBlock(chain, scale, shortcut, relu is not None)
        else:
            step = Step(chain)
        if len(chain) > 1:
            taken.update(chain)
            for absorbed in chain[1:]:
                steps.pop(absorbed, None)
        steps[node] = step
    ordered = sorted(steps.values(), key=lambda step: step.nodes[-1].index)
    return ordered if inspectable else list(_with_relus_handed_over(ordered, readers.keys()))


def _with_relus_handed_over(steps: Sequence[Step], read: Collection[Node]) -> Iterator[Step]:
    """Max pooling and Concat can do the backward pass of a ReLU before them at almost no cost."""
    writers: dict[Blob, Step] = {}
    for step in steps:
        node, layer = step.nodes[0], step.layer
        sources = {
            position: writer
            for position, blob in enumerate(step.bottom)
            if isinstance(writer := writers[blob], RectifiedLinear)
            and step.needs_backward
            and step.propagate_down[position]
            and _learns_bias_by_channel(writer)
        }
        writers.update(dict.fromkeys(step.top, step))
        if not sources or len(step.top) != 1 or step.top[0] in step.bottom:
            yield step
        elif isinstance(layer, Concat) and layer.axis == 1:
            yield ConcatOfRectified(node, sources)
        elif _is_max_pooling(node) and node in read and not any(step.loss_weights):  # its diff is expendable
            yield PoolingOfRectified(node, sources[0])
        else:
            yield step


def _learns_bias_by_channel(step: RectifiedLinear) -> bool:
    layer = step.layer
    is_by_channel = isinstance(layer, Convolution) and layer.window.axis == 1 and step.top[0].is_channels_last
    return is_by_channel and step.needs_backward and any(layer.param_propagate_down[1:])


def _is_max_pooling(node: Node) -> bool:
    return type(node.layer) is Pooling and node.layer.param.pooling_param.pool == PoolingParameter.MAX


def _folded(node: Node, block: Step | None) -> Step | None:
    if not isinstance(node.layer, Convolution) or isinstance(node.layer, Deconvolution):
        return None
    if not isinstance(block, NormalizedBlock) or block.layer.uses_batch or len(block.bottom) > 1:
        return None
    is_forward_only = not any(member.needs_backward for member in (node, *block.nodes))
    return NormalizedConvolution(node, block) if is_forward_only and node.layer.window.axis == 1 else None


def _is_plain_relu(node: Node) -> bool:
    return type(node.layer) is ReLU and node.layer.slope == 0


def _is_channel_scale(node: Node) -> bool:
    param = node.layer.param.scale_param
    return type(node.layer) is Scale and node.layer.learns_scale and param.axis == param.num_axes == 1


def _is_plain_sum(node: Node) -> bool:
    """A sum that writes over one of its terms is left alone."""
    return type(node.layer) is Sum and node.layer.coefficients == [1, 1] and node.top[0] not in node.bottom

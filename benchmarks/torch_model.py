"""Turns a training prototxt into the PyTorch model that one would write by hand.

The result is a torch.fx module: straight-line Python over ordinary `nn` layers, with no interpreter between
them, which torch.compile takes as one graph.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx, nn

from benchmarks.torch_layers import (
    contrastive_loss,
    convolution,
    crop,
    initialised,
    learns,
    pooling,
    require,
    softmax_loss,
    unsupported,
)
from dcaffe.errors import CaffeError
from dcaffe.proto import caffe_pb2 as pb

# Their backward passes do not read their outputs, so the only reader of one may overwrite it.
_OUTPUT_NOT_SAVED = (nn.Conv2d, nn.Linear, nn.BatchNorm2d, nn.BatchNorm1d, nn.MaxPool2d, nn.AvgPool2d)
_WITH_WEIGHTS = ("Convolution", "Deconvolution", "InnerProduct")


def build_model(net: pb.NetParameter, image_shape: Sequence[int]) -> fx.GraphModule:
    """Return a module from (images, labels) to the weighted loss. `image_shape` begins with the batch."""
    translator = _Translator(image_shape)
    for layer in net.layer:
        translator.add(layer)
    return translator.finish()


class _Translator:
    """Grows the graph layer by layer, passing a batch through it to learn each blob's shape."""

    def __init__(self, image_shape: Sequence[int]) -> None:
        self.graph = fx.Graph()
        self.modules: dict[str, nn.Module] = {}
        self.frozen_statistics: list[nn.Module] = []
        self.images, self.labels = self.graph.placeholder("images"), self.graph.placeholder("labels")
        self.samples = {
            self.images: torch.zeros(image_shape),
            self.labels: torch.zeros(image_shape[0], dtype=torch.int64),
        }
        self.blobs: dict[str, fx.Node] = {}
        self.losses: list[fx.Node] = []
        self.shared: dict[str, nn.Parameter] = {}

    def add(self, layer: pb.LayerParameter) -> None:
        bottoms = [self.blobs.get(name) for name in layer.bottom]
        if layer.type in ("Data", "Input"):
            self.blobs.update(zip(layer.top, (self.images, self.labels), strict=True))
        elif layer.type in ("SoftmaxWithLoss", "ContrastiveLoss"):
            self.losses.append(self._loss(layer))
        elif layer.type == "Slice":
            require(not layer.slice_param.slice_point, layer, "slice points")
            parts = self._function(torch.chunk, bottoms[0], len(layer.top), layer.slice_param.axis)
            self.blobs.update(
                (name, self._function(operator.getitem, parts, at)) for at, name in enumerate(layer.top)
            )
        elif layer.type not in ("Accuracy", "DummyData"):  # the latter only says that sequences go on
            self.blobs[layer.top[0]] = top = self._translate(layer, bottoms)
            if (module := self.modules.get(top.target)) is not None and layer.type in _WITH_WEIGHTS:
                module.layer_name = layer.name
                for spec, (role, own) in zip(layer.param, list(module.named_parameters()), strict=False):
                    setattr(module, role, self.shared.setdefault(spec.name, own) if spec.name else own)

    def finish(self) -> fx.GraphModule:
        if not self.losses:
            raise CaffeError("the PyTorch peer needs a SoftmaxWithLoss layer")
        total = functools.reduce(lambda a, b: self.graph.call_function(operator.add, (a, b)), self.losses)
        self.graph.output(total)
        self._work_in_place()
        model = fx.GraphModule(self.modules, self.graph).train()
        for module in self.frozen_statistics:
            module.eval()
        return model

    def _translate(self, layer: pb.LayerParameter, bottoms: list[fx.Node]) -> fx.Node:
        x = bottoms[0]
        shape = self.samples[x].shape
        match layer.type:
            case "Convolution" | "Deconvolution":
                require(len(bottoms) == 1 and len(shape) == 4, layer, "anything but one 2-D image")
                return self._module(initialised(convolution(layer, shape[1]), layer), x)
            case "InnerProduct":
                param = layer.inner_product_param
                require(param.axis == 1, layer, "an axis other than 1")
                linear = nn.Linear(math.prod(shape[1:]), param.num_output, param.bias_term)
                rows = self._function(torch.flatten, x, 1) if len(shape) > 2 else x
                return self._module(initialised(linear, layer), rows)
            case "Pooling":
                return self._module(pooling(layer, shape[2:]), x)
            case "ReLU":
                slope = layer.relu_param.negative_slope
                return self._module(nn.LeakyReLU(slope) if slope else nn.ReLU(), x)
            case "PReLU":
                return self._module(nn.PReLU(1 if layer.prelu_param.channel_shared else shape[1]), x)
            case "TanH":
                return self._function(torch.tanh, x)
            case "Sigmoid":
                return self._function(torch.sigmoid, x)
            case "Dropout":
                return self._module(nn.Dropout(layer.dropout_param.dropout_ratio), x)
            case "LRN":
                lrn = layer.lrn_param
                require(lrn.norm_region == lrn.ACROSS_CHANNELS, layer, "LRN within a channel")
                return self._module(nn.LocalResponseNorm(lrn.local_size, lrn.alpha, lrn.beta, lrn.k), x)
            case "BatchNorm":
                return self._batch_norm(layer, x)
            case "Scale":
                return self._fold_scale(layer, x)
            case "Eltwise":
                return self._eltwise(layer, bottoms)
            case "Crop":
                return self._function(
                    crop, x, tuple(self.samples[bottoms[1]].shape[2:]), [*layer.crop_param.offset, 0][0]
                )
            case "Reshape":
                return self._function(torch.reshape, x, tuple(layer.reshape_param.shape.dim))
            case "Tile":
                return self._function(
                    torch.repeat_interleave, x, layer.tile_param.tiles, layer.tile_param.axis
                )
            case "LSTM":
                return self._function(
                    operator.getitem, self._module(nn.LSTM(shape[2], layer.recurrent_param.num_output), x), 0
                )
            case "Concat":
                return self._function(torch.cat, bottoms, layer.concat_param.axis)
        raise unsupported(layer, f"the type {layer.type}")

    def _batch_norm(self, layer: pb.LayerParameter, x: fx.Node) -> fx.Node:
        param, shape = layer.batch_norm_param, self.samples[x].shape
        kind = nn.BatchNorm2d if len(shape) == 4 else nn.BatchNorm1d
        norm = kind(shape[1], param.eps, momentum=1 - param.moving_average_fraction)
        norm.requires_grad_(False)  # an identity, unless a Scale follows
        norm.num_batches_tracked = None  # unused with a momentum, but would cost a kernel in every step
        if param.use_global_stats:
            self.frozen_statistics.append(norm)
        return self._module(norm, x)

    def _fold_scale(self, layer: pb.LayerParameter, x: fx.Node) -> fx.Node:
        norm = self.modules.get(x.target)
        follows_norm = isinstance(norm, nn.BatchNorm1d | nn.BatchNorm2d) and len(layer.bottom) == 1
        require(follows_norm, layer, "a Scale that does not follow a BatchNorm")
        norm.weight.requires_grad_(learns(layer, 0))
        norm.bias.requires_grad_(layer.scale_param.bias_term and learns(layer, 1))
        return x

    def _eltwise(self, layer: pb.LayerParameter, bottoms: list[fx.Node]) -> fx.Node:
        param = layer.eltwise_param
        for index, coefficient in enumerate(param.coeff):
            if coefficient != 1:
                bottoms[index] = self._function(torch.mul, bottoms[index], coefficient)
        combine = {param.SUM: torch.add, param.PROD: torch.mul, param.MAX: torch.maximum}[param.operation]
        return functools.reduce(functools.partial(self._function, combine), bottoms)

    def _loss(self, layer: pb.LayerParameter) -> fx.Node:
        function = contrastive_loss if layer.type == "ContrastiveLoss" else softmax_loss
        loss = self.graph.call_function(function, tuple(self.blobs[name] for name in layer.bottom))
        weight = layer.loss_weight[0] if layer.loss_weight else 1
        return loss if weight == 1 else self.graph.call_function(operator.mul, (loss, weight))

    def _module(self, module: nn.Module, x: fx.Node) -> fx.Node:
        name = f"layer{len(self.modules)}"
        self.modules[name] = module
        node = self.graph.call_module(name, (x,))
        with torch.no_grad():
            self.samples[node] = module.eval()(self.samples[x])
        return node

    def _function(self, function: Callable[..., torch.Tensor], *arguments: Any) -> fx.Node:
        node = self.graph.call_function(function, arguments)
        self.samples[node] = function(*fx.node.map_arg(arguments, self.samples.__getitem__))
        return node

    def _work_in_place(self) -> None:
        """Let ReLUs and sums overwrite an operand that nothing else needs, as torchvision's models do."""

        def spare(node: fx.Node) -> bool:
            unsaved = isinstance(self.modules.get(node.target), _OUTPUT_NOT_SAVED)
            return len(node.users) == 1 and (unsaved or node.target in (torch.add, "add_", torch.cat))

        for node in self.graph.nodes:
            module = self.modules.get(node.target)
            if isinstance(module, nn.ReLU):
                module.inplace = spare(node.args[0])
            elif node.target is torch.add and any(map(spare, node.args)):
                node.op, node.target = "call_method", "add_"
                node.args = node.args[::-1] if spare(node.args[1]) else node.args

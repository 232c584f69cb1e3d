"""The error of float32 gradients against float64 ones, ours and PyTorch's, on equal weights and input."""

from collections.abc import Iterator

import numpy as np
import torch

import dcaffe
from benchmarks.nets import ALL_WORKLOADS, with_inputs
from benchmarks.results import table
from benchmarks.torch_model import build_model
from dcaffe.devices import precision_set_to
from dcaffe.formats.prototxt import inline_net

_NETS = ("lenet", "cifar10_quick", "alexnet", "googlenet", "vgg16", "squeezenet", "mobilenet", "resnet50")
_BATCHES = 8


def report(names: tuple[str, ...] = _NETS) -> str:
    """One flipped ReLU can outweigh all rounding, in either contender. So a single batch says little."""
    rows = []
    for name in names:
        samples = np.array(list(errors(name)))
        ours, theirs = np.median(samples, axis=0)
        worst = (f"{error:.1e}" for error in samples.max(axis=0))
        rows.append([name, f"{ours:.1e}", f"{theirs:.1e}", f"{ours / theirs:.2f}", *worst])
    heading = f"Relative L2 error of the weights' gradient: the median of {_BATCHES} random batches."
    columns = ["net", "dcaffe", "PyTorch", "dcaffe / PyTorch", "dcaffe, worst", "PyTorch, worst"]
    return f"{heading}\n\n{table(columns, rows)}"


def errors(name: str) -> Iterator[list[float]]:
    """Ours and PyTorch's for each batch, of the size that is timed: the size decides the algorithms."""
    param = with_inputs(ALL_WORKLOADS[name], ALL_WORKLOADS[name].cpu_batch)
    for layer in param.layer:
        if layer.type == "Dropout":
            layer.dropout_param.dropout_ratio = 0
    random, shape = np.random.default_rng(0), tuple(param.layer[0].input_param.shape[0].dim)
    model = build_model(param, shape).to(memory_format=torch.channels_last)
    modules = {module.layer_name: module for module in model.modules() if hasattr(module, "layer_name")}
    nets = []
    for precision in ("fp32", "fp64"):
        with precision_set_to(precision):
            nets.append(dcaffe.Net(inline_net(param, name), dcaffe.TRAIN, seed=0, inspectable=False))
    for layer, module in modules.items():
        nets[1].params[layer][0].data[...] = weights = nets[0].params[layer][0].data
        module.weight.data[...] = torch.from_numpy(weights)

    for _ in range(_BATCHES):
        images, labels = random.standard_normal(shape, np.float32), random.integers(10, size=shape[0])
        for net in nets:
            net.clear_param_diffs()
            net.forward(data=images, label=labels)
            net.backward()
        ours, exact = (
            np.concatenate([net.params[layer][0].diff.ravel() for layer in modules]) for net in nets
        )
        model.zero_grad()
        model(
            torch.from_numpy(images).to(memory_format=torch.channels_last), torch.from_numpy(labels)
        ).backward()
        theirs = np.concatenate([module.weight.grad.numpy().ravel() for module in modules.values()])
        yield [float(np.linalg.norm(gradient - exact) / np.linalg.norm(exact)) for gradient in (ours, theirs)]

"""The net, with pycaffe's names."""

from __future__ import annotations

import logging
import os
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from itertools import chain

import numpy as np
from numpy.typing import ArrayLike

from dcaffe.core.blob import Blob
from dcaffe.core.group import Group, SingleRank
from dcaffe.core.layer import Position, require
from dcaffe.core.seeds import derive_seed, new_seed
from dcaffe.core.shapes import describe_shape
from dcaffe.devices import current_device
from dcaffe.devices.base import Device
from dcaffe.devices.buffer import Buffer
from dcaffe.errors import CaffeError
from dcaffe.formats.definition import NetDefinition
from dcaffe.formats.files import FilePath, errors_in
from dcaffe.formats.names import suggestion
from dcaffe.formats.prototxt import read_net
from dcaffe.layers.source import Source
from dcaffe.net.conveniences import Conveniences
from dcaffe.net.debug_info import attach_debug_info
from dcaffe.net.graph import UNNAMED_TOP, Graph
from dcaffe.net.mirrors import Mirrors
from dcaffe.net.parameters import Parameters, list_names
from dcaffe.net.plan import Plan
from dcaffe.net.runner import Arrays, Runner
from dcaffe.proto.caffe_pb2 import TEST, TRAIN, NetState

logger = logging.getLogger(__name__)

_FILLERS, _LAYERS = range(2)  # what is derived from a net's seed


class Net(Conveniences):
    """`Net(prototxt, phase, weights=...)`, or `Net(prototxt, weights, phase)`.

    With `inspectable=False`, `blobs` holds only the inputs and outputs. That lets layers fuse across the
    inner blobs and reuse their memory. If it is also `forward_only`, none is kept for a backward pass.
    """

    device: Device
    params: OrderedDict[str, list[Blob]]

    def __init__(
        self,
        network_file: FilePath | NetDefinition,
        *arguments: FilePath | int | list[str] | None,
        phase: int | None = None,
        weights: FilePath | None = None,
        level: int = 0,
        stages: Sequence[str] | None = None,
        inspectable: bool = True,
        seed: int | None = None,
        share_with: Net | None = None,
        forward_only: bool = False,
    ) -> None:
        for argument in arguments:  # pycaffe takes them in two orders
            if isinstance(argument, str | os.PathLike):
                weights = argument
            elif isinstance(argument, list):
                stages = argument
            elif phase is None:
                phase = argument
            elif argument is not None:
                level = argument
        if phase not in (TRAIN, TEST):
            raise CaffeError("a Net needs a phase, TRAIN or TEST")
        require(abs(level) < 2**31, f"level {level} is out of range")
        definition = network_file if isinstance(network_file, NetDefinition) else read_net(network_file)
        state = NetState(phase=TRAIN if phase == TRAIN else TEST, level=level)
        state.stage.extend(definition.param.state.stage)
        state.stage.extend([stages] if isinstance(stages, str) else stages or [])

        self.debug_info = definition.param.debug_info  # a solver turns it off between displays
        inspectable = inspectable or self.debug_info
        self.name, self.phase = definition.param.name, phase
        self.device = share_with.device if share_with else current_device()
        self.graph = graph = Graph(definition, state, self.device)
        layers = [node.layer for node in graph.nodes]
        self.layers = [layer.face for layer in layers]
        self._layer_names = [layer.param.name for layer in layers]
        self.layer_dict = OrderedDict(zip(self._layer_names, self.layers, strict=True))
        self.bottom_names = OrderedDict((layer.param.name, list(layer.param.bottom)) for layer in layers)
        self.top_names = OrderedDict(
            (node.layer.param.name, list(node.layer.param.top) or [UNNAMED_TOP] * len(node.top))
            for node in graph.nodes
        )
        self.params, self.inputs, self.outputs = graph.params, graph.inputs, graph.outputs
        shown = graph.blobs.keys() if inspectable else {*self.inputs, *self.outputs}
        self.blobs = OrderedDict((name, blob) for name, blob in graph.blobs.items() if name in shown)
        self.blob_loss_weights = OrderedDict(
            (name, blob.diff_storage.loss_weight) for name, blob in self.blobs.items()
        )

        self.parameters = Parameters(graph.nodes)
        visible = list(self.blobs.values())
        self.mirrors = Mirrors(visible + self.parameters.blobs)
        self.runner = Runner(graph, Plan(graph, inspectable, visible, forward_only), self.mirrors)
        seed = new_seed() if seed is None else seed
        self.parameters.initialize(derive_seed(seed, _FILLERS), share_with.params if share_with else {})
        self.seek(0, SingleRank(), seed)
        if weights is not None:
            self.copy_from(weights)
        if self.debug_info:
            attach_debug_info(self, graph.nodes, lambda: self.debug_info)
        logger.debug("Network initialization done.")

    # Passes.

    def forward(
        self,
        blobs: Sequence[str] | None = None,
        start: str | None = None,
        end: str | None = None,
        **inputs: ArrayLike,
    ) -> Arrays:
        """Run the layers from `start` to `end`. Return the data of the outputs, and of `blobs`."""
        self._feed("data", inputs, self.inputs)
        self.runner.forward(self._index(start, 0), self._index(end, len(self.layers) - 1))
        names = self.outputs if end is None else self.top_names[end]
        return {name: self._blob(name).data for name in (*names, *(blobs or []))}

    def backward(
        self,
        diffs: Sequence[str] | None = None,
        start: str | None = None,
        end: str | None = None,
        **outputs: ArrayLike,
    ) -> Arrays:
        """Run the layers from `start` back to `end`. Return the diffs of the inputs, and of `diffs`."""
        self._feed("diff", outputs, self.outputs)
        self.runner.backward(self._index(start, len(self.layers) - 1), self._index(end, 0))
        names = self.inputs if end is None else self.bottom_names[end]
        return {name: self._blob(name).diff for name in (*names, *(diffs or []))}

    def set_input_arrays(self, data: np.ndarray, labels: np.ndarray) -> None:
        """Give the net's MemoryData layer its samples."""
        for node in self.graph.nodes:
            if receive := getattr(node.layer, "set_input_arrays", None):
                with errors_in(node.place):
                    receive(data, labels)
                return
        raise CaffeError("set_input_arrays needs a net with a MemoryData layer")

    def reshape(self) -> None:
        """Carry the inputs' shapes through the net. Every forward pass does this too."""
        with self.synchronized():
            self.runner.plan.reshape_all()

    def clear_param_diffs(self) -> None:
        with self.synchronized():
            for parameter in self.parameters.owned:
                self.device.fill(parameter.blob.device_diff, 0)

    @property
    def loss(self) -> float:
        """Of the last forward pass."""
        return float(self.device.download(self.runner.plan.loss)[0])

    def _forward(self, start: int, end: int) -> float:
        self.runner.forward(start, end)
        return self.loss

    def _backward(self, start: int, end: int) -> None:
        self.runner.backward(start, end)

    # Weights.

    def copy_from(self, path: FilePath) -> None:
        """Load the weights of the layers that the file has, by name."""
        with self.synchronized():
            if missing := self.parameters.load(path):
                logger.warning(
                    "%s has no weights for %s; they keep the values they had", path, list_names(missing)
                )

    load_hdf5 = copy_from

    def save(self, path: FilePath) -> None:
        with self.synchronized():
            self.parameters.save(path, self.name, hdf5=False)

    def save_hdf5(self, path: FilePath) -> None:
        with self.synchronized():
            self.parameters.save(path, self.name, hdf5=True)

    def share_with(self, other: Net) -> None:
        """Use the other net's weights, not copies of them, in the layers of the same name."""
        if other.device is not self.device:
            raise CaffeError("nets on different devices cannot share weights")
        self.parameters.share_with(other.params)

    # What solvers and tools use.

    def read_outputs(self) -> Arrays:
        """Copies of the outputs' data, flat."""
        return {name: self.blobs[name].data_storage.read() for name in self.outputs}

    def average_outputs(
        self, passes: int, after_pass: Callable[[int], None] | None = None
    ) -> tuple[float, Arrays]:
        """The mean loss and the mean outputs, flat, of some forward passes."""
        return self.runner.average({name: self.blobs[name] for name in self.outputs}, passes, after_pass)

    @property
    def batch_size(self) -> int:
        """That of the first layer that reads records, or else the length of the first layer's first top."""
        sources = (node.layer.batch_size for node in self.graph.nodes if isinstance(node.layer, Source))
        return next(chain(sources, (blob.shape[0] for blob in self.graph.nodes[0].top if blob.shape)), 1)

    @property
    def passes(self) -> int:
        return self.runner.passes

    @property
    def carried_states(self) -> list[Buffer]:
        return [state for node in self.graph.nodes for state in node.layer.carried_states]

    @property
    def is_stateless(self) -> bool:
        """Whether any rank can make any pass, after a `seek`."""
        return all(node.layer.is_stateless for node in self.graph.nodes) and not self.runner.has_callbacks

    def forget_recordings(self) -> None:
        self.runner.forget_recordings()

    def check_faults(self) -> None:
        self.graph.check_faults()

    def seek(self, passes: int, group: Group, seed: int) -> None:
        """Put the data and the randomness where this rank of a run would be after so many passes."""
        self.runner.passes = passes
        for node in self.graph.nodes:
            node.layer.seek(Position(passes, group, derive_seed(seed, _LAYERS, node.index)))

    def synchronized(self) -> AbstractContextManager[None]:
        return self.mirrors.synchronized()

    def _index(self, layer_name: str | None, default: int) -> int:
        if layer_name is None:
            return default
        if layer_name not in self.layer_dict:
            raise CaffeError(f'the net has no layer "{layer_name}".{suggestion(layer_name, self.layer_dict)}')
        return self._layer_names.index(layer_name)

    def _feed(self, which: str, arrays: Mapping[str, ArrayLike], expected: Sequence[str]) -> None:
        if arrays and set(arrays) != set(expected):
            raise CaffeError(
                f"give arrays for all of {', '.join(expected)} or none, not for {', '.join(arrays)}"
            )
        for name, values in arrays.items():
            blob, given = self.blobs[name], np.shape(values)
            shape = blob.shape
            broadcasts = all(size in (1, own) for size, own in zip(given[::-1], shape[::-1], strict=False))
            require(
                given[:1] == shape[:1] and len(given) <= len(shape) and broadcasts,
                f'blob "{name}" is {describe_shape(shape)}, but the array is {describe_shape(given)}: '
                "reshape the blob first",
            )
            getattr(blob, which)[...] = values

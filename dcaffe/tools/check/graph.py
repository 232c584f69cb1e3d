"""Building a net past its faults.

A faulty layer gets a stand-in, whose tops have no known shape. The layers that read those are tried on
made-up shapes instead, and only a fault that does not depend on the shape is theirs.
"""

from collections.abc import Callable
from copy import deepcopy

import numpy as np

from dcaffe.core.blob import Blob
from dcaffe.core.fillers import filled
from dcaffe.core.layer import DeviceLayer, layer_registry
from dcaffe.core.shapes import describe_shape
from dcaffe.core.storage import Storage
from dcaffe.devices.base import Device
from dcaffe.errors import CaffeError
from dcaffe.formats.definition import NetDefinition
from dcaffe.layers.scored import ClassifierLayer
from dcaffe.layers.source import ImageSource
from dcaffe.net.graph import Graph
from dcaffe.net.node import Node
from dcaffe.net.rules import is_included
from dcaffe.net.splits import LayerSpec, insert_splits
from dcaffe.proto.caffe_pb2 import BlobShape, InputParameter, LayerParameter, NetParameter, NetState
from dcaffe.tools.check.report import Report
from dcaffe.tools.check.sources import check_labels, look_for_images, open_each_file, promised_shape

MISSING = "(missing)"  # the layer and the blob that stand in for bottoms that nothing produces
_MADE_UP_SHAPES = (2, 3, 8, 8), (3, 4, 5, 6, 7)


class StandIn(DeviceLayer):
    """Holds the place of a layer that could not be built."""


class TolerantGraph(Graph):
    def __init__(
        self, definition: NetDefinition, state: NetState, device: Device, report: Report, faulty: set[str]
    ) -> None:
        """`faulty` holds the places of the layers that have a problem, and may be shared among graphs."""
        self._report, self._faulty = report, faulty
        self._unknown = {MISSING}
        self.shapes: dict[Node, list[tuple[int, ...] | None]] = {}  # of the tops
        self.assumed: set[Blob] = set()
        self._label_sources: dict[Storage, ImageSource] = {}
        super().__init__(self._connected(definition, state), state, device)

    @property
    def is_whole(self) -> bool:
        return not any(isinstance(node.layer, StandIn) for node in self.nodes)

    def _connected(self, definition: NetDefinition, state: NetState) -> NetDefinition:
        """A copy without the faults that would stop the engine before it builds any layer."""
        net, produced, missed = deepcopy(definition.param), dict[str, None](), set[str]()
        for index, param in enumerate(net.layer):
            place = definition.place(index)
            with self._report.catching(place):
                is_included(param, state)
            if param.include:
                param.ClearField("exclude")
            if not is_included(param, state):
                continue
            for position, name in enumerate(param.bottom):
                if name not in produced and name not in missed:
                    missed.add(name)
                    ends = LayerParameter(top=list(produced)), LayerParameter(bottom=[name])
                    with self._report.catching():
                        list(insert_splits([LayerSpec(end, place) for end in ends]))
                param.bottom[position] = name if name in produced else MISSING
            produced |= dict.fromkeys(param.top)
        if not missed:
            return NetDefinition(net, definition.path, definition.lines)
        net.layer.insert(0, LayerParameter(name=MISSING, type="Input", top=[MISSING]))
        return NetDefinition(net, definition.path, (0, *definition.lines))

    def add(self, spec: LayerSpec) -> Node:
        if spec.param.name == MISSING or self._unknown.intersection(spec.param.bottom):
            self._attempt(spec, lambda: self._try_made_up_shapes(spec))
            return self._stand_in(spec, self._unknown)
        shapes = {name: self.blobs[name].shape for name in spec.param.bottom}
        if (node := self._attempt(spec, lambda: Graph.add(self, spec))) is None:
            open_each_file(spec.param, self._report, spec.place)
            return self._stand_in(spec, {name for name in shapes if self.blobs[name].shape != shapes[name]})
        self._attempt(spec, lambda: _try_fillers(node.layer))
        if spec.param.type == "ImageData":
            self._attempt(spec, lambda: look_for_images(node.layer))
        self._follow_labels(spec, node)
        self.shapes[node] = [blob.shape for blob in node.top]
        return node

    def _follow_labels(self, spec: LayerSpec, node: Node) -> None:
        """From a source to the layers that get them unchanged."""
        layer, sources = node.layer, self._label_sources
        if isinstance(layer, ImageSource) and node.top[1:]:
            sources[node.top[1].data_storage] = layer
        elif isinstance(layer, ClassifierLayer) and (source := sources.get(node.bottom[1].data_storage)):
            self._attempt(spec, lambda: check_labels(layer, source))
        for blob in set(node.top).intersection(node.bottom):
            sources.pop(blob.data_storage, None)

    def _attempt(self, spec: LayerSpec, action: Callable[[], Node | None]) -> Node | None:
        try:
            return action()
        except Exception as error:  # a Python layer may raise anything
            if spec.place not in self._faulty:  # in another phase it would differ only in the batch
                cause = error if isinstance(error, CaffeError) else f"{type(error).__name__}: {error}"
                self._report.add_problem(f"{spec.place}: {cause}")
            self._faulty.add(spec.place)
            return None

    def _try_made_up_shapes(self, spec: LayerSpec) -> None:
        layer = layer_registry.creator(spec.param.type)(deepcopy(spec.param))
        if not type(layer).__module__.startswith("dcaffe."):  # others' messages may leave the shape out
            return
        errors = []
        for shape in _MADE_UP_SHAPES:
            param = deepcopy(spec.param)
            param.bottom[:] = [f"bottom {index}" for index in range(len(param.bottom))]
            sizes = InputParameter(shape=[BlobShape(dim=shape)])
            source = LayerParameter(type="Input", top=["unread", *param.bottom], input_param=sizes)
            trial = Graph(NetDefinition(NetParameter(layer=[source]), ""), NetState(), self.device)
            try:
                _try_fillers(trial.add(LayerSpec(param, spec.place)).layer)
            except CaffeError as error:
                errors.append(error)
            else:
                return
        if len(set(map(str, errors))) == 1:
            raise errors[0]

    def _stand_in(self, spec: LayerSpec, doubtful: set[str]) -> Node:
        """A top that is also a bottom keeps its shape, unless that is `doubtful`."""
        param = spec.param
        bottom = [self.blobs[name] for name in param.bottom]
        for name in param.top:
            if name not in param.bottom or name in doubtful:
                self.blobs[name] = self.new_blob()
                self._unknown.add(name)
        top = [self.blobs[name] for name in param.top]
        if top and (shape := promised_shape(param)):
            for name, blob, sizes in zip(param.top, top, (shape, shape[:1]), strict=False):
                blob.reshape(*sizes)
                self._unknown.discard(name)
            self.assumed.add(top[0])
            warning = f"{spec.place}: the check goes on as if it gave {describe_shape(shape)}"
            self._report.warnings += [warning] * (warning not in self._report.warnings)
        outline = LayerParameter(name=param.name, type=param.type, bottom=param.bottom, top=param.top)
        node = Node(StandIn(outline), spec.place, len(self.nodes), bottom, top, [0.0] * len(top))
        self.shapes[node] = [None if name in self._unknown else self.blobs[name].shape for name in param.top]
        return node


def _try_fillers(layer: DeviceLayer) -> None:
    """Two rows of each blob show whether its filler works, and whether it gives only zeros."""
    for blob, filler in zip(layer.blobs, layer.fillers, strict=True):
        if filler is not None:
            rows = [min(size, 2) for size in blob.shape[:1]]
            blob.data_storage.write(filled(filler, (*rows, *blob.shape[1:]), np.random.default_rng(0)))

"""Building the layers of a net and connecting them."""

import logging
from collections import OrderedDict
from collections.abc import Iterator
from copy import deepcopy

from dcaffe.core.blob import Blob, Revision
from dcaffe.core.layer import MANY, layer_registry, require
from dcaffe.core.shapes import describe_shape
from dcaffe.devices.base import Device
from dcaffe.errors import CaffeError
from dcaffe.formats.definition import NetDefinition
from dcaffe.formats.files import errors_in
from dcaffe.layers.python import adapt
from dcaffe.net.backward_needs import decide_backward
from dcaffe.net.node import Node
from dcaffe.net.rules import is_included
from dcaffe.net.splits import LayerSpec, insert_splits
from dcaffe.proto.caffe_pb2 import NetState, Phase

logger = logging.getLogger(__name__)

UNNAMED_TOP = "(automatic)"  # what Caffe calls the top that a loss layer leaves out; it is no output
RESHAPES_IN_PLACE = "it changes the shape, so it cannot work in place"
_FAULT_SLOT = 4  # floats; a GPU kernel is vectorised only if all its pointers are aligned


class Graph:
    """Layers that are set up and shaped, with parameters that are not yet filled."""

    def __init__(self, definition: NetDefinition, state: NetState, device: Device) -> None:
        self.device = device
        self.revision = Revision()
        self.nodes: list[Node] = []
        self.blobs: dict[str, Blob] = {}
        self._unread: set[str] = set()

        specs = list(insert_splits(list(included_layers(definition, state))))
        if not specs:
            raise CaffeError(f"{definition.path}: no layer belongs to the {Phase.Name(state.phase)} phase")
        self._faults = device.allocate(_FAULT_SLOT * len(specs))
        for spec in specs:
            if not spec.param.HasField("phase"):
                spec.param.phase = state.phase
            with errors_in(spec.place):
                self.nodes.append(self.add(spec))
        decide_backward(self.nodes, definition.param.force_backward)
        layers = [node.layer for node in self.nodes]
        self.params: OrderedDict[str, list[Blob]] = OrderedDict(
            (layer.param.name, layer.blobs) for layer in layers if layer.blobs
        )
        self.inputs = [name for layer in layers if layer.type == "Input" for name in layer.param.top]
        self.outputs = sorted(self._unread, key=str.encode)

    def new_blob(self) -> Blob:
        return Blob(device=self.device, revision=self.revision)

    def check_faults(self) -> None:
        """Raise what a kernel has reported since the last check. It waits for the device."""
        faults = self.device.download(self._faults)
        if faults.any():
            self.device.fill(self._faults, 0)
            index = int(faults.nonzero()[0][0]) // _FAULT_SLOT
            node = self.nodes[index]
            raise CaffeError(f"{node.place}: {node.layer.describe_fault(*faults[_FAULT_SLOT * index :][:2])}")

    def add(self, spec: LayerSpec) -> Node:
        param, index = spec.param, len(self.nodes)
        logger.debug("Creating Layer %s", param.name)
        layer = adapt(layer_registry.creator(param.type)(param), param)
        layer.device, layer.revision = self.device, self.revision
        layer.fault = self._faults[_FAULT_SLOT * index :][:2]

        bottom = [self.blobs[name] for name in param.bottom]
        self._unread.difference_update(param.bottom)
        top = [
            self._top(name, in_place=name in param.bottom[at : at + 1]) for at, name in enumerate(param.top)
        ]
        if layer.default_loss_weight and not top:
            self.blobs[UNNAMED_TOP] = self.new_blob()
            top = [self.blobs[UNNAMED_TOP]]
        _check_count("bottom", len(bottom), layer.bottom_counts)
        _check_count("top", len(top), layer.top_counts)
        require(
            len(param.propagate_down) in (0, len(bottom)), "give one propagate_down for each bottom, or none"
        )
        require(len(param.loss_weight) in (0, len(top)), "give one loss_weight for each top, or none")
        loss_weights = list(param.loss_weight) or [layer.default_loss_weight, *[0.0] * len(top)][: len(top)]

        shapes = [blob.shape for blob in bottom]
        layer.setup(bottom, top)
        layer.reshape(bottom, top)
        require(shapes == [blob.shape for blob in bottom], RESHAPES_IN_PLACE)
        require(
            len(param.param) <= len(layer.blobs),
            f"it has {len(layer.blobs)} learned blobs, but {len(param.param)} `param` entries",
        )
        for blob, weight in zip(top, loss_weights, strict=True):
            logger.debug("Top shape: %s (%d)", describe_shape(blob.shape), blob.count)
            if weight:
                blob.diff_storage.hold_loss_weight(weight)
        return Node(layer, spec.place, index, bottom, top, loss_weights)

    def _top(self, name: str, in_place: bool) -> Blob:
        if not in_place:
            require(name not in self.blobs, f'its top "{name}" is already produced by an earlier layer')
            self.blobs[name] = self.new_blob()
        self._unread.add(name)
        return self.blobs[name]


def included_layers(definition: NetDefinition, state: NetState) -> Iterator[LayerSpec]:
    for index, param in enumerate(definition.param.layer):
        place = definition.place(index)
        with errors_in(place):
            included = is_included(param, state)
        if included:
            yield LayerSpec(deepcopy(param), place)


def _check_count(kind: str, count: int, allowed: range) -> None:
    wanted = f"{allowed[0]} or more" if allowed.stop == MANY else " or ".join(map(str, allowed))
    require(count in allowed, f"it takes {wanted} {kind}{'s' * (wanted != '1')}, not {count}")

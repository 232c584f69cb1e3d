"""From a deploy net and its weights to an ONNX file."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from dcaffe.core.blob import Blob
from dcaffe.core.layer import require
from dcaffe.devices import current_device
from dcaffe.errors import needing_extra
from dcaffe.formats.definition import NetDefinition
from dcaffe.formats.files import FilePath, errors_in
from dcaffe.formats.prototxt import read_net
from dcaffe.net import Net
from dcaffe.net.graph import Graph, included_layers
from dcaffe.net.parameters import Parameters, list_names
from dcaffe.proto.caffe_pb2 import TEST, LayerParameter, NetState
from dcaffe.tools.onnx.builder import Builder, Operation, Value, converters
from dcaffe.tools.onnx.free_axes import Dimensions, find_dimensions

logger = logging.getLogger(__name__)


def export_onnx(
    model: FilePath | NetDefinition,
    weights: FilePath | Sequence[FilePath] | Net,
    output: FilePath,
    *,
    level: int = 0,
    stages: Sequence[str] = (),
) -> None:
    """Write a net's TEST phase as an ONNX model. The weights come from files, or from a living net."""
    with needing_extra("onnx", "exporting"):
        from dcaffe.tools.onnx.writing import write_model

    definition = model if isinstance(model, NetDefinition) else read_net(model)
    files = (
        [] if isinstance(weights, Net) else [weights] if isinstance(weights, str | os.PathLike) else weights
    )
    sources = {Path(file).resolve() for file in (definition.path, *files)}
    require(Path(output).resolve() not in sources, f"{output}: the export would overwrite its own input")
    state = NetState(phase=TEST, level=level, stage=[*definition.param.state.stage, *stages])
    _require_converters(definition, state)

    lender = weights if isinstance(weights, Net) else None
    graph = Graph(definition, state, lender.device if lender else current_device())
    require(graph.outputs, f"{definition.path}: the net has no outputs")
    _load_weights(graph, files, lender)
    inputs = {name: graph.blobs[name] for name in graph.inputs}
    for name, blob in inputs.items():
        require(blob.count, f'{definition.path}: input "{name}" is empty. Give it a shape.')
    dimensions = find_dimensions(graph, list(inputs.values()))
    builder, outputs = _convert(graph, inputs, dimensions)
    depends_on_data = any(node.layer.splits_pass for node in graph.nodes)  # as Filter's tops do
    write_model(
        output,
        definition.param.name or Path(definition.path).stem,
        builder,
        {name: dimensions[blob] for name, blob in inputs.items()},
        {
            name: [None] * len(blob.shape) if depends_on_data else dimensions[blob]
            for name, blob in outputs.items()
        },
    )


def _converter_name(param: LayerParameter) -> str:
    return f"Python:{param.python_param.layer}" if param.type == "Python" else param.type


def _require_converters(definition: NetDefinition, state: NetState) -> None:
    """Before the net is built, so that no data is opened for a net that cannot be exported."""
    known = {"Input", *converters.names()}
    refusals = [
        f'{place}: type "{_converter_name(param)}" has no ONNX form.'
        for param, place in included_layers(definition, state)
        if _converter_name(param) not in known
    ]
    advice = "Export a deploy net, with Input layers and no loss. A plug-in can add a converter."
    require(not refusals, "\n".join([*refusals, advice]))


def _load_weights(graph: Graph, files: Sequence[FilePath], lender: Net | None) -> None:
    parameters = Parameters(graph.nodes)
    lent = lender.params if lender else {}
    learners = [node.layer.param for node in graph.nodes if node.layer.blobs]
    unloaded = [param.name for param in learners if param.name not in lent and not param.blobs]
    parameters.initialize(seed=0, lenders=lent)
    for file in files:
        missing = parameters.load(file)
        unloaded = [name for name in unloaded if name in missing]
    if unloaded:
        logger.warning(
            "There are no weights for %s; the model has their fillers' values", list_names(unloaded)
        )


def _convert(
    graph: Graph, inputs: dict[str, Blob], dimensions: Dimensions
) -> tuple[Builder, dict[str, Blob]]:
    """Return the operations, and the outputs by their names in the model."""
    builder = Builder(reserved=[*inputs, *graph.outputs])
    values = {blob: Value(builder, name) for name, blob in inputs.items()}
    for node in graph.nodes:
        if node.layer.type == "Input":
            continue
        builder.scope, builder.tops = node.layer.param.name, node.top
        bottoms = [
            replace(values[blob], shape=tuple(n if isinstance(n, int) else None for n in dimensions[blob]))
            for blob in node.bottom
        ]
        with errors_in(node.place):
            tops = converters.creator(_converter_name(node.layer.param))(builder, node.layer, *bottoms)
        values.update(zip(node.top, [tops] if isinstance(tops, Value) else tops, strict=True))
    # ONNX names each value once, so a blob that is an input too needs a second name.
    outputs = {
        builder.unique(f"{name}_output") if name in inputs else name: graph.blobs[name]
        for name in graph.outputs
    }
    builder.operations += [
        Operation("Identity", [values[blob].name], [name], {}) for name, blob in outputs.items()
    ]
    return builder, outputs

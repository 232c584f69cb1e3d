"""The `*_param` blocks of plug-in layers, which the schema cannot know.

They are cut out of the prototxt before it is parsed, and reach the layer as text in `python_param.param_str`.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from google.protobuf import text_encoding, text_format

from dcaffe.errors import CaffeError
from dcaffe.formats import limits
from dcaffe.formats.forks import DETECTION_TYPES, words
from dcaffe.formats.scan import blanked, blocks
from dcaffe.proto.caffe_pb2 import LayerParameter

# The schema has all the settings of these, so an unknown block in one of them is a slip.
BUILT_IN_TYPES = words(
    """AbsVal Accuracy ArgMax Axpy BatchNorm BatchReindex Bias BNLL Clip Concat ContrastiveLoss Convolution
    ConvolutionDepthwise Crop Data Deconvolution DepthwiseConvolution Dropout DummyData Eltwise ELU Embed
    EuclideanLoss Exp Filter Flatten HDF5Data HDF5Output HingeLoss Im2col ImageData InfogainLoss InnerProduct
    Input Log LRN LSTM LSTMUnit MemoryData MultinomialLogisticLoss MVN Parameter Pooling Power PReLU Python
    Reduction ReLU ReLU6 Reshape RNN Scale ShuffleChannel Sigmoid SigmoidCrossEntropyLoss Silence Slice
    Softmax SoftmaxWithLoss Split SPP Swish TanH Threshold Tile WindowData"""
)
_CLOSERS = {"{": "}", "<": ">"}
_BOOLEANS = {"true": True, "True": True, "false": False, "False": False}


class Settings:
    """The blocks in a `param_str`, read without a schema.

    A value is a number, a bool, a str (for an enum too) or the `Settings` of an inner block:
    `Settings(text).get("permute_param").all("order")`.
    """

    def __init__(self, text: str = "") -> None:
        self._values: defaultdict[str, list[Any]] = defaultdict(list)
        try:
            self._read_fields(text_format.Tokenizer(text.split("\n")), until="", depth=0)
        except text_format.ParseError as error:
            raise CaffeError(f"its settings cannot be read: {error}") from None

    def get(self, name: str, default: Any = None) -> Any:
        """The last value of a field."""
        return self._values[name][-1] if self._values.get(name) else default

    def all(self, name: str) -> list[Any]:
        """Every value of a repeated field."""
        return list(self._values.get(name, ()))

    def _read_fields(self, tokens: Any, until: str, depth: int) -> None:
        limits.require_at_most(depth, limits.NESTING, "levels of blocks within blocks")
        while not tokens.TryConsume(until):
            name = tokens.ConsumeIdentifier()
            tokens.TryConsume(":")
            if tokens.TryConsume("["):
                while not tokens.TryConsume("]"):
                    self._values[name].append(self._read_value(tokens, depth))
                    tokens.TryConsume(",")
            else:
                self._values[name].append(self._read_value(tokens, depth))
            if tokens.token in (",", ";"):
                tokens.NextToken()

    @staticmethod
    def _read_value(tokens: Any, depth: int) -> Any:
        if closer := _CLOSERS.get(tokens.token):
            tokens.NextToken()
            block = Settings()
            block._read_fields(tokens, closer, depth + 1)
            return block
        for consume in (tokens.ConsumeString, tokens.ConsumeInteger, tokens.ConsumeFloat):
            with suppress(text_format.ParseError):
                return consume()
        word = tokens.ConsumeIdentifier()
        return _BOOLEANS.get(word, word)


def quote_plugin_settings(text: str) -> str:
    """Move plug-in layers' own blocks into `param_str`. No line changes its number."""
    return "".join(_rewritten(text))


def _rewritten(text: str) -> Iterator[str]:
    done = 0
    for layer in blocks(text):
        if layer.name == "layer":
            yield text[done : layer.body.start]
            yield _rewritten_layer(text[layer.body])
            done = layer.body.stop
    yield text[done:]


def _rewritten_layer(body: str) -> str:
    inner = list(blocks(body))
    header = LayerParameter()
    with suppress(text_format.ParseError):  # the parse of the whole file reports it
        text_format.Merge(blanked(body, [block.whole for block in inner]), header)
    if not header.type or header.type in BUILT_IN_TYPES:
        return body
    own = [block.whole for block in inner if _is_own(block.name, body[block.whole], header.type)]
    if not own or any(block.name == "python_param" for block in inner):
        return body
    quoted = text_encoding.CEscape("\n".join(body[span] for span in own).encode(), as_utf8=False)
    return f'python_param {{ param_str: "{quoted}" }} {blanked(body, own)}'


def _is_own(name: str, block: str, layer_type: str) -> bool:
    if name not in LayerParameter.DESCRIPTOR.fields_by_name:
        return True
    if layer_type in DETECTION_TYPES:  # SSD also extends blocks that the schema has, such as transform_param
        try:
            text_format.Parse(block, LayerParameter())
        except text_format.ParseError:
            return True
    return False

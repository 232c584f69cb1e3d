"""A prototxt as text: what kind it is, where its fields stand, and all its slips."""

import re
from dataclasses import replace

from google.protobuf import text_format

from dcaffe.core.layer import require
from dcaffe.errors import CaffeError
from dcaffe.formats.decoding import decode_prototxt
from dcaffe.formats.definition import NetDefinition
from dcaffe.formats.files import errors_in, read_bytes
from dcaffe.formats.kinds import FileKind, identify
from dcaffe.formats.parse_errors import explain
from dcaffe.formats.plugin_settings import quote_plugin_settings
from dcaffe.formats.prototxt import inline_net
from dcaffe.formats.scan import blanked, blocks, scan
from dcaffe.proto.caffe_pb2 import NetParameter, SolverParameter

_MOST_SLIPS = 30  # each costs a parse
_HARMLESS = str.maketrans({"\\": "/", "\ufffd": "?"} | dict.fromkeys(map(chr, range(0x2018, 0x2020)), '"'))


class Prototxt:
    def __init__(self, path: str) -> None:
        self.path = path
        content = read_bytes(path)
        with errors_in(path):
            kind = identify(content)
            require(kind is not FileKind.OTHER_BINARY, "this is a binary file, or text that is not UTF-8.")
            require(kind is FileKind.TEXT, f"this is {kind.value}, not a prototxt.")
        self._text = decode_prototxt(content)
        self.lines = scan(self._text.translate(_HARMLESS), path)

    @property
    def is_solver(self) -> bool:
        solver, net = (
            len(self.lines.keys() & set(kind.DESCRIPTOR.fields_by_name))
            for kind in (SolverParameter, NetParameter)
        )
        return solver > net

    def where(self, field: str, index: int = 0) -> str:
        lines = self.lines.get(field)
        return f"{self.path}:{lines[min(index, len(lines) - 1)]}" if lines else self.path

    def field_in(self, message: str) -> str:
        """Which of this file's fields a message is about. Short names may also be mere words."""
        named = [word for word in re.findall(r"\w+", message) if word in self.lines and word != "net"]
        return min(named, key=lambda word: "_" not in word and word != "momentum", default="")

    def inline_net(self, param: NetParameter, field: str, index: int) -> NetDefinition:
        """A net within a solver, with its layers' lines."""
        net = inline_net(param, self.path)
        bodies = [block.body for block in blocks(self._text) if block.name == field]
        if index >= len(bodies):
            return net
        above = "\n" * self._text.count("\n", 0, bodies[index].start)
        found = scan(above + self._text[bodies[index]], self.path)
        lines = (*found.get("input", [])[:1], *found.get("layers", []), *found.get("layer", []))
        return replace(net, lines=lines) if len(lines) == len(net.param.layer) else net

    def slips(self, kind: type[NetParameter | SolverParameter], first: CaffeError) -> list[str]:
        """The reader's error, and those that show once its line or its block is taken out."""
        text, found = self._text, [str(first)]
        if text.count("{") != text.count("}"):  # then all that follows is misread
            return found
        while len(found) < _MOST_SLIPS and (line := re.match(rf"{re.escape(self.path)}:(\d+):", found[-1])):
            rest = _without(text, int(line[1]))
            if rest == text:
                break
            text = rest
            try:
                scan(text, self.path)
                text_format.Parse(quote_plugin_settings(text), kind())
            except CaffeError as error:
                found.append(str(error))
            except text_format.ParseError as error:
                found.append(explain(error, text, self.path))
            else:
                break
        return sorted(found, key=lambda slip: int((re.findall(r":(\d+): ", slip) or [0])[0]))


def _without(text: str, number: int) -> str:
    """Blank a line, or its whole block if the line alone would leave a brace open."""
    lines = text.split("\n")
    start, line = sum(len(above) + 1 for above in lines[: number - 1]), lines[number - 1]
    span = slice(start, start + len(line))
    if line.count("{") != line.count("}"):
        around = (b.whole for b in blocks(text) if b.whole.start < span.stop and start < b.whole.stop)
        span = next(around, slice(0, 0))
    return blanked(text, [span])

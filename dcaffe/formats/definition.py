"""A net's definition, together with where it came from."""

from dataclasses import dataclass

from dcaffe.proto.caffe_pb2 import NetParameter


@dataclass(frozen=True)
class NetDefinition:
    """`lines` holds the line of `path` on which each layer starts, or 0 where that is unknown."""

    param: NetParameter
    path: str
    lines: tuple[int, ...] = ()

    def line(self, layer_index: int) -> int:
        return self.lines[layer_index] if 0 <= layer_index < len(self.lines) else 0

    def where(self, layer_index: int) -> str:
        """Return "file:41" to start a message about that layer, or "file" if its line is unknown."""
        line = self.line(layer_index)
        return f"{self.path}:{line}" if line else self.path

    def place(self, layer_index: int) -> str:
        """Like `where`, with the layer's name."""
        return f'{self.where(layer_index)}: layer "{self.param.layer[layer_index].name}"'

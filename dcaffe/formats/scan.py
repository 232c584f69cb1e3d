"""One quick pass over a prototxt for what protobuf's parser does not give.

That is the line on which each top-level field starts, and the slips that the parser reports obscurely or
not at all: it reads "data\\train" as a name with a tab in it.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from dcaffe.errors import CaffeError
from dcaffe.formats import limits
from dcaffe.formats.files import errors_in

_TOKEN = re.compile(
    r"""
      (?P<name>[A-Za-z_]\w*+)
    | (?P<newline>\n)
    | (?P<string>"(?:[^"\\\n]|\\.)*+"?|'(?:[^'\\\n]|\\.)*+'?)
    | (?P<open>[{<])
    | (?P<close>[}>])
    | (?P<curly_quote>[\u2018-\u201f])
    | \#.*+
    | \d[\w.]*+
    """,
    re.VERBOSE,
)
_ESCAPE = re.compile(r"""\\(?:[\\"'0-7]|x[0-9a-fA-F]|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|(?P<letter>.))""")
_CONTROL_ESCAPES = "abfnrtv?"
_PATH_FIELDS = {
    "file_name",
    "mean_file",
    "meanfile",
    "net",
    "root_folder",
    "snapshot_prefix",
    "source",
    "test_net",
    "train_net",
    "weights",
}


class Block(NamedTuple):
    name: str
    whole: slice  # from the name to the closing brace, and any separator after that
    body: slice  # between the braces


def blocks(text: str) -> Iterator[Block]:
    """Yield the outermost blocks."""
    depth, name, start, body_start = 0, "", 0, 0
    for token in _TOKEN.finditer(text):
        if token.lastgroup == "name" and depth == 0:
            name, start = token[0], token.start()
        elif token.lastgroup == "open":
            body_start = body_start if depth else token.end()
            depth += 1
        elif token.lastgroup == "close":
            depth -= 1
            if depth == 0:
                end = token.end() + text.startswith((",", ";"), token.end())
                yield Block(name, slice(start, end), slice(body_start, token.start()))


def blanked(text: str, spans: list[slice]) -> str:
    """The text with spaces in place of the spans. No line changes its number."""
    pieces, done = [], 0
    for span in spans:
        pieces += [text[done : span.start], re.sub(r"[^\n]", " ", text[span])]
        done = span.stop
    return "".join([*pieces, text[done:]])


def scan(text: str, path: str) -> dict[str, list[int]]:
    """Return the lines on which each top-level field is given."""
    lines: defaultdict[str, list[int]] = defaultdict(list)
    line, depth, field = 1, 0, ""
    top_level: list[int] = []  # The lines of the field that is open at depth 0.
    block_seen = False
    for token in _TOKEN.finditer(text):
        match token.lastgroup:
            case "newline":
                line += 1
            case "name":
                field = token[0]
                if depth == 0:
                    top_level, block_seen = lines[field], False
                    top_level.append(line)
            case "open":
                if depth == 0 and block_seen:  # The list form: layer: [{...}, {...}]
                    top_level.append(line)
                block_seen = True
                depth += 1
                if depth > limits.NESTING or len(top_level) > limits.LAYERS:
                    with errors_in(f"{path}:{line}"):
                        limits.require_at_most(depth, limits.NESTING, "levels of blocks within blocks")
                        limits.require_at_most(len(top_level), limits.LAYERS, "layers")
            case "close":
                depth -= 1
            case "string":
                if fault := _string_fault(field, token[0]):
                    raise CaffeError(f"{path}:{line}: {fault}")
            case "curly_quote":
                raise CaffeError(f'{path}:{line}: {token[0]} is a curly quote. Use a straight one (").')
    return dict(lines)


def _string_fault(field: str, literal: str) -> str | None:
    is_path = field in _PATH_FIELDS
    if is_path and "\N{REPLACEMENT CHARACTER}" in literal:
        return f"the path {literal} is not UTF-8. Save the file as UTF-8."
    for escape in _ESCAPE.finditer(literal):
        letter = escape["letter"]
        if letter and (is_path or letter not in _CONTROL_ESCAPES):
            remedy = "Write the path with forward slashes" if is_path else "Double it"
            return f"the backslash in {literal} starts an escape sequence ({escape[0]}). {remedy}."
    return None

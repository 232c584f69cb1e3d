"""The LLVM function that a kernel's Python body is writing as it runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field


@dataclass
class Trace:
    """Lines of LLVM IR, by the place where they go."""

    on_gpu: bool
    double: bool  # whether floats have 64 bits
    declarations: dict[str, None] = field(default_factory=dict)  # an ordered set
    stack_slots: list[str] = field(default_factory=list)
    body: list[str] = field(default_factory=list)
    names_used: int = 0

    def module(self, header: str) -> str:
        """The whole module, given the function's `define` line."""
        return "\n".join([*self.declarations, header + " {", *self.stack_slots, *self.body, "ret void", "}"])


_current: ContextVar[Trace] = ContextVar("trace")
current_trace = _current.get


@contextmanager
def tracing(on_gpu: bool, double: bool) -> Iterator[Trace]:
    token = _current.set(Trace(on_gpu, double))
    try:
        yield _current.get()
    finally:
        _current.reset(token)


def new_name() -> str:
    trace = current_trace()
    trace.names_used += 1
    return f"v{trace.names_used}"


def emit(line: str) -> None:
    current_trace().body.append(line)


def assign(instruction: str) -> str:
    """Emit an instruction and return the register that holds its result."""
    register = "%" + new_name()
    emit(f"{register} = {instruction}")
    return register


def declare(line: str) -> None:
    current_trace().declarations[line] = None


def stack_slot(type_name: str) -> str:
    register = "%" + new_name()
    current_trace().stack_slots.append(f"{register} = alloca {type_name}, align 64")
    return register

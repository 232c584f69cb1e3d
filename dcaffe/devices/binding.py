"""From the arguments of a launch to the parameters of a kernel's body."""

import functools
import math
import struct
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from dcaffe.devices.buffer import FLOAT64, Buffer
from dcaffe.kernels import Kernel, Pointer, Vector
from dcaffe.kernels.kernel import Role
from dcaffe.kernels.language import FLOAT, INT, type_name

Argument: TypeAlias = "Buffer | int | float | Sequence[Argument] | None"

_LARGEST_COMPILED_EXTENT = 4


@dataclass(frozen=True, eq=False)  # there is one of each kind, which makes a signature quick to look up
class _Slot:
    """A run-time argument: a number, or a pointer to `dtype`."""

    element: str = ""
    dtype: np.dtype | None = None
    fixed: bool = False


_INT_SLOT, _FLOAT_SLOT = _Slot(INT), _Slot(FLOAT)
_NUMBER, _FIXED, _OUTPUT = Role.NUMBER, Role.FIXED, Role.OUTPUT  # an enum's members are slow to look up


@functools.cache
def _pointer_slot(dtype: np.dtype, fixed: bool) -> _Slot:
    return _Slot(dtype=dtype, fixed=fixed)


def to_slots(values: Iterable[Buffer | int | float], float_type: np.dtype) -> list[int]:
    """Each value as the 64-bit word that a kernel receives it in."""
    layout = "<d" if float_type == FLOAT64 else "<f4x"
    return [
        value.address
        if isinstance(value, Buffer)
        else int.from_bytes(struct.pack(layout, value), "little", signed=True)
        if isinstance(value, float)
        else value
        for value in values
    ]


class Binding:
    """One launch's arguments, parted into what is compiled in (`signature`) and what is passed (`values`)."""

    def __init__(self, kernel: Kernel, arguments: Sequence[Argument]) -> None:
        self.values: list[Buffer | int | float] = []
        self.reads: list[Buffer] = []
        self.writes: list[Buffer] = []
        self.pitch = 0  # divides every Pitch argument
        self.signature = tuple(map(self._bind, arguments, kernel.roles))
        if len(arguments) != len(kernel.roles):
            raise TypeError(f"{kernel.name} takes {len(kernel.roles)} arguments, not {len(arguments)}")

    def _bind(self, argument: Argument, role: Role) -> Hashable:
        if isinstance(argument, int) and role is _NUMBER:
            self.values.append(argument)
            return _INT_SLOT
        if isinstance(argument, Buffer):
            self.values.append(argument)
            (self.writes if role is _OUTPUT else self.reads).append(argument)
            return _pointer_slot(argument.dtype, role is _FIXED)
        if argument is None:
            return None
        if isinstance(argument, Sequence):
            return tuple([self._bind(item, role) for item in argument])
        if role is Role.EXTENT and argument <= _LARGEST_COMPILED_EXTENT:
            return argument
        self.values.append(argument)
        if isinstance(argument, float):
            return _FLOAT_SLOT
        if role is Role.PITCH:
            self.pitch = math.gcd(self.pitch, argument)
        return _INT_SLOT

    def parameters(self, receive: Callable[[str], str], pointer_type: str) -> list[object]:
        """What to call the body with. `receive` gives the register of the next value, of an LLVM type."""

        def parameter(entry: Hashable) -> object:
            if isinstance(entry, tuple):
                return [parameter(item) for item in entry]
            if not isinstance(entry, _Slot):
                return entry
            if entry.dtype is None:
                return Vector(receive(type_name(entry.element)), entry.element)
            return Pointer(receive(pointer_type), entry.dtype, pointer_type, entry.fixed)

        return [parameter(entry) for entry in self.signature]

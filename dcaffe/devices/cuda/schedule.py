"""How GPU threads cover a grid: a thread keeps one vector of channels and strides over the positions."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

import numpy as np

from dcaffe.devices.binding import Binding
from dcaffe.devices.buffer import FLOAT64, INT32
from dcaffe.devices.cuda.geometry import BLOCK, SUM_BLOCK, WARP
from dcaffe.kernels import (
    Columns,
    Elements,
    Kernel,
    Pointer,
    Row,
    Rows,
    Scalar,
    Site,
    Span,
    Variable,
    Vector,
)
from dcaffe.kernels.kernel import MAX_SUMS
from dcaffe.kernels.language import FLOAT, INT, call, fold, loop, pack, repeat_while, type_name, vector, when
from dcaffe.kernels.pointers import GPU_ACCESS_BYTES, float_type
from dcaffe.kernels.tracing import assign, current_trace, declare, emit, new_name, tracing

_GLOBAL, _SHARED = "ptr addrspace(1)", "ptr addrspace(3)"


def kernel_source(
    kernel: Kernel, rank: int, lanes: int, binding: Binding, constants: dict[str, object], floats: np.dtype
) -> str:
    """The kernel's parameters are (rows, channels, *positions), its schedule's own, and then the body's."""
    parameters: list[str] = []

    def receive(kind: str) -> str:
        register = "%" + new_name()
        parameters.append(f"{kind} {register}")
        return register

    with tracing(on_gpu=True, double=floats == FLOAT64) as trace:
        schedule = _SCHEDULES[kernel.schedule](rank, lanes, receive)
        kernel.body(schedule, *binding.parameters(receive, _GLOBAL), **constants)
    # A block of this size would not launch if its threads took all the registers that they may.
    limit = f' "nvvm.maxntid"="{SUM_BLOCK}"' if kernel.schedule is Columns else ""
    return trace.module(f"define ptx_kernel void @kernel({', '.join(parameters)}) nounwind{limit}")


def _special(register: str) -> Scalar:
    return call(f"llvm.nvvm.read.ptx.sreg.{register}", INT)


def _barrier() -> None:
    call("llvm.nvvm.barrier0", "void")


def _shared_array(size: int, element: str) -> Pointer:
    name = "@" + new_name()
    array = f"[{size} x {type_name(element)}]"
    declare(f"{name} = internal addrspace(3) global {array} undef, align {GPU_ACCESS_BYTES}")
    return Pointer(name, float_type() if element == FLOAT else INT32, _SHARED)


def _swap_in_warp(value: Scalar, distance: int) -> Scalar:
    """The float of the thread whose lane differs in this bit. A double travels as two halves."""

    def swap(word: Scalar, suffix: str) -> Scalar:
        everyone, highest_lane = vector(-1), vector(WARP - 1)
        function = f"llvm.nvvm.shfl.sync.bfly.{suffix}"
        return call(function, word.element, everyone, word, vector(distance), highest_lane)

    if not current_trace().double:
        return swap(value, "f32")
    halves = Vector(assign(f"bitcast {value} to <2 x i32>"), INT, 2)
    return Vector(assign(f"bitcast {pack([swap(halves[n], 'i32') for n in range(2)])} to double"), FLOAT)


class _Schedule:
    def __init__(self, rank: int, lanes: int, receive: Callable[[str], str]) -> None:
        self.lanes = lanes
        self.rows, self.width, *self._sizes = (Vector(receive(INT), INT) for _ in range(2 + rank))

    def site(self, row: Scalar, channel: Scalar) -> Site:
        position = [row]
        for size in reversed(self._sizes[1:]):
            position[:1] = position[0] // size, position[0] % size
        return Site.at(position if self._sizes else [], row, channel, self.width, self.lanes)


class _Elements(_Schedule, Elements):
    def __iter__(self) -> Iterator[Site]:
        thread, vectors = _special("ctaid.x") * BLOCK + _special("tid.x"), self.width // self.lanes
        if not self._sizes:
            with when(thread < vectors):
                yield self.site(vector(0), thread * self.lanes)
            return
        rows_at_once = _special("nctaid.x") * BLOCK // vectors
        with when(thread // vectors < rows_at_once):
            for row in loop(thread // vectors, self.rows, rows_at_once):
                yield self.site(row, thread % vectors * self.lanes)


class _Columns(_Schedule, Columns):
    """Also receives (partial sums, counters). The last block of a column to finish adds them up."""

    def __init__(self, rank: int, lanes: int, receive: Callable[[str], str]) -> None:
        super().__init__(rank, lanes, receive)
        self._partials = Pointer(receive(_GLOBAL), float_type(), _GLOBAL)
        self._counters = Pointer(receive(_GLOBAL), INT32, _GLOBAL)
        self._x, self._y, self._height = _special("tid.x"), _special("tid.y"), _special("ntid.y")

    def sums(self, terms: Callable[[Site], Sequence[Vector]]) -> Iterator[tuple[Site, list[Vector]]]:
        channel = (_special("ctaid.x") * _special("ntid.x") + self._x) * self.lanes
        part, parts = _special("ctaid.y"), _special("nctaid.y")
        first_row, exists = self.site(vector(0), channel), channel < self.width
        leads = exists & self._y.equals(0)

        totals = [Variable(vector(0.0, lanes=self.lanes)) for _ in range(MAX_SUMS)]
        with when(exists):
            for row in loop(part * self._height + self._y, self.rows, parts * self._height):
                values = terms(self.site(row, channel))
                del totals[len(values) :]
                for total, value in zip(totals, values, strict=True):
                    total.value += value
        exchange = _shared_array(len(totals) * SUM_BLOCK * self.lanes, FLOAT)
        self._add_over_block(totals, exchange)

        is_last = Variable(True)
        with when(parts > 1):
            with when(leads):
                for index, total in enumerate(totals):
                    self._partials[first_row.in_row(part * MAX_SUMS + index)] = total.value
            is_last.value = self._finishes_last(parts)
            with when(is_last.value):
                for total in totals:
                    total.value = 0.0
                with when(exists):
                    for other in loop(self._y, parts, self._height):
                        for index, total in enumerate(totals):
                            total.value += self._partials[first_row.in_row(other * MAX_SUMS + index)]
                self._add_over_block(totals, exchange)
        with when(is_last.value & leads):
            yield first_row, [total.value for total in totals]

    def _add_over_block(self, totals: Sequence[Variable], exchange: Pointer) -> None:
        """Halve the block's rows until its first has the sums."""

        def slot(index: int, y: Scalar) -> Span:
            return Span((y * _special("ntid.x") + self._x + index * SUM_BLOCK) * self.lanes, self.lanes)

        half = Variable(self._height >> 1)
        with repeat_while(lambda: half.value > 0):
            with when((self._y - half.value).below(half.value)):
                for index, total in enumerate(totals):
                    exchange[slot(index, self._y)] = total.value
            _barrier()
            with when(self._y < half.value):
                for index, total in enumerate(totals):
                    total.value += exchange[slot(index, self._y + half.value)]
            half.value >>= 1

    def _finishes_last(self, parts: Scalar) -> Scalar:
        """Whether all other blocks of this column have published their sums. The same for the whole block."""
        finished, counter = _shared_array(1, INT), self._counters + _special("ctaid.x")
        emit('fence syncscope("device") acq_rel')
        _barrier()
        with when((self._x | self._y).equals(0)):
            finished[0] = (
                Vector(assign(f'atomicrmw add {counter}, i32 1 syncscope("device") monotonic'), INT) + 1
            )
            emit('fence syncscope("device") acq_rel')
            with when(finished[0].equals(parts)):
                counter[0] = 0
        _barrier()
        return finished[0].equals(parts)


@dataclass
class _WarpRow(Row):
    schedule: _Schedule
    index: Scalar
    lane: Scalar

    def __iter__(self) -> Iterator[Site]:
        lanes = self.schedule.lanes
        for channel in loop(self.lane * lanes, self.schedule.width, WARP * lanes):
            yield self.schedule.site(self.index, channel)

    def reduce(
        self, combine: Callable[[Vector, Vector], Vector], identity: float, term: Callable[[Site], Vector]
    ) -> Scalar:
        own = Variable(vector(identity, lanes=self.schedule.lanes))
        for at in self:
            own.value = combine(own.value, term(at))
        total = fold(combine, own.value)
        for distance in (16, 8, 4, 2, 1):
            total = combine(total, _swap_in_warp(total, distance))
        return total

    def once(self) -> AbstractContextManager[None]:
        return when(self.lane.equals(0))


class _Rows(_Schedule, Rows):
    def __iter__(self) -> Iterator[Row]:
        row = _special("ctaid.x") * (BLOCK // WARP) + _special("tid.x") // WARP
        with when(row < self.rows):
            yield _WarpRow(self, row, _special("tid.x") % WARP)


_SCHEDULES: dict[type, type[_Schedule]] = {Elements: _Elements, Columns: _Columns, Rows: _Rows}

"""Turning kernels into functions of this process. Each takes a pointer to its 64-bit argument slots."""

import functools
import itertools
from collections.abc import Callable

import llvmlite.binding as llvm

from dcaffe.devices.buffer import FLOAT32, FLOAT64
from dcaffe.kernels import Pointer, Vector
from dcaffe.kernels.compiler import Target, compile_module, host_target, llvm_lock, name_module
from dcaffe.kernels.language import call, vector
from dcaffe.kernels.tracing import assign, tracing

CACHE_LINE_FLOATS = 16


def prefetch(address: Pointer) -> None:
    read, keep_close, data = vector(0), vector(3), vector(1)
    call("llvm.prefetch.p0", "void", Vector(address.register, "ptr"), read, keep_close, data)


class Processor:
    """The instruction set and the kind of float that code is made for."""

    def __init__(self, target: Target, double: bool = False) -> None:
        self.target, self.double = target, double
        self.float_type = FLOAT64 if double else FLOAT32
        features = target.features.split(",")
        self.is_x86 = target.triple.startswith("x86")
        vector_bytes = 64 if "+avx512f" in features else 32 if "+avx" in features else 16
        self.lanes = vector_bytes // self.float_type.itemsize
        self.registers = 16 if self.is_x86 and vector_bytes < 64 else 32
        self._addresses: dict[str, int] = {}

    def source(self, body: Callable[[Callable[[str], str]], None]) -> str:
        """Trace a body, which gets a function that loads the next slot as an LLVM type."""
        slots = itertools.count()

        def receive(type_name: str) -> str:
            return assign(
                f"load {type_name}, ptr {assign(f'getelementptr i64, ptr %slots, i32 {next(slots)}')}"
            )

        with tracing(on_gpu=False, double=self.double) as trace:
            body(receive)
        return trace.module(
            'define void @kernel(ptr %slots) nounwind "min-legal-vector-width"="512" "no-builtins"'
        )

    def build(self, name: str, body: Callable[[Callable[[str], str]], None]) -> int:
        """Compile and load a body; return its address."""
        symbol, source = name_module(self.source(body), name)
        with llvm_lock:
            if symbol not in self._addresses:
                self._engine.add_object_file(
                    llvm.ObjectFileRef.from_data(compile_module(source, self.target))
                )
                self._engine.finalize_object()
                self._addresses[symbol] = self._engine.get_function_address(symbol)
        return self._addresses[symbol]

    @functools.cached_property
    def _engine(self) -> llvm.ExecutionEngine:
        return llvm.create_mcjit_compiler(llvm.parse_assembly(""), self.target.new_machine())


@functools.cache
def host_processor(double: bool = False) -> Processor:
    return Processor(host_target(), double)

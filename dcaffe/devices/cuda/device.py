"""An NVIDIA GPU as a Device."""

import functools
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import cupy
import numpy as np
from cupy.cuda import runtime

from dcaffe.devices.base import BaseDevice, Inlet
from dcaffe.devices.binding import Argument, Binding, to_slots
from dcaffe.devices.buffer import BFLOAT16, FLOAT32, FLOAT64, INT32, UINT8, Buffer
from dcaffe.devices.cuda import cublas
from dcaffe.devices.cuda.autotune import Autotuner, TunedPlan
from dcaffe.devices.cuda.convolution import Convolution
from dcaffe.devices.cuda.cudnn_graphs import MAX_SPATIAL_AXES, Problem
from dcaffe.devices.cuda.geometry import Card, choose_geometry, choose_lanes
from dcaffe.devices.cuda.graphs import GraphSegment
from dcaffe.devices.cuda.groups import GroupByGroup, has_few_wide_groups
from dcaffe.devices.cuda.inlet import CudaInlet
from dcaffe.devices.cuda.inner_product import InnerProduct
from dcaffe.devices.cuda.launcher import Launcher, blocks_per_processor, prepare_launch
from dcaffe.devices.cuda.ordering import Operation
from dcaffe.devices.cuda.unfolding import UnfoldedConvolution
from dcaffe.devices.linear import ConvolutionShape, Linear, ProductShape
from dcaffe.errors import CaffeError, OutOfMemoryError
from dcaffe.kernels import Columns, Grid, Kernel
from dcaffe.kernels.kernel import MAX_SUMS

_SHARED_WORKSPACES = 3  # so many library calls with workspaces of middling size can overlap
_SMALL_WORKSPACE_BYTES = 2**20
_OLDEST_ARCHITECTURE = 8
_ALLOCATION_FAILED = 2  # cudaErrorMemoryAllocation


class CudaDevice(BaseDevice[GraphSegment]):
    """All work is ordered on one stream. Only inside a graph does it spread over more."""

    kind = "cuda"
    steps_in_flight = 8

    def __init__(self, index: int, precision: str) -> None:
        super().__init__()
        self.index, self.precision = index, precision
        self.float_type = FLOAT64 if precision == "fp64" else FLOAT32
        self.activation_type = BFLOAT16 if precision == "bf16" else self.float_type
        self.activate()
        properties = runtime.getDeviceProperties(index)
        self._card, self._processors = properties["name"].decode(), properties["multiProcessorCount"]
        if properties["major"] < _OLDEST_ARCHITECTURE:
            raise CaffeError(
                f"GPU {index} ({self._card}) is too old: dcaffe needs compute capability 8.0 or later"
            )
        self.arithmetic = f"{self._card}, {self._processors} processors, {precision}"
        self.nominal_flops = self._processors * (1e12 if precision in ("tf32", "bf16") else 2e11)
        self._stream = cupy.cuda.Stream(non_blocking=True)
        self._streams = [self._stream]  # captures add those that they need
        self._stream_lock = threading.RLock()
        self._pool = cupy.cuda.MemoryPool()
        self._launcher = Launcher(self.float_type)
        self._segments: weakref.WeakSet[GraphSegment] = weakref.WeakSet()
        self._workspaces: deque[Buffer] = deque()
        self._large_workspace = self.allocate(0, UINT8)
        self._turn_to_communicate = self.allocate(1)  # written by every collective, which keeps their order

    @property
    def description(self) -> str:
        return f"GPU {self.index} ({self._card}), {self.precision}"

    def activate(self) -> None:
        """Make this the calling thread's CUDA device."""
        runtime.setDevice(self.index)

    @contextmanager
    def _stream_turn(self) -> Iterator[None]:
        """The stream for this thread alone: a capture would take in whatever another put on it."""
        with self._stream_lock:
            self.activate()
            yield

    # Memory.

    def allocate(self, size: int, dtype: np.dtype | None = None) -> Buffer:
        dtype = self.float_type if dtype is None else dtype
        nbytes = max(size * dtype.itemsize, 1)
        with self._stream_turn():
            try:
                memory = self._pool.malloc(nbytes)
            except MemoryError:
                raise self._out_of_memory(nbytes) from None
            runtime.memsetAsync(memory.ptr, 0, nbytes, self._stream.ptr)
        return Buffer(memory.ptr, size, dtype, memory)

    def _out_of_memory(self, nbytes: int) -> OutOfMemoryError:
        self._pool.free_all_blocks()
        capacity = runtime.memGetInfo()[0] + self._pool.total_bytes()
        return OutOfMemoryError(f"GPU {self.index}", nbytes, self._pool.used_bytes(), capacity)

    def workspace(self, nbytes: int) -> Buffer:
        """Scratch memory for one library call, which must list it among what it writes."""
        if nbytes <= _SMALL_WORKSPACE_BYTES:
            return self.allocate(nbytes, UINT8)
        if nbytes > cublas.WORKSPACE_BYTES:  # such calls fill the card anyway, so they take turns
            with self._stream_turn():
                if self._large_workspace.size < nbytes:
                    self._large_workspace = self.allocate(1 << (nbytes - 1).bit_length(), UINT8)
                return self._large_workspace[:nbytes]
        if len(self._workspaces) < _SHARED_WORKSPACES:
            self._workspaces.append(self.allocate(cublas.WORKSPACE_BYTES, UINT8))
        self._workspaces.rotate()
        return self._workspaces[0][:nbytes]

    def upload(self, buffer: Buffer, array: np.ndarray) -> None:
        # From memory that is not pinned, the driver has taken its copy by the time this returns.
        with self._stream_turn():
            runtime.memcpyAsync(
                buffer.address, array.ctypes.data, array.nbytes, runtime.memcpyHostToDevice, self._stream.ptr
            )

    def download(self, buffer: Buffer, out: np.ndarray | None = None) -> np.ndarray:
        out = np.empty(buffer.size, buffer.dtype) if out is None else out
        with self._stream_turn():
            runtime.memcpyAsync(
                out.ctypes.data, buffer.address, buffer.nbytes, runtime.memcpyDeviceToHost, self._stream.ptr
            )
            self._stream.synchronize()
        return out

    def host_view(self, buffer: Buffer) -> None:
        return None

    def synchronize(self) -> None:
        with self._stream_turn():
            self._stream.synchronize()

    def inlet(self) -> Inlet:
        return CudaInlet(self._stream_turn, self.allocate, self._stream)

    # Operations.

    def launch(self, kernel: Kernel, grid: Grid, *arguments: Argument, **constants: object) -> None:
        if not grid.rows * grid.channels:
            return
        self.activate()
        binding = Binding(kernel, arguments)
        lanes = choose_lanes(grid, binding, self.float_type)
        function = self._launcher.function(kernel, len(grid.positions), lanes, binding, constants)
        card = Card(self._processors, functools.partial(blocks_per_processor, function))
        geometry = choose_geometry(kernel.schedule, grid, lanes, card)
        sums = []
        if kernel.schedule is Columns:
            across, down = geometry.blocks
            sums = [self.allocate(down * MAX_SUMS * grid.channels), self.allocate(across, INT32)]
        values = to_slots(
            [grid.rows, grid.channels, *grid.positions, *sums, *binding.values], self.float_type
        )
        self.enqueue(prepare_launch(function, geometry, values), binding.reads, [*binding.writes, *sums])

    def convolution(self, shape: ConvolutionShape) -> Linear:
        if len(shape.window) > MAX_SPATIAL_AXES:
            return UnfoldedConvolution(self, shape)
        return GroupByGroup(self, shape) if has_few_wide_groups(shape) else Convolution(self, shape)

    def inner_product(self, shape: ProductShape) -> Linear:
        return InnerProduct(self, shape)

    def multiply(
        self,
        a: cublas.Factor,
        b: cublas.Factor,
        c: cublas.Factor,
        sizes: tuple[int, int, int],
        add: bool = False,
    ) -> None:
        workspace = self.workspace(cublas.WORKSPACE_BYTES)
        launch = functools.partial(self._cublas.multiply, a, b, c, sizes, add, workspace)
        self.enqueue(launch, [a.buffer, b.buffer], [c.buffer, workspace])

    def communicate(self, launch: Callable[[int], None], buffer: Buffer) -> None:
        """Issue a collective on the buffer. In a graph it starts as soon as that is ready."""
        collective = Operation(launch, [], [buffer, self._turn_to_communicate], is_collective=True)
        self.issue(lambda segment: segment.operations.append(collective))

    def enqueue(
        self, launch: Callable[[int], None], reads: Sequence[Buffer], writes: Sequence[Buffer]
    ) -> None:
        """Issue work that `launch` puts on a stream. It must touch no memory but what is listed."""
        self.issue(lambda segment: segment.operations.append(Operation(launch, reads, writes)))

    def release_graphs(self) -> None:
        """NCCL cannot destroy a communicator while a graph that uses it exists."""
        self.synchronize()
        for segment in self._segments:
            segment.release()

    def best_plan(self, problem: Problem) -> TunedPlan | None:
        try:
            with self._stream_turn():
                return self._autotuner.best(problem)
        except runtime.CUDARuntimeError as error:
            if error.status != _ALLOCATION_FAILED:
                raise
            raise self._out_of_memory(sum(problem.tensor_bytes)) from None

    @functools.cached_property
    def _autotuner(self) -> Autotuner:
        return Autotuner(self._card, self._stream)

    @functools.cached_property
    def _cublas(self) -> cublas.Cublas:
        self.activate()
        return cublas.Cublas(allow_tf32=self.precision != "fp32")

    def _new_segment(self) -> GraphSegment:
        segment = GraphSegment(self._stream_turn, self._streams)
        self._segments.add(segment)
        return segment

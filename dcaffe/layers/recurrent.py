"""What LSTM and RNN share: the products with the input and the state, and the walk through time."""

import math
import weakref
from collections.abc import Sequence

from dcaffe.core.blob import writing_diff
from dcaffe.core.layer import Blobs, DeviceLayer, Position, require
from dcaffe.core.shapes import describe_shapes
from dcaffe.devices.buffer import Buffer
from dcaffe.devices.linear import ProductShape
from dcaffe.kernels import Grid, elementwise, indexing, recurrence


class Projection:
    """Rows times one of a layer's weight blobs, plus the blob after that if it is a bias."""

    def __init__(self, layer: DeviceLayer, index: int, rows: int, has_bias: bool = False) -> None:
        self._layer, self._index, self._has_bias = weakref.proxy(layer), index, has_bias
        outputs, inputs = layer.blobs[index].shape
        self._product, self._grid = (
            layer.device.inner_product(ProductShape(rows, inputs, outputs)),
            Grid((rows,), outputs),
        )

    def forward(self, x: Buffer, y: Buffer) -> None:
        blobs = self._layer.blobs
        bias = blobs[self._index + 1].device_data if self._has_bias else None
        self._product.forward(x, blobs[self._index].device_data, bias, y, relu=False)

    def backward(self, x: Buffer, dy: Buffer, dx: Buffer | None, learns: bool = True) -> None:
        layer = self._layer
        diff, add = layer.gradient_target(self._index) if learns else (None, False)
        self._product.backward(x, layer.blobs[self._index].device_data, dy, dx, diff, add)
        diff, add = layer.gradient_target(self._index + 1) if self._has_bias else (None, False)
        if diff is not None:
            layer.device.launch(elementwise.bias_backward, self._grid, dy, None, diff, add=add)


class RecurrentLayer(DeviceLayer):
    """Bottoms: x (T, N, ...), cont (T, N), perhaps a static input (N, ...), and any exposed states (1, N, H).

    A state's history has T + 1 steps. Its first is what the last pass left, or what a bottom gives.
    """

    sums_per_unit: int
    state_names: tuple[str, ...]  # "hidden" comes first

    def step_forward(self, time: int, sums: Sequence[Buffer], continues: Buffer) -> None:
        """From the states at `time` and the parts of the units' sums, make the states at `time + 1`."""
        raise NotImplementedError

    def step_backward(
        self, time: int, hidden_diffs: Sequence[Buffer], continues: Buffer, sums_diff: Buffer
    ) -> None:
        raise NotImplementedError

    def output_forward(self, hidden: Buffer, y: Buffer) -> None:
        self.device.copy(hidden, y)

    def output_backward(self, hidden: Buffer, y: Buffer, dy: Buffer) -> Buffer:
        """Return the diff of `hidden`."""
        return dy

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        param = self.param.recurrent_param
        self.units = param.num_output
        require(self.units > 0, "recurrent_param needs a num_output above 0")
        self._exposed = len(self.state_names) * param.expose_hidden
        self._has_static = len(bottom) == 3 + self._exposed
        require(
            len(bottom) - self._exposed in (2, 3) and len(top) == 1 + self._exposed,
            f"it takes {2 + self._exposed} or {3 + self._exposed} bottoms and {1 + self._exposed} tops",
        )
        self._width = self.units * self.sums_per_unit
        self._inputs = self._input_widths(bottom)
        require(all(self._inputs), "its inputs are empty")
        self.add_parameter([self._width, self._inputs[0]], param.weight_filler)
        self.add_parameter([self._width], param.bias_filler)
        for inputs in (*self._inputs[1:], self.units):
            self.add_parameter([self._width, inputs], param.weight_filler)
        self.steps = self.streams = 0

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        x, continues = bottom[:2]
        shapes = describe_shapes(bottom)
        require(
            len(continues.shape) == 2 and x.shape[:2] == continues.shape and continues.count,
            f"its first two bottoms must be T x N x ... and T x N, but it has {shapes}",
        )
        steps, streams = continues.shape
        require(
            self._input_widths(bottom) == self._inputs
            and (not self._has_static or bottom[2].shape[:1] == (streams,))
            and all(blob.shape == (1, streams, self.units) for blob in self._given_states(bottom)),
            f"its bottoms, {shapes}, do not fit {streams} streams, "
            f"{' and '.join(map(str, self._inputs))} inputs and {self.units} units",
        )
        if (steps, streams) != (self.steps, self.streams):
            # As in Caffe, the streams that remain keep their state, unless there are more than ever before.
            self.carried_states = [
                self.workspace(f"last {name}", streams * self.units) for name in self.state_names
            ]
            self.steps, self.streams, self.grid = steps, streams, Grid((streams,), self.units)
            self.plan_products()
        for index, blob in enumerate(top):
            blob.reshape(1 if index else steps, streams, self.units)

    def plan_products(self) -> None:
        rows, recurrent = self.steps * self.streams, 2 + self._has_static
        self._from_input = Projection(self, 0, rows, has_bias=True)
        self._from_static = Projection(self, 2, self.streams) if self._has_static else None
        self._from_state, self._from_all_states = (
            Projection(self, recurrent, n) for n in (self.streams, rows)
        )

    def seek(self, position: Position) -> None:
        for state in self.carried_states:
            self.device.fill(state, 0)

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        first_states = [blob.device_data for blob in self._given_states(bottom)] or self.carried_states
        for name, state in zip(self.state_names, first_states, strict=True):
            self.device.copy(state, self.state(name, 0))
        sums, recurrent = self.operand("sums", self._width), self.operand("recurrent", self._width, steps=1)
        self._from_input.forward(bottom[0].arranged().data(), sums)
        constant = [self.operand("static", self._width, steps=1)] if self._from_static else []
        if self._from_static:
            self._from_static.forward(bottom[2].arranged().data(), constant[0])
        for time in range(self.steps):
            continues = self.at(time, bottom[1].device_data)
            carried = self.at(time, self.operand("carried", self.units))
            self.device.launch(
                recurrence.carry_over, self.grid, self.state("hidden", time), continues, carried
            )
            self._from_state.forward(carried, recurrent)
            self.step_forward(time, [self.at(time, sums), recurrent, *constant], continues)
        self.output_forward(self._hidden_outputs, top[0].device_data)
        last_states = [blob.device_data for blob in top[1:]] or self.carried_states
        for name, state in zip(self.state_names, last_states, strict=True):
            self.device.copy(self.state(name, self.steps), state)

    def backward(self, top: Blobs, propagate_down: Sequence[bool], bottom: Blobs) -> None:
        require(not propagate_down[1], "it has no gradient for its sequence indicators")
        hidden_diff = self.output_backward(self._hidden_outputs, top[0].device_data, top[0].device_diff)
        carried, sums_diff = self.operand("carried", self.units), self.operand("sums diff", self._width)
        from_later = self.operand("carried diff", self.units, steps=1)
        for time in reversed(range(self.steps)):
            continues, step_diff = self.at(time, bottom[1].device_data), self.at(time, sums_diff)
            parts = [self.at(time, hidden_diff), *[from_later] * (time < self.steps - 1)]
            self.step_backward(time, parts, continues, step_diff)
            if time:
                self._from_state.backward(self.at(time, carried), step_diff, from_later, learns=False)
                self.device.launch(recurrence.carry_over, self.grid, from_later, continues, from_later)
        self._from_all_states.backward(carried, sums_diff, None)
        with writing_diff(bottom[0].arranged(), propagate_down[0]) as dx:
            self._from_input.backward(bottom[0].arranged().last_data(), sums_diff, dx)
        if self._from_static:
            total = self.operand("static", self._width, steps=1)
            self.device.launch(indexing.sum_copies, Grid((1,), total.size), sums_diff, total, self.steps)
            with writing_diff(bottom[2].arranged(), propagate_down[2]) as dx:
                self._from_static.backward(bottom[2].arranged().last_data(), total, dx)
        for blob in self._given_states(bottom):
            self.device.fill(blob.device_diff, 0)

    def allows_force_backward(self, bottom_index: int) -> bool:
        return bottom_index != 1

    def operand(self, name: str, width: int, steps: int | None = None) -> Buffer:
        """Memory for what goes into a product or comes out of one."""
        return self.workspace(name, (steps or self.steps) * self.streams * width, self.device.activation_type)

    def at(self, time: int, sequence: Buffer) -> Buffer:
        size = sequence.size // self.steps
        return sequence[time * size : (time + 1) * size]

    def state(self, name: str, time: int, steps: int = 1) -> Buffer:
        size = self.streams * self.units
        return self.workspace(name, (self.steps + 1) * size)[time * size : (time + steps) * size]

    @property
    def _hidden_outputs(self) -> Buffer:
        return self.state("hidden", 1, self.steps)

    def _given_states(self, bottom: Blobs) -> Blobs:
        return bottom[2 + self._has_static :]

    def _input_widths(self, bottom: Blobs) -> list[int]:
        return [
            math.prod(bottom[0].shape[2:]),
            *(math.prod(blob.shape[1:]) for blob in bottom[2 : 2 + self._has_static]),
        ]

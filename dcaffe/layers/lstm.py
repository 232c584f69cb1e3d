"""LSTM, RNN and LSTMUnit."""

from collections.abc import Sequence

from dcaffe.core.layer import Blobs, DeviceLayer, register_layer, require
from dcaffe.core.shapes import describe_shapes
from dcaffe.devices.buffer import Buffer
from dcaffe.kernels import Grid, recurrence
from dcaffe.kernels.recurrence import GATES
from dcaffe.layers.recurrent import Projection, RecurrentLayer


@register_layer("LSTM")
class LSTM(RecurrentLayer):
    bottom_counts = range(2, 6)
    top_counts = range(1, 4)
    sums_per_unit = GATES
    state_names = "hidden", "cell"

    def step_forward(self, time: int, sums: Sequence[Buffer], continues: Buffer) -> None:
        results = self._gates(time), self.state("cell", time + 1), self.state("hidden", time + 1)
        self.device.launch(
            recurrence.lstm_step, self.grid, sums, continues, self.state("cell", time), *results
        )

    def step_backward(
        self, time: int, hidden_diffs: Sequence[Buffer], continues: Buffer, sums_diff: Buffer
    ) -> None:
        cell_diff = self.workspace("cell diff", self.streams * self.units)
        if time == self.steps - 1:
            self.device.fill(cell_diff, 0)
        saved = self._gates(time), continues, self.state("cell", time), self.state("cell", time + 1)
        self.device.launch(
            recurrence.lstm_step_backward, self.grid, *saved, hidden_diffs, cell_diff, sums_diff, cell_diff
        )

    def _gates(self, time: int) -> Buffer:
        return self.at(time, self.workspace("gates", self.steps * self.streams * self.units * GATES))


@register_layer("RNN")
class RNN(RecurrentLayer):
    """The state is the tanh of its sums, and the top is the tanh of one more product with that."""

    bottom_counts = range(2, 5)
    top_counts = range(1, 3)
    backward_reads_top = True
    sums_per_unit = 1
    state_names = ("hidden",)

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        super().setup(bottom, top)
        self.add_parameter([self.units, self.units], self.param.recurrent_param.weight_filler)
        self.add_parameter([self.units], self.param.recurrent_param.bias_filler)

    def plan_products(self) -> None:
        super().plan_products()
        self._to_output = Projection(self, len(self.blobs) - 2, self.steps * self.streams, has_bias=True)

    def step_forward(self, time: int, sums: Sequence[Buffer], continues: Buffer) -> None:
        self.device.launch(recurrence.tanh_step, self.grid, sums, self.state("hidden", time + 1))

    def step_backward(
        self, time: int, hidden_diffs: Sequence[Buffer], continues: Buffer, sums_diff: Buffer
    ) -> None:
        self.device.launch(
            recurrence.tanh_step_backward, self.grid, self.state("hidden", time + 1), hidden_diffs, sums_diff
        )

    def output_forward(self, hidden: Buffer, y: Buffer) -> None:
        product = self.operand("output", self.units)
        self._to_output.forward(hidden, product)
        self.device.launch(recurrence.tanh_step, Grid((), y.size), [product], y)

    def output_backward(self, hidden: Buffer, y: Buffer, dy: Buffer) -> Buffer:
        product_diff, hidden_diff = self.operand("output", self.units), self.workspace("hidden diff", y.size)
        self.device.launch(recurrence.tanh_step_backward, Grid((), y.size), y, [dy], product_diff)
        self._to_output.backward(hidden, product_diff, hidden_diff)
        return hidden_diff


@register_layer("LSTMUnit")
class LSTMUnit(DeviceLayer):
    """One step with no weights: the old cell, the gates' sums and cont give the new cell and output."""

    bottom_counts = range(3, 4)
    top_counts = range(2, 3)
    backward_reads_top = True

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        _, streams, units = (*bottom[0].shape, 0, 0, 0)[:3]
        shapes = [blob.shape for blob in bottom]
        require(
            shapes == [(1, streams, units), (1, streams, GATES * units), (1, streams)],
            f"its bottoms must be 1 x N x H, 1 x N x 4H and 1 x N, not {describe_shapes(bottom)}",
        )
        self._grid = Grid((streams,), units)
        for blob in top:
            blob.reshape(1, streams, units)

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        old_cell, sums, continues = (blob.device_data for blob in bottom)
        results = self.workspace("gates", sums.size), top[0].device_data, top[1].device_data
        self.device.launch(recurrence.lstm_step, self._grid, [sums], continues, old_cell, *results)

    def backward(self, top: Blobs, propagate_down: Sequence[bool], bottom: Blobs) -> None:
        require(not propagate_down[2], "it has no gradient for its sequence indicators")
        old_cell, sums, continues = (blob.device_data for blob in bottom)
        saved = self.workspace("gates", sums.size), continues, old_cell, top[0].device_data
        sums_diff = bottom[1].device_diff if propagate_down[1] else self.workspace("unwanted", sums.size)
        diffs = (
            [top[1].device_diff],
            top[0].device_diff,
            sums_diff,
            bottom[0].device_diff if propagate_down[0] else None,
        )
        self.device.launch(recurrence.lstm_step_backward, self._grid, *saved, *diffs)

    def allows_force_backward(self, bottom_index: int) -> bool:
        return bottom_index != 2

"""One time step of an LSTM or an RNN. A row is a stream, and its channels are the hidden units."""

from collections.abc import Sequence

from dcaffe.kernels.arithmetic import sigmoid, tanh
from dcaffe.kernels.elementwise import sum_of
from dcaffe.kernels.kernel import Elements, Fixed, Input, Output, Site, kernel
from dcaffe.kernels.language import where
from dcaffe.kernels.pointers import Span

GATES = 4  # input, forget, output, and the new content


def _gate_spans(at: Site) -> list[Span]:
    return [at.in_row(at.row * GATES + gate) for gate in range(GATES)]


@kernel
def carry_over(grid: Elements, state: Input, continues: Fixed, carried: Output) -> None:
    for at in grid:
        carried[at] = where(continues[at.row].equals(0), 0.0, state[at] * continues[at.row])


@kernel
def lstm_step(
    grid: Elements,
    gate_parts: Sequence[Fixed],
    continues: Fixed,
    old_cell: Fixed,
    gates: Output,
    cell: Output,
    hidden: Output,
) -> None:
    for at in grid:
        spans = _gate_spans(at)
        *sums, content = (sum_of(gate_parts, span) for span in spans)
        activated = admit, keep, show, new = [*map(sigmoid, sums), tanh(content)]
        for span, value in zip(spans, activated, strict=True):
            gates[span] = value
        kept = where(continues[at.row].equals(0), 0.0, continues[at.row] * keep * old_cell[at])
        cell[at] = value = kept + admit * new
        hidden[at] = show * tanh(value)


@kernel
def lstm_step_backward(
    grid: Elements,
    gates: Fixed,
    continues: Fixed,
    old_cell: Fixed,
    cell: Fixed,
    hidden_diff_parts: Sequence[Fixed],
    cell_diff: Input,
    gates_diff: Output,
    old_cell_diff: Output | None,
) -> None:
    for at in grid:
        spans = _gate_spans(at)
        admit, keep, show, new = (gates[span] for span in spans)
        squashed, from_hidden = tanh(cell[at]), sum_of(hidden_diff_parts, at)
        from_cell = cell_diff[at] + from_hidden * show * (1 - squashed * squashed)
        carried = from_cell * continues[at.row] * keep
        diffs = (
            from_cell * new * admit * (1 - admit),
            carried * old_cell[at] * (1 - keep),
            from_hidden * squashed * show * (1 - show),
            from_cell * admit * (1 - new * new),
        )
        for span, value in zip(spans, diffs, strict=True):
            gates_diff[span] = value
        if old_cell_diff is not None:
            old_cell_diff[at] = carried


@kernel
def tanh_step(grid: Elements, parts: Sequence[Fixed], y: Output) -> None:
    for at in grid:
        y[at] = tanh(sum_of(parts, at))


@kernel
def tanh_step_backward(grid: Elements, y: Fixed, dy_parts: Sequence[Fixed], dx: Output) -> None:
    for at in grid:
        dx[at] = sum_of(dy_parts, at) * (1 - y[at] * y[at])

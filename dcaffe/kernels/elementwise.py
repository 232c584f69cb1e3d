"""Kernels that copy, rearrange or combine arrays element by element."""

import math
from collections.abc import Callable, Sequence

from dcaffe.kernels.arithmetic import exp, log
from dcaffe.kernels.kernel import Columns, Elements, Fixed, Input, Output, Pitch, Site, kernel
from dcaffe.kernels.language import Scalar, Vector, where
from dcaffe.kernels.pointers import Pointer, Span


@kernel
def apply(
    grid: Elements,
    inputs: Sequence[Input],
    outputs: Sequence[Output | None],
    *,
    function: Callable[..., Vector | Sequence[Vector]],
) -> None:
    """outputs = function(*inputs), leaving out the results whose output is None."""
    for at in grid:
        results = function(*(source[at] for source in inputs))
        for output, result in zip(
            outputs, [results] if isinstance(results, Vector) else results, strict=True
        ):
            if output is not None:
                output[at] = result


@kernel
def fill(grid: Elements, output: Output, value: Scalar) -> None:
    for at in grid:
        output[at] = value


@kernel
def add_up(grid: Elements, inputs: Sequence[Input], output: Output, *, add: bool = False) -> None:
    """With one input, a copy that converts between types."""
    for at in grid:
        output.put(at, sum_of(inputs, at), add)


@kernel
def accumulate(grid: Elements, values: Fixed, totals: Output, remainders: Output) -> None:
    """Add to the totals, and collect what their rounding loses (Knuth's two-sum)."""
    for at in grid:
        value, old = values[at], totals[at]
        totals[at] = new = old + value
        taken = new - old
        remainders[at] += where(abs(new) < math.inf, (old - (new - taken)) + (value - taken), 0.0)


@kernel
def copy_rows(
    grid: Elements, source: Fixed, source_pitch: Pitch, target: Output, target_pitch: Pitch
) -> None:
    for at in grid:
        target[at.in_row(at.row, target_pitch)] = source[at.in_row(at.row, source_pitch)]


@kernel
def transpose(grid: Elements, source: Fixed, target: Output, columns: Scalar, *, add: bool = False) -> None:
    """Turn each matrix of a stack. The grid is the target's: (matrices, source columns) by source rows."""
    for at in grid:
        matrix, column = at.position
        target.put(at, source[(matrix * at.width + at.channels) * columns + column], add)


@kernel
def gather(
    grid: Elements, source: Fixed, rows: Scalar, width: Scalar, table: Fixed, target: Output, *, add: bool
) -> None:
    """target[i, j] = source[i, table[j]], or zero where the table is negative or there is no such row."""
    for at in grid:
        index = table[at.column]
        exists = (index >= 0) & (at.row < rows)
        target.put(at, where(exists, source[where(exists, at.row * width + index, 0)], 0.0), add)


@kernel
def bias_forward(
    grid: Elements, product: Input, pitch: Pitch, bias: Fixed | None, y: Output, *, relu: bool
) -> None:
    for at in grid:
        y[at] = finish(product[at.in_row(at.row, pitch)], bias, at.column, relu)


@kernel
def bias_backward(grid: Columns, dy: Output, y: Fixed | None, bias_diff: Output, *, add: bool) -> None:
    """Sum dy into a bias's gradient. Given the output y of a ReLU, first take dy back through it."""

    def terms(at: Site) -> list[Vector]:
        if y is None:
            return [dy[at]]
        dy[at] = gradient = where(y[at] > 0, dy[at], 0.0)
        return [gradient]

    for at, (total,) in grid.sums(terms):
        bias_diff.put(at, total, add)


@kernel
def band_backward(
    grid: Columns, whole_dy: Fixed, whole_y: Fixed, pitch: Pitch, dy: Output, bias_diff: Output, *, add: bool
) -> None:
    """`bias_backward`, for a ReLU's output that has become a band of wider rows."""

    def terms(at: Site) -> list[Vector]:
        place = at.in_row(at.row, pitch)
        dy[at] = gradient = where(whole_y[place] > 0, whole_dy[place], 0.0)
        return [gradient]

    for at, (total,) in grid.sums(terms):
        bias_diff.put(at, total, add)


@kernel
def rectify_backward(grid: Elements, dy: Output, y: Fixed) -> None:
    for at in grid:
        dy[at] = where(y[at] > 0, dy[at], 0.0)


@kernel
def weighted_sums(grid: Columns, values: Fixed, weights: Fixed, totals: Output, *, add: bool) -> None:
    for at, (product,) in grid.sums(lambda at: [values[at] * weights[at]]):
        totals.put(at, product, add)


def sum_of(parts: Sequence[Pointer], span: Span) -> Vector:
    return sum((part[span] for part in parts[1:]), parts[0][span])


def finish(product: Vector, bias: Pointer | None, channels: Span, relu: bool) -> Vector:
    """What follows a matrix product: perhaps a bias, then perhaps a ReLU."""
    shifted = product if bias is None else product + bias[channels]
    return rectify(shifted) if relu else shifted


def rectify(x: Vector) -> Vector:
    return where(x < 0, 0.0, x)  # this way round a NaN stays a NaN


def sign(x: Vector) -> Vector:
    return where(x > 0, 1.0, where(x < 0, -1.0, 0.0))


def softplus(x: Vector) -> Vector:
    """log(1 + e^x), which neither overflows nor rounds a small result to 0."""
    small = exp(-abs(x))
    rounded = 1 + small
    return rectify(x) + log(rounded) + (small - (rounded - 1)) / rounded

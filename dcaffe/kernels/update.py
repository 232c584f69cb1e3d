"""The solver's update of every parameter, in one pass over the flat buffers."""

import enum
import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce

from dcaffe.kernels.elementwise import sign
from dcaffe.kernels.kernel import Elements, Fixed, Output, Rows, kernel
from dcaffe.kernels.language import Scalar, Variable, Vector, fold, loop, minimum, sqrt, vector, when, where

UpdateRule = Callable[..., Sequence[Vector]]


class Watch(enum.IntEnum):
    """The iteration under way, and the first ones with a NaN or an infinity, or -1."""

    ITERATION = 0
    BAD_LOSS = 1
    BAD_UPDATE = 2


@kernel
def update(
    grid: Elements,
    weights: Output,
    gradients: Output,
    histories: Sequence[Output],
    first_row: Scalar,
    multipliers: Sequence[Fixed],
    pace: Sequence[Fixed],
    local_rates: Sequence[Fixed],
    clipping: Fixed | None,
    gradient_scale: Scalar,
    watch: Output,
    *,
    rule: UpdateRule,
    l1: bool,
    keep_step: bool,
    moving_momentum: bool,
) -> None:
    """A row lies within one parameter blob, and `multipliers` hold each row's lr_mult and decay_mult.

    `pace` is (rate, momentum, weight decay). `local_rates`, if any, are (each blob's rate, each row's blob).
    """
    for at in grid:
        rate, momentum, weight_decay = (number[0] for number in pace)
        lr_mult, decay_mult = (values[first_row + at.row] for values in multipliers)
        if local_rates:  # they replace an lr_mult, unless that freezes the blob
            rate = where(lr_mult > 0, local_rates[0][local_rates[1][first_row + at.row]], 0.0)
        else:
            rate *= lr_mult
        weight, scale = weights[at], _clipped(gradient_scale, clipping)
        penalty = sign(weight) if l1 else weight
        gradient = gradients[at] * scale + weight_decay * decay_mult * penalty
        moving = {"momentum": momentum} if moving_momentum else {}
        step, *new = rule(gradient, *(history[at] for history in histories), rate, **moving)
        for history, value in zip(histories, new, strict=True):
            history[at] = value
        weights[at] = weight - step
        if keep_step:
            gradients[at] = step
        _report_unless_finite([weight - step, *new], watch, Watch.BAD_UPDATE)


def _clipped(gradient_scale: Scalar, clipping: Fixed | None) -> Scalar:
    return gradient_scale if clipping is None else gradient_scale * clipping[0]


@kernel
def fold_rows(
    grid: Elements, sources: Sequence[Fixed], edges: Fixed, sums: Sequence[Output], *, square: bool
) -> None:
    """Each row of a sum is that of its source's rows from one edge to the next, or of their squares."""
    for at in grid:
        totals = [Variable(vector(0.0, lanes=at.lanes)) for _ in sources]
        for row in loop(edges[at.row], edges[at.row + 1]):
            for total, source in zip(totals, sources, strict=True):
                value = source[at.in_row(row)]
                total.value += value * value if square else value
        for total, target in zip(totals, sums, strict=True):
            target[at] = total.value


@kernel
def local_rates(
    grid: Rows,
    squares: Sequence[Fixed],
    pace: Sequence[Fixed],
    clipping: Fixed | None,
    gradient_scale: Scalar,
    trust: Scalar,
    rates: Output,
    *,
    policy: str,
) -> None:
    """A row of `squares` adds up to those of one blob's weights, and of its gradient."""
    for row in grid:
        weights, gradient = (sqrt(row.sum(part.__getitem__)) for part in squares)
        with row.once():
            rate, momentum, weight_decay = (number[0] for number in pace)
            gradient *= _clipped(gradient_scale, clipping)
            if policy == "lars":
                ratio = trust * weights / (gradient + weight_decay * weights)
            else:
                ratio = (1 - momentum) * trust * weights / gradient
            ratio = where((weights > 0) & (gradient > 0), ratio, 1.0)
            rates[row.index] = minimum(rate, ratio) if policy == "clip" else rate * ratio


@kernel
def clipping_factor(grid: Elements, squares: Fixed, count: Scalar, factor: Output, limit: Scalar) -> None:
    """What brings the root of the sum of `squares` down to `limit`."""
    for _ in grid:
        total = Variable(0.0)
        for index in loop(0, count):
            total.value += squares[index]
        factor[0] = where(sqrt(total.value) > limit, limit / sqrt(total.value), 1.0)


@kernel
def note_loss(
    grid: Elements,
    loss: Fixed,
    ring: Output,
    cursor: Output,
    length: Scalar,
    watch: Output,
    *,
    begins_iteration: bool,
) -> None:
    for _ in grid:
        ring[cursor[0]] = loss[0]
        cursor[0] = (cursor[0] + 1) % length
        watch[Watch.ITERATION] += int(begins_iteration)
        _report_unless_finite([loss[0]], watch, Watch.BAD_LOSS)


def _report_unless_finite(values: Sequence[Vector], watch: Output, field: Watch) -> None:
    """Threads that race here all write the same number."""
    finite = reduce(operator.and_, (abs(value) < math.inf for value in values))
    with when(~fold(operator.and_, finite)), when(watch[field] < 0):
        watch[field] = watch[Watch.ITERATION]

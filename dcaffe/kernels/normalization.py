"""BatchNorm and Scale. The BatchNorm kernels can take on a following Scale, Eltwise sum and ReLU.

`statistics` is (mean, 1 / standard deviation), and `affine` is (scale, bias). `running` is BVLC Caffe's
(mean sum, variance sum, weight) or NVCaffe's moving (mean, variance).
"""

from collections.abc import Iterator, Sequence

from dcaffe.kernels.elementwise import rectify, sum_of
from dcaffe.kernels.kernel import Columns, Elements, Fixed, Input, Output, Site, kernel
from dcaffe.kernels.language import (
    INT,
    Scalar,
    Variable,
    Vector,
    loop,
    maximum,
    minimum,
    sqrt,
    vector,
    when,
    where,
)

MOMENTS = 3  # count, mean and variance
_PIVOT_PLACES = 0.2137, 0.5419, 0.8273  # in the batch; round fractions would hit the corners of images


@kernel
def batch_statistics(
    grid: Columns,
    x: Fixed,
    statistics: Sequence[Output],
    running: Sequence[Output],
    count: Scalar,
    *,
    eps: float,
    fraction: float,
) -> None:
    """Measure the batch, and fold it into `running`."""
    for at, mean, variance in _moments(grid, x, count):
        _adopt(at, mean, variance, count, statistics, running, eps, fraction)


@kernel
def rank_moments(grid: Columns, x: Fixed, moments: Output, count: Scalar) -> None:
    """This rank's rows of `MOMENTS`."""
    for at, mean, variance in _moments(grid, x, count):
        for row, value in enumerate((count, mean, variance)):
            moments[at.in_row(row)] = value


@kernel
def joint_statistics(
    grid: Elements,
    moments: Fixed,
    ranks: Scalar,
    statistics: Sequence[Output],
    running: Sequence[Output],
    inverse_count: Output,
    *,
    eps: float,
    fraction: float,
) -> None:
    """`batch_statistics` of the batches of all ranks, which may differ in size."""

    def of_each_rank(at: Site) -> Iterator[list[Vector]]:
        for rank in loop(0, ranks):
            yield [moments[at.in_row(rank * MOMENTS + row)] for row in range(MOMENTS)]

    for at in grid:
        samples, total, squares = (Variable(vector(0.0, lanes=at.lanes)) for _ in range(3))
        for count, mean, _ in of_each_rank(at):
            samples.value += count
            total.value += count * mean
        joint = total.value / samples.value
        for count, mean, variance in of_each_rank(at):
            squares.value += count * (variance + (mean - joint) * (mean - joint))
        _adopt(at, joint, squares.value / samples.value, samples.value, statistics, running, eps, fraction)
        inverse_count[at] = 1 / samples.value


def _moments(grid: Columns, x: Fixed, count: Scalar) -> Iterator[tuple[Site, Vector, Vector]]:
    """Each channel's mean and variance."""

    def pivot(at: Site) -> Vector:
        """A value near the mean. Squares taken about it do not cancel as E[x^2] - mean^2 does."""
        a, b, c = (x[at.in_row((count * place).to(INT))] for place in _PIVOT_PLACES)
        return maximum(minimum(a, b), minimum(maximum(a, b), c))  # the median, which one outlier cannot move

    def terms(at: Site) -> list[Vector]:
        offset = x[at] - pivot(at)
        return [offset, offset * offset]

    for at, (total, squares) in grid.sums(terms):
        shift = total / count
        yield at, pivot(at) + shift, maximum(squares / count - shift * shift, 0.0)


def _adopt(
    at: Site,
    mean: Vector,
    variance: Vector,
    count: Vector,
    statistics: Sequence[Output],
    running: Sequence[Output],
    eps: float,
    fraction: float,
) -> None:
    statistics[0][at], statistics[1][at] = mean, 1 / sqrt(variance + eps)
    _remember(at, running, (mean, variance * (count / maximum(count - 1, 1))), fraction)


def _remember(at: Site, running: Sequence[Output], batch: Sequence[Vector], fraction: float) -> None:
    means, variances, *weights = running
    share: Vector | float = 1.0
    if weights:
        with when(at.channel.equals(0)):
            weights[0][0] = weights[0][0] * fraction + 1
    else:  # A moving average starts at the first batch, and not at the zeros that it was filled with.
        share = where(means[at].equals(0) & variances[at].equals(0), 1.0, 1 - fraction)
    for kept, value in zip((means, variances), batch, strict=True):
        kept[at] = kept[at] * fraction + value * share


@kernel
def global_statistics(
    grid: Elements, running: Sequence[Fixed], statistics: Sequence[Output], *, eps: float
) -> None:
    means, variances, *weights = running
    for at in grid:
        factor = where(weights[0][0].equals(0), 0.0, 1 / weights[0][0]) if weights else 1.0
        statistics[0][at] = means[at] * factor
        statistics[1][at] = 1 / sqrt(variances[at] * factor + eps)


def _gain(at: Site, statistics: Sequence[Fixed], affine: Sequence[Fixed]) -> Vector:
    return statistics[1][at.column] * affine[0][at.column] if affine else statistics[1][at.column]


def _normalized(at: Site, x: Vector, statistics: Sequence[Fixed], affine: Sequence[Fixed]) -> Vector:
    value = (x - statistics[0][at.column]) * _gain(at, statistics, affine)
    return value + affine[1][at.column] if len(affine) > 1 else value


@kernel
def normalize(
    grid: Elements,
    x: Input,
    statistics: Sequence[Fixed],
    affine: Sequence[Fixed],
    shortcut: Input | None,
    y: Output,
    *,
    relu: bool,
) -> None:
    for at in grid:
        value = _normalized(at, x[at], statistics, affine)
        if shortcut is not None:
            value += shortcut[at]
        y[at] = rectify(value) if relu else value


@kernel
def fold_into_filters(
    grid: Elements, weights: Fixed, statistics: Sequence[Fixed], affine: Sequence[Fixed], folded: Output
) -> None:
    """A row is the filter of one of the channels that are normalised."""
    for at in grid:
        channel = Site.at([], vector(0), at.row, at.width, lanes=1)
        folded[at] = weights[at] * _gain(channel, statistics, affine)


@kernel
def fold_into_bias(
    grid: Elements, bias: Fixed | None, statistics: Sequence[Fixed], affine: Sequence[Fixed], folded: Output
) -> None:
    for at in grid:
        folded[at] = _normalized(at, vector(0.0) if bias is None else bias[at], statistics, affine)


@kernel
def gradient_sums(
    grid: Columns,
    x: Fixed,
    statistics: Sequence[Fixed],
    affine: Sequence[Fixed],
    y: Fixed | None,
    dy_parts: Sequence[Input],
    shortcut_diff: Output | None,
    sums: Sequence[Output],
    affine_diffs: Sequence[Output | None],
    *,
    relu: bool,
    add: tuple[bool, ...],
) -> None:
    """Sum dy * normalised x, and dy. After a shortcut was added only `y` tells what the ReLU let through."""

    def terms(at: Site) -> list[Vector]:
        gradient = sum_of(dy_parts, at)
        if relu:
            output = _normalized(at, x[at], statistics, affine) if y is None else y[at]
            gradient = where(output > 0, gradient, 0.0)
        if shortcut_diff is not None:
            shortcut_diff[at] = gradient
        return [gradient * (x[at] - statistics[0][at.column]), gradient]

    for at, (moment, total) in grid.sums(terms):
        results = moment * statistics[1][at], total
        sums[0][at], sums[1][at] = results
        for diff, result, adds in zip(affine_diffs, results, add, strict=False):
            if diff is not None:
                diff.put(at, result, adds)


@kernel
def normalize_backward(
    grid: Elements,
    x: Fixed,
    statistics: Sequence[Fixed],
    affine: Sequence[Fixed],
    dy: Input,
    sums: Sequence[Fixed] | None,
    dx: Output,
    inverse_count: Scalar,
    *,
    relu: bool,
) -> None:
    """Without `sums`, the statistics are constants."""
    for at in grid:
        gradient = dy[at]
        if relu:
            gradient = where(_normalized(at, x[at], statistics, affine) > 0, gradient, 0.0)
        if sums is not None:
            slope = sums[0][at.column] * statistics[1][at.column] * inverse_count
            gradient -= (x[at] - statistics[0][at.column]) * slope + sums[1][at.column] * inverse_count
        dx[at] = gradient * _gain(at, statistics, affine)


@kernel
def scale_forward(grid: Elements, x: Input, scale: Fixed, bias: Fixed | None, y: Output) -> None:
    for at in grid:
        scaled = x[at] * scale[at.column]
        y[at] = scaled if bias is None else scaled + bias[at.column]


@kernel
def scale_backward(
    grid: Columns,
    x: Fixed,
    scale: Fixed,
    dy: Input,
    dx: Output | None,
    diffs: Sequence[Output | None],
    *,
    add: tuple[bool, ...],
) -> None:
    """`diffs` are those of the scale and the bias."""

    def terms(at: Site) -> list[Vector]:
        gradient = dy[at]
        if dx is not None:
            dx[at] = gradient * scale[at.column]
        return [gradient * x[at], gradient]

    for at, totals in grid.sums(terms):
        for diff, total, adds in zip(diffs, totals, add, strict=False):
            if diff is not None:
                diff.put(at, total, adds)

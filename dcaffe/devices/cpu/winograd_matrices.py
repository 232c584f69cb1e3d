"""The matrices of Winograd's convolution, and multiplying by them with few operations."""

import functools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

from dcaffe.kernels import Vector

Coefficients = tuple[tuple[float, ...], ...]

# By the tile's side; near the points that magnify rounding least. Each comes with its opposite,
# with which it shares half its arithmetic, and has so few bits that the matrices on the images are exact.
_POINTS: dict[int, list[float]] = {4: [1], 6: [5 / 8, 3 / 2], 7: [5 / 16, 7 / 8, 7 / 4], 8: [1, 2, 1 / 2]}


class Transforms(NamedTuple):
    """y = output [(filter g) * (input d)] along one axis."""

    input: Coefficients
    filter: Coefficients
    output: Coefficients


def transposed(matrix: Coefficients) -> Coefficients:
    return tuple(zip(*matrix, strict=True))


def _expand(roots: Sequence[Fraction], length: int) -> tuple[float, ...]:
    """The coefficients of the product of (x - root), constant term first."""
    product, zero = [Fraction(1)], Fraction(0)
    for root in roots:
        product = [low - root * same for low, same in zip([zero, *product], [*product, zero], strict=True)]
    return (*map(float, product), *[0.0] * (length - len(product)))


@functools.cache
def transforms(outputs: int, taps: int) -> Transforms:
    """Toom and Cook's construction: evaluate at some points and at infinity, and interpolate."""
    size = outputs + taps - 1
    points = [Fraction(0)] * (1 - size % 2) + [Fraction(sign * p) for p in _POINTS[size] for sign in (1, -1)]
    others = [[other for other in points if other != point] for point in points]

    def evaluation(length: int, divisors: Sequence[Fraction]) -> Coefficients:
        finite = [
            tuple(float(point**n / divisor) for n in range(length))
            for point, divisor in zip(points, divisors, strict=True)
        ]
        return (*finite, (*[0.0] * (length - 1), 1.0))

    weights = [
        math.prod((point - other for other in rest), start=Fraction(1))
        for point, rest in zip(points, others, strict=True)
    ]
    return Transforms(
        input=(*(_expand(rest, size) for rest in others), _expand(points, size)),
        filter=evaluation(taps, weights),
        output=transposed(evaluation(outputs, [Fraction(1)] * len(points))),
    )


def _combine(coefficients: Sequence[float], values: Sequence[Vector]) -> Vector:
    """Terms of one magnitude are added before they are multiplied."""
    total: Vector | None = None
    for magnitude in sorted({abs(c) for c in coefficients if c}, key=lambda magnitude: magnitude != 1):
        (sign, group), *rest = sorted(
            ((c / magnitude, v) for c, v in zip(coefficients, values, strict=True) if abs(c) == magnitude),
            key=lambda term: -term[0],
        )
        for other_sign, value in rest:
            group = group + value if other_sign == sign else group - value
        term = group if sign * magnitude == 1 else group * (sign * magnitude)
        total = term if total is None else total + term
    assert total is not None
    return total


def apply(matrix: Coefficients, values: Sequence[Vector]) -> list[Vector]:
    """Multiply by a matrix whose rows, or else whose columns, come in pairs for opposite points."""

    def pairs(lines: Coefficients) -> list[int]:
        """Where a line and the next differ only in the sign of every other entry."""
        return [
            n
            for n in range(1 - len(lines) % 2, len(lines) - 1, 2)
            if any(
                lines[n + 1] == tuple(c * (-1) ** (k + flip) for k, c in enumerate(lines[n]))
                for flip in (0, 1)
            )
        ]

    results: dict[int, Vector] = {}
    if row_pairs := pairs(matrix):
        for n in row_pairs:
            both = list(zip(matrix[n], matrix[n + 1], strict=True))
            same = _combine([c * (c == d) for c, d in both], values)
            opposite = _combine([c * (c != d) for c, d in both], values)
            results[n], results[n + 1] = same + opposite, same - opposite
    else:
        rows, values = [list(row) for row in matrix], list(values)
        for n in pairs(transposed(matrix)):
            values[n : n + 2] = values[n] + values[n + 1], values[n] - values[n + 1]
            for row in rows:
                row[n : n + 2] = (row[n] + row[n + 1]) / 2, (row[n] - row[n + 1]) / 2
        matrix = tuple(map(tuple, rows))
    return [results[n] if n in results else _combine(row, values) for n, row in enumerate(matrix)]

"""The shape of a blob, and pycaffe's ways of asking for it."""

import math
from collections.abc import Sequence
from numbers import Integral

from dcaffe.devices.buffer import MAX_ELEMENTS
from dcaffe.errors import CaffeError
from dcaffe.formats import limits


class Shaped:
    _shape: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def count(self) -> int:
        return math.prod(self._shape)

    num = property(lambda self: self._legacy_size(0))
    channels = property(lambda self: self._legacy_size(1))
    height = property(lambda self: self._legacy_size(2))
    width = property(lambda self: self._legacy_size(3))

    def _legacy_size(self, axis: int) -> int:
        if len(self._shape) > 4:
            raise CaffeError("num, channels, height and width are for blobs of up to four axes: use shape")
        return self._shape[axis] if axis < len(self._shape) else 1


def checked_shape(shape: Sequence[float]) -> tuple[int, ...]:
    """Whole floats pass, since scripts from Python 2 divide with `/`."""
    is_whole = (
        isinstance(size, int | Integral) or (isinstance(size, float) and size.is_integer()) for size in shape
    )
    if not all(is_whole) or min(shape, default=0) < 0:
        raise CaffeError(f"a blob's sizes are whole numbers from 0 up, one argument each, and not {shape}")
    sizes = tuple(map(int, shape))
    # An empty blob's other axes still go into the kernels' 32-bit offsets.
    if len(sizes) > limits.AXES or math.prod(filter(None, sizes)) > MAX_ELEMENTS:
        raise CaffeError(
            f"a blob cannot be {describe_shape(sizes)}: "
            f"it has at most {limits.AXES} axes and {MAX_ELEMENTS} elements"
        )
    return sizes


def describe_shape(shape: Sequence[int]) -> str:
    return " x ".join(map(str, shape)) or "one number"


def describe_shapes(blobs: Sequence[Shaped]) -> str:
    return ", ".join(describe_shape(blob.shape) for blob in blobs)

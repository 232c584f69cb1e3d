"""From records as they are stored to a net's input: crop, mirror, subtract the mean, scale."""

from collections.abc import Sequence

from dcaffe.kernels.kernel import Elements, Fixed, Output, kernel
from dcaffe.kernels.language import FLOAT, Vector, pack, when, where
from dcaffe.kernels.pointers import Span

MOST_INTERLEAVED = 4


@kernel
def transform(
    grid: Elements,
    pixels: Fixed,
    placements: Fixed,
    mean: Fixed | None,
    data: Output,
    labels: Output | None,
    *,
    interleaved: int,
    placement_pitch: int,
    mean_per_pixel: bool,
    scale: float,
) -> None:
    """A position is an image, a set of `interleaved` channels and a line. Vectors run along the line.

    `placements` is a table with a row for each record: the offset of its pixels, its height
    and width, the top and left of its crop, whether to mirror it, and its label.
    """
    for at in grid:
        image, first, line = at.position
        offset, full_height, full_width, top, left, mirror, label = (
            placements[image * placement_pitch + column] for column in range(7)
        )
        across = left + where(mirror > 0, at.width - at.lanes - at.channel, at.channel)
        planes = []
        for channel in (first * interleaved + index for index in range(interleaved)):
            source = (channel * full_height + top + line) * full_width + across
            values = pixels.unaligned(offset + source, at.lanes).to(FLOAT)
            if mean is not None:
                values -= mean.unaligned(source, at.lanes) if mean_per_pixel else mean[channel]
            planes.append(where(mirror > 0, values[::-1], values) * scale)
        for index, values in enumerate(interleave(planes)):
            data[Span(at.offset * interleaved + index * at.lanes, at.lanes)] = values
        if labels is not None:
            with when((first | line | at.channel).equals(0)):
                labels[image] = label


def interleave(planes: Sequence[Vector]) -> list[Vector]:
    lanes = planes[0].lanes
    in_turn = [plane[lane] for lane in range(lanes) for plane in planes]
    return [pack(in_turn[start : start + lanes]) for start in range(0, len(in_turn), lanes)]

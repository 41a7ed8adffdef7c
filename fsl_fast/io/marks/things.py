"""The single things among a photo's marks: those that its file outlines, or else the connected parts of its mask."""

import math
from typing import NamedTuple

import numpy as np

from fsl_fast.io.marks.legend import UNMARKED, Marks

NEIGHBOURS = np.ones((3, 3), dtype=bool)  # pixels that touch at a corner are connected
MIN_STROKES = 0.5  # of a photo: with this much unmarked, it is marked by strokes
MIN_AREA = 4  # pixels
SPECK = 0.001  # of the largest part of its class in a mask, below which a part is a slip of the hand
MIN_FILL = 0.85  # of the ellipse that has a part's own second moments
MAX_ELONGATION = 2.5
MAX_SAMPLED_SIDE = 128  # of a part whose shape is judged


class SingleThing(NamedTuple):
    number: int  # of its class
    area: float  # in pixels
    is_compact: bool  # it is about round, so that two of its kind show a waist where they touch


def is_strokes(marks: Marks) -> bool:
    """Return whether only strokes are marked, which say nothing of any thing's size or of how many there are."""
    return marks.things is None and int(np.count_nonzero(marks.numbers == UNMARKED)) > MIN_STROKES * marks.numbers.size


def things_in(marks: Marks, background: int | None) -> list[SingleThing]:
    from scipy import ndimage  # it takes long to import, and only marks need it

    if marks.things is not None:
        return [
            SingleThing(thing.number, thing.area, _fills_a_round_box(thing.area, *thing.box[2:]))
            for thing in marks.things
            if thing.number != background
        ]
    if is_strokes(marks):
        return []
    things = []
    for number, window in enumerate(ndimage.find_objects(marks.numbers + np.uint8(1))):  # UNMARKED becomes 0
        if window is None or number == background:
            continue
        parts, _ = ndimage.label(marks.numbers[window] == number, NEIGHBOURS)
        boxes = list(enumerate(ndimage.find_objects(parts), 1))
        areas = [int(np.count_nonzero(parts[box] == index)) for index, box in boxes]
        least = max(MIN_AREA, SPECK * max(areas))
        for (index, box), area in zip(boxes, areas, strict=True):
            if area >= least:
                things.append(SingleThing(number, area, _is_compact(parts[box] == index)))
    return things


def _fills_a_round_box(area: float, width: float, height: float) -> bool:
    is_round = max(width, height) <= MAX_ELONGATION * min(width, height)
    return is_round and area >= width * height / 2


def _is_compact(pixels: np.ndarray) -> bool:
    step = math.ceil(max(pixels.shape) / MAX_SAMPLED_SIDE)
    points = np.argwhere(pixels[::step, ::step])
    if len(points) < 3:
        return False
    shorter, longer = np.sqrt(np.linalg.eigvalsh(np.cov(points.T, bias=True)) + 1 / 12)
    return bool(longer <= MAX_ELONGATION * shorter and len(points) >= MIN_FILL * 4 * np.pi * shorter * longer)

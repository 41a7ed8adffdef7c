"""The outlines, boxes and strokes of an annotation file, and the pixels that they cover."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from fsl_fast.io.marks.legend import UNMARKED, Marks, Thing
from fsl_fast.io.marks.pairing import Size

ELLIPSE_CORNERS = 96
POINT_REACH = 0.12  # of the photo's shorter side
BANDS = 64  # across a photo that has only points, of which every fourth is marked as background
STROKE_WIDTH = 0.005  # of the photo's longer side, and 3 pixels at least


class Footprint(NamedTuple):
    """The pixels that a shape covers, within a window of the photo."""

    left: int
    top: int
    covers: np.ndarray  # bool

    def paint(self, numbers: np.ndarray, number: int) -> None:
        height, width = self.covers.shape
        numbers[self.top : self.top + height, self.left : self.left + width][self.covers] = number


class Shape(NamedTuple):
    """One mark. The functions that make one raise a ValueError, a TypeError or a LookupError for faulty numbers."""

    key: Hashable  # of its class
    draw: Callable[[], Footprint]
    corners: np.ndarray | None = None  # [4, 2], if only a box was drawn
    is_single: bool = True  # False for a stroke or a crowd
    surroundings: Callable[[], Footprint] | None = None  # of a point, in which its thing may end anywhere


def outline(key: Hashable, polygons: Sequence[Any], size: Size) -> Shape:
    return Shape(key, partial(_fill, [_points(polygon, size, 3) for polygon in polygons], size))


def box(key: Hashable, ends: Any, size: Size) -> Shape:
    """Return the shape of a box that is given by two opposite corners."""
    points = _points(ends, size, 2)
    (left, top), (right, bottom) = points.min(axis=0), points.max(axis=0)
    return turned_box(key, [(left, top), (right, top), (right, bottom), (left, bottom)], size)


def turned_box(key: Hashable, corners: Any, size: Size) -> Shape:
    points = _points(corners, size, 4)
    ellipse = _ellipse(points.mean(axis=0), (points[1] - points[0]) / 2, (points[3] - points[0]) / 2)
    return Shape(key, partial(_fill, [ellipse], size), points)


def circle(key: Hashable, centre_and_edge: Any, size: Size) -> Shape:
    centre, edge = _points(centre_and_edge, size, 2)
    return Shape(key, partial(_fill, [_disc(centre, math.dist(centre, edge))], size))


def stroke(key: Hashable, line: Any, size: Size) -> Shape:
    """Return the shape of a line through these points, or of a dot if there is only one."""
    points = _points(line, size, 1)
    radius = max(STROKE_WIDTH * max(size), 3) / 2
    polygons = [_disc(point, radius) for point in points]
    for start, end in pairwise(points):
        across = (end - start)[::-1] * (1, -1) * radius / max(math.dist(start, end), 1e-6)
        polygons.append(np.array([start + across, end + across, end - across, start - across]))
    surroundings = None
    if len(points) == 1:
        surroundings = partial(_fill, [_disc(points[0], POINT_REACH * min(size))], size)
    return Shape(key, partial(_fill, polygons, size), is_single=False, surroundings=surroundings)


def decode_runs(runs: Mapping[str, Any], size: Size) -> Footprint:
    """Return the pixels of a COCO run-length encoding."""
    from pycocotools import mask as coco_mask

    if isinstance(runs["counts"], list):
        if min(runs["counts"]) < 0 or sum(runs["counts"]) != size[0] * size[1]:
            raise ValueError("The runs do not fill the photo.")
        runs = coco_mask.frPyObjects(dict(runs), size[1], size[0])
    return cropped(0, 0, coco_mask.decode(runs), size)


def cropped(left: int, top: int, covers: np.ndarray, size: Size) -> Footprint:
    """Return a footprint without its empty margins, and without what lies outside the photo."""
    covers = covers[max(-top, 0) : max(size[1] - top, 0), max(-left, 0) : max(size[0] - left, 0)]
    rows, columns = np.flatnonzero(covers.any(axis=1)), np.flatnonzero(covers.any(axis=0))
    if not len(rows):
        return Footprint(0, 0, np.zeros((0, 0), bool))
    covers = covers[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1].astype(bool)
    return Footprint(max(left, 0) + int(columns[0]), max(top, 0) + int(rows[0]), covers)


def paint(shapes: Sequence[Shape], size: Size, numbers: Mapping[Hashable, int], rest: int, background: int) -> Marks:
    """Return a photo's marks. Whatever no shape covers gets the number `rest`."""
    canvas = np.full(size[::-1], rest, np.uint8)
    if shapes and all(shape.surroundings for shape in shapes):
        # Beside a whole background, a few dots would say that their things are as rare as that. So it is stroked too.
        step = max(min(size) // BANDS, 1)
        canvas[np.arange(size[1]) // step % 4 > 0] = UNMARKED
    layers, things = [], []
    are_single = True
    for shape in shapes:
        number, footprint = numbers[shape.key], shape.draw()
        is_find = number not in (background, UNMARKED)
        height, width = footprint.covers.shape
        bounds: tuple[float, float, float, float] = (footprint.left, footprint.top, width, height)
        if shape.corners is not None:
            whole = _fill([shape.corners], size)
            whole.paint(canvas, UNMARKED)
            footprint = footprint if is_find else whole
            start, end = shape.corners.min(axis=0).clip(0, size), shape.corners.max(axis=0).clip(0, size)
            bounds = (*start.tolist(), *(end - start).tolist())
        area = float(footprint.covers.sum())
        layers.append((area, number, footprint))
        if is_find and shape.surroundings and rest != UNMARKED:
            around = shape.surroundings()
            layers.append((float(around.covers.sum()), UNMARKED, around))
        if is_find and area:
            things.append(Thing(number, bounds, area, shape.corners is not None))
            are_single &= shape.is_single
    # The largest is painted first, so that a thing inside another stays visible.
    for _, number, footprint in sorted(layers, key=lambda entry: -entry[0]):
        footprint.paint(canvas, number)
    boxed = {thing.number for thing in things} - {thing.number for thing in things if not thing.is_box}
    return Marks(canvas, things if are_single else None, boxed)


def _points(given: Any, size: Size, least: int) -> np.ndarray:
    points = np.asarray(given, np.float64).reshape(-1, 2)
    if len(points) < least or not (abs(points) <= 10 * max(size)).all():
        raise ValueError("The points are too few, or far outside the photo.")
    return points


def _ellipse(centre: np.ndarray, first_axis: np.ndarray, second_axis: np.ndarray) -> np.ndarray:
    angles = np.linspace(0, 2 * np.pi, ELLIPSE_CORNERS, endpoint=False)[:, None]
    return centre + np.cos(angles) * first_axis + np.sin(angles) * second_axis


def _disc(centre: np.ndarray, radius: float) -> np.ndarray:
    return _ellipse(centre, np.array([radius, 0]), np.array([0, radius]))


def _fill(polygons: Sequence[np.ndarray], size: Size) -> Footprint:
    from pycocotools import mask as coco_mask

    points = np.concatenate(polygons)
    left, top = np.floor(points.min(axis=0)).clip(0, size).astype(int).tolist()
    right, bottom = np.ceil(points.max(axis=0)).clip(0, size).astype(int).tolist()
    shifted = [(polygon - (left, top)).ravel().tolist() for polygon in polygons]
    runs = coco_mask.merge(coco_mask.frPyObjects(shifted, max(bottom - top, 1), max(right - left, 1)))
    return cropped(left, top, coco_mask.decode(runs), size)

"""From a class for each pixel to regions. Every pixel that is not background lies in exactly one."""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from fsl_fast.inference.painting import SURE, Canvas
from fsl_fast.inference.touching import split_touching
from fsl_fast.io.marks.legend import Legend
from fsl_fast.io.marks.things import NEIGHBOURS
from fsl_fast.io.pixel_size import PixelSize
from fsl_fast.store.features import Window
from fsl_fast.store.marks import KeptMarks, Shape, marked_numbers, shapes_of, whole_legend

FRAGMENT = 0.15  # of a class's usual area. A smaller part belongs to a larger one nearby
FRAGMENT_REACH = 2  # in patches


class Region(NamedTuple):
    """One find in a photo."""

    number: int  # of its class
    box: tuple[int, int, int, int]  # left, top, width and height in pixels
    area: int  # in pixels
    confidence: float  # the mean probability of its pixels
    packed: bytes  # what `pixels` gives, compressed

    @property
    def pixels(self) -> np.ndarray:
        """Which pixels of its box it has."""
        _, _, width, height = self.box
        bits = np.frombuffer(zlib.decompress(self.packed), dtype=np.uint8)
        return np.unpackbits(bits, count=height * width).view(bool).reshape(height, width)

    @property
    def slices(self) -> tuple[slice, slice]:
        left, top, width, height = self.box
        return slice(top, top + height), slice(left, left + width)


class Found(NamedTuple):
    """All that was found in one photo. It is small, so that many can be kept."""

    size: tuple[int, int]  # the photo's height and width
    regions: Sequence[Region]  # by class, and the largest first
    background: int  # the number of all other pixels

    def mask(self) -> np.ndarray:
        """Return each pixel's class number."""
        mask = np.full(self.size, self.background, dtype=np.uint8)
        for region in self.regions:
            np.copyto(mask[region.slices], np.uint8(region.number), where=region.pixels)
        return mask


@dataclass(frozen=True)
class RegionFinder:
    """Turns a painted photo into regions, by what the examples' marks show of each class."""

    numbers: Sequence[int]  # of the classes that a head answers with
    legend: Legend
    shapes: Mapping[int, Shape]  # by number, for the classes that have single things marked

    @classmethod
    def of(cls, marks: Sequence[KeptMarks]) -> "RegionFinder":
        return cls(marked_numbers(marks), whole_legend(marks), shapes_of(marks))

    @property
    def names(self) -> dict[int, str]:
        """The classes that can be found, by their numbers."""
        return {number: self.legend.names[number] for number in self.numbers if number != self.legend.background}

    def summary(self, pixel_size: PixelSize | None) -> dict[str, Any]:
        """Return the keys that regions add to a classifier's summary."""
        numbers = {name: number for number, name in self.legend.names.items()}
        return {"numbers": numbers, "pixel_size": None if pixel_size is None else str(pixel_size)}

    def is_blank(self, probabilities: Tensor) -> bool:
        """Return whether `[classes, height, width]` probabilities are surely background, and need no painting."""
        return self.numbers[0] == self.legend.background and bool((probabilities[0] == 1).all())

    def found(self, canvas: Canvas, window: Window, grid: Sequence[int]) -> Found:
        """Return a painted photo's regions. It was seen in windows like this one, each with that grid of patches."""
        window_area = min(window.height, window.width) ** 2
        patch_side = max(window.height / grid[0], window.width / grid[1])
        regions = []
        for label, number in enumerate(self.numbers):
            if number != self.legend.background:
                own = self._regions(canvas, label, number, window_area, patch_side)
                regions += sorted(own, key=lambda region: -region.area)
        height, width = canvas.labels.shape
        return Found((height, width), regions, self.legend.background or 0)

    def _regions(self, canvas: Canvas, label: int, number: int, window_area: int, patch: float) -> Iterator[Region]:
        from scipy import ndimage  # it takes long to import, and only regions need it

        shape = self.shapes.get(number)
        parts, _ = ndimage.label(canvas.labels == label, NEIGHBOURS)
        least_area = FRAGMENT * shape.area * window_area if shape else 0
        least_area = min(max(least_area, patch**2 / 16), 4 * patch**2)
        _join_fragments(parts, least_area, round(FRAGMENT_REACH * patch))
        for index, box in enumerate(ndimage.find_objects(parts), 1):
            if box is None:
                continue
            pieces = (parts[box] == index).view(np.uint8)
            if shape and shape.are_single:
                pieces = split_touching(pieces.view(bool), shape.area * window_area, shape.largest * window_area)
            confidence = canvas.confidence[box]
            for piece, inner in enumerate(ndimage.find_objects(pieces), 1):
                pixels = pieces[inner] == piece
                area = int(np.count_nonzero(pixels))
                mean_confidence = float(confidence[inner].sum(where=pixels, dtype=np.int64)) / (SURE * area)
                corner = box[1].start + inner[1].start, box[0].start + inner[0].start
                packed = zlib.compress(np.packbits(pixels).tobytes(), 1)
                yield Region(number, (*corner, pixels.shape[1], pixels.shape[0]), area, mean_confidence, packed)


def _join_fragments(parts: np.ndarray, least_area: float, reach: int) -> None:
    """Give each small part, in place, the index of the part within that reach that has the most pixels there."""
    from scipy import ndimage

    boxes = ndimage.find_objects(parts)
    areas = np.array([0, *(np.count_nonzero(parts[box] == index) for index, box in enumerate(boxes, 1))])
    for index in np.argsort(areas, kind="stable")[1:]:
        if areas[index] >= least_area:
            break
        around = parts[tuple(slice(max(axis.start - reach, 0), axis.stop + reach) for axis in boxes[index - 1])]
        others, counts = np.unique(around[(around > 0) & (around != index)], return_counts=True)
        if len(others):
            around[around == index] = others[counts.argmax()]

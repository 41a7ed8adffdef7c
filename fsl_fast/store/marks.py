"""A photo's marks as they are kept beside its patches, at the size at which the encoder has seen it."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from fsl_fast.io.marks.boxes import with_boxes_trimmed
from fsl_fast.io.marks.legend import UNMARKED, Legend, Marks
from fsl_fast.io.marks.things import things_in

SLIVER = 0.15  # of a class's usual area, below which a marked part is a slip of the hand
MIN_COMPACT = 0.6  # of a class's things, for them to count as single
MAX_SPREAD = 3  # of their areas, from the lower quartile to the upper


class KeptMarks(NamedTuple):
    numbers: Tensor  # uint8, of the size of the photo's `pixels`: a class's number, or UNMARKED
    things: Tensor  # [T, 3]: a thing's number, its area over the square on the shorter side, and whether it is compact
    legend: Legend

    @classmethod
    def of(cls, marks: Marks, legend: Legend, size: tuple[int, int], pixels: Tensor | None = None) -> "KeptMarks":
        """Resize the marks to that height and width. The photo's `pixels` at that size show what its boxes hold."""
        numbers = np.array(Image.fromarray(marks.numbers).resize(size[::-1], Image.Resampling.NEAREST))
        if pixels is not None:
            numbers = with_boxes_trimmed(numbers, pixels.cpu().numpy(), marks.boxed, legend.background)
        things = [
            (thing.number, thing.area / min(marks.numbers.shape) ** 2, thing.is_compact)
            for thing in things_in(marks, legend.background)
        ]
        return cls(torch.from_numpy(numbers), torch.tensor(things, dtype=torch.float32).view(-1, 3), legend)

    @property
    def counts(self) -> Tensor:
        """The number of pixels for each class number."""
        return self.numbers.flatten().bincount(minlength=UNMARKED + 1)[:UNMARKED]


def whole_legend(marks: Iterable[KeptMarks]) -> Legend:
    """Return the legend of photos that were marked at different times. Later ones may have further classes."""
    names: dict[int, str] = {}
    colours: dict[int, tuple[int, int, int]] = {}
    for each in marks:
        names.update(each.legend.names)
        colours.update(each.legend.colours)
    return Legend(dict(sorted(names.items())), colours)


def marked_numbers(marks: Sequence[KeptMarks]) -> list[int]:
    """Return the numbers of the classes that are marked anywhere, ascending. A head answers with these."""
    return torch.stack([each.counts for each in marks]).sum(0).nonzero()[:, 0].tolist()


class Shape(NamedTuple):
    """What the examples show of a class's things. Areas are in units of the square on a photo's shorter side."""

    area: float  # the usual one
    largest: float
    are_single: bool  # they are compact and of about one size, so that a large part with a waist is several


def shapes_of(marks: Sequence[KeptMarks]) -> dict[int, Shape]:
    """Return the shape of each class that has whole things marked, by its number."""
    numbers, areas, is_compact = torch.cat([each.things for each in marks]).unbind(1)
    shapes = {}
    for number in numbers[areas > 0].unique():
        is_own = numbers == number
        own = areas[is_own]
        is_whole = is_own & (areas >= SLIVER * own.square().sum() / own.sum())  # against the mean weighted by area
        lower, usual, upper, largest = areas[is_whole].quantile(torch.tensor([0.25, 0.5, 0.75, 0.9])).tolist()
        # Many small things beside a few large ones are no slips, and show that the class has no one size.
        is_usual = 2 * is_whole.sum() > len(own) or is_compact[is_own & ~is_whole].mean() < MIN_COMPACT
        are_single = is_usual and is_compact[is_whole].mean() >= MIN_COMPACT and upper <= MAX_SPREAD * lower
        shapes[int(number)] = Shape(usual, largest, bool(are_single))
    return shapes

"""How well regions match the user's marks: their overlap, their areas and their counts."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from fsl_fast.inference.regions import Found
from fsl_fast.io.marks.legend import UNMARKED, Legend, Marks
from fsl_fast.io.marks.things import is_strokes, things_in
from fsl_fast.methods.parts.mask_fitting import iou_of


class Tally(NamedTuple):
    """One class in one photo. The areas are in pixels."""

    marked: int
    found: int  # among the pixels that are marked as anything
    both: int
    area: int
    true_count: int | None  # None where only strokes are marked
    found_count: int


def tallies_of(found: Found, marks: Marks, legend: Legend) -> dict[int, Tally]:
    """Compare one photo's regions with its marks, for each class by its number."""
    things = None if is_strokes(marks) else things_in(marks, legend.background)
    mask, is_marked = found.mask(), marks.numbers != UNMARKED
    tallies = {}
    for number in legend.names:
        is_true, is_found = marks.numbers == number, mask == number
        tallies[number] = Tally(
            marked=int(np.count_nonzero(is_true)),
            found=int(np.count_nonzero(is_found & is_marked)),
            both=int(np.count_nonzero(is_found & is_true)),
            area=int(np.count_nonzero(is_found)),
            true_count=None if things is None else sum(thing.number == number for thing in things),
            found_count=sum(region.number == number for region in found.regions),
        )
    return tallies


def mean_iou(tallies: Mapping[int, Tally]) -> float:
    """Return one photo's mean IoU over the classes that it has or that were found in it."""
    values = [_iou([tally]) for tally in tallies.values()]
    return float(np.mean([value for value in values if value is not None] or [1]))


def region_metrics(photos: Iterable[Mapping[int, Tally]], legend: Legend) -> dict[str, Any]:
    """Return each class's figures over all the photos, by its name. A figure that cannot be had is None."""
    photos = list(photos)
    metrics: dict[str, Any] = {key: {} for key in ("iou", "area_error", "count_error", "exact_counts", "false_finds")}
    for number, name in legend.names.items():
        tallies = [photo[number] for photo in photos]
        iou = _iou(tallies)
        if iou is not None:
            metrics["iou"][name] = iou
        whole = [tally for tally in tallies if tally.true_count is not None]
        if number == legend.background or iou is None or not whole:
            continue
        true_area = sum(tally.marked for tally in whole)
        area_error = sum(abs(tally.area - tally.marked) for tally in whole)
        count_errors = [abs(tally.found_count - (tally.true_count or 0)) for tally in whole]
        without = [tally for tally in whole if not tally.true_count]
        metrics["area_error"][name] = area_error / true_area if true_area else None
        metrics["count_error"][name] = float(np.mean(count_errors))
        metrics["exact_counts"][name] = count_errors.count(0) / len(whole)
        metrics["false_finds"][name] = {"photos": sum(each.found_count > 0 for each in without), "of": len(without)}
    return {"mean_iou": float(np.mean(list(metrics["iou"].values()))), **metrics, "tested": len(photos)}


def _iou(tallies: Iterable[Tally]) -> float | None:
    """Return a class's IoU over these photos, or None if it is neither marked nor found in any."""
    # The confusion of the class with all the others. The pixels that are neither do not enter its IoU.
    confusions = [[[each.both, each.marked - each.both], [each.found - each.both, 0]] for each in tallies]
    confusion = torch.tensor(confusions, dtype=torch.float64).sum(0)
    return float(iou_of(confusion)[0]) if confusion.any() else None

"""The photos that a task has left out because they would mislead it. Each is named, and the record is kept."""

import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import TypedDict

import torch

from fsl_fast._utils.errors import listed
from fsl_fast.store.feature_set import FeatureSet

EXAMPLES = "examples"
CALIBRATION = "calibration"
MAX_SAID = 10  # paths in a sentence


class LeftOut(TypedDict):
    path: str
    source: str  # EXAMPLES or CALIBRATION
    reason: str


def leave_out(photos: FeatureSet, reasons: Mapping[int, str], source: str) -> tuple[FeatureSet, list[LeftOut]]:
    """Return the photos without the rows that have a reason, and a record of each of those. It warns of them."""
    if not reasons:
        return photos, []
    records = [LeftOut(path=photos.path(row), source=source, reason=reasons[row]) for row in sorted(reasons)]
    way_out = "If each photo is of a different good part, --trust-good keeps them all."
    warnings.warn(" ".join([*describe_left_out(records), way_out]), stacklevel=4)
    is_kept = torch.tensor([row not in reasons for row in range(len(photos))])
    return photos.only(is_kept), records


def describe_left_out(records: Iterable[LeftOut]) -> list[str]:
    """Return a sentence for each reason."""
    paths = defaultdict(list)
    for record in records:
        paths[record["source"], record["reason"]].append(record["path"])
    return [
        f"Left out of the {source}, as {reason}: {listed(own, MAX_SAID)}." for (source, reason), own in paths.items()
    ]

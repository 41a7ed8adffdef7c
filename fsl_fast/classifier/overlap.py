"""The test or calibration examples that a classifier has seen. They would flatter it, and so are left out."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from fsl_fast._utils.errors import InputError, listed
from fsl_fast.evaluation.report.text import counted
from fsl_fast.store.feature_set import FeatureSet, are_same

BLOCK = 10_000  # photos that are compared at a time
MAX_SAID = 3  # paths in a warning
# The keys of a test's result, each with why those examples are left out.
REASONS = {
    "also_in_support": "in the support set too",
    "group_in_support": "of a group that the support set has",
    "also_in_calibration": "among the calibration photos, or of their groups",
}


class Overlap(NamedTuple):
    is_same: Tensor  # [N]: the support set has this very photo
    shares_group: Tensor  # [N]: it has only other photos of its group
    is_calibration: Tensor  # [N]: only the calibration set has it, or has its group

    @classmethod
    def of(
        cls,
        examples: FeatureSet,
        learnt_from: Sequence[FeatureSet],
        device: torch.device,
        backend: str,
        calibration_set: FeatureSet | None = None,
    ) -> Self:
        is_same, shares_group, is_calibration = torch.zeros(3, len(examples), dtype=torch.bool)
        for seen in learnt_from:
            is_same |= rows_among(examples, seen, device, backend) >= 0
            shares_group |= examples.shares_group_with(seen)
        if calibration_set is not None:
            is_calibration |= rows_among(examples, calibration_set, device, backend) >= 0
            is_calibration |= examples.shares_group_with(calibration_set)
        return cls(is_same, shares_group & ~is_same, is_calibration & ~is_same & ~shares_group)

    @property
    def is_seen(self) -> Tensor:
        return self.is_same | self.shares_group | self.is_calibration

    def counts(self) -> dict[str, int]:
        return {key: int(is_out.sum()) for key, is_out in zip(REASONS, self, strict=True)}

    def warn(self, examples: FeatureSet, purpose: str) -> None:
        """Say how many of the examples are left out, and name the first."""
        for is_out, reason in zip(self, REASONS.values(), strict=True):
            rows = is_out.nonzero()[:, 0].tolist()
            if rows:
                paths = listed([examples.path(row) for row in rows], MAX_SAID)
                message = f"{len(rows):,} of the {purpose} examples are {reason}, and are left out: {paths}."
                warnings.warn(message, stacklevel=3)


def check_has_groups(examples: FeatureSet, support: FeatureSet, purpose: str) -> None:
    """Refuse examples with no groups where the support set has them, since nothing then shows which it has seen."""
    if support.groups is not None and examples.groups is None:
        raise InputError(
            f"The support set has groups, and none were found for the {purpose} examples. Give --groups, or groups= in "
            "Python. If each photo is of a new part, give each its own, as the pattern '(.+)/?' does."
        )


def describe_overlap(result: Mapping[str, Any]) -> list[str]:
    """Return the sentence that counts what a test has left out, if it has."""
    counts = [f"{result[key]:,} {reason}" for key, reason in REASONS.items() if result.get(key)]
    return [f"Left out of the test: {', and '.join(counts)}"] if counts else []


def in_groups(count: int | None) -> str:
    """Return the words that follow a number of examples, such as " in 12 groups"."""
    if count is None:
        return ""
    return f" in {counted(count, 'group')}"


def rows_among(photos: FeatureSet, others: FeatureSet, device: torch.device, backend: str) -> Tensor:
    """Return, for each photo, the row of the labelled `others` that is the same photo, or −1. It goes by content."""
    rows = []
    for indices in torch.arange(len(photos)).split(BLOCK):
        nearest = others.nearest(photos.vectors(indices).to(device), "sqeuclidean", backend).cpu()
        rows.append(nearest.where(are_same(photos, indices, others, nearest), -1))
    return torch.cat(rows)

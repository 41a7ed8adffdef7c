"""Accuracy's companions: calibration error, AUROC, and which classes were taken for which."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fsl_fast.inference.quantiles import NORMAL_QUANTILE

BINS = 15  # of the probabilities, for the calibration error


def ci95(values: Tensor) -> float:
    """Return half the width of the 95% interval of the values' mean."""
    return NORMAL_QUANTILE * values.std(correction=0).item() / len(values) ** 0.5


def with_interval(value: float, half_width: float, count: int, form: str = ".2f") -> str:
    """Format a mean of `count` measurements with its interval. A single measurement has none."""
    if count > 1:
        return f"{value:{form}} ± {half_width:{form}}"
    return f"{value:{form}}"


def share_ci95(share: float, count: int) -> float:
    """Return half the width of the 95% interval of a share of `count` trials."""
    half_width = NORMAL_QUANTILE * (share * (1 - share) / count) ** 0.5
    if half_width:
        return half_width
    # The usual formula says 0 when all are right or all are wrong. This is the width of Wilson's interval there.
    return NORMAL_QUANTILE**2 / (count + NORMAL_QUANTILE**2)


def share_interval(hits: int, count: int) -> tuple[float, float]:
    """Return Wilson's 95% interval of a share, which holds for few trials too."""
    square = NORMAL_QUANTILE**2
    half_width = NORMAL_QUANTILE * (hits * (count - hits) / count + square / 4) ** 0.5
    middle = hits + square / 2
    low = (middle - half_width) / (count + square) if hits else 0.0
    high = (middle + half_width) / (count + square) if hits < count else 1.0
    return low, high


def auroc(known: Tensor, unknown: Tensor) -> Tensor:
    """Return the chance that a known example scores above an unknown one, along the last axis. A tie counts half."""
    sorted_unknown = unknown.sort().values.contiguous()
    known = known.contiguous()
    below = torch.searchsorted(sorted_unknown, known)
    below_or_equal = torch.searchsorted(sorted_unknown, known, right=True)
    return (below + below_or_equal).double().mean(-1) / (2 * unknown.shape[-1])


@dataclass(frozen=True)
class Reliability:
    """Answers in equal bins of their stated probability."""

    sums: Tensor  # [3, BINS]: the number of answers, the sum of their probabilities, and the number that are right

    @classmethod
    def of(cls, probabilities: Tensor, correct: Tensor) -> "Reliability":
        """Bin the answers, given the probability of each and whether it is right."""
        stated = probabilities.flatten().cpu().double()
        bins = (stated * BINS).long().clamp_(0, BINS - 1)
        # One count serves both: wrong answers fall in the first `BINS` slots, and right ones in the rest.
        slots = bins.add(correct.flatten().cpu(), alpha=BINS)
        outcomes = slots.bincount(minlength=2 * BINS).view(2, BINS).double()
        return cls(torch.stack([outcomes.sum(0), bins.bincount(stated, BINS).double(), outcomes[1]]))

    @classmethod
    def pooled(cls, parts: Sequence["Reliability"]) -> "Reliability":
        """Return the bins of all the parts' answers together."""
        return cls(torch.stack([part.sums for part in parts]).sum(0))

    @property
    def error(self) -> float:
        """The expected calibration error."""
        counts, stated, right = self.sums
        return float((stated - right).abs().sum() / counts.sum())

    @property
    def points(self) -> list[tuple[float, float, int]]:
        """The mean probability, the accuracy and the number of the answers in each bin that has any."""
        return [(stated / count, right / count, int(count)) for count, stated, right in self.sums.T.tolist() if count]


@dataclass(frozen=True)
class Confusion:
    """How often each class was taken for each other."""

    counts: Counter[tuple[str, str]]  # by true label and answer

    @classmethod
    def of(cls, classes: Sequence[object], targets: Tensor, answers: Tensor) -> "Confusion":
        """Count the pairs of targets and answers, which are indices into `classes`."""
        pairs = zip(targets.flatten().tolist(), answers.flatten().tolist(), strict=True)
        return cls(Counter((str(classes[target]), str(classes[answer])) for target, answer in pairs))

    @property
    def totals(self) -> Counter[str]:
        """The number of examples of each true label."""
        totals = Counter[str]()
        for (label, _), count in self.counts.items():
            totals[label] += count
        return totals

    @property
    def accuracy(self) -> float | None:
        """The share of right answers, or None if there are no answers."""
        total = self.counts.total()
        if not total:
            return None
        right = sum(count for (label, answer), count in self.counts.items() if label == answer)
        return right / total

    @property
    def recall(self) -> dict[str, float]:
        """The share of right answers for each true label."""
        return {label: self.counts[label, label] / total for label, total in sorted(self.totals.items())}

    @property
    def mistakes(self) -> list[dict[str, Any]]:
        """Each pair of a label and a wrong answer with its count, the most frequent first."""
        by_frequency = sorted(self.counts.items(), key=lambda item: (-item[1], item[0]))
        return [
            {"label": label, "taken_for": answer, "count": count}
            for (label, answer), count in by_frequency
            if label != answer
        ]

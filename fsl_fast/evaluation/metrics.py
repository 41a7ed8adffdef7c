"""Accuracy's companions: calibration error, AUROC, and which classes were taken for which."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

BINS = 15


def ci95(values: Tensor) -> float:
    """Half the width of the 95% interval of their mean."""
    return 1.96 * values.std(correction=0).item() / len(values) ** 0.5


def with_interval(value: float, half: float, count: int, form: str = ".2f") -> str:
    """One measurement has none."""
    return f"{value:{form}}" + f" ± {half:{form}}" * (count > 1)


def share_ci95(share: float, count: int) -> float:
    """The usual formula says 0 when all are right or all wrong. Then it is the width of Wilson's interval."""
    return 1.96 * (share * (1 - share) / count) ** 0.5 or 1.96**2 / (count + 1.96**2)


def auroc(known: Tensor, unknown: Tensor) -> Tensor:
    """The chance that a known example scores above an unknown one, along the last axis. A tie counts half."""
    in_order, known = unknown.sort().values.contiguous(), known.contiguous()
    below = torch.searchsorted(in_order, known) + torch.searchsorted(in_order, known, right=True)
    return below.double().mean(-1) / (2 * unknown.shape[-1])


@dataclass(frozen=True)
class Reliability:
    """Answers in equal bins of their stated probability."""

    sums: Tensor  # [3, BINS]: of answers, of their probabilities, and of the right ones

    @classmethod
    def of(cls, probabilities: Tensor, correct: Tensor) -> "Reliability":
        stated = probabilities.flatten().cpu().double()
        bins = (stated * BINS).long().clamp_(0, BINS - 1)
        outcomes = bins.add(correct.flatten().cpu(), alpha=BINS).bincount(minlength=2 * BINS).view(2, BINS).double()
        return cls(torch.stack([outcomes.sum(0), bins.bincount(stated, BINS).double(), outcomes[1]]))

    @classmethod
    def pooled(cls, several: Sequence["Reliability"]) -> "Reliability":
        return cls(torch.stack([one.sums for one in several]).sum(0))

    @property
    def error(self) -> float:
        """The expected calibration error."""
        counts, stated, right = self.sums
        return float((stated - right).abs().sum() / counts.sum())

    @property
    def points(self) -> list[tuple[float, float, int]]:
        """Of each bin that has answers: their mean probability, their accuracy and their number."""
        return [(stated / count, right / count, int(count)) for count, stated, right in self.sums.T.tolist() if count]


@dataclass(frozen=True)
class Confusion:
    counts: Counter[tuple[str, str]]  # by true label and answer

    @classmethod
    def of(cls, classes: Sequence[object], targets: Tensor, answers: Tensor) -> "Confusion":
        pairs = zip(targets.flatten().tolist(), answers.flatten().tolist(), strict=True)
        return cls(Counter((str(classes[target]), str(classes[answer])) for target, answer in pairs))

    @property
    def totals(self) -> Counter[str]:
        totals = Counter[str]()
        for (label, _), count in self.counts.items():
            totals[label] += count
        return totals

    @property
    def accuracy(self) -> float | None:
        total = self.counts.total()
        return (
            sum(count for (label, answer), count in self.counts.items() if label == answer) / total if total else None
        )

    @property
    def recall(self) -> dict[str, float]:
        return {label: self.counts[label, label] / total for label, total in sorted(self.totals.items())}

    @property
    def mistakes(self) -> list[dict[str, Any]]:
        """The most frequent first."""
        in_order = sorted(self.counts.items(), key=lambda item: (-item[1], item[0]))
        return [{"label": label, "taken_for": answer, "count": n} for (label, answer), n in in_order if label != answer]

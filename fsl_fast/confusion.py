"""Which classes were taken for which."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor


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

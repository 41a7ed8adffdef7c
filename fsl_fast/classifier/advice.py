"""What a support set says about itself."""

from dataclasses import dataclass
from typing import Any

import torch

from fsl_fast._utils.errors import listed
from fsl_fast.confusion import Confusion
from fsl_fast.inference.fitted import Fitted

UNEVEN = 5  # times
MAX_LISTED, MAX_SAID = 20, 5
SUSPECT = "  {path} is {label}, but looks like {looks_like} ({probability:.0%} against {own_probability:.0%})"


@dataclass(frozen=True)
class Advice:
    examples: int
    classes: int
    held_out: int
    is_sample: bool
    is_tuned: bool
    accuracy: float | None
    confusions: list[dict[str, Any]]
    duplicates: list[list[dict[str, str]]]
    uneven: dict[str, int]  # the largest class, then those that are far smaller
    suspects: list[dict[str, Any]]

    def sentences(self) -> list[str]:
        said = [self._accuracy()]
        if self.confusions:
            pairs = ["{label} taken for {taken_for} ({count})".format(**pair) for pair in self.confusions]
            said.append(f"Confused: {listed(pairs, MAX_SAID)}.")
        if self.uneven:
            largest, *small = (f"{label} ({count:,})" for label, count in self.uneven.items())
            said.append(f"Very uneven: beside {largest}, these will be missed more often: {listed(small, MAX_SAID)}.")
        for group in self.duplicates[:MAX_SAID]:
            kind = "Duplicates with different labels" if len({x["label"] for x in group}) > 1 else "Duplicates"
            said.append(f"{kind}: {listed([x['path'] for x in group], MAX_SAID)}")
        if len(self.duplicates) > MAX_SAID:
            said.append(f"There are {len(self.duplicates) - MAX_SAID:,} more groups of duplicates.")
        if self.suspects:
            said.append("Most likely to be mislabelled, worst first:")
            said += [SUSPECT.format(**suspect) for suspect in self.suspects[:MAX_SAID]]
        return said

    def _accuracy(self) -> str:
        if self.is_tuned:
            return "No held-out accuracy: fine-tuning has seen the support set. Measure it with: fslfast eval --test"
        if self.accuracy is None:
            return "No held-out accuracy: that takes two different examples of a class."
        which = f"a sample of {self.held_out:,}" if self.is_sample else f"{self.held_out:,}"
        return (
            f"Held-out accuracy of the support set: {self.accuracy:.1%}, on {which} of its {self.examples:,} examples. "
            "New photos usually score lower."
        )


def advise(fitted: Fitted) -> Advice:
    support, held_out = fitted.support, fitted.held_out
    names = list(map(str, support.classes))

    def example(row: int) -> dict[str, str]:
        return {"path": support.path(row), "label": names[support.labels[row]]}

    best, answers = held_out.log_probs.max(1)
    confusion = Confusion.of(names, held_out.targets, answers)
    margins = held_out.log_probs.gather(1, held_out.targets[:, None])[:, 0] - best
    worst = [place for place in margins.argsort(stable=True)[:MAX_LISTED].tolist() if margins[place] < 0]
    shares = fitted.calibration.probabilities(held_out.log_probs[torch.tensor(worst, dtype=torch.int64)])
    counts = dict(zip(names, support.counts.tolist(), strict=True))
    largest = max(counts, key=counts.__getitem__)
    small = {name: n for name, n in sorted(counts.items(), key=lambda item: item[1]) if UNEVEN * n <= counts[largest]}
    return Advice(
        examples=len(support),
        classes=len(names),
        held_out=len(held_out.rows),
        is_sample=held_out.is_sample,
        is_tuned=fitted.is_tuned,
        accuracy=None if fitted.is_tuned else confusion.accuracy,
        confusions=confusion.mistakes[:MAX_LISTED],
        duplicates=[list(map(example, group)) for group in held_out.duplicates],
        uneven={largest: counts[largest]} | small if small else {},
        suspects=[
            example(int(held_out.rows[place]))
            | {
                "looks_like": names[answers[place]],
                "probability": max(own),
                "own_probability": own[held_out.targets[place]],
            }
            for place, own in zip(worst, shares.tolist(), strict=True)
        ],
    )

"""What a support set says about itself."""

from dataclasses import dataclass
from typing import Any

import torch

from fsl_fast.evaluation.metrics import Confusion
from fsl_fast.inference.fitted import Fitted
from fsl_fast.inference.patches import PatchFitted

UNEVEN = 5  # times
MAX_LISTED = 20


@dataclass(frozen=True)
class Advice:
    examples: int
    classes: int
    held_out: int
    is_sample: bool
    is_tuned: bool
    accuracy: float | None
    confusions: list[dict[str, Any]]
    duplicates: list[list[dict[str, Any]]]
    uneven: dict[str, int]  # the largest class, then those that are far smaller
    suspects: list[dict[str, Any]]
    patches: dict[str, float] | None  # a trial that the patch head has won
    unusual: list[dict[str, Any]]  # an inspector's examples that are far from all the others


def advise(fitted: Fitted, patches: dict[str, float] | None = None) -> Advice:
    support, held_out = fitted.support, fitted.held_out
    names = list(map(str, support.classes))

    def example(row: int) -> dict[str, Any]:
        return {"path": support.path(row), "label": names[support.labels[row]], "id": support.id(row)}

    log_probs, targets = held_out.log_probs[0].cpu(), held_out.targets.cpu()
    best, answers = log_probs.max(1)
    confusion = Confusion.of(names, targets, answers)
    margins = log_probs.gather(1, targets[:, None])[:, 0] - best
    worst = [index for index in margins.argsort(stable=True)[:MAX_LISTED].tolist() if margins[index] < 0]
    probabilities = fitted.calibration.probabilities(log_probs[None, torch.tensor(worst, dtype=torch.int64)])[0]
    counts = dict(zip(names, support.counts.tolist(), strict=True))
    largest = max(counts, key=counts.__getitem__)
    small = {
        name: n for name, n in sorted(counts.items(), key=lambda item: item[1]) if 0 < UNEVEN * n <= counts[largest]
    }
    unusual = fitted.unusual(held_out) if isinstance(fitted, PatchFitted) else []
    return Advice(
        examples=len(support),
        classes=len(names),
        held_out=len(held_out.indices),
        is_sample=fitted.folds.is_sample,
        is_tuned=fitted.is_tuned,
        accuracy=None if fitted.is_tuned or len(names) == 1 else confusion.accuracy,
        confusions=confusion.mistakes[:MAX_LISTED],
        duplicates=[list(map(example, group)) for group in fitted.folds.duplicates],
        uneven={largest: counts[largest]} | small if small else {},
        suspects=[
            example(int(held_out.indices[index]))
            | {
                "looks_like": names[answers[index]],
                "probability": max(own),
                "own_probability": own[targets[index]],
            }
            for index, own in zip(worst, probabilities.tolist(), strict=True)
        ],
        patches=patches,
        unusual=[example(row) | {"anomaly_score": score} for row, score in unusual[:MAX_LISTED]],
    )

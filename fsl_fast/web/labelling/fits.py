"""What the labels say about the collection: quickly after each change, and then in full."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from fsl_fast._utils.tensors import ranks_in_class
from fsl_fast.inference.answers import class_probabilities
from fsl_fast.inference.calibration import Calibration
from fsl_fast.inference.fitted import Fitted
from fsl_fast.store.embeddings import Embeddings, numbered
from fsl_fast.web.labelling.collection import Collection

MAX_QUICK = 320  # examples
UNKNOWN_SHARE = 0.05


@dataclass
class Guesses:
    """For the rows that the collection had."""

    fitted: Fitted
    queries: Embeddings

    def __post_init__(self) -> None:
        self.probabilities = class_probabilities(self.fitted, self.queries)
        self.confidence, self.best = self.probabilities.max(1)
        self.classes = list(map(str, self.fitted.support.classes))

    @cached_property
    def similarity(self) -> Tensor:
        return self.fitted.similarity(self.queries)


@dataclass(frozen=True)
class Check:
    """A head on all the labels, and how it does on those that it holds out."""

    labels: Mapping[int, str]
    fitted: Fitted
    margins: dict[int, tuple[float, str, float]]  # by photo: how far its label trails, what leads, and how probably

    @classmethod
    def of(cls, fit: Callable[..., Fitted], collection: Collection, labels: Mapping[int, str]) -> "Check":
        photos = list(labels)
        fitted = fit(collection.examples(photos, list(labels.values())))
        held_out, classes = fitted.held_out, fitted.support.classes
        log_probs, targets = held_out.log_probs[0].cpu(), held_out.targets.cpu()
        probabilities, best = fitted.calibration.probabilities(log_probs[None])[0].max(1)
        margins = log_probs.gather(1, targets[:, None])[:, 0] - log_probs.amax(1)
        columns = zip(*(x.tolist() for x in (held_out.indices, margins, best, probabilities)), strict=True)
        return cls(labels, fitted, {photos[row]: (margin, str(classes[x]), p) for row, margin, x, p in columns})

    @property
    def threshold(self) -> float | None:
        calibration = self.fitted.calibration
        return calibration.threshold(UNKNOWN_SHARE) if calibration.rank(UNKNOWN_SHARE) else None

    def estimate(self, accepted: set[int]) -> dict[str, Any] | None:
        """Accepted predictions would only agree with themselves, so they are not counted. The interval is Wilson's."""
        right = [x[1] == self.labels[photo] for photo, x in self.margins.items() if photo not in accepted]
        if not (count := len(right)):
            return None
        accuracy, weight = sum(right) / count, 1.96**2 / count
        middle = (accuracy + weight / 2) / (1 + weight)
        half = math.sqrt(weight * accuracy * (1 - accuracy) + weight**2 / 4) / (1 + weight)
        interval = {"low": max(middle - half, 0), "high": min(middle + half, 1)}
        return {"accuracy": accuracy, "tested": count, "accepted": len(self.margins) - count, **interval}


def quick_fit(
    fit: Callable[..., Fitted], collection: Collection, labels: Mapping[int, str], check: Check | None
) -> Fitted:
    """On each class's newest examples, and with the scale of the last check, so that its time has a bound."""
    photos, names = list(labels)[::-1], list(labels.values())[::-1]
    indices, classes = numbered(names)
    kept = ranks_in_class(indices).argsort(stable=True)[: max(MAX_QUICK, len(classes))].sort()[0].tolist()[::-1]
    fitted = fit(collection.examples([photos[row] for row in kept], [names[row] for row in kept]))
    scale = check.fitted.calibration.scale if check else torch.tensor([fitted.prior.centre])
    fitted.kept = Calibration(scale, torch.empty(0), "support")
    return fitted

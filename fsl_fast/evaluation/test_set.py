"""How a classifier does on labelled examples of the user's own classes."""

import math
import warnings
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fsl_fast._utils.errors import InputError, listed
from fsl_fast.classifier.predictions import Predictions, predict
from fsl_fast.confusion import Confusion
from fsl_fast.inference.fitted import Fitted
from fsl_fast.metrics import Reliability, auroc
from fsl_fast.store.embeddings import Embeddings


@dataclass(frozen=True)
class Assessment:
    predictions: Predictions
    confusion: Confusion
    reliability: Reliability
    result: dict[str, Any]

    def sentences(self) -> list[str]:
        result = self.result
        said = [
            "Accuracy: {accuracy:.2%} ± {ci95:.2%}, on {tested:,} examples; mean recall {mean_recall:.2%}, "
            "calibration error {calibration_error:.2%}".format(**result)
        ]
        if result["auroc"] is not None:
            said.append("Open-set AUROC: {auroc:.3f}, against {strangers:,} examples of other classes".format(**result))
        if result["known_turned_away"] is not None:
            others = result["strangers_turned_away"]
            rest = "" if others is None else f", and {others:.1%} of those of other classes"
            said.append(f"Answered unknown: {result['known_turned_away']:.1%} of the known examples{rest}")
        return said


def assess(fitted: Fitted, test: Embeddings) -> Assessment:
    """Accuracy is that of the best class, whether or not the example was turned away."""
    classes = fitted.support.classes
    targets = test.labels_among(classes)
    is_known = targets >= 0
    strangers = sorted(set(map(str, test.classes)) - set(map(str, classes)))
    if not is_known.any():
        raise InputError(f"No test class is one of the support set's: {listed(strangers)}.")
    if strangers:
        warnings.warn(
            f"The support set lacks these test classes, so they count as unknown: {listed(strangers)}.", stacklevel=2
        )
    fitted.warn_if_seen(test, "test")
    predictions = predict(fitted, test)
    answers, targets = predictions.places[is_known, 0], targets[is_known]
    confusion = Confusion.of(classes, targets, answers)
    reliability = Reliability.of(predictions.probabilities[is_known, 0], answers == targets)
    accuracy, recall, scores = confusion.accuracy or 0.0, confusion.recall, predictions.similarity

    def turned_away(among: Tensor) -> float | None:
        return float(predictions.is_unknown[among].double().mean()) if fitted.unknown and among.any() else None

    result = {
        "accuracy": accuracy,
        "ci95": 1.96 * math.sqrt(accuracy * (1 - accuracy) / len(targets)),
        "tested": len(targets),
        "mean_recall": sum(recall.values()) / len(recall),
        "calibration_error": reliability.error,
        "strangers": len(test) - len(targets),
        "auroc": float(auroc(scores[is_known], scores[~is_known])) if strangers else None,
        "known_turned_away": turned_away(is_known),
        "strangers_turned_away": turned_away(~is_known),
        "recall": recall,
        "confusions": confusion.mistakes,
        **fitted.summary(),
    }
    return Assessment(predictions, confusion, reliability, result)

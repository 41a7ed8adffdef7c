"""How a classifier does on labelled examples of the user's own classes."""

import warnings
from pathlib import Path
from typing import Any

from torch import Tensor

from fsl_fast._utils.errors import InputError, listed
from fsl_fast.evaluation.metrics import Confusion, Reliability, auroc, share_ci95
from fsl_fast.evaluation.pages import classifier_page
from fsl_fast.evaluation.report.page import Measured
from fsl_fast.evaluation.report.text import describe_test
from fsl_fast.inference.answers import answer
from fsl_fast.inference.fitted import Fitted
from fsl_fast.store.embeddings import Embeddings


def evaluate_test_set(fitted: Fitted, test: Embeddings, report: Path | None) -> dict[str, Any]:
    """Accuracy is that of the best class, whether or not the example was turned away."""
    targets, unknown = test.labels_among(fitted.support.classes), fitted.unknown_classes(test)
    if not (is_known := targets >= 0).any():
        raise InputError(f"No test class is one of the support set's: {listed(unknown)}.")
    if unknown:
        message = f"The support set lacks these test classes, so they count as unknown: {listed(unknown)}."
        warnings.warn(message, stacklevel=3)
    fitted.warn_if_seen(test, "test")
    answers = answer(fitted, test)
    best, targets, scores = answers.indices[is_known, 0], targets[is_known], answers.similarity
    confusion = Confusion.of(answers.classes, targets, best)
    reliability = Reliability.of(answers.probabilities[is_known, 0], best == targets)
    accuracy, recall, count = confusion.accuracy or 0.0, confusion.recall, len(targets)
    if len(answers.classes) == 1:  # which is always the best, so only "unknown" can be right or wrong
        accuracy, count = float((answers.is_unknown != is_known).double().mean()), len(test)
        recall = {label: float((~answers.is_unknown[is_known]).double().mean()) for label in recall}

    def turned_away(among: Tensor) -> float | None:
        return float(answers.is_unknown[among].double().mean()) if fitted.unknown and among.any() else None

    result = {
        "accuracy": accuracy,
        "ci95": share_ci95(accuracy, count),
        "tested": len(targets),
        "mean_recall": sum(recall.values()) / len(recall),
        "calibration_error": reliability.error,
        "strangers": len(test) - len(targets),
        "auroc": float(auroc(scores[is_known], scores[~is_known])) if unknown else None,
        "known_turned_away": turned_away(is_known),
        "strangers_turned_away": turned_away(~is_known),
        "recall": recall,
        "counts": dict(sorted(confusion.totals.items())),
        "confusions": confusion.mistakes,
        **fitted.summary(),
    }
    if report:
        measured = Measured(confusion, reliability, "the test examples") if len(answers.classes) > 1 else None
        classifier_page(fitted, answers, "Evaluation", describe_test(result), measured, has_truth=True).write(report)
    return result

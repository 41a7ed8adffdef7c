"""Measures a classifier on a labelled test set, without the photos that it has seen."""

from collections.abc import Sequence
from dataclasses import replace

from fsl_fast._utils.errors import InputError, listed
from fsl_fast.classifier.answering import answer
from fsl_fast.classifier.answers import Answers
from fsl_fast.classifier.fitted import Fitted
from fsl_fast.classifier.overlap import Overlap, check_has_groups
from fsl_fast.classifier.tasks.base import Measurement
from fsl_fast.io.label_sets import in_words
from fsl_fast.store.feature_set import FeatureSet


def measure(fitted: Fitted, answers: Answers, good_classes: Sequence[str] = ()) -> tuple[Answers, Measurement]:
    """Return those of the answers to a test set that count, and their measurement."""
    test = answers.queries
    check_has_groups(test, fitted.support, "test")
    overlap = Overlap.of(test, fitted.learnt_from, fitted.device, fitted.method.backend, _calibrated_on(fitted))
    if overlap.is_seen.all() and overlap.is_calibration.any():
        raise InputError(
            "The classifier has been fitted or calibrated on every test example, or on one of its group. Test on other "
            "photos, or leave out --calibrate."
        )
    if overlap.is_seen.all():
        raise InputError(
            "Every test example is in the support set too, or is of one of its groups. Test on other photos, or "
            "go by the support set's held-out accuracy."
        )
    if overlap.is_seen.any():
        overlap.warn(test, "test")
        answers = answers.only(~overlap.is_seen)
        if fitted.method.transductive:  # those that are left out have swayed the others' answers
            answers = answer(fitted, answers.queries)
    try:
        result = fitted.task.evaluate(replace(answers, good_classes=good_classes), fitted.support, fitted.share)
    except InputError as error:
        lost = [in_words(label) for label in test.classes if label not in answers.queries.classes]
        if not lost:
            raise
        # The task would ask for a class that the user did give.
        raise InputError(
            f"The classifier has been fitted or calibrated on every test example of {listed(lost)}, or on one of its "
            "group, and the rest cannot be measured. Test on other photos."
        ) from error
    return answers, result._replace(metrics=result.metrics | overlap.counts())


def _calibrated_on(fitted: Fitted) -> FeatureSet | None:
    """Return those of its calibration photos that count. The others are as new to it as any photo."""
    photos = fitted.calibration_set
    if photos is None:
        return None
    counts = fitted.task.counts_for_calibration(photos, fitted.support)
    return photos.without_patches().only(counts) if counts.any() else None

"""A fitted classifier on other examples. Each function returns a new one, and leaves the old as it was."""

import logging
import warnings
from dataclasses import replace

import torch
from torch.nn import functional

from fsl_fast._utils.errors import InputError, listed
from fsl_fast.classifier.answering import Queries
from fsl_fast.classifier.fitted import Fitted, Precomputed
from fsl_fast.classifier.left_out import CALIBRATION, EXAMPLES, LeftOut, leave_out
from fsl_fast.classifier.overlap import Overlap, check_has_groups, rows_among
from fsl_fast.inference.folds import MAX_CHECKED
from fsl_fast.methods.scores import HeldOut
from fsl_fast.store.feature_set import FeatureSet

logger = logging.getLogger(__name__)


def screened(fitted: Fitted) -> Fitted:
    """Return a classifier that has just been made, without the examples that would mislead it."""
    support, left_out = _screened(fitted, fitted.support, len(fitted.support))
    return replace(fitted, support=support, left_out=left_out) if left_out else fitted


def with_support(fitted: Fitted, support: FeatureSet, names: FeatureSet | None = None) -> Fitted:
    """Return the classifier on another support set. It is calibrated again, wherever that can be done."""
    changed = replace(fitted, support=support, names=names or fitted.names, precomputed=Precomputed())
    if fitted.calibration_set is not None and not changed.can_score_calibration_set:
        warnings.warn("The calibration photos were matched with the old examples. Calibrate again.", stacklevel=4)
        changed.calibration_set = None
    elif fitted.calibration_set is not None:
        changed.calibration_set, left_out = _screened_calibration(changed, _unseen(changed, fitted.calibration_set))
        changed.left_out = [*fitted.left_out, *left_out]
        if changed.calibration_set is None:
            logger.info("The calibration photos are all among the examples, which calibrate in their place")

    # Neither an encoder that has seen the support set, nor a coreset, leaves anything to hold out.
    precomputed = Precomputed()
    if support.is_thinned:
        precomputed = Precomputed(head_state=fitted.scorer.head_state())
    if changed.calibration_set is None and support.is_thinned:
        logger.info("Only a coreset of the old examples is left, which cannot be held out. The calibration stays")
        precomputed = replace(precomputed, calibration=fitted.calibration)
    elif changed.calibration_set is None and fitted.is_tuned:
        precomputed = replace(precomputed, calibration=fitted.precomputed.calibration)
    return replace(changed, precomputed=precomputed)


def with_further(fitted: Fitted, further: FeatureSet, names: FeatureSet | None = None) -> Fitted:
    """Return the classifier with these examples too.

    One that is given again takes the old one's place and id, since its label may have been corrected.
    """
    if not fitted.has_examples:
        return with_support(fitted, further, names)
    replaced = torch.full((len(further),), -1)
    if len(further) <= MAX_CHECKED:
        replaced = rows_among(further, fitted.support, fitted.device, fitted.method.backend)
    if (replaced < 0).any():  # the others keep their groups
        check_has_groups(further, fitted.support, "further")
    again = len(replaced[replaced >= 0].unique())
    if again:
        logger.info("%s examples were there already, and take their new labels", f"{again:,}")
    support, left_out = _screened(fitted, fitted.support.extended(further, replaced), len(further))
    if fitted.left_out:  # some of which may be given again now
        paths = {further.path(row) for row in range(len(further))}
        left_out = [record for record in fitted.left_out if record["path"] not in paths] + left_out
    return with_support(fitted.keeping(("scorer", "calibration"), left_out=left_out), support, names)


def updated(fitted: Fitted, further: FeatureSet | None, rows_to_drop: list[int]) -> Fitted:
    """Return the classifier without those rows and with the further ones. Its calibration stays, if the task allows.

    Where the method keeps moments, the cost does not grow with the other examples.
    """
    old = fitted.support
    is_dropped = torch.zeros(len(old), dtype=torch.bool)
    is_dropped[rows_to_drop] = True
    if is_dropped.all() and further is None:
        raise InputError("That would remove every example.")
    support = old
    if further is not None:  # first, since an empty set cannot be extended
        support = support.extended(further, replaced=torch.full((len(further),), -1))
    if rows_to_drop:
        support = support.only(~functional.pad(is_dropped, (0, len(support) - len(old))))

    changed = with_support(fitted, support)
    if not fitted.task.keeps_calibration:
        return changed
    held_out = HeldOut.empty(len(changed.support.classes), fitted.device)
    precomputed = replace(changed.precomputed, calibration=fitted.calibration, held_out=held_out)
    if len(old.classes) == len(support.classes) == 1 and fitted.scorer.validated is not None:
        # With one class, the threshold holds only on the scale that this head has.
        precomputed = replace(precomputed, head_state=fitted.scorer.head_state(), defects=fitted.defects)
    if fitted.can_update and not is_dropped.all():
        moments = fitted.moments
        if rows_to_drop:
            moments -= fitted.moments_of(old.only(is_dropped), old.classes)
        index_of = {str(label): index for index, label in enumerate(old.classes)}
        moments = moments.for_classes(torch.tensor([index_of.get(str(label), -1) for label in support.classes]))
        if further is not None:
            moments += fitted.moments_of(further, support.classes)
        precomputed = replace(precomputed, moments=moments)
    return replace(changed, precomputed=precomputed)


def calibrated_on(fitted: Fitted, examples: FeatureSet) -> Fitted:
    """Return the classifier with its scale and its threshold fitted on these labelled examples."""
    of_examples = {str(label) for label in fitted.task.classes(examples)}
    unknown_classes = sorted(of_examples - {str(label) for label in fitted.classes})
    if len(unknown_classes) == len(of_examples):
        raise InputError(f"No class to calibrate on is one of the support set's: {listed(unknown_classes)}.")
    if unknown_classes:
        message = f"The calibration leaves out classes that the support set lacks: {listed(unknown_classes)}."
        warnings.warn(message, stacklevel=2)
    check_has_groups(examples, fitted.support, "calibration")
    kept, left_out = _screened_calibration(fitted, _unseen(fitted, examples))
    if kept is None or {str(label) for label in fitted.task.classes(kept)} <= set(unknown_classes):
        fix = "Give photos of other parts, or leave out --calibrate."
        raise InputError(f"The calibration photos are all among the examples, or show the same parts. {fix}")
    left_out = [record for record in fitted.left_out if record["source"] != CALIBRATION] + left_out
    precomputed = replace(fitted.precomputed, calibration=None, on_calibration_set=None, defects=None)
    results = ("scorer", "folds", "held_out")
    return fitted.keeping(results, calibration_set=kept, left_out=left_out, precomputed=precomputed)


def suited_to(fitted: Fitted, queries: Queries) -> Fitted:
    """Return the classifier for these queries. Stored embeddings may lack the features of the other layers."""
    if not isinstance(queries, FeatureSet) or queries.has_layers or not fitted.support.has_layers:
        return fitted
    warnings.warn(
        f"The embeddings of {queries.source} are the last layer's alone, so the other layers are not "
        "used. Images, or a file from 'fslfast embed', usually get better answers.",
        stacklevel=2,
    )
    if fitted.without_layers is None:
        calibration_set = fitted.calibration_set.without_layers() if fitted.calibration_set else None
        changed = with_support(fitted, fitted.support.without_layers())
        fitted.without_layers = replace(changed, calibration_set=calibration_set)
    return fitted.without_layers


def _unseen(fitted: Fitted, examples: FeatureSet) -> FeatureSet | None:
    """Return the calibration examples that may count, or None if none may.

    One that the support set has would match itself, and set a threshold that few new photos pass.
    """
    overlap = Overlap.of(examples, fitted.learnt_from, fitted.device, fitted.method.backend)
    if overlap.is_seen.all():
        return None
    overlap.warn(examples, "calibration")
    return examples.only(~overlap.is_seen) if overlap.is_seen.any() else examples


def _screened(fitted: Fitted, support: FeatureSet, new: int) -> tuple[FeatureSet, list[LeftOut]]:
    """Leave out those of the last `new` examples that would mislead the task."""
    if fitted.trust_good:
        return support, []
    reasons = fitted.task.misleading_examples(fitted.inspection.as_seen(support), fitted.device, fitted.method.backend)
    return leave_out(support, {row: why for row, why in reasons.items() if row >= len(support) - new}, EXAMPLES)


def _screened_calibration(fitted: Fitted, photos: FeatureSet | None) -> tuple[FeatureSet | None, list[LeftOut]]:
    """Leave out the calibration photos that would mislead the task. It gives None if none are left."""
    if photos is None or fitted.trust_good:
        return photos, []
    seen, examples = fitted.inspection.as_seen(photos), fitted.inspection.as_seen(fitted.support)
    reasons = fitted.task.misleading_calibration(seen, examples, fitted.device, fitted.method.backend)
    return (None, []) if len(reasons) == len(photos) else leave_out(photos, reasons, CALIBRATION)

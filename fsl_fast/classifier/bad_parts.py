"""Gives an inspector known bad parts, or takes them away. They are kept apart from its good photos."""

import os
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from fsl_fast._utils.errors import InputError, listed
from fsl_fast.classifier.fitted import Fitted
from fsl_fast.classifier.overlap import rows_among
from fsl_fast.classifier.updating import with_support
from fsl_fast.io.marks.legend import UNMARKED
from fsl_fast.store.feature_set import FeatureSet

MAX_KINDS = UNMARKED - 2  # a mask has a number for each, for the background, and for a new kind


def with_bad_parts(fitted: Fitted, further: FeatureSet | None = None) -> Fitted:
    """Return the inspector with these bad parts too. No photo of any bad part stays among its good ones.

    One that is given again takes the old one's place, since its kind or its marks may have been corrected.
    """
    bad = fitted.inspection.bad
    if further is not None:
        if bad is None:
            bad = further
        else:
            bad = bad.extended(further, replaced=rows_among(further, bad, fitted.device, fitted.method.backend))
        if len(bad.classes) > MAX_KINDS:
            raise InputError(f"An inspector tells up to {MAX_KINDS} kinds of defect apart, not {len(bad.classes):,}.")
        fitted = fitted.with_bad(bad)
    if bad is None:
        return fitted
    support, calibration_set = _without(fitted.support, bad, fitted), fitted.calibration_set
    if support is None:
        raise InputError("Every good photo is among the bad parts too. Give the two in different folders.")
    if calibration_set is not None:
        calibration_set = _without(calibration_set, bad, fitted)
    if support is fitted.support and calibration_set is fitted.calibration_set:
        return fitted
    return with_support(replace(fitted, calibration_set=calibration_set), support)


def without_bad_parts(fitted: Fitted, kinds: Sequence[Any], examples: Sequence[Any]) -> tuple[Fitted, list, list]:
    """Remove the bad parts of those kinds, or with those paths. Return also the kinds and examples that are none."""
    bad = fitted.inspection.bad
    if bad is None:
        return fitted, list(kinds), list(examples)
    paths = {os.path.realpath(bad.path(row)) for row in range(len(bad))}
    own = [each for each in examples if isinstance(each, str | os.PathLike) and os.path.realpath(each) in paths]
    is_kept = bad.labels_among(kinds) < 0
    is_kept[bad.indices_of(own)] = False
    if not is_kept.all():
        fitted = fitted.with_bad(bad.only(is_kept) if is_kept.any() else None)
    other_kinds = [kind for kind in kinds if str(kind) not in bad.classes]
    return fitted, other_kinds, [each for each in examples if each not in own]


def _without(good: FeatureSet, bad: FeatureSet, fitted: Fitted) -> FeatureSet | None:
    is_bad = rows_among(good, bad, fitted.device, fitted.method.backend) >= 0
    if not is_bad.any():
        return good
    paths = [good.path(row) for row in torch.nonzero(is_bad)[:, 0].tolist()]
    warnings.warn(f"These are known bad parts, and so are left out of the good ones: {listed(paths)}.", stacklevel=4)
    return None if is_bad.all() else good.only(~is_bad)

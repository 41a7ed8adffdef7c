"""Gathers what the known defects are learnt from: the bad parts' scores, and good parts that can be held out."""

from typing import NamedTuple

import torch
from torch import Tensor

from fsl_fast._utils.errors import InputError
from fsl_fast.inference.bursts import same_part
from fsl_fast.inference.calibration import Calibration
from fsl_fast.inference.defects import BadParts, GoodParts
from fsl_fast.inference.folds import Folds
from fsl_fast.inference.groups import joined_with_groups
from fsl_fast.inference.scorer import Scorer
from fsl_fast.methods.parts.ignoring import without_ignored
from fsl_fast.methods.scores import HeldOut
from fsl_fast.store.feature_set import FeatureSet


class Trials(NamedTuple):
    """The photos of a calibration set, with the head's answers to them."""

    photos: FeatureSet
    answers: HeldOut


def scored_bad_parts(bad: FeatureSet, scorer: Scorer, device: torch.device, ignored: Tensor | None) -> BadParts:
    """Return the bad parts with what the good photos alone say of them."""
    method = scorer.method
    scores: list[Tensor] = []
    maps: list[Tensor] = []
    for batch in bad.batches(1):
        answer = scorer.scores(method.select_features(batch, "query").to(device))
        if answer.maps is None or answer.similarity is None or answer.maps.shape[1:] != batch.patch_grids.shape[1:3]:
            raise InputError("Bad parts need a method whose heat map has a value for each patch. Leave out --method.")
        scores.append(-answer.similarity.float().cpu())
        maps += answer.maps.float().cpu()
    # One part may be filed under two kinds.
    seen = bad.as_one_class().with_patches(without_ignored(bad.patches, ignored))
    parts = joined_with_groups(same_part(seen, device, method.backend), bad)
    return BadParts(bad.patches, bad.labels, parts, torch.cat(scores), maps)


def good_parts_of(trials: Trials, support: FeatureSet) -> GoodParts:
    """Return the good photos, with a calibration set to stand for new parts."""
    rows, patches = trials.answers.indices, trials.photos.patches
    parts = joined_with_groups(torch.arange(len(patches)), trials.photos)[rows]
    left_out = [(rows[:0], torch.arange(len(rows)))] if len(rows) else []
    scores = -trials.answers.similarity[0].cpu()
    return GoodParts(support.patches, [patches[row] for row in rows.tolist()], left_out, parts, scores, True)


def held_out_good_parts(support: FeatureSet, folds: Folds, held_out: HeldOut, calibration: Calibration) -> GoodParts:
    """Return the good photos, of which each fold in turn stands for new parts."""
    rows, scores = held_out.indices, -held_out.similarity[0].cpu()
    are_matched = bool(len(rows))
    if not are_matched:  # a coreset has been added to, and only the scores of its earlier photos are left
        rows, scores = torch.cat([rows, *folds.indices]), -calibration.known
    is_in_fold = [torch.isin(rows, fold) for fold in folds.indices]
    pairs = zip(folds.indices, is_in_fold, strict=True)
    left_out = [(fold, is_in.nonzero()[:, 0]) for fold, is_in in pairs if is_in.any()]
    parts = folds.groups if folds.groups is not None else folds.originals
    patches = support.patches
    trials = [patches[row] for row in rows.tolist()]
    return GoodParts(patches, trials, left_out, rows if parts is None else parts[rows], scores, are_matched)

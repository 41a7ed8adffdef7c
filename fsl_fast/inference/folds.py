"""Which examples of a user's support set are held out together. It may have copies and groups, or be very large."""

import logging
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fsl_fast._utils.randomness import random_uniform, stream_key
from fsl_fast._utils.tensors import ranks_in_class
from fsl_fast.inference.bursts import same_part
from fsl_fast.inference.groups import firsts_of, joined_with_groups
from fsl_fast.inference.held_out import stratified_folds
from fsl_fast.inference.support import InMemory, Support
from fsl_fast.methods.base import Method
from fsl_fast.store.feature_set import MAX_OFFSET, FeatureSet, offset_of
from fsl_fast.store.features import Features

MAX_CHECKED = 10_000  # examples, beyond which a sample is held out
SAMPLE = 1000
MIN_SAMPLE = 32
MAX_SCORES = 1 << 25  # held-out rows times classes
SAME_IMAGE = 1e-5  # 1 − cosine, up to rounding
NEAR_COPY = 0.05  # of the usual 1 − cosine within a class
COPIES_SOUGHT = 4
PATCH_COPIES_SOUGHT = 7

logger = logging.getLogger(__name__)


class Folds(NamedTuple):
    indices: list[Tensor]
    is_sample: bool
    duplicates: list[list[int]]  # sets of examples that show one picture, or one part
    originals: Tensor | None = None  # for each example, the first of its class that is held out with it, if sought
    groups: Tensor | None = None  # for each example, the first that is held out with it, if the user gave groups
    asked: list[Tensor] | None = None  # the examples of each fold that are scored, unless all are


def choose_folds(stored: FeatureSet, support: Support, method: Method, seed: int, *, find_shots: bool = True) -> Folds:
    """Return the folds of a support set. `support` holds the `stored` features as the method takes them.

    The copies of a picture stay together, and so do the examples of a group. With `find_shots`, patches tell which
    photos show one part, and those stay together too.
    """
    is_large = len(stored) > MAX_CHECKED or len(stored) * len(stored.classes) > MAX_SCORES
    if is_large or not isinstance(support, InMemory):
        return _sampled_fold(stored, seed)

    originals = _originals(_copies(stored, support, find_shots))
    # Copies with different labels may part, so that each is found to look like the other's class.
    together = joined_with_groups(_firsts_in_class(originals, stored.labels), stored)
    leaders, numbers = together.unique(return_inverse=True)
    # They are dealt out by content, so that the order in which the examples were given does not matter.
    rows = functional.normalize(stored.take().as_rows())
    direction = random_uniform(stream_key("folds", seed), torch.tensor(0), rows.shape[1])
    if stored.groups is None:
        keys = rows[originals[leaders]] @ direction
    else:
        keys = torch.zeros(len(leaders)).scatter_reduce(0, numbers, rows @ direction, "amin", include_self=False)
    folds = stratified_folds(stored.labels, method, keys.argsort(stable=True).argsort()[numbers])
    groups = None if stored.groups is None else together
    return Folds(folds, False, _duplicates(originals, stored), _firsts_in_class(together, stored.labels), groups)


def calibration_sample(indices: Tensor, num_classes: int, seed: int) -> Tensor:
    """Return these indices, or a sample of them if they are too many to calibrate on."""
    most = min(MAX_CHECKED, max(MAX_SCORES // num_classes, MIN_SAMPLE))
    if len(indices) <= most:
        return indices
    logger.info("The calibration uses a seeded sample of %s of the %s examples", f"{most:,}", f"{len(indices):,}")
    return indices[torch.randperm(len(indices), generator=_generator(seed))[:most]]


def _sampled_fold(stored: FeatureSet, seed: int) -> Folds:
    """Return the one fold of a large set. Groups may be huge, so they are held out whole and a sample is scored."""
    size = min(SAMPLE, max(MAX_SCORES // 4 // len(stored.classes), MIN_SAMPLE))
    groups = stored.group_firsts
    if groups is None:
        fold = asked = _sample(stored, size, seed)
    else:
        fold = _sample_of_groups(stored, groups, size, seed)
        asked = fold[torch.randperm(len(fold), generator=_generator(seed))[:size]].sort().values
    message = "The checks and the calibration hold out a seeded sample of %s of the %s examples"
    logger.info(message, f"{len(asked):,}", f"{len(stored):,}")
    return Folds([fold], True, [], groups=groups, asked=[asked])


def _sample(stored: FeatureSet, size: int, seed: int) -> Tensor:
    """Draw examples to hold out: at most a fifth of a class, but one of any class that has two."""
    drawn = torch.randint(len(stored), (size,), generator=_generator(seed)).unique()
    labels, counts = stored.labels[drawn], stored.counts
    limits = (counts // 5).clamp(min=1).where(counts > 1, 0)
    return drawn[ranks_in_class(labels) < limits[labels]]


def _sample_of_groups(stored: FeatureSet, groups: Tensor, size: int, seed: int) -> Tensor:
    """Draw up to `size` groups, and return their examples: at most a fifth of a class, or one group of it."""
    _, numbers, sizes = groups.unique(return_inverse=True, return_counts=True)
    rows, ends = numbers.argsort(stable=True), sizes.cumsum(0)
    counts = stored.counts
    taken = torch.zeros_like(counts)
    fold = [rows[:0]]
    for group in torch.randperm(len(sizes), generator=_generator(seed))[:size]:
        members = rows[ends[group] - sizes[group] : ends[group]]
        labels, further = stored.labels[members].unique(return_counts=True)
        limits = (counts[labels] // 5).where(taken[labels] > 0, counts[labels] - 1)
        if (taken[labels] + further <= limits).all():
            taken[labels] += further
            fold.append(members)
    return torch.cat(fold)


def _firsts_in_class(firsts: Tensor, labels: Tensor) -> Tensor:
    """Return, for each example, the first that has both its entry in `firsts` and its label."""
    return firsts_of(labels * len(labels) + firsts)


def _duplicates(originals: Tensor, stored: FeatureSet) -> list[list[int]]:
    """Return the sets of copies. One within a group and a class is no news to the user who gave that group."""
    repeated = (originals.bincount() > 1).nonzero()[:, 0]
    sets = [(originals == original).nonzero()[:, 0] for original in repeated]
    groups = stored.group_firsts
    if groups is not None:
        known = _firsts_in_class(groups, stored.labels)
        sets = [rows for rows in sets if len(known[rows].unique()) > 1]
    return [rows.tolist() for rows in sets]


def _copies(stored: FeatureSet, support: InMemory, find_shots: bool) -> Tensor:
    """Return `[S, k]`: the indices of each example's copies, filled up with its own."""
    if not stored.has_patches:
        return _near_copies(support, support.features.pooled, stored, COPIES_SOUGHT, NEAR_COPY)
    # Photos of one product are all much alike. With every feature at the same spread, only copies still are.
    rows = _standardised(support.features.as_rows())
    if not find_shots:
        return _near_copies(support, rows, stored, PATCH_COPIES_SOUGHT, 0)
    copies = _near_copies(support, rows, stored, PATCH_COPIES_SOUGHT, NEAR_COPY)
    parts = same_part(stored, support.features.embedding.device, support.backend)
    return torch.cat([copies, parts[:, None]], 1)


def _near_copies(support: InMemory, rows: Tensor, stored: FeatureSet, k: int, share: float) -> Tensor:
    """Return those of each row's k nearest within that share of its class's usual distance, filled up with itself."""
    if offset_of(rows) > MAX_OFFSET:  # as from a barely trained encoder: all cosines would be 1
        rows = rows - rows.mean(0)
    support = replace(support, features=Features(rows))
    counts = stored.counts
    pairs = (counts * (counts - 1)).sum()
    limit = SAME_IMAGE
    if pairs:
        # The length of a class's mean gives the mean cosine between its members.
        squared_lengths = support.unit_means[0].cpu().double().square().sum(1)
        usual_cosine = ((counts**2 * squared_lengths).sum() - counts.sum()) / pairs
        limit = max(limit, share * float(1 - usual_cosine))
    cosines, others = support.nearest(support.features, k)
    return others[0].cpu().where(1 - cosines[0].cpu() < limit, torch.arange(len(rows))[:, None])


def _standardised(rows: Tensor) -> Tensor:
    """Return the rows with each feature at the same spread. A last feature of 1 keeps equal rows from being zero."""
    centred = rows - rows.mean(0)
    spread = centred.square().mean(0).sqrt() + 1e-4 * rows.abs().mean() + 1e-12
    return functional.pad(centred / spread, (0, 1), value=1.0)


def _originals(copies: Tensor) -> Tensor:
    """Return, for each example, the first that shows the same picture. That is usually itself."""
    originals = torch.arange(len(copies))
    while True:
        lowest = torch.minimum(originals, originals[copies].amin(1))
        if lowest.equal(originals):
            return originals
        originals = lowest


def _generator(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(stream_key("sample", seed))

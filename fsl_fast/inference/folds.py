"""Which examples of a user's support set are held out together. It may hold copies, or be too large to go through."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fsl_fast._utils.randomness import random_uniform, stream_key
from fsl_fast._utils.tensors import ranks_in_class
from fsl_fast.inference.held_out import stratified_folds
from fsl_fast.inference.support import InMemory, Support, pooled
from fsl_fast.methods.base import Method
from fsl_fast.store.embeddings import MAX_OFFSET, Embeddings, offset_of

MAX_CHECKED, SAMPLE = 10_000, 1000  # rows
MAX_SCORES = 1 << 25  # held-out rows times classes
SAME_IMAGE = 1e-5  # 1 − cosine, up to rounding
NEAR_COPY = 0.05  # of the usual 1 − cosine within a class
COPIES_SOUGHT = 4
MAX_BURST = 6

logger = logging.getLogger(__name__)


class Folds(NamedTuple):
    indices: list[Tensor]
    is_sample: bool
    duplicates: list[list[int]]  # groups of examples that show one picture


def choose_folds(
    stored: Embeddings, support: Support, method: Method, seed: int, bursts: Callable[[Tensor], Tensor] | None = None
) -> Folds:
    """`bursts` says which of each example's nearest others count as copies too."""
    if len(stored) > MAX_CHECKED or len(stored) * len(stored.classes) > MAX_SCORES or not isinstance(support, InMemory):
        fold = _sample(stored, seed)
        sizes = f"{len(fold):,}", f"{len(stored):,}"
        logger.info("The checks and the calibration hold out a seeded sample of %s of the %s examples", *sizes)
        return Folds([fold], True, [])
    originals, rows = _originals(support, stored.counts, bursts), stored.take(torch.arange(len(stored)))
    pairs, groups = (stored.labels * len(rows) + originals).unique(return_inverse=True)
    # The groups are ranked by content, so that the order in which the examples were given does not matter.
    direction = random_uniform(stream_key("folds", seed), torch.tensor(0), rows.shape[1])
    order = (functional.normalize(rows)[pairs % len(rows)] @ direction).argsort(stable=True)
    shared = (originals.bincount() > 1).nonzero()[:, 0]
    duplicates = [(originals == original).nonzero()[:, 0].tolist() for original in shared]
    return Folds(stratified_folds((pairs // len(rows))[order], method, order.argsort()[groups]), False, duplicates)


def calibration_sample(indices: Tensor, num_classes: int, seed: int) -> Tensor:
    if len(indices) <= (most := min(MAX_CHECKED, max(MAX_SCORES // num_classes, 32))):
        return indices
    sizes = f"{most:,}", f"{len(indices):,}"
    logger.info("The calibration uses a seeded sample of %s of the %s examples", *sizes)
    return indices[torch.randperm(len(indices), generator=_generator(seed))[:most]]


def _sample(stored: Embeddings, seed: int) -> Tensor:
    """At most a fifth of a class, but one of any class that has two."""
    drawn = torch.randint(
        len(stored), (min(SAMPLE, max(MAX_SCORES // 4 // len(stored.classes), 32)),), generator=_generator(seed)
    ).unique()
    labels, counts = stored.labels[drawn], stored.counts
    return drawn[ranks_in_class(labels) < (counts // 5).clamp(min=1).where(counts > 1, 0)[labels]]


def _originals(support: InMemory, counts: Tensor, bursts: Callable[[Tensor], Tensor] | None) -> Tensor:
    """For each row, the first that shows the same picture, which is usually itself."""
    rows = pooled(support.rows, support.width)
    if offset_of(rows[0]) > MAX_OFFSET:  # as from a barely trained encoder: all cosines would be 1
        support = replace(support, rows=rows - rows.mean(1, keepdim=True), width=None)
    pairs = (counts * (counts - 1)).sum()
    within = ((counts**2 * support.unit_means[0].cpu().double().square().sum(1)).sum() - counts.sum()) / pairs
    cosines, others = (x[0].cpu() for x in support.nearest(support.rows, MAX_BURST + 1 if bursts else COPIES_SOUGHT))
    is_copy = 1 - cosines < max(SAME_IMAGE, NEAR_COPY * float(1 - within) if pairs else 0)
    is_copy |= bursts(others) if bursts else False
    originals = torch.arange(len(others))
    others = others.where(is_copy, originals[:, None])
    while not (lowest := torch.minimum(originals, originals[others].amin(1))).equal(originals):
        originals = lowest
    return originals


def _generator(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(stream_key("sample", seed))

"""Which examples of a user's support set are held out together. It may hold copies, or be too large to go through."""

import logging
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fsl_fast._utils.randomness import random_uniform, stream_key
from fsl_fast._utils.tensors import ranks_in_class
from fsl_fast.inference.held_out import stratified_folds
from fsl_fast.inference.support import InMemory, Support
from fsl_fast.methods.base import Method
from fsl_fast.store.embeddings import Embeddings

MAX_CHECKED, SAMPLE = 10_000, 1000  # rows
SAME_IMAGE = 1e-5  # 1 − cosine, up to rounding
NEAR_COPY = 0.05  # of the usual 1 − cosine within a class
COPIES_SOUGHT = 4

logger = logging.getLogger(__name__)


class Folds(NamedTuple):
    indices: list[Tensor]
    is_sample: bool
    duplicates: list[list[int]]  # groups of examples that show one picture


def choose_folds(stored: Embeddings, support: Support, method: Method, seed: int) -> Folds:
    if len(stored) > MAX_CHECKED or not isinstance(support, InMemory):
        fold = _sample(stored, seed)
        sizes = f"{len(fold):,}", f"{len(stored):,}"
        logger.info("The checks and the calibration hold out a seeded sample of %s of the %s examples", *sizes)
        return Folds([fold], True, [])
    originals, rows = _originals(support, stored.counts), stored.take(torch.arange(len(stored)))
    pairs, groups = (stored.labels * len(rows) + originals).unique(return_inverse=True)
    # The groups are ranked by content, so that the order in which the examples were given does not matter.
    direction = random_uniform(stream_key("folds", seed), torch.tensor(0), rows.shape[1])
    order = (functional.normalize(rows)[pairs % len(rows)] @ direction).argsort(stable=True)
    shared = (originals.bincount() > 1).nonzero()[:, 0]
    duplicates = [(originals == original).nonzero()[:, 0].tolist() for original in shared]
    return Folds(stratified_folds((pairs // len(rows))[order], method, order.argsort()[groups]), False, duplicates)


def calibration_sample(indices: Tensor, seed: int) -> Tensor:
    if len(indices) <= MAX_CHECKED:
        return indices
    sizes = f"{MAX_CHECKED:,}", f"{len(indices):,}"
    logger.info("The calibration uses a seeded sample of %s of the %s examples", *sizes)
    return indices[torch.randperm(len(indices), generator=_generator(seed))[:MAX_CHECKED]]


def _sample(stored: Embeddings, seed: int) -> Tensor:
    """At most a fifth of a class, but one of any class that has two."""
    drawn = torch.randint(len(stored), (SAMPLE,), generator=_generator(seed)).unique()
    labels, counts = stored.labels[drawn], stored.counts
    return drawn[ranks_in_class(labels) < (counts // 5).clamp(min=1).where(counts > 1, 0)[labels]]


def _originals(support: InMemory, counts: Tensor) -> Tensor:
    """For each row, the first that shows the same picture, which is usually itself."""
    pairs = (counts * (counts - 1)).sum()
    within = ((counts**2 * support.unit_means[0].cpu().double().square().sum(1)).sum() - counts.sum()) / pairs
    cosines, others = (x[0].cpu() for x in support.nearest(support.rows, COPIES_SOUGHT))
    is_copy = 1 - cosines < max(SAME_IMAGE, NEAR_COPY * float(1 - within) if pairs else 0)
    originals = torch.arange(len(others))
    others = others.where(is_copy, originals[:, None])
    while not (lowest := torch.minimum(originals, originals[others].amin(1))).equal(originals):
        originals = lowest
    return originals


def _generator(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(stream_key("sample", seed))

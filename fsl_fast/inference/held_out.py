"""Labelled examples, answered by a head that has not seen them."""

import logging
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from fsl_fast._utils.randomness import random_uniform, stream_key
from fsl_fast.inference.scorer import Scorer
from fsl_fast.metrics import MAX_FOLDS
from fsl_fast.store.embeddings import Embeddings

MAX_CHECKED, SAMPLE = 10_000, 1000  # rows
SAME_IMAGE = 1e-5  # 1 − cosine, up to rounding
NEAR_COPY = 0.05  # of the usual 1 − cosine within a class
COPIES_SOUGHT = 4

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class HeldOut:
    examples: Embeddings
    rows: Tensor  # [N]: those of `examples` that were answered
    targets: Tensor
    log_probs: Tensor  # [N, classes], before any scale
    similarity: Tensor
    is_sample: bool = False
    duplicates: tuple[list[int], ...] = ()  # groups of rows


def hold_out(scorer: Scorer, seed: int) -> HeldOut:
    """Each support row against the others. The head is fitted again for each fold, or whitening would flatter it."""
    support = scorer.support
    is_sample = len(support) > MAX_CHECKED or not support.fits_in_memory
    duplicates: tuple[list[int], ...] = ()
    if is_sample:
        folds = [_sample(support, seed)]
        logger.info(
            "The checks and the calibration hold out a seeded sample of %s of the %s examples",
            f"{len(folds[0]):,}",
            f"{len(support):,}",
        )
    else:
        rows = support.take(torch.arange(len(support)))
        originals = _originals(scorer, rows)
        folds, duplicates = _folds(rows, support.labels, originals, seed), _groups(originals)
    answers = [(torch.empty(0, scorer.num_classes), torch.empty(0))]
    for fold in folds:
        if len(fold):
            answers.append(replace(scorer, labels=scorer.labels.index_fill(0, fold, -1)).score(support.take(fold)))
    answered = torch.cat(folds)
    log_probs, similarity = (torch.cat(parts) for parts in zip(*answers, strict=True))
    return HeldOut(support, answered, support.labels[answered], log_probs, similarity, is_sample, duplicates)


def answer_others(scorer: Scorer, examples: Embeddings, seed: int) -> HeldOut:
    """Those that belong to one of the support set's classes."""
    targets = examples.labels_among(scorer.support.classes)
    rows = (targets >= 0).nonzero()[:, 0]
    if is_sample := len(rows) > MAX_CHECKED:
        logger.info(
            "The calibration uses a seeded sample of %s of the %s examples", f"{MAX_CHECKED:,}", f"{len(rows):,}"
        )
        rows = rows[torch.randperm(len(rows), generator=_generator(seed))[:MAX_CHECKED]]
    return HeldOut(examples, rows, targets[rows], *scorer.score(examples.take(rows)), is_sample)


def count_in_support(scorer: Scorer, examples: Embeddings) -> int:
    """How many of them, or of an even sample, are support images themselves."""
    rows = torch.arange(0, len(examples), -(-len(examples) // MAX_CHECKED))
    return int((1 - scorer.nearest(examples.take(rows), 1, "support")[0] < SAME_IMAGE).sum())


def _sample(support: Embeddings, seed: int) -> Tensor:
    """At most a fifth of a class, but one of any class that has two."""
    drawn = torch.randint(len(support), (SAMPLE,), generator=_generator(seed)).unique()
    labels, counts = support.labels[drawn], support.counts
    return drawn[_ranks(labels) < (counts // 5).clamp(min=1).where(counts > 1, 0)[labels]]


def _originals(scorer: Scorer, rows: Tensor) -> Tensor:
    """For each row, the first that shows the same picture, which is usually itself."""
    counts = scorer.support.counts
    pairs = (counts * (counts - 1)).sum()
    within = ((counts**2 * scorer.unit_means.cpu().double().square().sum(1)).sum() - counts.sum()) / pairs
    cosines, others = scorer.nearest(rows, COPIES_SOUGHT, "support")
    is_copy = 1 - cosines < max(SAME_IMAGE, NEAR_COPY * float(1 - within) if pairs else 0)
    originals = torch.arange(len(rows))
    others = others.where(is_copy, originals[:, None])
    while not (lowest := torch.minimum(originals, originals[others].amin(1))).equal(originals):
        originals = lowest
    return originals


def _folds(rows: Tensor, labels: Tensor, originals: Tensor, seed: int) -> list[Tensor]:
    """One image of each class in turn, with its copies. They are ranked by content, not by the order given."""
    direction = random_uniform(stream_key("folds", seed), torch.tensor(0), rows.shape[1])
    pairs, places = (labels * len(rows) + originals).unique(return_inverse=True)
    own_labels = pairs // len(rows)
    order = (functional.normalize(rows)[pairs % len(rows)] @ direction).argsort(stable=True)
    ranks = torch.empty_like(order).scatter(0, order, _ranks(own_labels[order]))
    folds = (ranks % MAX_FOLDS).where(own_labels.bincount()[own_labels] > 1, -1)[places]
    return [(folds == fold).nonzero()[:, 0] for fold in range(MAX_FOLDS)]


def _ranks(labels: Tensor) -> Tensor:
    """How many of the same label come before each."""
    in_order, order = labels.sort(stable=True)
    return torch.empty_like(order).scatter(0, order, torch.arange(len(labels)) - torch.searchsorted(in_order, in_order))


def _groups(originals: Tensor) -> tuple[list[int], ...]:
    shared = (originals.bincount() > 1).nonzero()[:, 0]
    return tuple((originals == original).nonzero()[:, 0].tolist() for original in shared)


def _generator(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(stream_key("sample", seed))

"""Cross-validation: support examples, answered by a head that has not seen them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fsl_fast._utils.tensors import ranks_in_class
from fsl_fast.inference.scorer import Scorer
from fsl_fast.methods.base import Method

MAX_FOLDS = 10
TRANSDUCTIVE_FOLDS = 2  # such a head learns from the queries, so a fold must hold many


@dataclass(frozen=True)
class HeldOut:
    indices: Tensor  # [N]: of the examples that were answered
    targets: Tensor  # [N]; or with padding [E, N], and −1 for those that were not held out
    log_probs: Tensor  # [E, N, classes], before any scale
    similarity: Tensor  # [E, N]; N is 0 if it was not asked for


def hold_out(
    scorer: Scorer, folds: Sequence[Tensor], as_queries: Callable[[Tensor], Tensor], *, with_similarity: bool = True
) -> HeldOut:
    """Each fold against the other examples. The head is fitted again for each, or whitening would flatter it."""
    indices, labels = torch.cat(list(folds)), scorer.support.labels
    nothing = as_queries(indices[:0])
    log_probs = [nothing.new_empty(len(nothing), 0, scorer.support.num_classes)]
    similarity = [nothing.new_empty(len(nothing), 0)]
    targets = [labels[..., :0]]
    for fold in filter(len, folds):
        others, query = scorer.without(fold), as_queries(fold)
        log_probs.append(others.log_probs(query))
        similarity += [others.similarity(query)] if with_similarity else []
        own = labels[..., fold.to(labels.device)]
        targets.append(own if labels.ndim == 1 else own.where(others.support.labels[:, fold] < 0, -1))
    return HeldOut(
        indices, torch.cat(targets, -1).to(nothing.device), torch.cat(log_probs, 1), torch.cat(similarity, 1)
    )


def stratified_folds(labels: Tensor, method: Method, groups: Tensor | None = None) -> list[Tensor]:
    """One example of each class in turn, but never a class's only one. With `groups`, an index into `labels` for each
    example, the examples of a group stay together."""
    count = TRANSDUCTIVE_FOLDS if method.transductive else MAX_FOLDS
    folds = (ranks_in_class(labels) % count).where(labels.bincount()[labels] > 1, -1)
    folds = folds if groups is None else folds[groups]
    return [(folds == fold).nonzero()[:, 0] for fold in range(count)]

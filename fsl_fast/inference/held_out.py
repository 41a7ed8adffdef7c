"""Cross-validation: support examples, answered by a head that has not seen them."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fsl_fast.inference.scorer import Scorer
from fsl_fast.methods.base import Method
from fsl_fast.methods.parts.groups import folds_of_examples, folds_of_groups
from fsl_fast.methods.scores import HeldOut
from fsl_fast.store.features import Features

MAX_FOLDS = 10
TRANSDUCTIVE_FOLDS = 2  # such a head learns from the queries, so a fold must hold many


def hold_out(
    scorer: Scorer,
    folds: Sequence[Tensor],
    as_queries: Callable[[Tensor], Features],
    device: torch.device,
    *,
    with_similarity: bool = True,
    asked: Sequence[Tensor] | None = None,
) -> HeldOut:
    """Score each fold against the other examples. The head is fitted again for each, or whitening would flatter it.

    With `asked`, only those examples of each fold are scored.
    """
    asked = folds if asked is None else asked
    labels, episodes = scorer.support.labels, scorer.support.episodes
    log_probs = [torch.empty(episodes, 0, scorer.support.num_classes, device=device)]
    similarity = [torch.empty(episodes, 0, device=device)]
    targets = [labels[..., :0]]
    for whole_fold, fold in zip(folds, asked, strict=True):
        if not len(fold):
            continue
        others = scorer.without(whole_fold)
        scores = others.scores(as_queries(fold), with_similarity=with_similarity)
        log_probs.append(scores.log_probs.unflatten(0, (episodes, -1)))
        if with_similarity and scores.similarity is not None:
            similarity.append(scores.similarity.view(episodes, -1))
        fold_targets = labels[..., fold.to(labels.device)]
        if labels.ndim == 2:  # a class's only example has stayed in the support set
            fold_targets = fold_targets.where(others.support.labels[:, fold] < 0, -1)
        targets.append(fold_targets)
    return HeldOut(
        torch.cat(list(asked)), torch.cat(targets, -1).to(device), torch.cat(log_probs, 1), torch.cat(similarity, 1)
    )


def stratified_folds(labels: Tensor, method: Method, groups: Tensor | None = None) -> list[Tensor]:
    """Return folds that take one example of each class in turn, but never a class's only one.

    With `groups`, which numbers each example's group from 0, whole groups are dealt out in the order of their numbers.
    """
    count = TRANSDUCTIVE_FOLDS if method.transductive else MAX_FOLDS
    folds = folds_of_examples(labels, count) if groups is None else folds_of_groups(labels, groups, count)[groups]
    return [(folds == fold).nonzero()[:, 0] for fold in range(count)]

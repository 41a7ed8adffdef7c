"""A fitted head's answers to many queries."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fsl_fast._utils.errors import InputError, check_count
from fsl_fast.inference.fitted import Fitted
from fsl_fast.store.embeddings import Embeddings, Label, numbered


@dataclass(frozen=True)
class Answers:
    queries: Embeddings
    classes: Sequence[Label]
    indices: Tensor  # [N, top], among `classes`, best first
    probabilities: Tensor  # [N, top]
    similarity: Tensor  # [N]
    is_unknown: Tensor
    is_unsure: Tensor

    def statuses(self) -> list[str]:
        pairs = zip(self.is_unknown.tolist(), self.is_unsure.tolist(), strict=True)
        return ["unknown" if is_unknown else "review" if is_unsure else "ok" for is_unknown, is_unsure in pairs]


def best_classes(fitted: Fitted, queries: Embeddings) -> Tensor:
    """Each query's index among the classes, or −1 for unknown. Only `unknown` makes it need the calibration."""
    scorer, threshold, parts = fitted.scorer, fitted.threshold, []
    for query in fitted.batches(queries):
        best = scorer.log_probs(query).argmax(-1)
        parts.append((best.masked_fill(scorer.similarity(query) < threshold, -1) if fitted.unknown else best)[0].cpu())
    return torch.cat(parts)


def class_probabilities(fitted: Fitted, queries: Embeddings) -> Tensor:
    calibration, scorer = fitted.calibration, fitted.scorer
    return torch.cat([calibration.probabilities(scorer.log_probs(x))[0].cpu() for x in fitted.batches(queries)])


def answer(
    fitted: Fitted, queries: Embeddings, *, top: int = 1, min_confidence: float | None = None, parent: bool = False
) -> Answers:
    """With `parent`, the classes of one folder count as one, with the sum of their probabilities."""
    check_count("top", top)
    if not 0 <= (min_confidence or 0) <= 1:
        raise InputError(f"min_confidence must be a fraction from 0 to 1, such as 0.9, not {min_confidence}.")
    classes, merged = fitted.support.classes, None
    if parent:
        merged, classes = numbered([str(label).rpartition("/")[0] or str(label) for label in classes])
    calibration, scorer, parts = fitted.calibration, fitted.scorer, []
    for query in fitted.batches(queries):
        each = calibration.probabilities(scorer.log_probs(query))[0].cpu()
        if merged is not None:
            each = each.new_zeros(len(each), len(classes)).index_add_(1, merged, each).clamp_(max=1)
        best, indices = each.sort(dim=1, descending=True, stable=True)
        parts.append((indices[:, :top].clone(), best[:, :top].clone(), scorer.similarity(query)[0].cpu()))
    indices, best, similarity = (torch.cat(part) for part in zip(*parts, strict=True))
    is_unknown, is_unsure = similarity < fitted.threshold, best[:, 0] < (min_confidence or 0)
    return Answers(queries, classes, indices, best, similarity, is_unknown, is_unsure)

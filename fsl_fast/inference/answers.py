"""A fitted head's answers to many queries."""

import math
from collections.abc import Iterator, Sequence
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
    best = torch.cat(list(fitted.map_log_probs(lambda log_probs: log_probs[0].argmax(-1), queries)))
    return best.masked_fill(fitted.similarity(queries) < fitted.threshold, -1) if fitted.share else best


def class_probabilities(fitted: Fitted, queries: Embeddings) -> Tensor:
    return torch.cat(list(_probabilities_by_batch(fitted, queries)))


def _probabilities_by_batch(fitted: Fitted, queries: Embeddings) -> Iterator[Tensor]:
    calibration = fitted.calibration
    return fitted.map_log_probs(lambda log_probs: calibration.probabilities(log_probs)[0], queries)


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
    parts = []
    for each in _probabilities_by_batch(fitted, queries):
        if merged is not None:
            each = each.new_zeros(len(each), len(classes)).index_add_(1, merged, each).clamp_(max=1)
        parts.append(_best_first(each, min(top, len(classes))))
    best, indices = (torch.cat(part) for part in zip(*parts, strict=True))
    similarity = fitted.similarity(queries)
    is_unknown, is_unsure = similarity < fitted.threshold, best[:, 0] < (min_confidence or 0)
    is_unsure |= fitted.is_inspector and fitted.threshold == -math.inf  # there is no verdict
    return Answers(queries, classes, indices, best, similarity, is_unknown, is_unsure)


def _best_first(probabilities: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Of equal ones, the earlier class comes first. A few passes are far quicker than sorting many classes."""
    if count > 8:
        best, indices = probabilities.sort(dim=1, descending=True, stable=True)
        return best[:, :count].clone(), indices[:, :count].clone()
    found = []
    for _ in range(count):
        found.append(probabilities.max(1))
        probabilities.scatter_(1, found[-1][1][:, None], -1)
    return torch.stack([x[0] for x in found], 1), torch.stack([x[1] for x in found], 1)

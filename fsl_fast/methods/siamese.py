"""A Siamese network (Koch, Zemel and Salakhutdinov, 2015): same or different, by a weighted L1 distance."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from fsl_fast._utils.tensors import in_float32
from fsl_fast.datasets.episodes import Episodes
from fsl_fast.methods.base import Info, Method
from fsl_fast.methods.parts.head import Classifier, Head, sum_by_label


class Siamese(Method):
    """Learn whether two images show the same class, by a weighted L1 distance between their embeddings.

    A query is classified by a softmax over those logits for all support rows, summed by label. The weights must be
    trained. This method has no options.
    """

    recipe: ClassVar[Mapping[str, Any]] = {"way": 64, "query": 1, "episodes": 2000, "lr": 0.01}

    def __init__(self, backbone: nn.Module, info: Info) -> None:
        super().__init__(backbone, info)
        self.log_weights = nn.Parameter(torch.full((info.width,), math.log(32 / info.width)))
        self.bias = nn.Parameter(torch.tensor(12.0))

    def sameness(self, left: Tensor, right: Tensor) -> Tensor:
        """Return, for each pair of a left and a right row, the logit that both show one class."""
        with in_float32(left):
            weights = self.log_weights.exp()
            return self.bias - torch.cdist(left * weights, right * weights, p=1)

    def loss(self, episodes: Episodes) -> Tensor:
        """Return the binary cross-entropy over every pair of the batch.

        The few pairs of one class weigh as much as the many that differ.
        """
        rows = torch.cat(self.embed_episodes(episodes), dim=1)
        labels = torch.cat([episodes.labels, episodes.targets])
        logits = self.sameness(rows, rows)
        is_different = labels[:, None] != labels
        is_itself = torch.eye(len(labels), dtype=torch.bool, device=labels.device)
        is_same = ~is_different & ~is_itself
        same_weights = is_same / is_same.sum()
        different_weights = is_different / is_different.sum()
        losses = softplus(-logits) * same_weights + softplus(logits) * different_weights
        return losses.sum((1, 2)).mean() / 2

    def condition(self, support: Tensor, labels: Tensor, num_classes: int) -> Classifier:
        return Head(self._answer, rows=support, labels=labels, num_classes=num_classes)

    def _answer(self, query: Tensor, rows: Tensor, labels: Tensor, num_classes: int) -> Tensor:
        return sum_by_label(self.sameness(query, rows), labels, num_classes)

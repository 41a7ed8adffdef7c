"""A fitted head: a module from `[E, Q, D]` queries to `[E, Q, classes]` log-probabilities."""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from fsl_fast._utils.tensors import in_float32
from fsl_kernels import reference

Classifier: TypeAlias = Callable[[Tensor], Tensor]  # a module, or any function that does the same


class Head(nn.Module):
    """`answer(query, **state)` as a module. The tensors of `state` are all that was learned from the support set, and
    are its buffers: `state_dict` saves them, and `to` moves them."""

    def __init__(self, answer: Callable[..., Tensor], **state: Any) -> None:
        super().__init__()
        self.answer, self.constants = answer, {name: x for name, x in state.items() if not isinstance(x, Tensor)}
        for name in sorted(state.keys() - self.constants.keys()):
            self.register_buffer(name, state[name])

    def forward(self, query: Tensor) -> Tensor:
        return self.answer(query, **self._buffers, **self.constants)


def linear(query: Tensor, weights: Tensor, biases: Tensor) -> Tensor:
    """Of `[E, classes, D]` weights and `[E, classes]` biases."""
    return (query @ weights.mT + biases[:, None]).log_softmax(-1)


def sum_by_label(scores: Tensor, labels: Tensor, num_classes: int) -> Tensor:
    """Log-probabilities from scores that no fused operation computes: a softmax over the last axis, summed by label."""
    return reference.normalise(reference.grouped_lse(scores, labels, num_classes))


def one_hot(labels: Tensor, num_classes: int) -> Tensor:
    """`[..., S, classes]` in float32, with zeros for padding."""
    return (labels[..., None] == torch.arange(num_classes, device=labels.device)).float()


def weighted_means(rows: Tensor, weights: Tensor) -> Tensor:
    """`[E, classes, D]`, from `[E, N, D]` rows and their `[E, N, classes]` weights."""
    return weights.mT @ rows / weights.sum(1)[..., None]


def support_mean(rows: Tensor, is_example: Tensor) -> Tensor:
    """`[E, 1, D]`: the mean of the rows that are not padding."""
    return weighted_means(rows, is_example.expand(rows.shape[:2])[..., None].to(rows.dtype))


def linear_on_unit_rows(query: Tensor, weights: Tensor, biases: Tensor) -> Tensor:
    """`linear` of the queries at unit length. Dividing the scores, not the rows, saves a copy of those."""
    with in_float32(query):
        lengths = torch.linalg.vector_norm(query, dim=-1, keepdim=True).clamp(min=1e-12)
        return (query @ weights.mT / lengths + biases[:, None]).log_softmax(-1)

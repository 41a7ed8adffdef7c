"""A fitted head: a module from `[E, Q, D]` queries to `[E, Q, classes]` log-probabilities."""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from fsl_fast._utils.tensors import in_float32
from fsl_kernels import reference

Classifier: TypeAlias = Callable[[Tensor], Tensor]  # a module, or any function that does the same


class Head(nn.Module):
    """A function of the queries, together with what it has learned from a support set, as a module.

    Parameters
    ----------
    answer : callable
        It is called as `answer(query, **state)`, and returns the log-probabilities.
    **state
        All that was learned from the support set. Its tensors become the module's buffers, so `state_dict` saves them
        and `to` moves them. Other values are passed on as they are.

    Examples
    --------
    >>> def nearest_mean(query, means):
    ...     return (-torch.cdist(query, means)).log_softmax(-1)
    >>> head = Head(nearest_mean, means=torch.eye(2)[None])
    >>> head(torch.tensor([[[0.1, 0.9]]])).argmax(-1)
    tensor([[1]])
    >>> list(head.state_dict())
    ['means']
    """

    def __init__(self, answer: Callable[..., Tensor], **state: Any) -> None:
        super().__init__()
        self.answer = answer
        self.constants = {name: value for name, value in state.items() if not isinstance(value, Tensor)}
        for name in sorted(state.keys() - self.constants.keys()):
            self.register_buffer(name, state[name])

    def forward(self, query: Tensor) -> Tensor:
        return self.answer(query, **self._buffers, **self.constants)


def linear(query: Tensor, weights: Tensor, biases: Tensor) -> Tensor:
    """Return the log-probabilities of a linear layer with `[E, classes, D]` weights and `[E, classes]` biases."""
    return (query @ weights.mT + biases[:, None]).log_softmax(-1)


def sum_by_label(scores: Tensor, labels: Tensor, num_classes: int) -> Tensor:
    """Return the logarithm of a softmax over the last axis, summed by label.

    It is for scores that no fused operation computes.
    """
    return reference.normalise(reference.grouped_lse(scores, labels, num_classes))


def one_hot(labels: Tensor, num_classes: int) -> Tensor:
    """Return the labels as `[..., S, classes]` one-hot rows in float32, with zeros for padding."""
    return (labels[..., None] == torch.arange(num_classes, device=labels.device)).float()


def weighted_means(rows: Tensor, weights: Tensor) -> Tensor:
    """Return `[E, classes, D]` means, from `[E, N, D]` rows and their `[E, N, classes]` weights."""
    return weights.mT @ rows / weights.sum(1)[..., None]


def support_mean(rows: Tensor, is_example: Tensor) -> Tensor:
    """Return the `[E, 1, D]` mean of the rows that are not padding."""
    weights = is_example.expand(rows.shape[:2])[..., None].to(rows.dtype)
    return weighted_means(rows, weights)


def linear_on_unit_rows(query: Tensor, weights: Tensor, biases: Tensor) -> Tensor:
    """Return `linear` of the queries at unit length. Dividing the scores, not the rows, saves a copy of those."""
    with in_float32(query):
        lengths = torch.linalg.vector_norm(query, dim=-1, keepdim=True).clamp(min=1e-12)
        return (query @ weights.mT / lengths + biases[:, None]).log_softmax(-1)

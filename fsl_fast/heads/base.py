"""A fitted head: a module from `[E, Q, D]` queries to `[E, Q, classes]` log-probabilities."""

from collections.abc import Callable
from typing import TypeAlias

from torch import Tensor, nn

from fsl_kernels import reference

Classifier: TypeAlias = Callable[[Tensor], Tensor]  # a `Head`, or any function that does the same


class Head(nn.Module):
    """Its buffers are all that it has learned from the support set, so `state_dict` saves it and `to` moves it."""

    def __init__(self, **tensors: Tensor) -> None:
        super().__init__()
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor)


class LinearHead(Head):
    weights: Tensor  # [E, classes, D]
    biases: Tensor  # [E, classes]

    def forward(self, query: Tensor) -> Tensor:
        return (query @ self.weights.mT + self.biases[:, None]).log_softmax(-1)


def sum_by_label(scores: Tensor, labels: Tensor, num_classes: int) -> Tensor:
    """Log-probabilities from scores that no fused operation computes: a softmax over the last axis, summed by label."""
    return reference.normalise(reference.grouped_lse(scores, labels, num_classes))

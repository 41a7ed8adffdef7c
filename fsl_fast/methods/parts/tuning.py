"""Gradient descent on the prototypes of a batch of episodes.

Log-probabilities are `[E, classes, rows]` here. A softmax over a last axis of five classes would not be vectorised.
"""

from collections.abc import Callable

import torch
from torch import Tensor

BETAS, EPSILON = (0.9, 0.999), 1e-8


def tuned(
    prototypes: Tensor, rows: Tensor, losses: Callable[[Tensor, Tensor], Tensor], steps: int, lr: float
) -> Tensor:
    """By Adam, on `losses(rows, prototypes)`. It has one for each episode, and their sum keeps the episodes apart.

    `torch.optim` would import the compiler, which takes longer than a thousand episodes.
    """
    with torch.inference_mode(False), torch.enable_grad():
        prototypes, rows = (
            prototypes.detach().clone().requires_grad_(),
            rows.clone() if rows.is_inference() else rows.detach(),
        )
        mean, square = torch.zeros_like(prototypes), torch.zeros_like(prototypes)
        for step in range(1, steps + 1):
            (gradient,) = torch.autograd.grad(losses(rows, prototypes).sum(), prototypes)
            mean.lerp_(gradient, 1 - BETAS[0])
            square.lerp_(gradient.square_(), 1 - BETAS[1])
            root = (1 - BETAS[1] ** step) ** 0.5
            prototypes.data.addcdiv_(
                mean, square.sqrt().add_(EPSILON * root), value=-lr * root / (1 - BETAS[0] ** step)
            )
    return prototypes.detach()


def cosine_log_probs(unit_rows: Tensor, prototypes: Tensor, scale: float) -> Tensor:
    """The product is no larger than its result, and a fused operation would normalise the rows again at each step."""
    lengths = torch.linalg.vector_norm(prototypes, dim=-1, keepdim=True).clamp(min=1e-12)
    return (prototypes @ unit_rows.mT * (scale / lengths)).log_softmax(1)


def cross_entropy(log_probs: Tensor, members: Tensor) -> Tensor:
    """`[E]`: the mean over the support rows, whose one-hot labels are `[E, S, classes]`."""
    return -(log_probs * members.mT).sum((1, 2)) / members.sum((1, 2))


def entropy(log_probs: Tensor) -> Tensor:
    return -(log_probs.exp() * log_probs).sum(1)

"""Gradient descent on the prototypes of a batch of episodes.

Log-probabilities are `[E, classes, rows]` here. A softmax over a last axis of five classes would not be vectorised.
"""

from collections.abc import Callable

import torch
from torch import Tensor

BETA1, BETA2 = 0.9, 0.999  # Adam's rates of decay, for the gradient and for its square
EPSILON = 1e-8


def tuned(
    prototypes: Tensor, rows: Tensor, losses: Callable[[Tensor, Tensor], Tensor], steps: int, lr: float
) -> Tensor:
    """Return the prototypes after some steps of Adam on `losses(rows, prototypes)`.

    That gives one loss for each episode, and their sum keeps the episodes apart. Adam is written out here because
    `torch.optim` would import the compiler, which takes longer than a thousand episodes.
    """
    with torch.inference_mode(False), torch.enable_grad():
        prototypes = prototypes.detach().clone().requires_grad_()
        rows = rows.clone() if rows.is_inference() else rows.detach()
        first_moment = torch.zeros_like(prototypes)
        second_moment = torch.zeros_like(prototypes)
        for step in range(1, steps + 1):
            (gradient,) = torch.autograd.grad(losses(rows, prototypes).sum(), prototypes)
            first_moment.lerp_(gradient, 1 - BETA1)
            second_moment.lerp_(gradient.square_(), 1 - BETA2)
            first_correction = 1 - BETA1**step
            second_correction = (1 - BETA2**step) ** 0.5
            denominator = second_moment.sqrt().add_(EPSILON * second_correction)
            prototypes.data.addcdiv_(first_moment, denominator, value=-lr * second_correction / first_correction)
    return prototypes.detach()


def cosine_log_probs(unit_rows: Tensor, prototypes: Tensor, scale: float) -> Tensor:
    """Return the log-softmax of the scaled cosines between the rows and the prototypes.

    It is not fused: the product is no larger than its result, and a fused operation would normalise the rows again at
    each step.
    """
    lengths = torch.linalg.vector_norm(prototypes, dim=-1, keepdim=True).clamp(min=1e-12)
    return (prototypes @ unit_rows.mT * (scale / lengths)).log_softmax(1)


def cross_entropy(log_probs: Tensor, members: Tensor) -> Tensor:
    """Return each episode's mean loss over the support rows, whose one-hot labels are `[E, S, classes]`."""
    return -(log_probs * members.mT).sum((1, 2)) / members.sum((1, 2))


def entropy(log_probs: Tensor) -> Tensor:
    """Return Shannon's entropy over the classes."""
    return -(log_probs.exp() * log_probs).sum(1)

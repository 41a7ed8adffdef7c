"""Ridge regression with an intercept, for a batch of episodes."""

import torch
from torch import Tensor

from fsl_fast.methods.parts.head import support_mean


class RidgeSolver:
    """A solver that inverts one matrix, of the smaller of S and D, and then takes any `[E, S, classes]` targets.

    It works in float64, since centred rows make the Gram matrix singular but for the penalty.
    """

    def __init__(self, rows: Tensor, is_example: Tensor, penalty: float | Tensor) -> None:
        rows = rows.double()
        self.is_example = is_example.expand(rows.shape[:2])
        self.mean = support_mean(rows, is_example)
        self.rows = (rows - self.mean) * self.is_example[..., None]
        self.is_dual = rows.shape[1] <= rows.shape[2]
        self.gram = self.rows @ self.rows.mT if self.is_dual else self.rows.mT @ self.rows
        identity = torch.eye(self.gram.shape[1], device=rows.device)
        self.inverse = torch.linalg.inv_ex(self.gram + penalty * identity)[0]  # with `_ex`, a GPU is not waited for

    def solve(self, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return the weights `[E, classes, D]` and biases `[E, classes]`, in float32."""
        targets = targets.double()
        offset = support_mean(targets, self.is_example)
        centred = (targets - offset) * self.is_example[..., None]
        weights = (self.inverse @ centred).mT @ self.rows if self.is_dual else centred.mT @ self.rows @ self.inverse
        biases = (offset - self.mean @ weights.mT)[:, 0]
        return weights.float(), biases.float()

    def fitted(self, targets: Tensor) -> Tensor:
        """Return what the solution predicts for the rows themselves. With few rows it needs no pass over them."""
        offset = support_mean(targets, self.is_example)
        if self.is_dual:
            return self.gram @ (self.inverse @ (targets - offset)) + offset
        return self.rows @ (self.inverse @ (self.rows.mT @ (targets - offset))) + offset

"""Linear discriminant analysis with a shrunk within-class covariance, and its leave-one-out scores in closed form.

Leading axes are a batch of separate problems. Distances are `(x − mean)ᵀ (I + Sw / penalty)⁻¹ (x − mean)`, where Sw
sums the outer products of the rows' residuals from their class means.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

SHRINKAGE, FEW_RESIDUALS = 0.005, 40  # the penalty as a share of Sw's trace; past that many, it falls by their root
TINY = 1e-9  # of a squared distance between rows of unit length


@dataclass(frozen=True)
class Whitening:
    """Multiplies by that inverse. With fewer residuals than dimensions, it factors their Gram matrix in Sw's place."""

    factor: Tensor
    penalty: Tensor  # [..., 1, 1]
    residuals: Tensor | None

    @classmethod
    def of_residuals(cls, residuals: Tensor, freedom: int) -> Self:
        if residuals.shape[-2] > residuals.shape[-1]:
            return cls.of_scatter(residuals.mT @ residuals, freedom)
        return cls(*_factored(residuals @ residuals.mT, freedom), residuals)

    @classmethod
    def of_scatter(cls, scatter: Tensor, freedom: int) -> Self:
        return cls(*_factored(scatter, freedom), None)

    def __call__(self, rows: Tensor) -> Tensor:
        if self.residuals is None:
            return torch.cholesky_solve(rows.mT, self.factor).mT * self.penalty
        return rows - torch.cholesky_solve(self.residuals @ rows.mT, self.factor).mT @ self.residuals


def _factored(matrix: Tensor, freedom: int) -> tuple[Tensor, Tensor]:
    trace = matrix.diagonal(dim1=-2, dim2=-1).sum(-1)[..., None, None]
    penalty = SHRINKAGE * (FEW_RESIDUALS / max(freedom, FEW_RESIDUALS)) ** 0.5 * trace + TINY
    identity = torch.eye(matrix.shape[-1], dtype=matrix.dtype, device=matrix.device)
    return torch.linalg.cholesky_ex(matrix + penalty * identity)[0], penalty


def left_out_distances(
    whitening: Whitening, means: Tensor, whitened_means: Tensor, counts: Tensor, rows: Tensor, labels: Tensor
) -> Tensor:
    """`[..., N, classes]`: from each of these support rows to the means, had it been left out of both its mean and Sw.

    That changes Sw by one outer product, which the Sherman–Morrison formula undoes. Each row's class must have two.
    """
    own = labels[:, None].expand(*rows.shape[:-1], 1)
    to_means, lengths = rows @ whitened_means.mT, (rows * whitening(rows)).sum(-1, keepdim=True)
    distances = lengths - 2 * to_means + (means * whitened_means).sum(-1)[..., None, :]
    along = lengths - to_means - to_means.gather(-1, own) + means[..., labels, :] @ whitened_means.mT
    growth = (counts / (counts - 1))[labels, None]
    slack = (whitening.penalty - growth * distances.gather(-1, own)).clamp(min=1e-4 * whitening.penalty)
    distances = distances + growth * along.square() / slack
    return distances.scatter(-1, own, growth.square() * distances.gather(-1, own))

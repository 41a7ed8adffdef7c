"""Mahalanobis distance, as Euclidean distance after whitening by the support set's within-class covariance.

Few rows say little about a covariance Sw, so it is shrunk to `(I + λ · Sw / its mean eigenvalue) / (1 + λ)`, where λ is
(rows − classes) / D. At one shot that leaves the identity.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from fsl_fast._utils.tensors import in_float32
from fsl_fast.heads.base import Head
from fsl_kernels import ops


class Whitening(Head):
    directions: Tensor  # [E, K, D], orthonormal
    changes: Tensor  # [E, 1, K]: of a row's length along each
    gain: Tensor

    def __init__(self, directions: Tensor, variances: Tensor, freedom: int) -> None:
        """`freedom` is the number of rows less that of classes."""
        width = directions.shape[-1]
        strength = freedom / width
        mean_variance = (variances.sum(1, keepdim=True) / width).clamp(min=torch.finfo(variances.dtype).tiny)
        changes = ((1 + strength * variances / mean_variance).rsqrt() - 1)[:, None]
        super().__init__(directions=directions, changes=changes, gain=changes.new_full((), (1 + strength) ** 0.5))

    @classmethod
    def of_rows(cls, support: Tensor, labels: Tensor, num_classes: int, backend: str = "auto") -> "Whitening":
        rows, width = support.shape[1:]
        if rows <= num_classes:
            return cls(support.new_empty(len(support), 0, width), support.new_empty(len(support), 0), 0)
        with in_float32(support):
            residuals = (support - ops.prototypes(support, labels, num_classes, backend=backend)[:, labels]).detach()
            if rows > width:
                return cls.of_scatter(residuals.mT @ residuals, rows - num_classes)
            # With fewer rows than dimensions, Sw has only that many directions. The others need no matrix.
            _, spreads, directions = torch.linalg.svd(residuals, full_matrices=False)
        return cls(directions, spreads.square(), rows - num_classes)

    @classmethod
    def of_scatter(cls, scatter: Tensor, freedom: int) -> "Whitening":
        """From `[E, D, D]` sums of the residuals' outer products."""
        variances, directions = torch.linalg.eigh(scatter.double())
        return cls(directions.mT.float(), variances.clamp(min=0).float(), freedom)

    def forward(self, rows: Tensor) -> Tensor:
        if not self.directions.shape[1]:
            return rows
        with in_float32(rows):
            return (rows + (rows @ self.directions.mT * self.changes) @ self.directions) * self.gain


class UnitLength(nn.Module):
    def forward(self, rows: Tensor) -> Tensor:
        return functional.normalize(rows, dim=-1)

"""Mahalanobis distance, as Euclidean distance after whitening by the support set's within-class covariance."""

import torch
from torch import Tensor

from fsl_fast.methods.base import in_float32
from fsl_kernels import ops


def whiten(query: Tensor, support: Tensor, labels: Tensor, num_classes: int) -> tuple[Tensor, Tensor]:
    """Few rows say little about a covariance Sw, so it is shrunk to `(I + λ · Sw / its mean eigenvalue) / (1 + λ)`.

    λ is (rows − classes) / D. At one shot that leaves the identity.
    """
    rows, width = support.shape[1:]
    strength = max(rows - num_classes, 0) / width
    if not strength:
        return query, support
    with in_float32(support):
        residuals = support - ops.prototypes(support, labels, num_classes)[:, labels]
        # With fewer rows than dimensions, Sw has only that many directions. The others need no matrix.
        _, spreads, directions = torch.linalg.svd(residuals.detach(), full_matrices=False)
        variances = spreads.square()
        mean_variance = (variances.sum(1, keepdim=True) / width).clamp(min=torch.finfo(variances.dtype).tiny)
        changes = ((1 + strength * variances / mean_variance).rsqrt() - 1)[:, None]
        query, support = (
            (x + (x @ directions.mT * changes) @ directions) * (1 + strength) ** 0.5 for x in (query, support)
        )
    return query, support

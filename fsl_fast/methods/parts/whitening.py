"""Mahalanobis distance, as Euclidean distance after whitening by the support set's within-class covariance.

Few rows say little about a covariance Sw, so it is shrunk to `(I + λ · Sw / its mean eigenvalue) / (1 + λ)`, where λ is
(rows − classes) / D. At one shot that leaves the identity.
"""

import torch
from torch import Tensor
from torch.nn import functional

from fsl_fast._utils.tensors import in_float32
from fsl_fast.methods.parts.head import Head
from fsl_kernels import ops

MAX_IN_FLOAT64 = 512  # rows; beyond, it would double the time of a fit, and the shrinkage hides the difference


def whitening_of_rows(support: Tensor, labels: Tensor, num_classes: int, backend: str = "auto") -> Head:
    rows, width = support.shape[1:]
    if rows <= num_classes:
        return _along(support.new_empty(len(support), 0, width), support.new_empty(len(support), 0), 0)
    with in_float32(support):
        means = ops.prototypes(support, labels, num_classes, backend=backend)
        residuals = (support - means[torch.arange(len(support), device=support.device)[:, None], labels]).detach()
        freedom: int | Tensor = rows - num_classes
        if labels.ndim == 2:  # with padding
            residuals, freedom = residuals * (labels >= 0)[..., None], (labels >= 0).sum(1, keepdim=True) - num_classes
        if rows > width:
            return whitening_of_scatter(residuals.mT @ residuals, freedom)
        # With fewer rows than dimensions, Sw has only that many directions. The others need no matrix.
        # They come from the rows' Gram matrix, many times faster than from an SVD.
        exact = residuals.double() if rows <= MAX_IN_FLOAT64 else residuals
        variances, mixtures = torch.linalg.eigh(exact @ exact.mT)
        directions = functional.normalize(mixtures.mT.to(residuals.dtype) @ residuals, dim=-1)
    return _along(directions, variances.clamp(min=0).to(residuals.dtype), freedom)


def whitening_of_scatter(scatter: Tensor, freedom: int | Tensor) -> Head:
    """From `[E, D, D]` sums of the residuals' outer products, and the number of rows less that of classes."""
    variances, directions = torch.linalg.eigh(scatter.double())
    return _along(directions.mT.float(), variances.clamp(min=0).float(), freedom)


def _along(directions: Tensor, variances: Tensor, freedom: int | Tensor) -> Head:
    width = directions.shape[-1]
    strength = freedom / width
    mean_variance = (variances.sum(1, keepdim=True) / width).clamp(min=torch.finfo(variances.dtype).tiny)
    changes = ((1 + strength * variances / mean_variance).rsqrt() - 1)[:, None]
    return Head(
        _whiten,
        directions=directions,
        changes=changes,
        gain=(torch.ones_like(mean_variance) + strength).sqrt()[:, None],
    )


def _whiten(rows: Tensor, directions: Tensor, changes: Tensor, gain: Tensor) -> Tensor:
    with in_float32(rows):
        return (rows + (rows @ directions.mT * changes) @ directions) * gain if directions.shape[1] else rows

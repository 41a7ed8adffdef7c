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
    """Return the whitening by the within-class covariance of `[E, S, D]` support rows."""
    num_episodes = len(support)
    num_rows, width = support.shape[1:]
    if num_rows <= num_classes:
        return _whitening_along(support.new_empty(num_episodes, 0, width), support.new_empty(num_episodes, 0), 0)
    with in_float32(support):
        means = ops.prototypes(support, labels, num_classes, backend=backend)
        episodes = torch.arange(num_episodes, device=support.device)[:, None]
        residuals = (support - means[episodes, labels]).detach()
        degrees_of_freedom: int | Tensor = num_rows - num_classes
        if labels.ndim == 2:  # with padding
            is_example = labels >= 0
            residuals = residuals * is_example[..., None]
            degrees_of_freedom = is_example.sum(1, keepdim=True) - num_classes
        if num_rows > width:
            return whitening_of_scatter(residuals.mT @ residuals, degrees_of_freedom)
        # With fewer rows than dimensions, Sw has only that many directions. The others need no matrix.
        # They come from the rows' Gram matrix, many times faster than from an SVD.
        precise = residuals.double() if num_rows <= MAX_IN_FLOAT64 else residuals
        variances, mixtures = torch.linalg.eigh(precise @ precise.mT)
        directions = functional.normalize(mixtures.mT.to(residuals.dtype) @ residuals, dim=-1)
    return _whitening_along(directions, variances.clamp(min=0).to(residuals.dtype), degrees_of_freedom)


def whitening_of_scatter(scatter: Tensor, degrees_of_freedom: int | Tensor) -> Head:
    """Return the whitening for `[E, D, D]` sums of the residuals' outer products.

    `degrees_of_freedom` is the number of rows less that of classes.
    """
    variances, directions = torch.linalg.eigh(scatter.double())
    return _whitening_along(directions.mT.float(), variances.clamp(min=0).float(), degrees_of_freedom)


def _whitening_along(directions: Tensor, variances: Tensor, degrees_of_freedom: int | Tensor) -> Head:
    """Return the whitening for an Sw with these `[E, N, D]` eigenvectors and `[E, N]` eigenvalues."""
    width = directions.shape[-1]
    strength = degrees_of_freedom / width  # λ
    mean_variance = (variances.sum(1, keepdim=True) / width).clamp(min=torch.finfo(variances.dtype).tiny)
    changes = ((1 + strength * variances / mean_variance).rsqrt() - 1)[:, None]
    gain = (torch.ones_like(mean_variance) + strength).sqrt()[:, None]
    return Head(_whiten, directions=directions, changes=changes, gain=gain)


def _whiten(rows: Tensor, directions: Tensor, changes: Tensor, gain: Tensor) -> Tensor:
    if directions.shape[1] == 0:
        return rows
    with in_float32(rows):
        return (rows + (rows @ directions.mT * changes) @ directions) * gain

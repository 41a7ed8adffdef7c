"""Gaussian discriminant analysis (Wang et al., 2024): a linear classifier from the class means and one covariance."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from fsl_fast._utils.errors import check_positive
from fsl_fast._utils.tensors import in_float32
from fsl_fast.methods.base import Info
from fsl_fast.methods.feature_head import FeatureHead
from fsl_fast.methods.parts.head import Head, linear_on_unit_rows, one_hot, support_mean

NO_VARIANCE = 1e-10  # of rows at unit length; less is rounding


class GDA(FeatureHead):
    """Take each class for a Gaussian, with a covariance Σ that all share, and add the logits of the classes' names.

    For N rows of D values, the precision is `P = D · ((N − 1) Σ + tr(Σ) I)⁻¹`. A class with the mean μ has the logit
    `μᵀ P x − μᵀ P μ / 2`. With one example a class Σ is 0, which the paper avoids with augmented views. Here the
    examples' variance about their common mean then stands in, equally in every direction.

    Parameters
    ----------
    alpha : float, default=0.3
        The factor on those logits, and so their weight against the names'.
    """

    def __init__(self, backbone: nn.Module, info: Info, alpha: float = 0.3) -> None:
        super().__init__(backbone, info)
        check_positive("alpha", alpha)
        self.alpha = alpha

    def condition(self, support: Tensor, labels: Tensor, num_classes: int) -> Head:
        return self.condition_with_names(support, labels, support.new_zeros(num_classes, support.shape[-1]))

    def condition_with_names(self, support: Tensor, labels: Tensor, names: Tensor) -> Head:
        """Fit the head around `[classes, D]` names, whose products with a unit row are logits."""
        with in_float32(support):
            members = one_hot(labels, len(names)).expand(len(support), -1, -1).double()
            is_example = members.any(-1)
            counts = members.sum(1)
            rows = functional.normalize(support.double(), dim=-1)
            # Centring changes every class's logit alike, and keeps the logits small enough for float32.
            centre = support_mean(rows, is_example)
            rows = (rows - centre) * is_example[..., None]
            means = members.mT @ rows / counts.clamp(min=1)[..., None]

            weights = self.alpha * _times_precision(means, rows - members @ means, rows, counts.sum(1))
            biases = -(weights * (means / 2 + centre)).sum(-1)
            biases = biases.where(counts > 0, -math.inf)
        return Head(linear_on_unit_rows, weights=(weights + names).float(), biases=biases.float())


def _times_precision(means: Tensor, residuals: Tensor, rows: Tensor, count: Tensor) -> Tensor:
    """Return `means @ P`, from the rows less their class's mean, the rows less the mean of all, and their number."""
    size, width = residuals.shape[1:]

    def variance(centred: Tensor) -> Tensor:
        return (centred.square().sum((1, 2)) / (count - 1).clamp(min=1))[:, None, None]

    trace = variance(residuals)
    trace = trace.where(trace > NO_VARIANCE, variance(rows).clamp(min=NO_VARIANCE))
    identity = torch.eye(min(size, width), device=means.device)
    if size >= width:
        return width * torch.linalg.solve_ex(residuals.mT @ residuals + trace * identity, means.mT)[0].mT
    # With fewer rows than values, Woodbury's identity gives the same from a smaller matrix.
    solution = torch.linalg.solve_ex(residuals @ residuals.mT + trace * identity, residuals @ means.mT)[0]
    return width * (means - solution.mT @ residuals) / trace

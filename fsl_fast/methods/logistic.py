"""Multinomial logistic regression, with scikit-learn's objective: `C · Σ log-loss + |W|² / 2`."""

import math
import warnings

import torch
from torch import Tensor, nn
from torch.nn import functional

from fsl_fast._utils.errors import check_positive
from fsl_fast._utils.tensors import in_float32
from fsl_fast.methods.base import Info
from fsl_fast.methods.feature_head import FeatureHead
from fsl_fast.methods.parts.head import Head, linear_on_unit_rows, one_hot
from fsl_fast.methods.parts.regression import RidgeSolver

MAX_STEPS, CHECK_EVERY = 5000, 10
TOLERANCE = 2e-5  # of a logit's change in a step


class Logistic(FeatureHead):
    def __init__(self, backbone: nn.Module, info: Info, C: float = 10.0) -> None:
        super().__init__(backbone, info)
        check_positive("C", C)
        self.C = C

    @torch.no_grad()
    def condition(self, support: Tensor, labels: Tensor, num_classes: int) -> Head:
        """The log-loss curves by at most ½ (Böhning, 1992). With that bound, a Newton step is a ridge regression with
        a matrix that never changes. Nesterov's momentum speeds it up, and restarts where it points uphill."""
        with in_float32(support):
            is_example, truth = (labels >= 0)[..., None], one_hot(labels, num_classes)
            solver = RidgeSolver(functional.normalize(support, dim=-1), labels >= 0, 2 / self.C)
            logits = ahead = solver.rows.new_zeros(*support.shape[:2], num_classes)
            age = support.new_zeros(len(support), 1, 1)
            for step in range(1, MAX_STEPS + 1):
                targets = ahead + 2 * (truth - ahead.softmax(-1))
                previous, logits = logits, solver.fitted(targets) * is_example
                change, move = logits - ahead, logits - previous
                if step % CHECK_EVERY == 0 and change.abs().max() < TOLERANCE:
                    break
                age = (age + 1) * ((change * move).sum((1, 2), keepdim=True) > 0)
                ahead = logits + age / (age + 3) * move
            else:
                warnings.warn(f"logistic has not converged in {MAX_STEPS:,} steps. Lower its option C.", stacklevel=2)
            weights, biases = solver.solve(targets)
        return Head(linear_on_unit_rows, weights=weights, biases=biases)

    def _scale_of_cosines(self) -> float:
        return math.log1p(self.C)  # roughly, at one shot

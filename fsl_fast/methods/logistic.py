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

MAX_STEPS = 5000
CHECK_EVERY = 10  # steps between two tests for convergence
TOLERANCE = 2e-5  # of a logit's change in a step


class Logistic(FeatureHead):
    """Fit a logistic regression to the support rows at unit length.

    Parameters
    ----------
    C : float, default=10.0
        The inverse of the penalty's strength, as in scikit-learn. A smaller one gives smaller weights.
    """

    def __init__(self, backbone: nn.Module, info: Info, C: float = 10.0) -> None:
        super().__init__(backbone, info)
        check_positive("C", C)
        self.C = C

    @torch.no_grad()
    def condition(self, support: Tensor, labels: Tensor, num_classes: int) -> Head:
        """Return the regression, fitted by Newton's method on a bound of the curvature.

        The log-loss curves by at most ½ (Böhning, 1992). With that bound, a Newton step is a ridge regression with a
        matrix that never changes. Nesterov's momentum speeds it up, and restarts where it points uphill.
        """
        with in_float32(support):
            is_example = (labels >= 0)[..., None]
            members = one_hot(labels, num_classes)
            solver = RidgeSolver(functional.normalize(support, dim=-1), labels >= 0, 2 / self.C)
            logits = solver.rows.new_zeros(*support.shape[:2], num_classes)
            lookahead = logits
            steps_since_restart = support.new_zeros(len(support), 1, 1)
            for step in range(1, MAX_STEPS + 1):
                targets = lookahead + 2 * (members - lookahead.softmax(-1))
                previous = logits
                logits = solver.fitted(targets) * is_example
                newton_step = logits - lookahead
                if step % CHECK_EVERY == 0 and newton_step.abs().max() < TOLERANCE:
                    break
                velocity = logits - previous
                is_downhill = (newton_step * velocity).sum((1, 2), keepdim=True) > 0
                steps_since_restart = (steps_since_restart + 1) * is_downhill
                momentum = steps_since_restart / (steps_since_restart + 3)
                lookahead = logits + momentum * velocity
            else:
                warnings.warn(f"logistic has not converged in {MAX_STEPS:,} steps. Lower its option C.", stacklevel=2)
            weights, biases = solver.solve(targets)
        return Head(linear_on_unit_rows, weights=weights, biases=biases)

    def _scale_of_cosines(self) -> float:
        return math.log1p(self.C)  # roughly, at one shot

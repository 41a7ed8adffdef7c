"""Ridge regression onto the one-hot labels: the head of R2-D2 (Bertinetto et al., 2019)."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from fsl_fast._utils.errors import check_positive
from fsl_fast._utils.tensors import in_float32
from fsl_fast.methods.base import Info, Method
from fsl_fast.methods.parts.head import Head, linear_on_unit_rows, one_hot
from fsl_fast.methods.parts.regression import RidgeSolver


class Ridge(Method):
    """Fit a ridge regression from the support rows at unit length to their one-hot labels.

    Training goes through the solver, and learns a factor on the penalty and one on the scale.

    Parameters
    ----------
    penalty : float, default=1.0
        The strength of the L2 penalty on the weights.
    scale : float, default=10.0
        The factor on the regression's outputs before the softmax.
    """

    is_fused = True
    takes_padding = True

    def __init__(self, backbone: nn.Module, info: Info, penalty: float = 1.0, scale: float = 10.0) -> None:
        super().__init__(backbone, info)
        check_positive("penalty", penalty)
        check_positive("scale", scale)
        self.penalty = penalty
        self.scale = scale
        self.log_factors = nn.ParameterDict({name: torch.zeros(()) for name in ("penalty", "scale")})
        vars(self.log_factors)["needs_training"] = False  # both factors start at 1

    def condition(self, support: Tensor, labels: Tensor, num_classes: int) -> Head:
        penalty = self.penalty * self.log_factors["penalty"].exp()
        scale = self.scale * self.log_factors["scale"].exp()
        with in_float32(support):
            solver = RidgeSolver(functional.normalize(support, dim=-1), labels >= 0, penalty)
            members = one_hot(labels, num_classes).expand(len(support), -1, -1)
            weights, biases = solver.solve(members)
        return Head(linear_on_unit_rows, weights=scale * weights, biases=scale * biases)

    def _scale_of_cosines(self) -> float:
        return self.scale / (1 + self.penalty)  # for examples at right angles

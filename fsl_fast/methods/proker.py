"""ProKeR (Bendou et al., 2025): kernel ridge regression that corrects what the classes' names say."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from fsl_fast._utils.errors import check_positive
from fsl_fast._utils.tensors import in_float32
from fsl_fast.methods.base import Info
from fsl_fast.methods.feature_head import FeatureHead
from fsl_fast.methods.parts.head import Head, one_hot


class ProKeR(FeatureHead):
    """Fit a kernel ridge regression to the errors that the names make on the support set, and add it to their scores.

    With the names' cosines f, the one-hot labels Y and the kernel `k(x, s) = exp(−β (1 − cos(x, s)))`, a query's scores
    are `f(x) + k(x, S) (K / λ + I)⁻¹ (Y − f(S))`. Without names, f is 0.

    Parameters
    ----------
    beta : float, default=4.0
        How sharply the kernel falls with the cosine distance.
    penalty : float, default=0.5
        λ. The larger it is, the smoother is the correction, and the more it weighs against the names.
    scale : float, default=10.0
        The factor on the scores, over λ, before the softmax.
    """

    is_fused = False

    def __init__(
        self, backbone: nn.Module, info: Info, beta: float = 4.0, penalty: float = 0.5, scale: float = 10.0
    ) -> None:
        super().__init__(backbone, info, scale)
        check_positive("beta", beta)
        check_positive("penalty", penalty)
        self.beta = float(beta)
        self.penalty = float(penalty)

    def condition(self, support: Tensor, labels: Tensor, num_classes: int) -> Head:
        return self.condition_with_names(support, labels, support.new_zeros(num_classes, support.shape[-1]))

    def condition_with_names(self, support: Tensor, labels: Tensor, names: Tensor) -> Head:
        """Fit the head around `[classes, D]` names, whose products with a unit row are logits."""
        with in_float32(support):
            names = names / names.norm(dim=1).mean().clamp(min=1e-12)  # from logits to cosines
            rows = functional.normalize(support.double(), dim=-1)
            is_example = (labels >= 0).expand(rows.shape[:2])[..., None]
            errors = (one_hot(labels, len(names)) - rows @ names.double().T) * is_example
            kernel = self._kernel(rows, rows) * (is_example & is_example.mT)
            identity = torch.eye(rows.shape[1], device=rows.device)
            # With `_ex`, a GPU is not waited for.
            coefficients = torch.linalg.solve_ex(kernel / self.penalty + identity, errors)[0]
        return Head(self._answer, rows=rows.float(), coefficients=coefficients.float(), names=names.float())

    def _answer(self, query: Tensor, rows: Tensor, coefficients: Tensor, names: Tensor) -> Tensor:
        with in_float32(query):
            query = functional.normalize(query, dim=-1)
            scores = query @ names.T + self._kernel(query, rows) @ coefficients
            # The regression gives λ times a one-hot label, so this keeps the probabilities alike for any λ.
            return (self.scale / self.penalty * scores).log_softmax(-1)

    def _kernel(self, rows: Tensor, others: Tensor) -> Tensor:
        return (self.beta * (rows @ others.mT - 1)).exp()

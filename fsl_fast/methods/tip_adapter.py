"""Tip-Adapter's cache (Zhang et al., 2022): a class's logit is `α · Σ exp(−β · (1 − cos))` over its support rows."""

import math

from torch import Tensor, nn
from torch.nn import functional

from fsl_fast._utils.errors import check_positive
from fsl_fast.methods.base import Info
from fsl_fast.methods.feature_head import FeatureHead
from fsl_fast.methods.parts.head import Head
from fsl_kernels import ops

MIN_LOGIT = 1e-3  # the least that the best class gets


class TipAdapter(FeatureHead):
    """Give each class the sum of its support rows' affinities to the query as its logit.

    Parameters
    ----------
    alpha : float, default=1.0
        The factor on that sum.
    beta : float, default=5.5
        How sharply a row's affinity falls with its cosine distance.
    """

    def __init__(self, backbone: nn.Module, info: Info, alpha: float = 1.0, beta: float = 5.5) -> None:
        super().__init__(backbone, info)
        check_positive("alpha", alpha)
        check_positive("beta", beta)
        self.alpha = alpha
        self.beta = float(beta)

    def condition(self, support: Tensor, labels: Tensor, num_classes: int) -> Head:
        return Head(self._answer, rows=support, labels=labels, num_classes=num_classes)

    def _answer(self, query: Tensor, rows: Tensor, labels: Tensor, num_classes: int) -> Tensor:
        # The matching kernel normalises its sums. A further class of one zero row, whose sum is 1, undoes that.
        rows = functional.pad(rows, (0, 0, 0, 1))
        labels = functional.pad(labels, (0, 1), value=num_classes)
        log_probs = ops.matching_log_probs(query, rows, labels, num_classes + 1, scale=self.beta, backend=self.backend)
        log_logits = log_probs[..., :-1] - log_probs[..., -1:] + (math.log(self.alpha) - self.beta)
        # With a large beta, the softmax would round all logits to the same, and the order of the classes be lost.
        lift = (math.log(MIN_LOGIT) - log_logits.amax(-1, keepdim=True)).clamp(min=0)
        return (log_logits + lift).exp().log_softmax(-1)

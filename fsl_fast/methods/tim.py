"""TIM (Boudiaf et al., 2020): prototypes tuned to fit the support set and to tell the most about the queries."""

import math

import torch
from torch import Tensor, nn

from fsl_fast._utils.errors import check_count, check_rate
from fsl_fast.methods.base import Info
from fsl_fast.methods.feature_head import TransductiveHead
from fsl_fast.methods.parts.head import weighted_means
from fsl_fast.methods.parts.tuning import cosine_log_probs, cross_entropy, entropy, tuned


class TIM(TransductiveHead):
    """The loss is the support set's cross-entropy, plus the queries' entropy, less that of their mean prediction."""

    metric = "cosine"

    def __init__(
        self,
        backbone: nn.Module,
        info: Info,
        *,
        steps: int = 50,
        lr: float = 1e-3,
        scale: float = 10.0,
        support_weight: float = 1.0,
        marginal_weight: float = 1.0,
        conditional_weight: float = 0.1,
    ) -> None:
        super().__init__(backbone, info, scale)
        check_count("steps", steps, minimum=0)
        self.weights = {"support": support_weight, "marginal": marginal_weight, "conditional": conditional_weight}
        for name, value in {"lr": lr, **{f"{key}_weight": x for key, x in self.weights.items()}}.items():
            check_rate(name, value)
        self.steps, self.lr = steps, lr

    def infer(self, query: Tensor, support: Tensor, members: Tensor) -> Tensor:
        def losses(rows: Tensor, prototypes: Tensor) -> Tensor:
            of_support, of_queries = self.class_log_probs(rows, prototypes).split([members.shape[1], query.shape[1]], 2)
            marginal = of_queries.logsumexp(2) - math.log(query.shape[1])
            return (
                self.weights["support"] * cross_entropy(of_support, members)
                + self.weights["conditional"] * self.entropy(of_queries).mean(1)
                - self.weights["marginal"] * self.entropy(marginal)
            )

        rows = torch.cat([support, query], 1)
        prototypes = tuned(weighted_means(support, members), rows, losses, self.steps, self.lr)
        return self.class_log_probs(query, prototypes).mT.contiguous()

    def class_log_probs(self, rows: Tensor, prototypes: Tensor) -> Tensor:
        """`[E, classes, rows]`."""
        return cosine_log_probs(rows, prototypes, self.scale)

    def entropy(self, log_probs: Tensor) -> Tensor:
        return entropy(log_probs)

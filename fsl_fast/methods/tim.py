"""TIM (Boudiaf et al., 2020): prototypes tuned to fit the support set and to tell the most about the queries."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from fsl_fast._utils.errors import check_count, check_flag, check_rate
from fsl_fast.methods.base import Info
from fsl_fast.methods.feature_head import TransductiveHead
from fsl_fast.methods.parts.head import support_mean, weighted_means
from fsl_fast.methods.parts.tuning import cosine_log_probs, cross_entropy, entropy, tuned


class TIM(TransductiveHead):
    """Tune the prototypes so that they fit the support set, answers are sure, and the classes are of equal size.

    The loss is the support set's cross-entropy, plus the queries' entropy, less that of their mean prediction.

    Parameters
    ----------
    steps : int, default=50
        The number of Adam's steps on each episode.
    lr : float, default=0.001
        The learning rate of those steps.
    scale : float, default=10.0
        The factor on the cosines before the softmax.
    support_weight : float, default=1.0
        The weight of the support set's cross-entropy.
    marginal_weight : float, default=1.0
        The weight of the mean prediction's entropy, which evens out the classes.
    conditional_weight : float, default=0.1
        The weight of each query's own entropy, which makes answers surer.
    centre : bool, default=False
        Whether to take the mean of the episode's rows from each, and scale them to unit length again. A ReLU's
        features all point one way. Uncentred, a prototype that turns that way wins most queries, which makes answers
        surer too, and only a strong term for equal classes prevents it.
    """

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
        centre: bool = False,
    ) -> None:
        super().__init__(backbone, info, scale)
        check_count("steps", steps, minimum=0)
        check_rate("lr", lr)
        check_rate("support_weight", support_weight)
        check_rate("marginal_weight", marginal_weight)
        check_rate("conditional_weight", conditional_weight)
        check_flag("centre", centre)
        self.centre = centre
        self.steps = steps
        self.lr = lr
        self.weights = {"support": support_weight, "marginal": marginal_weight, "conditional": conditional_weight}

    def infer(self, query: Tensor, support: Tensor, members: Tensor) -> Tensor:
        num_support = members.shape[1]
        num_queries = query.shape[1]

        def losses(rows: Tensor, prototypes: Tensor) -> Tensor:
            log_probs = self.class_log_probs(rows, prototypes)
            support_log_probs, query_log_probs = log_probs.split([num_support, num_queries], 2)
            marginal = query_log_probs.logsumexp(2) - math.log(num_queries)
            return (
                self.weights["support"] * cross_entropy(support_log_probs, members)
                + self.weights["conditional"] * self.entropy(query_log_probs).mean(1)
                - self.weights["marginal"] * self.entropy(marginal)
            )

        rows = torch.cat([support, query], 1)
        if self.centre:
            is_row = functional.pad(members.sum(-1), (0, num_queries), value=1) > 0
            rows = functional.normalize(rows - support_mean(rows, is_row), dim=-1)
            support, query = rows.split([num_support, num_queries], 1)
        prototypes = tuned(weighted_means(support, members), rows, losses, self.steps, self.lr)
        return self.class_log_probs(query, prototypes).mT.contiguous()

    def class_log_probs(self, rows: Tensor, prototypes: Tensor) -> Tensor:
        """Return the rows' log-probabilities as `[E, classes, rows]`."""
        return cosine_log_probs(rows, prototypes, self.scale)

    def entropy(self, log_probs: Tensor) -> Tensor:
        """Return the entropy over the classes, which are the second axis."""
        return entropy(log_probs)

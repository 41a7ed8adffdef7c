"""PT-MAP (Hu, Gripon and Pateux, 2021): the queries go to the classes in equal parts, and the means follow."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from fsl_fast._utils.errors import InputError, check_count, check_positive
from fsl_fast.methods.base import Info
from fsl_fast.methods.feature_head import TransductiveHead
from fsl_fast.methods.parts.head import support_mean, weighted_means

MAX_ROUNDS = 1000  # of Sinkhorn's algorithm
CHECK_EVERY = 10  # rounds between two tests for convergence
TOLERANCE = 2e-5  # of a class's part of the queries, relative


class PTMAP(TransductiveHead):
    """Deal the queries to the classes in equal parts by optimal transport, move the means, and repeat.

    It assumes that every class has the same number of queries.

    Parameters
    ----------
    power : float, default=0.5
        The power to which each value of an embedding is raised first.
    steps : int, default=10
        How often the means move.
    lr : float, default=0.2
        The share of the way, at most 1, that a mean moves towards that of its support rows and queries.
    scale : float, default=10.0
        The factor on the squared distances before the softmax.
    """

    def __init__(
        self, backbone: nn.Module, info: Info, power: float = 0.5, steps: int = 10, lr: float = 0.2, scale: float = 10.0
    ) -> None:
        super().__init__(backbone, info, scale)
        check_positive("power", power)
        check_count("steps", steps, minimum=0)
        check_positive("lr", lr)
        if lr > 1:
            raise InputError(f"lr must be at most 1, not {lr!r}.")
        self.power = power
        self.steps = steps
        self.lr = lr

    def features(self, rows: Tensor) -> Tensor:
        """Return the power transform of the rows, at unit length.

        The paper's features are never negative. A transformer's can be, and keep their sign.
        """
        return functional.normalize(rows.abs().pow_(self.power).copysign_(rows), dim=-1)

    def infer(self, query: Tensor, support: Tensor, members: Tensor) -> Tensor:
        support = functional.normalize(support - support_mean(support, members.any(-1)), dim=-1)
        query = functional.normalize(query - query.mean(1, keepdim=True), dim=-1)
        return self.transport(query, support, members)

    def transport(self, query: Tensor, support: Tensor, members: Tensor) -> Tensor:
        """Return the queries' log-probabilities, from features that have been centred and normalised."""
        rows = torch.cat([support, query], 1)
        means = weighted_means(support, members)
        log_probs, offsets = sinkhorn(self.log_probs(query, means, "sqeuclidean"), 0)
        for _ in range(self.steps):
            weights = torch.cat([members, log_probs.exp()], 1)
            means = means.lerp(weighted_means(rows, weights), self.lr)
            log_probs, offsets = sinkhorn(self.log_probs(query, means, "sqeuclidean"), offsets)
        return log_probs

    def _scale_of_cosines(self) -> float:
        return 2 * self.scale  # between unit vectors, a squared distance is 2 − 2 cos


def sinkhorn(log_probs: Tensor, offsets: Tensor | float) -> tuple[Tensor, Tensor]:
    """Add to each class's logits what makes the classes equal, and return the log-probabilities and those offsets.

    The search starts from `offsets`. An episode stops changing once it has converged, so that its result does not
    depend on the others.
    """
    log_probs = (log_probs + offsets).log_softmax(-1)
    kernel = log_probs.mT.contiguous().double().exp()  # [E, classes, Q]; float32 could lose a far class
    queries_per_class = kernel.shape[2] / kernel.shape[1]
    factors = torch.ones_like(kernel[..., :1])

    active = torch.arange(len(kernel), device=kernel.device)  # the episodes that have not converged
    active_kernel = kernel
    active_factors = factors
    for _ in range(MAX_ROUNDS // CHECK_EVERY):
        for _ in range(CHECK_EVERY):
            previous = active_factors
            query_totals = (active_kernel * previous).sum(1, keepdim=True)
            class_totals = (active_kernel / query_totals).sum(2, keepdim=True)
            active_factors = queries_per_class / class_totals
        factors[active] = active_factors
        is_changing = (active_factors / previous - 1).abs().amax((1, 2)) > TOLERANCE
        active = active[is_changing]
        active_kernel = active_kernel[is_changing]
        active_factors = active_factors[is_changing]
        if len(active) == 0:
            break

    corrections = factors.log().mT.float()
    return (log_probs + corrections).log_softmax(-1), offsets + corrections

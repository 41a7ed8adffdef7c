"""PT-MAP (Hu, Gripon and Pateux, 2021): the queries go to the classes in equal parts, and the means follow."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from fsl_fast._utils.errors import InputError, check_count, check_positive
from fsl_fast.methods.base import Info
from fsl_fast.methods.feature_head import TransductiveHead
from fsl_fast.methods.parts.head import support_mean, weighted_means

MAX_ROUNDS, CHECK_EVERY = 1000, 10
TOLERANCE = 2e-5  # of a class's part of the queries, relative


class PTMAP(TransductiveHead):
    def __init__(
        self, backbone: nn.Module, info: Info, power: float = 0.5, steps: int = 10, lr: float = 0.2, scale: float = 10.0
    ) -> None:
        super().__init__(backbone, info, scale)
        check_positive("power", power)
        check_count("steps", steps, minimum=0)
        check_positive("lr", lr)
        if lr > 1:
            raise InputError(f"lr must be at most 1, not {lr!r}.")
        self.power, self.steps, self.lr = power, steps, lr

    def features(self, rows: Tensor) -> Tensor:
        """The paper's features are never negative. A transformer's are, and keep their sign."""
        return functional.normalize(rows.abs().pow_(self.power).copysign_(rows), dim=-1)

    def infer(self, query: Tensor, support: Tensor, members: Tensor) -> Tensor:
        support = functional.normalize(support - support_mean(support, members.any(-1)), dim=-1)
        return self.transport(functional.normalize(query - query.mean(1, keepdim=True), dim=-1), support, members)

    def transport(self, query: Tensor, support: Tensor, members: Tensor) -> Tensor:
        rows, means = torch.cat([support, query], 1), weighted_means(support, members)
        log_probs, offsets = sinkhorn(self.log_probs(query, means, "sqeuclidean"), 0)
        for _ in range(self.steps):
            means = means.lerp(weighted_means(rows, torch.cat([members, log_probs.exp()], 1)), self.lr)
            log_probs, offsets = sinkhorn(self.log_probs(query, means, "sqeuclidean"), offsets)
        return log_probs

    def _scale_of_cosines(self) -> float:
        return 2 * self.scale


def sinkhorn(log_probs: Tensor, offsets: Tensor | float) -> tuple[Tensor, Tensor]:
    """Adds to each class's logits what makes the classes equal, starting from `offsets`, and gives those too.

    An episode stops changing once it has converged, so that its result does not depend on the others.
    """
    log_probs = (log_probs + offsets).log_softmax(-1)
    kernel = log_probs.mT.contiguous().double().exp()  # [E, classes, Q]; float32 could lose a far class
    part, factors = kernel.shape[2] / kernel.shape[1], torch.ones_like(kernel[..., :1])
    active, own, own_factors = torch.arange(len(kernel), device=kernel.device), kernel, factors
    for _ in range(MAX_ROUNDS // CHECK_EVERY):
        for _ in range(CHECK_EVERY):
            previous = own_factors
            own_factors = part / (own / (own * previous).sum(1, keepdim=True)).sum(2, keepdim=True)
        factors[active] = own_factors
        is_open = (own_factors / previous - 1).abs().amax((1, 2)) > TOLERANCE
        active, own, own_factors = active[is_open], own[is_open], own_factors[is_open]
        if not len(active):
            break
    found = factors.log().mT.float()
    return (log_probs + found).log_softmax(-1), offsets + found

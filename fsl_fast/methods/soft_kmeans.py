"""Soft k-means (Ren et al., 2018): the queries join the class means, each by its probability."""

import torch
from torch import Tensor, nn

from fsl_fast._utils.errors import check_count
from fsl_fast.methods.base import Info
from fsl_fast.methods.feature_head import TransductiveHead
from fsl_fast.methods.parts.head import weighted_means


class SoftKMeans(TransductiveHead):
    def __init__(self, backbone: nn.Module, info: Info, steps: int = 10, scale: float = 10.0) -> None:
        super().__init__(backbone, info, scale)
        check_count("steps", steps, minimum=0)
        self.steps = steps

    def infer(self, query: Tensor, support: Tensor, members: Tensor) -> Tensor:
        rows, means = torch.cat([support, query], 1), weighted_means(support, members)
        for _ in range(self.steps):
            means = weighted_means(rows, torch.cat([members, self.log_probs(query, means, "sqeuclidean").exp()], 1))
        return self.log_probs(query, means, "sqeuclidean")

    def _scale_of_cosines(self) -> float:
        return 2 * self.scale

"""Soft k-means (Ren et al., 2018): the queries join the class means, each by its probability."""

import torch
from torch import Tensor, nn

from fsl_fast._utils.errors import check_count
from fsl_fast.methods.base import Info
from fsl_fast.methods.feature_head import TransductiveHead
from fsl_fast.methods.parts.head import weighted_means


class SoftKMeans(TransductiveHead):
    """Add each query to the class means by its probabilities, repeat, and classify by the nearest mean.

    Parameters
    ----------
    steps : int, default=10
        How often the means are taken again.
    scale : float, default=10.0
        The factor on the squared distances before the softmax.
    """

    def __init__(self, backbone: nn.Module, info: Info, steps: int = 10, scale: float = 10.0) -> None:
        super().__init__(backbone, info, scale)
        check_count("steps", steps, minimum=0)
        self.steps = steps

    def infer(self, query: Tensor, support: Tensor, members: Tensor) -> Tensor:
        rows = torch.cat([support, query], 1)
        means = weighted_means(support, members)
        for _ in range(self.steps):
            probabilities = self.log_probs(query, means, "sqeuclidean").exp()
            means = weighted_means(rows, torch.cat([members, probabilities], 1))
        return self.log_probs(query, means, "sqeuclidean")

    def _scale_of_cosines(self) -> float:
        return 2 * self.scale  # between unit vectors, a squared distance is 2 − 2 cos

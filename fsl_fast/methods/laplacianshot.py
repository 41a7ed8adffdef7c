"""LaplacianShot (Ziko et al., 2020): a query leans towards the classes of the queries nearest to it."""

import torch
from torch import Tensor, nn

from fsl_fast._utils.errors import check_count, check_rate
from fsl_fast.methods.base import Info
from fsl_fast.methods.bdcspn import BDCSPN
from fsl_kernels import ops


class LaplacianShot(BDCSPN):
    """Classify by the distance to BD-CSPN's prototypes, and then let each query's neighbours vote on its class.

    Parameters
    ----------
    k : int, default=2
        The number of other queries that vote on a query.
    weight : float, default=0.7
        The weight of their votes against the distances.
    steps : int, default=20
        The number of rounds of voting.
    scale : float, default=1.0
        The factor on the squared distances before the softmax.
    """

    metric = "sqeuclidean"

    def __init__(
        self, backbone: nn.Module, info: Info, k: int = 2, weight: float = 0.7, steps: int = 20, scale: float = 1.0
    ) -> None:
        super().__init__(backbone, info, scale)
        check_count("k", k)
        check_rate("weight", weight)
        check_count("steps", steps, minimum=0)
        self.k = k
        self.weight = weight
        self.steps = steps

    def infer(self, query: Tensor, support: Tensor, members: Tensor) -> Tensor:
        prototypes = self.rectified(query, support, members)
        # The classes come before the queries here, since a softmax over a short last axis would not be vectorised.
        unary = self.log_probs(query, prototypes, "sqeuclidean").mT.contiguous()  # [E, classes, Q]
        neighbours = self._neighbours(query).mT  # [E, k, Q]
        indices = neighbours.flatten(1)[:, None].expand(-1, unary.shape[1], -1)
        log_probs = unary
        for _ in range(self.steps):
            votes = log_probs.exp().gather(2, indices).unflatten(2, neighbours.shape[1:]).sum(2)
            log_probs = unary.add(votes, alpha=self.weight).log_softmax(1)
        return log_probs.mT.contiguous()

    def _neighbours(self, query: Tensor) -> Tensor:
        """Return the `[E, Q, k]` indices of the other queries that are nearest to each."""
        count = min(self.k + 1, query.shape[1])
        _, nearest = ops.nearest(query, query, count, metric="dot", backend=self.backend)
        # A query that has copies need not be the first among its own neighbours.
        is_itself = nearest == torch.arange(query.shape[1], device=query.device)[:, None]
        itself_last = is_itself.byte().argsort(dim=2, stable=True)
        return nearest.gather(2, itself_last)[..., :-1]

    def _scale_of_cosines(self) -> float:
        return 2 * self.scale  # between unit vectors, a squared distance is 2 − 2 cos

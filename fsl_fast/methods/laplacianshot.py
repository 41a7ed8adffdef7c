"""LaplacianShot (Ziko et al., 2020): a query leans towards the classes of the queries nearest to it."""

import torch
from torch import Tensor, nn

from fsl_fast._utils.errors import check_count, check_rate
from fsl_fast.methods.base import Info
from fsl_fast.methods.bdcspn import BDCSPN
from fsl_kernels import ops


class LaplacianShot(BDCSPN):
    metric = "sqeuclidean"

    def __init__(
        self, backbone: nn.Module, info: Info, k: int = 2, weight: float = 0.7, steps: int = 20, scale: float = 1.0
    ) -> None:
        super().__init__(backbone, info, scale)
        check_count("k", k)
        check_rate("weight", weight)
        check_count("steps", steps, minimum=0)
        self.k, self.weight, self.steps = k, weight, steps

    def infer(self, query: Tensor, support: Tensor, members: Tensor) -> Tensor:
        unary = self.log_probs(query, self.rectified(query, support, members), "sqeuclidean")
        log_probs = unary = unary.mT.contiguous()  # a softmax over a short last axis would not be vectorised
        neighbours = self._neighbours(query).mT
        indices = neighbours.flatten(1)[:, None].expand(-1, unary.shape[1], -1)
        for _ in range(self.steps):
            votes = log_probs.exp().gather(2, indices).unflatten(2, neighbours.shape[1:]).sum(2)
            log_probs = unary.add(votes, alpha=self.weight).log_softmax(1)
        return log_probs.mT.contiguous()

    def _neighbours(self, query: Tensor) -> Tensor:
        """`[E, Q, k]`, without the query itself. That need not come first, if it has copies."""
        count = min(self.k + 1, query.shape[1])
        nearest = ops.nearest(query, query, count, metric="dot", backend=self.backend)[1]
        is_own = nearest == torch.arange(query.shape[1], device=query.device)[:, None]
        return nearest.gather(2, is_own.byte().argsort(dim=2, stable=True))[..., :-1]

    def _scale_of_cosines(self) -> float:
        return 2 * self.scale

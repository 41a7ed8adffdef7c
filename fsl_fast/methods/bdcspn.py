"""BD-CSPN (Liu, Song and Qin, 2020): prototypes that are rectified by the queries."""

from torch import Tensor
from torch.nn import functional

from fsl_fast.methods.feature_head import TransductiveHead
from fsl_fast.methods.parts.head import one_hot, support_mean, weighted_means
from fsl_kernels import ops


class BDCSPN(TransductiveHead):
    metric = "cosine"

    def infer(self, query: Tensor, support: Tensor, members: Tensor) -> Tensor:
        return self.log_probs(query, self.rectified(query, support, members))

    def rectified(self, query: Tensor, support: Tensor, members: Tensor) -> Tensor:
        """The queries are shifted onto the support set's mean, and each joins its nearest class. A row then weighs
        by the exponential of its cosine to that class's prototype."""
        prototypes = functional.normalize(weighted_means(support, members), dim=-1)
        shifted = query + (support_mean(support, members.any(-1)) - query.mean(1, keepdim=True))
        cosines, nearest = ops.nearest(shifted, prototypes, 1, backend=self.backend)
        own = members * (support @ prototypes.mT).exp()
        joined = one_hot(nearest[..., 0], members.shape[-1]) * cosines.exp()
        return (own.mT @ support + joined.mT @ shifted) / (own.sum(1) + joined.sum(1))[..., None]

"""BD-CSPN (Liu, Song and Qin, 2020): prototypes that are rectified by the queries."""

from torch import Tensor
from torch.nn import functional

from fsl_fast.methods.feature_head import TransductiveHead
from fsl_fast.methods.parts.head import one_hot, support_mean, weighted_means
from fsl_kernels import ops


class BDCSPN(TransductiveHead):
    """Add each query to its nearest class, and classify by the cosine to the prototypes that result.

    Parameters
    ----------
    scale : float, default=10.0
        The factor on the cosines before the softmax.
    """

    metric = "cosine"

    def infer(self, query: Tensor, support: Tensor, members: Tensor) -> Tensor:
        return self.log_probs(query, self.rectified(query, support, members))

    def rectified(self, query: Tensor, support: Tensor, members: Tensor) -> Tensor:
        """Return the `[E, classes, D]` prototypes of the support rows and the queries together.

        The queries are shifted onto the support set's mean, and each joins its nearest class. A row then weighs by the
        exponential of its cosine to that class's prototype.
        """
        prototypes = functional.normalize(weighted_means(support, members), dim=-1)
        shift = support_mean(support, members.any(-1)) - query.mean(1, keepdim=True)
        shifted = query + shift
        cosines, nearest = ops.nearest(shifted, prototypes, 1, backend=self.backend)
        support_weights = members * (support @ prototypes.mT).exp()
        query_weights = one_hot(nearest[..., 0], members.shape[-1]) * cosines.exp()
        sums = support_weights.mT @ support + query_weights.mT @ shifted
        total_weights = support_weights.sum(1) + query_weights.sum(1)
        return sums / total_weights[..., None]

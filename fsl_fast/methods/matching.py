"""Matching Networks (Vinyals et al., 2016): attention over every support row, summed by label."""

from typing import Any

from torch import Tensor, nn

from fsl_fast.methods.base import Blocks, Info
from fsl_fast.methods.metric import MetricMethod
from fsl_fast.methods.parts.fused import Attention
from fsl_fast.methods.parts.head import Classifier
from fsl_fast.methods.parts.scale import Scale
from fsl_kernels import in_blocks, ops


class Matching(MetricMethod):
    """Take a softmax over a query's scores against all support rows, and sum it by label.

    The scores are multiplied by a scale that training learns.

    Parameters
    ----------
    metric : {"cosine", "sqeuclidean", "dot"}, default="cosine"
        How a query is compared with a support row.
    **context
        The options `fce`, `fce_joint`, `fce_steps` and `separate_encoders`, which `MetricMethod` describes.
    """

    def __init__(self, backbone: nn.Module, info: Info, metric: str = "cosine", **context: Any) -> None:
        super().__init__(backbone, info, Scale(metric, learned=True), **context)
        self.metric = metric
        self.options["metric"] = metric

    def classifier(self, support: Tensor, labels: Tensor, num_classes: int) -> Classifier:
        return Attention(support, labels, num_classes, self.scale, self.backend)

    def condition_on_blocks(self, blocks: Blocks, num_classes: int) -> Classifier | None:
        if self.context is not None:
            return None

        def answer(query: Tensor) -> Tensor:
            return self.score_blocks(query[0], blocks, num_classes)[None]

        return answer

    def score_blocks(self, query: Tensor, blocks: Blocks, num_classes: int) -> Tensor:
        """Return the log-probabilities of `[Q, D]` queries, in one pass over the support set's blocks."""
        return in_blocks.matching_log_probs(
            query, blocks, num_classes, metric=self.metric, scale=float(self.scale()), backend=self.backend
        )

    def fused_loss(self, query: Tensor, support: Tensor, labels: Tensor, targets: Tensor, num_classes: int) -> Tensor:
        return ops.matching_loss(
            query, support, labels, targets, metric=self.metric, scale=self.scale(), backend=self.backend
        )

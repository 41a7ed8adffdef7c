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
    def __init__(self, backbone: nn.Module, info: Info, metric: str = "cosine", **context: Any) -> None:
        super().__init__(backbone, info, Scale(metric, learned=True), **context)
        self.metric = self.options["metric"] = metric

    def classifier(self, support: Tensor, labels: Tensor, num_classes: int) -> Classifier:
        return Attention(support, labels, num_classes, self.scale, self.backend)

    def condition_on_blocks(self, blocks: Blocks, num_classes: int) -> Classifier | None:
        return None if self.context else lambda query: self.score_blocks(query[0], blocks, num_classes)[None]

    def score_blocks(self, query: Tensor, blocks: Blocks, num_classes: int) -> Tensor:
        return in_blocks.matching_log_probs(
            query, blocks, num_classes, metric=self.metric, scale=float(self.scale()), backend=self.backend
        )

    def fused_loss(self, query: Tensor, support: Tensor, labels: Tensor, targets: Tensor, num_classes: int) -> Tensor:
        return ops.matching_loss(
            query, support, labels, targets, metric=self.metric, scale=self.scale(), backend=self.backend
        )

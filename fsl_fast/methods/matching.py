"""Matching Networks (Vinyals et al., 2016): attention over every support row, summed by label."""

from typing import Any

from torch import Tensor, nn

from fsl_fast.methods.base import Classifier, Info
from fsl_fast.methods.metric import MetricMethod
from fsl_fast.methods.reuse import attention
from fsl_fast.methods.scale import Scale
from fsl_kernels import ops


class Matching(MetricMethod):
    def __init__(self, backbone: nn.Module, info: Info, metric: str = "cosine", **context: Any) -> None:
        super().__init__(backbone, info, Scale(metric, learned=True), **context)
        self.metric = self.options["metric"] = metric

    def classifier(self, support: Tensor, labels: Tensor, num_classes: int) -> Classifier:
        return attention(support, labels, num_classes, self.metric, self.scale, self.backend)

    def fused_loss(self, query: Tensor, support: Tensor, labels: Tensor, targets: Tensor, num_classes: int) -> Tensor:
        return ops.matching_loss(
            query, support, labels, targets, metric=self.metric, scale=self.scale(), backend=self.backend
        )

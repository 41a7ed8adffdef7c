"""k nearest neighbours: a Matching Network whose attention has dropped all rows but the k best."""

from typing import Any

from torch import Tensor, nn

from fsl_fast._utils.errors import check_count
from fsl_fast.methods.base import Blocks, Info
from fsl_fast.methods.matching import Matching
from fsl_fast.methods.parts.head import Classifier, Head, sum_by_label
from fsl_kernels import in_blocks, ops


class KNN(Matching):
    """It trains as a Matching Network, since a target outside the k best would have no gradient."""

    def __init__(self, backbone: nn.Module, info: Info, metric: str = "cosine", k: int = 3, **context: Any) -> None:
        super().__init__(backbone, info, metric, **context)
        check_count("k", k)
        self.k = self.options["k"] = k
        self.takes_padding = False

    def classifier(self, support: Tensor, labels: Tensor, num_classes: int) -> Classifier:
        return Head(self._vote, rows=support, labels=labels, num_classes=num_classes)

    def _vote(self, query: Tensor, rows: Tensor, labels: Tensor, num_classes: int) -> Tensor:
        scores, indices = ops.nearest(query, rows, min(self.k, rows.shape[1]), metric=self.metric, backend=self.backend)
        return sum_by_label(self.scale() * scores, labels[indices], num_classes)

    condition_on_blocks = Matching.condition_on_blocks

    def score_blocks(self, query: Tensor, blocks: Blocks, num_classes: int) -> Tensor:
        k = min(self.k, len(blocks.labels))
        scores, indices = in_blocks.nearest(query, blocks, k, metric=self.metric, backend=self.backend)
        return sum_by_label(self.scale() * scores, blocks.labels[indices.cpu()].to(query.device), num_classes)

"""k nearest neighbours: a Matching Network whose attention has dropped all rows but the k best."""

from typing import Any

from torch import Tensor, nn

from fsl_fast._utils.errors import check_count
from fsl_fast.heads.base import Classifier, sum_by_label
from fsl_fast.heads.fused import FusedHead
from fsl_fast.heads.scale import Scale
from fsl_fast.methods.base import Blocks, Info
from fsl_fast.methods.matching import Matching
from fsl_kernels import in_blocks, ops


class KNN(Matching):
    """It trains as a Matching Network, since a target outside the k best would have no gradient."""

    def __init__(self, backbone: nn.Module, info: Info, metric: str = "cosine", k: int = 3, **context: Any) -> None:
        super().__init__(backbone, info, metric, **context)
        check_count("k", k)
        self.k = self.options["k"] = k

    def classifier(self, support: Tensor, labels: Tensor, num_classes: int) -> Classifier:
        return NearestNeighbours(support, labels, num_classes, self.scale, self.backend, self.k)

    def score_blocks(self, query: Tensor, blocks: Blocks, num_classes: int) -> Tensor:
        k = min(self.k, len(blocks.labels))
        scores, indices = in_blocks.nearest(query, blocks, k, metric=self.metric, backend=self.backend)
        return sum_by_label(self.scale() * scores, blocks.labels[indices.cpu()].to(query.device), num_classes)


class NearestNeighbours(FusedHead):
    def __init__(self, rows: Tensor, labels: Tensor, num_classes: int, scale: Scale, backend: str, k: int) -> None:
        super().__init__(rows, labels, num_classes, scale, backend)
        self.k = k

    def forward(self, query: Tensor) -> Tensor:
        scores, indices = ops.nearest(query, self.rows, min(self.k, self.rows.shape[1]), **self.settings)
        return sum_by_label(self.scale() * scores, self.labels[indices], self.num_classes)

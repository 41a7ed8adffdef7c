"""k nearest neighbours: a Matching Network whose attention has dropped all rows but the k best."""

from typing import Any

from torch import Tensor, nn

from fsl_fast._utils.errors import check_count
from fsl_fast.methods.base import Blocks, Info
from fsl_fast.methods.matching import Matching
from fsl_fast.methods.parts.head import Classifier, Head, sum_by_label
from fsl_kernels import in_blocks, ops


class KNN(Matching):
    """Let the `k` nearest support rows vote, each by the softmax of its score.

    It trains as a Matching Network, since a target outside the `k` best would have no gradient.

    Parameters
    ----------
    metric : {"cosine", "sqeuclidean", "dot"}, default="cosine"
        How a query is compared with a support row.
    k : int, default=3
        The number of rows that vote.
    **context
        The options `fce`, `fce_joint`, `fce_steps` and `separate_encoders`, which `MetricMethod` describes.
    """

    def __init__(self, backbone: nn.Module, info: Info, metric: str = "cosine", k: int = 3, **context: Any) -> None:
        super().__init__(backbone, info, metric, **context)
        check_count("k", k)
        self.k = k
        self.options["k"] = k
        self.takes_padding = False

    def classifier(self, support: Tensor, labels: Tensor, num_classes: int) -> Classifier:
        return Head(self._vote, rows=support, labels=labels, num_classes=num_classes)

    def _vote(self, query: Tensor, rows: Tensor, labels: Tensor, num_classes: int) -> Tensor:
        k = min(self.k, rows.shape[1])
        scores, indices = ops.nearest(query, rows, k, metric=self.metric, backend=self.backend)
        return sum_by_label(self.scale() * scores, labels[indices], num_classes)

    # An inherited `condition_on_blocks` is not used for a class that defines its own `classifier`.
    condition_on_blocks = Matching.condition_on_blocks

    def score_blocks(self, query: Tensor, blocks: Blocks, num_classes: int) -> Tensor:
        k = min(self.k, len(blocks.labels))
        scores, indices = in_blocks.nearest(query, blocks, k, metric=self.metric, backend=self.backend)
        nearest_labels = blocks.labels[indices.cpu()].to(query.device)
        return sum_by_label(self.scale() * scores, nearest_labels, num_classes)

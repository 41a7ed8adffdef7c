"""k nearest neighbours: a Matching Network whose attention has dropped all rows but the k best."""

from typing import Any

from torch import Tensor, nn

from fsl_fast._utils.errors import check_count
from fsl_fast.methods.base import Classifier, Info, sum_by_label
from fsl_fast.methods.matching import Matching
from fsl_kernels import ops


class KNN(Matching):
    """It trains as a Matching Network, since a target outside the k best would have no gradient."""

    def __init__(self, backbone: nn.Module, info: Info, metric: str = "cosine", k: int = 3, **context: Any) -> None:
        super().__init__(backbone, info, metric, **context)
        check_count("k", k)
        self.k = self.options["k"] = k

    def classifier(self, support: Tensor, labels: Tensor, num_classes: int) -> Classifier:
        def classify(query: Tensor) -> Tensor:
            k = min(self.k, support.shape[1])
            scores, rows = ops.nearest(query, support, k, metric=self.metric, backend=self.backend)
            return sum_by_label(self.scale() * scores, labels[rows], num_classes)

        return classify

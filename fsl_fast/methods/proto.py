"""Prototypical Networks (Snell, Swersky and Zemel, 2017): a softmax over the distance to each class's mean."""

from torch import Tensor, nn

from fsl_fast.data.episodes import Episodes
from fsl_fast.methods.base import Classifier, Info, Method
from fsl_fast.methods.scale import Scale
from fsl_kernels import ops


class Proto(Method):
    def __init__(self, backbone: nn.Module, info: Info, metric: str = "sqeuclidean") -> None:
        super().__init__(backbone, info, metric=metric)
        self.metric = metric
        self.scale = Scale(metric, learned=metric == "cosine")

    def condition(self, support: Tensor, labels: Tensor, num_classes: int) -> Classifier:
        return lambda query: ops.proto_log_probs(
            query, support, labels, num_classes, metric=self.metric, scale=self.scale(), backend=self.backend
        )

    def loss(self, episodes: Episodes) -> Tensor:
        support, query = self.embed_episodes(episodes)
        labels, targets = episodes.labels, episodes.targets
        return ops.proto_loss(
            query, support, labels, targets, episodes.way, metric=self.metric, scale=self.scale(), backend=self.backend
        )

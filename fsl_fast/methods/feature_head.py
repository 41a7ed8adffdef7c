"""What the methods for any encoder share. They have no weights, and work on features of unit length."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from fsl_fast._utils.errors import check_positive
from fsl_fast._utils.tensors import in_float32
from fsl_fast.datasets.episodes import Episodes
from fsl_fast.methods.base import Info, Method
from fsl_fast.methods.parts.head import Head, one_hot
from fsl_kernels import ops

TRAINING_SCALE = 10.0  # of the cosines in the training loss


class FeatureHead(Method):
    """The base of the methods that need no training, and so suit any encoder.

    Training such a method trains its encoder, as that of a Prototypical Network with cosines.

    Parameters
    ----------
    scale : float, default=10.0
        The factor on the scores before the softmax.
    """

    is_fused = True
    takes_padding = True

    def __init__(self, backbone: nn.Module, info: Info, scale: float = 10.0) -> None:
        super().__init__(backbone, info)
        check_positive("scale", scale)
        self.scale = float(scale)

    def loss(self, episodes: Episodes) -> Tensor:
        support, query = self.embed_episodes(episodes)
        return ops.proto_loss(
            query,
            support,
            episodes.labels,
            episodes.targets,
            episodes.way,
            metric="cosine",
            scale=TRAINING_SCALE,
            backend=self.backend,
        )

    def means(self, rows: Tensor, labels: Tensor, num_classes: int) -> Tensor:
        """Return the mean of each class's rows."""
        return ops.prototypes(rows, labels, num_classes, backend=self.backend)

    def log_probs(self, rows: Tensor, prototypes: Tensor, metric: str = "cosine") -> Tensor:
        """Return the log-softmax of each row's scores against `[E, classes, D]` prototypes."""
        classes = torch.arange(prototypes.shape[1], device=rows.device)
        return ops.proto_log_probs(
            rows, prototypes, classes, len(classes), metric=metric, scale=self.scale, backend=self.backend
        )


class TransductiveHead(FeatureHead):
    """The base of the methods that also learn from the queries.

    A subclass defines `infer`, which sees all the queries of an episode together.
    """

    transductive = True

    def condition(self, support: Tensor, labels: Tensor, num_classes: int) -> Head:
        return Head(self._answer, support=support, labels=labels, num_classes=num_classes)

    def infer(self, query: Tensor, support: Tensor, members: Tensor) -> Tensor:
        """Return the queries' log-probabilities.

        `members` is `[E, S, classes]`: the support set's labels as one-hot rows, and zeros for padding.
        """
        raise NotImplementedError

    def features(self, rows: Tensor) -> Tensor:
        """Return the embeddings as `infer` takes them."""
        return functional.normalize(rows, dim=-1)

    def _answer(self, query: Tensor, support: Tensor, labels: Tensor, num_classes: int) -> Tensor:
        with in_float32(query):
            members = one_hot(labels, num_classes).expand(len(support), -1, -1)
            return self.infer(self.features(query), self.features(support), members)

"""FEAT (Ye et al., 2020): self-attention adapts the prototypes to each other."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from fsl_fast._utils.errors import check_rate
from fsl_fast._utils.tensors import in_float32
from fsl_fast.datasets.episodes import Episodes, episode_labels
from fsl_fast.methods.base import Info, Method
from fsl_fast.methods.parts.fused import NearestMean
from fsl_fast.methods.parts.head import Classifier
from fsl_fast.methods.parts.scale import Scale
from fsl_kernels import ops


class FEAT(Method):
    """Pass the class means through a layer of self-attention, and classify by the nearest of them.

    The layer has weights, so this method must be trained.

    Parameters
    ----------
    contrastive_weight : float, default=0.1
        The weight of the loss's second term, which keeps each image near to the adapted centre of its class.
    """

    is_fused = True
    takes_padding = True
    recipe: ClassVar[Mapping[str, Any]] = {"way": 40, "query": 3, "episodes": 3500}

    def __init__(self, backbone: nn.Module, info: Info, contrastive_weight: float = 0.1) -> None:
        super().__init__(backbone, info)
        check_rate("contrastive_weight", contrastive_weight)
        self.contrastive_weight = contrastive_weight
        self.scale = Scale("sqeuclidean", learned=True)
        self.project = nn.Linear(info.width, 3 * info.width, bias=False)
        self.output = nn.Linear(info.width, info.width)
        self.norm = nn.LayerNorm(info.width)

    def adapt(self, rows: Tensor) -> Tensor:
        """Return each `[..., N, D]` set of rows after self-attention among them."""
        with in_float32(rows):
            queries, keys, values = self.project(rows).chunk(3, -1)
            attention = (queries @ keys.mT / rows.shape[-1] ** 0.5).softmax(-1)
            return self.norm(rows + self.output(attention @ values))

    def condition(self, support: Tensor, labels: Tensor, num_classes: int) -> Classifier:
        prototypes = self.adapt(ops.prototypes(support, labels, num_classes, backend=self.backend))
        classes = torch.arange(num_classes, device=support.device)
        return NearestMean(prototypes, classes, num_classes, self.scale, self.backend)

    def loss(self, episodes: Episodes) -> Tensor:
        """Return the queries' loss against the adapted prototypes, plus the contrastive term.

        That term adapts each class's images as a set, and asks that they stay nearest to its centre.
        """
        support, query = self.embed_episodes(episodes)
        way = episodes.way
        classes = torch.arange(way, device=query.device)
        scale = self.scale()
        prototypes = self.adapt(ops.prototypes(support, episodes.labels, way, backend=self.backend))
        loss = ops.proto_loss(query, prototypes, classes, episodes.targets, way, scale=scale, backend=self.backend)

        by_class = torch.cat([support.unflatten(1, (way, -1)), query.unflatten(1, (way, -1))], 2)
        rows = by_class.flatten(1, 2)
        labels = episode_labels(way, by_class.shape[2], query.device)
        centres = self.adapt(by_class).mean(2)
        contrastive = ops.proto_loss(rows, centres, classes, labels, way, scale=scale, backend=self.backend)
        return loss + self.contrastive_weight * contrastive

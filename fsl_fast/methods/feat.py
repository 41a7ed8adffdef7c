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
    is_fused = takes_padding = True
    recipe: ClassVar[Mapping[str, Any]] = {"way": 40, "query": 3, "episodes": 3500}

    def __init__(self, backbone: nn.Module, info: Info, contrastive_weight: float = 0.1) -> None:
        super().__init__(backbone, info)
        check_rate("contrastive_weight", contrastive_weight)
        self.contrastive_weight, self.scale = contrastive_weight, Scale("sqeuclidean", learned=True)
        self.project = nn.Linear(info.width, 3 * info.width, bias=False)
        self.output, self.norm = nn.Linear(info.width, info.width), nn.LayerNorm(info.width)

    def adapt(self, rows: Tensor) -> Tensor:
        with in_float32(rows):
            asked, keys, values = self.project(rows).chunk(3, -1)
            return self.norm(rows + self.output((asked @ keys.mT / rows.shape[-1] ** 0.5).softmax(-1) @ values))

    def condition(self, support: Tensor, labels: Tensor, num_classes: int) -> Classifier:
        prototypes = self.adapt(ops.prototypes(support, labels, num_classes, backend=self.backend))
        return NearestMean(
            prototypes, torch.arange(num_classes, device=support.device), num_classes, self.scale, self.backend
        )

    def loss(self, episodes: Episodes) -> Tensor:
        """The second term adapts each class's images as a set, and asks that they stay nearest to its centre."""
        (support, query), way = self.embed_episodes(episodes), episodes.way
        classes = torch.arange(way, device=query.device)
        settings: dict[str, Any] = {"scale": self.scale(), "backend": self.backend}
        prototypes = self.adapt(ops.prototypes(support, episodes.labels, way, backend=self.backend))
        loss = ops.proto_loss(query, prototypes, classes, episodes.targets, way, **settings)
        members = torch.cat([support.unflatten(1, (way, -1)), query.unflatten(1, (way, -1))], 2)
        labels = episode_labels(way, members.shape[2], query.device)
        contrastive = ops.proto_loss(
            members.flatten(1, 2), self.adapt(members).mean(2), classes, labels, way, **settings
        )
        return loss + self.contrastive_weight * contrastive

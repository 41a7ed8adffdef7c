"""Relation Networks (Sung et al., 2018): a small network scores how well a query goes with each class's mean."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from fsl_fast.methods.base import Info, Method
from fsl_fast.methods.parts.head import Head
from fsl_kernels import ops

CHANNELS, HIDDEN = 64, 64


class Relation(Method):
    """It compares feature maps where the backbone has a `map_shape`, and otherwise takes a vector for a 1 × 1 map."""

    copies_support = takes_padding = True
    recipe: ClassVar[Mapping[str, Any]] = {"way": 10, "query": 4, "episodes": 4000, "backbone": "conv4-maps"}

    def __init__(self, backbone: nn.Module, info: Info) -> None:
        super().__init__(backbone, info)
        self.shape = channels, height, width = getattr(backbone, "map_shape", (info.width, 1, 1))
        size = 3 if height * width > 1 else 1
        self.pairs = nn.Conv2d(2 * channels, CHANNELS, size, padding="same", bias=False)
        layers: list[nn.Module] = []
        for is_last in (False, True):
            pool = min(height, width, 2)
            height, width = height // pool, width // pool
            layers += [nn.BatchNorm2d(CHANNELS), nn.MaxPool2d(pool), nn.ReLU()]
            layers += [nn.Flatten() if is_last else nn.Conv2d(CHANNELS, CHANNELS, size, padding="same", bias=False)]
        self.compare = nn.Sequential(
            *layers, nn.Linear(CHANNELS * height * width, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, 1)
        )
        self.compare.to(memory_format=torch.channels_last)

    def condition(self, support: Tensor, labels: Tensor, num_classes: int) -> Head:
        means = ops.prototypes(support, labels, num_classes, backend=self.backend)
        return Head(self._answer, classes=self._half_of_pair(means, 0))

    def _answer(self, query: Tensor, classes: Tensor) -> Tensor:
        pairs = self._half_of_pair(query, 1)[:, :, None] + classes[:, None]
        return self.compare(pairs.flatten(0, 2).permute(0, 3, 1, 2)).float().view(pairs.shape[:3]).log_softmax(-1)

    def _half_of_pair(self, rows: Tensor, half: int) -> Tensor:
        """`[E, N, H, W, CHANNELS]`. The first layer is linear, so each image passes it once, and not once a pair."""
        maps = rows.flatten(0, 1).unflatten(1, self.shape).contiguous(memory_format=torch.channels_last)
        maps = functional.conv2d(maps, self.pairs.weight.chunk(2, 1)[half], padding="same")
        return maps.permute(0, 2, 3, 1).unflatten(0, rows.shape[:2])

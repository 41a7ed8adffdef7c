"""Relation Networks (Sung et al., 2018): a small network scores how well a query goes with each class's mean."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from fsl_fast.methods.base import Info, Method
from fsl_fast.methods.parts.head import Head
from fsl_kernels import ops

CHANNELS = 64  # of the relation module's convolutions
HIDDEN = 64  # the units of its hidden linear layer


class Relation(Method):
    """Score each pair of a query and a class mean by a small convolutional network, which must be trained.

    It compares feature maps where the backbone has a `map_shape`, and otherwise takes a vector for a 1 × 1 map. This
    method has no options.
    """

    copies_support = True
    takes_padding = True
    recipe: ClassVar[Mapping[str, Any]] = {"way": 10, "query": 4, "episodes": 4000, "backbone": "conv4-maps"}

    def __init__(self, backbone: nn.Module, info: Info) -> None:
        super().__init__(backbone, info)
        self.shape = getattr(backbone, "map_shape", (info.width, 1, 1))
        channels, height, width = self.shape
        kernel_size = 3 if height * width > 1 else 1
        first_pool = min(height, width, 2)
        height, width = height // first_pool, width // first_pool
        second_pool = min(height, width, 2)
        height, width = height // second_pool, width // second_pool
        self.pairs = nn.Conv2d(2 * channels, CHANNELS, kernel_size, padding="same", bias=False)
        self.compare = nn.Sequential(
            nn.BatchNorm2d(CHANNELS),
            nn.MaxPool2d(first_pool),
            nn.ReLU(),
            nn.Conv2d(CHANNELS, CHANNELS, kernel_size, padding="same", bias=False),
            nn.BatchNorm2d(CHANNELS),
            nn.MaxPool2d(second_pool),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(CHANNELS * height * width, HIDDEN),
            nn.ReLU(),
            nn.Linear(HIDDEN, 1),
        )
        self.compare.to(memory_format=torch.channels_last)

    def condition(self, support: Tensor, labels: Tensor, num_classes: int) -> Head:
        means = ops.prototypes(support, labels, num_classes, backend=self.backend)
        return Head(self._answer, classes=self._half_of_pair(means, 0))

    def _answer(self, query: Tensor, classes: Tensor) -> Tensor:
        pairs = self._half_of_pair(query, 1)[:, :, None] + classes[:, None]
        maps = pairs.flatten(0, 2).permute(0, 3, 1, 2)
        scores = self.compare(maps).float().view(pairs.shape[:3])
        return scores.log_softmax(-1)

    def _half_of_pair(self, rows: Tensor, half: int) -> Tensor:
        """Return the `[E, N, H, W, CHANNELS]` part of the first layer's output that the classes (0) or queries (1) add.

        That layer is linear, so each image passes it once, and not once a pair.
        """
        maps = rows.flatten(0, 1).unflatten(1, self.shape).contiguous(memory_format=torch.channels_last)
        maps = functional.conv2d(maps, self.pairs.weight.chunk(2, 1)[half], padding="same")
        return maps.permute(0, 2, 3, 1).unflatten(0, rows.shape[:2])

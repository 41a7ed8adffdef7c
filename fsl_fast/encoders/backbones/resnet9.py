"""A small residual network for `--recipe best`: 128 values, and little more work than Conv-4."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from fsl_fast._utils.errors import InputError

WIDTH = 128  # the last stage's channels, and the values of an embedding
LENGTH = 3.0  # of an embedding; it sets the softmax's temperature for a head that has no scale


class ResNet9(nn.Module):
    """A strided convolution, two residual stages and a linear layer."""

    def __init__(self, image_shape: Sequence[int]) -> None:
        super().__init__()
        if len(image_shape) != 3:
            raise InputError(f"resnet9 needs [channels, height, width] images, not shape {tuple(image_shape)}.")
        channels, height, width = image_shape
        # The stride spares the largest maps, on which Conv-4 spends most of its time.
        stem = nn.Sequential(
            nn.Conv2d(channels, 32, 5, stride=2, padding=2, bias=False),
            nn.BatchNorm2d(32),
            nn.ReLU(inplace=True),
        )
        self.blocks = nn.Sequential(stem, _Stage(32, 64), _Stage(64, WIDTH))
        cells = math.ceil(height / 8) * math.ceil(width / 8)  # the maps are halved three times
        self.output = nn.Sequential(nn.Linear(cells * WIDTH, WIDTH, bias=False), nn.BatchNorm1d(WIDTH))
        self.to(memory_format=torch.channels_last)

    def forward(self, images: Tensor) -> Tensor:
        maps = self.blocks(images.contiguous(memory_format=torch.channels_last))
        return LENGTH * functional.normalize(self.output(maps.flatten(1)).float())


class _Stage(nn.Module):
    """A stage that halves the maps, and adds two more convolutions of them to the result."""

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.reduce = _convolution(channels, width, nn.MaxPool2d(2, ceil_mode=True))
        self.residual = nn.Sequential(_convolution(width, width), _convolution(width, width))

    def forward(self, maps: Tensor) -> Tensor:
        maps = self.reduce(maps)
        return maps + self.residual(maps)


def _convolution(channels: int, width: int, *pool: nn.Module) -> nn.Sequential:
    convolution = nn.Conv2d(channels, width, 3, padding=1, bias=False)
    return nn.Sequential(convolution, *pool, nn.BatchNorm2d(width), nn.ReLU(inplace=True))

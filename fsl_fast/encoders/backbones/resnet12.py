"""ResNet-12 as few-shot papers use it: four blocks of three convolutions, and 640 values for an image of any size."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from fsl_fast._utils.errors import InputError

WIDTHS = (64, 160, 320, 640)  # the channels of each block
SLOPE = 0.1  # of the leaky ReLUs


class ResNet12(nn.Module):
    """Four residual blocks, and the mean of the last one's maps."""

    def __init__(self, image_shape: Sequence[int]) -> None:
        super().__init__()
        if len(image_shape) != 3:
            raise InputError(f"resnet12 needs [channels, height, width] images, not shape {tuple(image_shape)}.")
        blocks = [_Block(channels, width) for channels, width in pairwise((image_shape[0], *WIDTHS))]
        self.blocks = nn.Sequential(*blocks)
        self.to(memory_format=torch.channels_last)

    def forward(self, images: Tensor) -> Tensor:
        return self.blocks(images.contiguous(memory_format=torch.channels_last)).mean((2, 3))


class _Block(nn.Module):
    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(_convolution(inputs, width, 3) for inputs in (channels, width, width))
        self.shortcut = _convolution(channels, width, 1)

    def forward(self, images: Tensor) -> Tensor:
        first, second, third = self.layers
        maps = functional.leaky_relu(first(images), SLOPE)
        maps = functional.leaky_relu(second(maps), SLOPE)
        maps = third(maps) + self.shortcut(images)
        if min(maps.shape[2:]) > 1:
            maps = functional.max_pool2d(maps, 2)
        return functional.leaky_relu(maps, SLOPE)


def _convolution(channels: int, width: int, size: int) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(channels, width, size, padding=size // 2, bias=False), nn.BatchNorm2d(width))

"""ResNet-12 as few-shot papers use it: four blocks of three convolutions, and 640 values for an image of any size."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from fsl_fast._utils.errors import InputError

WIDTHS = (64, 160, 320, 640)
SLOPE = 0.1


class ResNet12(nn.Module):
    def __init__(self, image_shape: Sequence[int]) -> None:
        super().__init__()
        if len(image_shape) != 3:
            raise InputError(f"resnet12 needs [channels, height, width] images, not shape {tuple(image_shape)}.")
        self.blocks = nn.Sequential(*(_Block(*widths) for widths in pairwise((image_shape[0], *WIDTHS))))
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
        maps = functional.leaky_relu(second(functional.leaky_relu(first(images), SLOPE)), SLOPE)
        maps = third(maps) + self.shortcut(images)
        return functional.leaky_relu(functional.max_pool2d(maps, 2) if min(maps.shape[2:]) > 1 else maps, SLOPE)


def _convolution(channels: int, width: int, size: int) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(channels, width, size, padding=size // 2, bias=False), nn.BatchNorm2d(width))

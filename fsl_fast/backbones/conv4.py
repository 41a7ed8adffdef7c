"""Conv-4 (Vinyals et al., 2016): 64 values for a 28 × 28 image, and 1,600 for an 84 × 84 one."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fsl_fast.backbones.folded_norm import convolve_and_normalise
from fsl_fast.errors import InputError

WIDTH = 64


class Conv4(nn.Module):
    def __init__(self, image_shape: Sequence[int]) -> None:
        super().__init__()
        if len(image_shape) != 3:
            raise InputError(f"conv4 needs [channels, height, width] images, not shape {tuple(image_shape)}.")
        channels, side = image_shape[0], min(image_shape[1:])
        # An image under 16 pixels runs out of rows to pool before the last block.
        blocks = [_block(WIDTH if depth else channels, pool=side >> depth >= 2) for depth in range(4)]
        self.blocks = nn.Sequential(*blocks)
        self.to(memory_format=torch.channels_last)

    def forward(self, images: Tensor) -> Tensor:
        maps = images.contiguous(memory_format=torch.channels_last)
        blocks: list[Any] = list(self.blocks)
        first, *others = blocks
        if _gains_from_folding(maps, first.norm):
            maps = first.activation(first.pool(convolve_and_normalise(maps, first.convolution, first.norm)))
        else:
            maps = first(maps)
        for block in others:
            maps = block(maps)
        return maps.flatten(1)


def _gains_from_folding(images: Tensor, norm: nn.Module) -> bool:
    """Measured on CPUs only. A norm that the user has frozen or replaced runs as itself."""
    is_ordinary = type(norm) is nn.BatchNorm2d and norm.training and norm.momentum is not None
    return is_ordinary and images.is_cpu and images.ndim == 4 and images.shape[1] == 1 and images.numel() > 1


def _block(channels: int, *, pool: bool) -> nn.Sequential:
    # The same function for less work: batch norm cancels a bias, and ReLU after pooling sees a quarter of the values.
    layers: OrderedDict[str, nn.Module] = OrderedDict(
        convolution=nn.Conv2d(channels, WIDTH, 3, padding=1, bias=False),
        norm=nn.BatchNorm2d(WIDTH),
        pool=nn.MaxPool2d(2) if pool else nn.Identity(),
        activation=nn.ReLU(inplace=True),
    )
    return nn.Sequential(layers)

"""Conv-4 (Vinyals et al., 2016): 64 values for a 28 × 28 image, and 1,600 for an 84 × 84 one."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn

from fsl_fast._utils.errors import InputError
from fsl_fast.encoders.backbones.folded_norm import convolve_and_normalise, gains_from_folding

WIDTH = 64  # the channels of each block
DEPTH = 4  # the number of blocks


class Conv4(nn.Module):
    """Four blocks of a 3 × 3 convolution, batch norm, max pooling and ReLU."""

    pools = 4  # the number of blocks that pool

    def __init__(self, image_shape: Sequence[int]) -> None:
        super().__init__()
        if len(image_shape) != 3:
            raise InputError(f"conv4 needs [channels, height, width] images, not shape {tuple(image_shape)}.")
        channels, height, width = image_shape
        # An image under 16 pixels runs out of rows to pool before the last block.
        pools = min(self.pools, min(height, width).bit_length() - 1)
        blocks = []
        for index in range(DEPTH):
            blocks.append(_block(channels, pool=index < pools))
            channels = WIDTH
        self.map_shape = (WIDTH, height >> pools, width >> pools)
        self.blocks = nn.Sequential(*blocks)
        self.to(memory_format=torch.channels_last)

    def forward(self, images: Tensor) -> Tensor:
        return self.blocks(images.contiguous(memory_format=torch.channels_last)).flatten(1)


class Conv4Maps(Conv4):
    """Conv-4 as Relation Networks use it: only the first two blocks pool, which leaves 7 × 7 of a 28 × 28 image."""

    pools = 2


class _Block(nn.Sequential):
    """A sequence of layers that runs its convolution and batch norm as one, where that is faster."""

    def forward(self, maps: Tensor) -> Tensor:
        if len(self) < 2 or not gains_from_folding(maps, self[0], self[1]):
            return super().forward(maps)
        convolution, norm, *later_layers = self
        maps = convolve_and_normalise(maps, cast(nn.Conv2d, convolution), cast(nn.BatchNorm2d, norm))
        for layer in later_layers:
            maps = layer(maps)
        return maps


def _block(channels: int, *, pool: bool) -> nn.Sequential:
    # The same function for less work: batch norm cancels a bias, and ReLU after pooling sees a quarter of the values.
    layers: OrderedDict[str, nn.Module] = OrderedDict(
        convolution=nn.Conv2d(channels, WIDTH, 3, padding=1, bias=False),
        norm=nn.BatchNorm2d(WIDTH),
        pool=nn.MaxPool2d(2) if pool else nn.Identity(),
        activation=nn.ReLU(inplace=True),
    )
    return _Block(layers)

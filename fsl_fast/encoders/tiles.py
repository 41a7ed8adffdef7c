"""A whole photo as one grid of patches. A large or a long one passes the backbone in overlapping tiles."""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor, nn
from torch.nn import functional

from fsl_fast._utils.randomness import random_uniform, stream_key
from fsl_fast._utils.tensors import evaluating, in_float32
from fsl_fast._utils.transfers import to_device
from fsl_fast.encoders.backbones import pooling
from fsl_fast.encoders.backbones.dinov2 import Dinov2
from fsl_fast.encoders.feature_maps import feature_maps, resized

MAX_WIDTH = 384  # of a patch; a random projection keeps the distances of wider ones
MAX_TILES = 24  # along a side, beyond which a photo is squashed
TILES_PER_CALL = 4  # on a GPU, for each photo of the batch


class TiledNetwork(nn.Module):
    """Sees photos with a shorter side of about `side` pixels. `tile_shape` is what the backbone usually takes."""

    def __init__(self, backbone: nn.Module, tile_shape: tuple[int, ...], side: int, device: torch.device) -> None:
        super().__init__()
        self.backbone, self.tile = backbone, tile_shape[-1]
        if isinstance(backbone, Dinov2):  # which takes any size, and does well at twice its own
            patch = backbone.config["model"]["patch_size"]
            self.cells = max(round(min(side, 2 * backbone.decoding.size) / patch), 2)
            self.tile, width = self.cells * patch, backbone.config["model"]["hidden_size"]
        else:
            with evaluating(backbone):
                _, width, self.cells, _ = feature_maps(backbone, torch.zeros(2, *tile_shape, device=device))[1][
                    -1
                ].shape
        self.width, self.overlap = min(width, MAX_WIDTH), self.cells // 4
        self.side = self._length(self._count(side))

    def shape_for(self, height: int, width: int) -> tuple[int, int]:
        """To which a photo is resized. Whole tiles fit, which stretches it by up to a third."""
        longer = self._length(self._count(self.side * max(height, width) / min(height, width)))
        return (longer, self.side) if height > width else (self.side, longer)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The pooled features `[N, features · D]` that `lda` takes, and the patches `[N, height, width, D]`."""
        down, across = self._count(images.shape[2]), self._count(images.shape[3])
        images = resized(images, (self._length(down), self._length(across)))
        starts = [[self._length(number) - self.tile for number in range(1, count + 1)] for count in (down, across)]
        tiles = torch.cat([images[..., y : y + self.tile, x : x + self.tile] for y in starts[0] for x in starts[1]])
        batches: Sequence[Tensor] = [tiles]
        if not torch.compiler.is_compiling():
            batches = tiles.split(TILES_PER_CALL if tiles.is_cpu else TILES_PER_CALL * len(images))
        embeddings, maps = zip(*(feature_maps(self.backbone, batch) for batch in batches), strict=True)
        with in_float32(images):
            embedding = torch.cat(embeddings).unflatten(0, (down * across, -1)).mean(0)
            layers = [self._joined(torch.cat(own), down, across) for own in zip(*maps, strict=True)]
            tokens = [torch.cat([projected(embedding, self.width)[:, None], x.flatten(1, 2)], 1) for x in layers]
            patches = torch.stack([functional.normalize(x, dim=-1) for x in layers]).sum(0)
            return pooling.pool(tokens, *patches.shape[1:3]), patches

    def _joined(self, maps: Tensor, down: int, across: int) -> Tensor:
        """Where two tiles overlap, each gives the half that is nearer to its middle."""
        tiles, half = maps.permute(0, 2, 3, 1).unflatten(0, (down, across, -1)), self.overlap // 2

        def own(number: int, count: int) -> slice:
            return slice(half * (number > 0), self.cells - (self.overlap - half) * (number < count - 1))

        rows = [[tiles[y, x, :, own(y, down), own(x, across)] for x in range(across)] for y in range(down)]
        return projected(torch.cat([torch.cat(row, 2) for row in rows], 1), self.width)

    def _count(self, length: float) -> int:
        count = round((length / self.tile * self.cells - self.overlap) / (self.cells - self.overlap))
        return min(max(count, 1), MAX_TILES)

    def _length(self, count: int) -> int:
        return round((count * (self.cells - self.overlap) + self.overlap) * self.tile / self.cells)


def projected(rows: Tensor, width: int) -> Tensor:
    """At random, and the same on every machine."""
    return rows if rows.shape[-1] == width else rows @ to_device(_projection(rows.shape[-1], width), rows.device)


@cache
def _projection(inputs: int, outputs: int) -> Tensor:
    signs = random_uniform(stream_key("projection", inputs), torch.tensor(0), inputs * outputs).sign()
    return signs.view(inputs, outputs) / outputs**0.5

"""A whole photo as one grid of patches. A large or a long one passes the backbone in overlapping tiles."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from statistics import median

import torch
from torch import Tensor, nn
from torch.nn import functional

from fsl_fast._utils.randomness import random_uniform, stream_key
from fsl_fast._utils.tensors import evaluating, in_float32
from fsl_fast._utils.transfers import to_device
from fsl_fast.encoders.backbones import pooling
from fsl_fast.encoders.backbones.dinov2 import Dinov2
from fsl_fast.encoders.feature_maps import feature_maps, resized
from fsl_fast.io.image_files import ImageFile, sample_sizes, spread_sample
from fsl_fast.io.marks.things import things_in
from fsl_fast.store.features import PATCH_PIXELS

MAX_WIDTH = 384  # of a patch; a random projection keeps the distances of wider ones
MAX_TILES = 24  # along a side, beyond which a photo is squashed
TILES_PER_CALL = 4  # on a GPU, for each photo of the batch

# The shorter sides from which a photo is seen larger than the encoder's own size, in units of that size.
DOUBLE_FROM = 1.75
DOUBLE_FROM_IF_FINE = 0.7
LARGE_FROM = 7
LARGE = 3.5
MAX_FOR_MARKS = 6.5  # where small things are marked
MARKS_SAMPLED = 5  # photos


class TiledNetwork(nn.Module):
    """A backbone that takes photos with a shorter side of about `side` pixels, in tiles of its usual `tile_shape`."""

    def __init__(self, backbone: nn.Module, tile_shape: tuple[int, ...], side: int, device: torch.device) -> None:
        super().__init__()
        self.backbone = backbone
        if isinstance(backbone, Dinov2):  # it takes any size, and does well at twice its own
            patch_size = backbone.config["model"]["patch_size"]
            self.cells = max(round(min(side, 2 * backbone.decoding.size) / patch_size), 2)  # along a tile's side
            self.tile = self.cells * patch_size
            channels = backbone.config["model"]["hidden_size"]
        else:
            with evaluating(backbone):
                _, maps = feature_maps(backbone, torch.zeros(2, *tile_shape, device=device))
            _, channels, self.cells, _ = maps[-1].shape
            self.tile = tile_shape[-1]
        self.width = min(channels, MAX_WIDTH)
        self.overlap = self.cells // 4
        self.side = self.length(self._tile_count(side))

    def shape_for(self, height: int, width: int) -> tuple[int, int]:
        """Return the size to which a photo is resized. Whole tiles fit, which stretches it by up to a third."""
        longer = self.length(self._tile_count(self.side * max(height, width) / min(height, width)))
        return (longer, self.side) if height > width else (self.side, longer)

    def cut(self, images: Tensor) -> Tensor:
        """Return the tiles of `[N, C, height, width]` images, as `[down, across, N, C, tile, tile]`."""
        down, across = self._tile_count(images.shape[2]), self._tile_count(images.shape[3])
        images = resized(images, (self.length(down), self.length(across)))
        tops, lefts = self.starts(down), self.starts(across)
        tiles = torch.cat([images[..., y : y + self.tile, x : x + self.tile] for y in tops for x in lefts])
        return tiles.unflatten(0, (down, across, -1))

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the pooled features `[N, features · D]` that `lda` takes, and the patches `[N, height, width, D]`.

        The images may have been `cut` already, as they are in an exported graph.
        """
        tiles = self.cut(images) if images.ndim == 4 else images
        down, across, count = tiles.shape[:3]
        tiles = tiles.flatten(0, 2)
        batches: Sequence[Tensor] = [tiles]
        if not torch.compiler.is_compiling():
            batches = tiles.split(TILES_PER_CALL if tiles.is_cpu else TILES_PER_CALL * count)
        embeddings, maps = zip(*(feature_maps(self.backbone, batch) for batch in batches), strict=True)
        with in_float32(images):
            embedding = torch.cat(embeddings).unflatten(0, (down * across, count)).mean(0)
            by_layer = [torch.cat(layer).unflatten(0, (down, across, count)) for layer in zip(*maps, strict=True)]
            layers = [projected(self._joined(layer), self.width) for layer in by_layer]
            class_token = projected(embedding, self.width)[:, None]
            tokens = [torch.cat([class_token, layer.flatten(1, 2)], 1) for layer in layers]
            patches = torch.stack([functional.normalize(layer, dim=-1) for layer in layers]).sum(0)
            return pooling.pool(tokens, *patches.shape[1:3]), patches

    def pixels(self, images: Tensor) -> Tensor:
        """Return the images in colour from 0 to 255, with `PATCH_PIXELS` along each patch that `forward` gives."""
        tiles = self.cut(images) if images.ndim == 4 else images
        of_cells = functional.pixel_unshuffle(resized(tiles.flatten(0, 2), self.cells * PATCH_PIXELS), PATCH_PIXELS)
        joined = self._joined(of_cells.unflatten(0, tiles.shape[:3])).permute(0, 3, 1, 2)
        return (255 * functional.pixel_shuffle(joined, PATCH_PIXELS)).round().expand(-1, 3, -1, -1)

    def _joined(self, maps: Tensor) -> Tensor:
        """Join the tiles' `[down, across, N, C, cells, cells]` feature maps into `[N, height, width, C]`."""
        down, across = maps.shape[:2]
        side_by_side = maps.permute(2, 0, 4, 1, 5, 3).flatten(3, 4).flatten(1, 2)
        rows = side_by_side.index_select(1, self._used_cells(down, maps.device))
        return rows.index_select(2, self._used_cells(across, maps.device))

    def _used_cells(self, count: int, device: torch.device) -> Tensor:
        """Return which cells of this many tiles in a row are used. Where two overlap, each gives its nearer half."""
        step = self.cells - self.overlap
        places = torch.arange(count * step + self.overlap, device=device)
        tile_numbers = (places - self.overlap // 2).clamp(min=0) // step
        is_past_the_end = tile_numbers >= count
        return places + (tile_numbers - is_past_the_end.long()) * self.overlap

    def _tile_count(self, length: float) -> int:
        """Return how many tiles come nearest to covering this many pixels."""
        count = round((length / self.tile * self.cells - self.overlap) / (self.cells - self.overlap))
        return min(max(count, 1), MAX_TILES)

    def length(self, count: int) -> int:
        """Return how many pixels this many tiles cover."""
        return round((count * (self.cells - self.overlap) + self.overlap) * self.tile / self.cells)

    def starts(self, count: int) -> list[int]:
        """Return the pixel at which each of this many tiles starts."""
        return [self.length(number) - self.tile for number in range(1, count + 1)]


def suited_side(encoder_size: int, files: Sequence[ImageFile], *, fine: bool = False) -> int:
    """Return the shorter side at which to see photos like these. With `fine`, small ones are enlarged too."""
    sizes = sample_sizes(files)
    ratio = median(min(size) for size in sizes) / encoder_size if sizes else 1
    side = encoder_size
    if ratio >= LARGE_FROM:
        side = round(LARGE * encoder_size)
    elif ratio >= (DOUBLE_FROM_IF_FINE if fine else DOUBLE_FROM):
        side = 2 * encoder_size
    largest_for_marks = min(ratio, MAX_FOR_MARKS) * encoder_size  # no larger than the photos are
    return max(side, round(min(_side_for_marks(files), largest_for_marks)))


def _side_for_marks(files: Sequence[ImageFile]) -> float:
    """Return the shorter side at which the usual marked thing of each class is as large as a patch."""
    areas = defaultdict(list)  # in units of the square on the shorter side
    for source in spread_sample([file.marks for file in files if file.marks], MARKS_SAMPLED):
        marks = source.read()
        for thing in things_in(marks, source.legend.background):
            areas[thing.number].append(thing.area / min(marks.numbers.shape) ** 2)
    # Weighted by area, the slivers that a hand leaves in a mask do not count.
    usual = [sum(area * area for area in own) / sum(own) for own in areas.values() if sum(own)]
    return PATCH_PIXELS / min(usual) ** 0.5 if usual else 0


def projected(rows: Tensor, width: int) -> Tensor:
    """Project rows to that width by a random matrix, which is the same on every machine."""
    if rows.shape[-1] == width:
        return rows
    return rows @ to_device(_projection(rows.shape[-1], width), rows.device)


@cache
def _projection(inputs: int, outputs: int) -> Tensor:
    signs = random_uniform(stream_key("projection", inputs), torch.tensor(0), inputs * outputs).sign()
    return signs.view(inputs, outputs) / outputs**0.5

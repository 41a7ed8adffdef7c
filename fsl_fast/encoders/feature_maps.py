"""The feature maps of any backbone. Libraries name them in too many ways, so they are told by their shapes."""

import math
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from fsl_fast._utils.errors import InputError
from fsl_fast.encoders.backbones import backbone_name
from fsl_fast.encoders.backbones.dinov2 import Dinov2
from fsl_fast.encoders.backbones.plain import Pixels
from fsl_fast.encoders.backbones.pooling import DEPTHS

MIN_CELLS = 12  # along a side; the last stages of a convolutional network are too coarse
MAX_PREFIX = 8  # class and register tokens


def feature_maps(backbone: nn.Module, images: Tensor) -> tuple[Tensor, list[Tensor]]:
    """Return the embeddings of square images, and `[N, C, side, side]` maps from an early, inner and late layer."""
    if isinstance(backbone, Dinov2):
        layers = backbone.tokens(images)
        return layers[-1][:, 0].float(), [grid for grid in map(_as_map, layers) if grid is not None]
    if isinstance(backbone, Pixels):
        cell = max(images.shape[2] // MIN_CELLS, 1)
        cells = functional.pixel_unshuffle(resized(images, images.shape[2] // cell * cell), cell)
        cells = functional.pad(cells, (0, 0, 0, 0, 0, 1), value=cell)  # or scaling to unit length would lose brightness
        return cells.mean((2, 3)), [cells] * len(DEPTHS)
    embeddings, maps = _outputs(backbone, _blocks(backbone), images)
    if not maps:
        embeddings, maps = _outputs(backbone, backbone.modules(), images)
    if not maps:
        raise InputError(f"{backbone_name(backbone)} has no patches. Use a ViT or a convolutional encoder.")
    return embeddings, _chosen_maps(maps)


def _chosen_maps(maps: list[Tensor]) -> list[Tensor]:
    """Choose three maps of the coarsest stage that is fine enough. If there is a finer stage, it gives the first."""
    sides = sorted({grid.shape[2] for grid in maps})
    side = next((side for side in sides if side >= MIN_CELLS), sides[-1])
    stage = [grid for grid in maps if grid.shape[2] == side]
    chosen = [stage[max(round(depth * len(stage)), 1) - 1] for depth in DEPTHS]
    finer = [grid for grid in maps if grid.shape[2] > side]
    if finer:
        chosen[0] = resized(finer[-1], side)
    return chosen


def resized(maps: Tensor, size: int | tuple[int, int]) -> Tensor:
    if isinstance(size, int):
        size = size, size
    if tuple(maps.shape[2:]) == size:
        return maps
    return functional.interpolate(maps, size, mode="bilinear")


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the members of a network's outermost lists of layers."""
    if isinstance(module, nn.Sequential | nn.ModuleList):
        yield from module.children()
    else:
        for child in module.children():
            yield from _blocks(child)


def _outputs(backbone: nn.Module, parts: Iterable[nn.Module], images: Tensor) -> tuple[Tensor, list[Tensor]]:
    """Run the backbone, and return its embeddings and those outputs of these parts that are feature maps."""
    maps = []
    thread = threading.get_ident()  # another may be running the same backbone

    def keep(_: nn.Module, __: Any, output: Any) -> None:
        if isinstance(output, tuple | list) and output:
            output = output[0]
        if threading.get_ident() == thread and isinstance(output, Tensor):
            grid = _as_map(output)
            if grid is not None:
                maps.append(grid)

    with ExitStack() as hooks:
        for part in parts:
            hooks.enter_context(part.register_forward_hook(keep))
        embeddings = backbone(images).flatten(1).float()
    return embeddings, [grid for grid in maps if grid.shape[0] == images.shape[0]]


def _as_map(output: Tensor) -> Tensor | None:
    """Return tokens or a map as `[N, C, side, side]`, or None if the output is neither."""
    if output.ndim == 3:
        side = math.isqrt(output.shape[1])
        if not side or output.shape[1] - side**2 > MAX_PREFIX:
            return None
        return output[:, -(side**2) :].mT.unflatten(2, (side, side)).float()
    if output.ndim != 4:
        return None
    if output.shape[1] == output.shape[2] != output.shape[3]:  # its channels are last
        output = output.permute(0, 3, 1, 2)
    return output.float() if output.shape[2] == output.shape[3] > 1 else None

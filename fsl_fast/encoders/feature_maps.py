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
    """The embeddings of square images, and `[N, C, side, side]` maps from an early, an inner and a late layer."""
    if isinstance(backbone, Dinov2):
        layers = backbone.tokens(images)
        return layers[-1][:, 0].float(), [x for x in map(_as_map, layers) if x is not None]
    if isinstance(backbone, Pixels):
        cell = max(images.shape[2] // MIN_CELLS, 1)
        cells = functional.pixel_unshuffle(resized(images, images.shape[2] // cell * cell), cell)
        cells = functional.pad(cells, (0, 0, 0, 0, 0, 1), value=cell)  # or scaling to unit length would lose brightness
        return cells.mean((2, 3)), [cells] * len(DEPTHS)
    embeddings, maps = _outputs(backbone, _blocks(backbone), images)
    embeddings, maps = (embeddings, maps) if maps else _outputs(backbone, backbone.modules(), images)
    if not maps:
        raise InputError(f"{backbone_name(backbone)} has no patches. Use a ViT or a convolutional encoder.")
    sides = sorted({x.shape[2] for x in maps})
    side = next((side for side in sides if side >= MIN_CELLS), sides[-1])
    own, finer = [x for x in maps if x.shape[2] == side], [x for x in maps if x.shape[2] > side]
    chosen = [own[max(round(depth * len(own)), 1) - 1] for depth in DEPTHS]
    return embeddings, [resized(finer[-1], side), *chosen[1:]] if finer else chosen


def resized(maps: Tensor, size: int | tuple[int, int]) -> Tensor:
    size = (size, size) if isinstance(size, int) else size
    return maps if tuple(maps.shape[2:]) == size else functional.interpolate(maps, size, mode="bilinear")


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The members of its outermost lists of layers."""
    if isinstance(module, nn.Sequential | nn.ModuleList):
        yield from module.children()
    else:
        for child in module.children():
            yield from _blocks(child)


def _outputs(backbone: nn.Module, parts: Iterable[nn.Module], images: Tensor) -> tuple[Tensor, list[Tensor]]:
    maps, thread = [], threading.get_ident()

    def keep(_: nn.Module, __: Any, output: Any) -> None:
        output = output[0] if isinstance(output, tuple | list) and output else output
        if threading.get_ident() == thread and isinstance(output, Tensor) and (found := _as_map(output)) is not None:
            maps.append(found)

    with ExitStack() as hooks:
        for part in parts:
            hooks.enter_context(part.register_forward_hook(keep))
        embeddings = backbone(images).flatten(1).float()
    return embeddings, [x for x in maps if x.shape[0] == images.shape[0]]


def _as_map(output: Tensor) -> Tensor | None:
    if output.ndim == 3:
        side = math.isqrt(output.shape[1])
        if not side or output.shape[1] - side**2 > MAX_PREFIX:
            return None
        return output[:, -(side**2) :].mT.unflatten(2, (side, side)).float()
    if output.ndim == 4 and output.shape[1] == output.shape[2] != output.shape[3]:
        output = output.permute(0, 3, 1, 2)
    return output.float() if output.ndim == 4 and output.shape[2] == output.shape[3] > 1 else None

"""Networks from images to embeddings."""

from collections.abc import Callable, Sequence

from torch import nn

from fsl_fast.backbones.conv4 import Conv4
from fsl_fast.errors import check_choice

BACKBONES: dict[str, Callable[[Sequence[int]], nn.Module]] = {"conv4": Conv4}


def build_backbone(backbone: str | nn.Module, image_shape: Sequence[int]) -> nn.Module:
    if isinstance(backbone, nn.Module):
        return backbone
    check_choice("backbone", backbone, BACKBONES)
    return BACKBONES[backbone](image_shape)


def backbone_name(backbone: nn.Module) -> str:
    """Its name in the table, or `custom:` and its class's name."""
    kind = type(backbone)
    return next((name for name, known in BACKBONES.items() if known is kind), f"custom:{kind.__name__}")

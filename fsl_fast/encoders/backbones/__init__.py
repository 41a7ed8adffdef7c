"""Networks from images to embeddings."""

import warnings
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

from torch import nn

from fsl_fast._utils.errors import InputError, check_choice
from fsl_fast.encoders.backbones import dinov2
from fsl_fast.encoders.backbones.conv4 import Conv4, Conv4Maps
from fsl_fast.encoders.backbones.library import LibraryModel
from fsl_fast.encoders.backbones.plain import LinearMap, Pixels
from fsl_fast.encoders.backbones.resnet9 import ResNet9
from fsl_fast.encoders.backbones.resnet12 import ResNet12

BACKBONES: dict[str, Callable[[Sequence[int]], nn.Module]] = {
    "conv4": Conv4,
    "conv4-maps": Conv4Maps,
    "resnet9": ResNet9,
    "resnet12": ResNet12,
    "pixels": Pixels,
    "linear": LinearMap,
}
RANDOM = ("conv4", "conv4-maps", "resnet9", "resnet12")  # of no use until trained
LIBRARIES = ("torchvision", "timm", "hf")
FETCHING = (
    "http",
    "httpcore",
    "httpcore2",
    "httpx",
    "httpx2",
    "huggingface_hub",
    "requests",
    "safetensors",
    "urllib3",
)  # by their errors
DEFAULT_ENCODER = "hf:facebook/dinov2-small"


def build_backbone(backbone: str | nn.Module, image_shape: Sequence[int]) -> nn.Module:
    if isinstance(backbone, nn.Module):
        return backbone
    check_choice("backbone", backbone, [*BACKBONES, "torchvision:NAME", "timm:NAME", "hf:REPO"])
    return BACKBONES[backbone](image_shape)


def from_library(
    backbone: str | nn.Module, *, pretrained: bool = True, config: dict[str, Any] | None = None
) -> str | nn.Module:
    """A library's model in place of its name; anything else as it is. It says how to decode images, so comes first."""
    library, colon, name = backbone.partition(":") if isinstance(backbone, str) else ("", "", "")
    if not colon or library not in LIBRARIES:
        return backbone
    try:
        model = _load(library, name, pretrained, config)
    except Exception as error:
        if not isinstance(error, OSError) and type(error).__module__.partition(".")[0] not in FETCHING:
            raise
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"{backbone} cannot be fetched. Check its name and the network. {cause}") from error
    model.config.setdefault("pretrained", pretrained)
    return model


def _load(library: str, name: str, pretrained: bool, config: dict[str, Any] | None) -> LibraryModel:
    if library == "hf" and (own := dinov2.load(name, pretrained, config)):
        return own
    model = import_module(f"fsl_fast.encoders.backbones.from_{library}").load(name, pretrained, config)
    return (library == "hf" and dinov2.load(name, pretrained, config)) or model  # it may just have been downloaded


def warn_if_random(backbone: object) -> None:
    if backbone in RANDOM:
        warnings.warn(f"With no run, {backbone} has random weights.", stacklevel=4)


def backbone_name(backbone: nn.Module) -> str:
    """What `--backbone` calls it, or `custom:` and its class's name."""
    if isinstance(backbone, LibraryModel):
        return backbone.name
    kind = type(backbone)
    return next((name for name, known in BACKBONES.items() if known is kind), f"custom:{kind.__name__}")

"""Networks from images to embeddings."""

import warnings
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path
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
RANDOM = ("conv4", "conv4-maps", "resnet9", "resnet12")  # these are of no use until trained
LIBRARIES = ("torchvision", "timm", "hf")
# An error from one of these packages means that a download failed.
DOWNLOAD_PACKAGES = (
    "http",
    "httpcore",
    "httpcore2",
    "httpx",
    "httpx2",
    "huggingface_hub",
    "requests",
    "safetensors",
    "urllib3",
)
WEIGHTS_SUFFIXES = (".safetensors", ".pth", ".pt", ".bin", ".ckpt", ".pth.tar")
LOCAL_WEIGHTS = (
    "For weights on this machine, give the folder that holds them with their config.json, as hf:FOLDER or "
    "timm:FOLDER. Or build the network in Python, and pass it as backbone=."
)
DEFAULT_ENCODER = "hf:facebook/dinov2-small"


def build_backbone(backbone: str | nn.Module, image_shape: Sequence[int]) -> nn.Module:
    """Return a new network of this name for images of this shape. A module is returned as it is."""
    if isinstance(backbone, nn.Module):
        return backbone
    check_choice("backbone", backbone, [*BACKBONES, "torchvision:NAME", "timm:NAME", "hf:REPO"])
    return BACKBONES[backbone](image_shape)


def from_library(
    backbone: str | nn.Module, *, pretrained: bool = True, config: dict[str, Any] | None = None
) -> str | nn.Module:
    """Return a library's model in place of its name, and anything else as it is.

    Such a model says how to decode images, so it is loaded before the data. With `pretrained=False`, a stored `config`
    builds the same network again, for weights that the caller has.
    """
    if not isinstance(backbone, str):
        return backbone
    if config is None and backbone.lower().endswith(WEIGHTS_SUFFIXES):
        _refuse_weights_file(backbone)
    library, colon, name = backbone.partition(":")
    if not colon or library not in LIBRARIES:
        return backbone
    try:
        model = _load(library, name, pretrained, config)
    except (InputError, ImportError):
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        if config is None and Path(name.removeprefix("local-dir:")).exists():  # wrong files fail in any way
            raise InputError(f"{backbone} cannot be loaded: {cause.rstrip('.:')}. {LOCAL_WEIGHTS}") from error
        package = type(error).__module__.partition(".")[0]
        if not isinstance(error, OSError) and package not in DOWNLOAD_PACKAGES:
            raise
        raise InputError(f"{backbone} cannot be fetched. Check its name and the network. {cause}") from error
    model.config.setdefault("pretrained", pretrained)
    return model


def _refuse_weights_file(backbone: str) -> None:
    """Refuse weights that come alone. A guess at their network or its preprocessing could be wrong unnoticed."""
    if not Path(backbone.rpartition(":")[2]).is_dir():
        raise InputError(
            f"{backbone} names a file of weights, which does not say what network they are for, nor how that takes "
            f"images. {LOCAL_WEIGHTS}"
        )


def _load(library: str, name: str, pretrained: bool, config: dict[str, Any] | None) -> LibraryModel:
    if library != "hf":
        return _load_with(library, name, pretrained, config)
    our_model = dinov2.load(name, pretrained, config)
    if our_model is not None:
        return our_model
    their_model = _load_with(library, name, pretrained, config)
    # transformers may just have downloaded the files, and the first use must be run as the later ones are.
    our_model = dinov2.load(name, pretrained, config)
    return their_model if our_model is None else our_model


def _load_with(library: str, name: str, pretrained: bool, config: dict[str, Any] | None) -> LibraryModel:
    """Import only the library that is asked for, since each takes seconds, and return its model."""
    loader = import_module(f"fsl_fast.encoders.backbones.from_{library}")
    return loader.load(name, pretrained, config)


def warn_if_random(backbone: object) -> None:
    if backbone in RANDOM:
        warnings.warn(f"With no run, {backbone} has random weights.", stacklevel=4)


def backbone_name(backbone: nn.Module) -> str:
    """Return what `--backbone` calls this network, or else `custom:` and its class's name."""
    if isinstance(backbone, LibraryModel):
        return backbone.name
    for name, backbone_class in BACKBONES.items():
        if type(backbone) is backbone_class:
            return name
    return f"custom:{type(backbone).__name__}"

"""The data and the encoder of a training. Each has a say in the other, so they are chosen together."""

from pathlib import Path
from typing import NamedTuple

from torch import nn

from fsl_fast.backbones import from_library
from fsl_fast.backbones.library import LibraryModel
from fsl_fast.data.images import Data
from fsl_fast.data.metadata import with_metadata
from fsl_fast.data.sources import DataSource, load_data, stores_embeddings
from fsl_fast.errors import InputError
from fsl_fast.methods import MethodSource, method_class
from fsl_fast.methods.base import Method
from fsl_fast.methods.mann import MANN
from fsl_fast.methods.zeroshot import ZeroShot
from fsl_fast.protocol import load_like_run
from fsl_fast.training.runs import load_backbone, read_config

ZERO_SHOT_BACKBONE = "timm:resnet18.a1_in1k"
MANN_IMAGE_SIZE = 20


class Parts(NamedTuple):
    data: Data
    backbone: str | nn.Module | None
    is_pretrained: bool
    is_random: bool  # a network that fslfast has just made


def gather_parts(
    method: MethodSource,
    source: DataSource | None,
    backbone: str | nn.Module | None,
    image_size: int | None,
    *,
    pretrained: bool,
    init: str | Path | None,
    metadata: str | Path | None,
) -> Parts:
    kind = method_class(method)
    if issubclass(kind, ZeroShot) != (metadata is not None):
        raise InputError("zeroshot needs --metadata FILE, a vector for each class, and no other method takes it.")
    if init is not None:
        config = read_config(Path(init))
        backbone, data = load_backbone(Path(init), backbone), load_like_run(source, config, image_size)
    else:
        if backbone is None and not isinstance(method, Method):
            backbone = _default_backbone(kind, stores_embeddings(source))
            image_size = image_size or (MANN_IMAGE_SIZE if kind is MANN else None)
        backbone = from_library(backbone, pretrained=pretrained)
        data = load_data(source, image_size, backbone.decoding if isinstance(backbone, LibraryModel) else None)
    if metadata is not None:
        data = with_metadata(data, Path(metadata))
    from_a_library = isinstance(backbone, LibraryModel)
    is_random = init is None and (not pretrained if from_a_library else backbone in ("conv4", "resnet12"))
    return Parts(data, backbone, from_a_library and pretrained, is_random)


def _default_backbone(kind: type[Method], on_embeddings: bool) -> str:
    if kind is MANN or (kind is ZeroShot and on_embeddings):
        return "pixels"
    return "linear" if on_embeddings else ZERO_SHOT_BACKBONE if kind is ZeroShot else "conv4"

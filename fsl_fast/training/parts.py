"""The data and the encoder of a training. Each has a say in the other, so they are chosen together."""

from pathlib import Path
from typing import NamedTuple

from torch import nn

from fsl_fast._utils.errors import InputError
from fsl_fast.datasets.images import Data
from fsl_fast.datasets.metadata import with_metadata
from fsl_fast.datasets.sources import load_data, stores_embeddings
from fsl_fast.encoders.backbones import from_library
from fsl_fast.encoders.backbones.library import LibraryModel
from fsl_fast.methods import method_class
from fsl_fast.methods.base import Method
from fsl_fast.models.blueprint import Blueprint
from fsl_fast.models.loading import load_backbone
from fsl_fast.runs.data import load_like_run
from fsl_fast.training.recipes import ENCODER_DEFAULTS
from fsl_fast.training.request import Request


class Parts(NamedTuple):
    data: Data
    backbone: str | nn.Module | None
    is_pretrained: bool
    is_random: bool  # a network that fslfast has just made
    init_classes: list[str] | None
    image_size: int | None


def gather_parts(request: Request) -> Parts:
    method, source, backbone, image_size = request.method, request.data, request.backbone, request.image_size
    init, metadata, pretrained = request.init, request.metadata, request.pretrained is not False
    kind, init_classes = method_class(method), None
    if kind.zero_shot != (metadata is not None):
        raise InputError("zeroshot needs --metadata FILE, a vector for each class, and no other method takes it.")
    if run := request.checkpointed:  # so it needs neither its --init nor a download
        backbone, init_classes = Blueprint.of_run(run).build_backbone(Path(), None), run.init_classes
        data = load_like_run(source, run, image_size, skip_broken=request.skip_broken)
    elif init is not None:
        backbone, config = load_backbone(Path(init), backbone)
        data = load_like_run(source, config, image_size, skip_broken=request.skip_broken)
        init_classes = sorted(config.seen_classes())
    else:
        if backbone is None and not isinstance(method, Method):
            defaults = {**ENCODER_DEFAULTS, **kind.recipe}
            backbone = defaults["backbone_on_embeddings" if stores_embeddings(source) else "backbone"]
            image_size = defaults["image_size"] if image_size is None else image_size
        backbone = None if backbone is None else from_library(backbone, pretrained=pretrained)
        decoding = backbone.decoding if isinstance(backbone, LibraryModel) else None
        data = load_data(source, image_size, decoding, skip_broken=request.skip_broken)
    if metadata is not None:
        data = with_metadata(data, Path(metadata))
    from_a_library = isinstance(backbone, LibraryModel)
    is_random = not (init or run) and (not pretrained if from_a_library else backbone in ("conv4", "resnet12"))
    return Parts(data, backbone, from_a_library and pretrained, is_random, init_classes, image_size)

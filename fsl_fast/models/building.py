"""From names and a user's own parts to a model that is ready to train."""

from typing import Any

import torch
from torch import nn

from fsl_fast._utils.errors import InputError
from fsl_fast._utils.randomness import seeded_torch
from fsl_fast.datasets.images import ImageSet, as_float
from fsl_fast.encoders.backbones import build_backbone
from fsl_fast.encoders.backbones.library import LibraryModel
from fsl_fast.methods import MethodSource, build_method
from fsl_fast.methods.base import Info, Method, evaluating


def build_model(
    method: MethodSource,
    images: ImageSet,
    *,
    backbone: str | nn.Module | None = None,
    seed: int = 0,
    way: int = 0,
    **options: Any,
) -> Method:
    """A model for `images`, on their device. Its first weights are drawn on the CPU, so they are the same anywhere."""
    device = images.images.device
    if isinstance(method, Method):
        if backbone is not None or options:
            raise InputError("A Method instance has its backbone and options already. Pass its class instead.")
        return method.to(device)
    with seeded_torch(seed, torch.device("cpu")):
        network = build_backbone("conv4" if backbone is None else backbone, images.shape).to(device)
        metadata_width = 0 if images.metadata is None else images.metadata.shape[1]
        info = Info(_width(network, images), len(images.counts), way, metadata_width)
        return build_method(method, network, info, options).to(device)


def _width(network: nn.Module, images: ImageSet) -> int:
    try:
        with evaluating(network):
            return network(as_float(next(iter(images.images.split(2)))))[0].numel()
    except (RuntimeError, AssertionError, ValueError) as error:
        if not isinstance(network, LibraryModel) or isinstance(error, torch.OutOfMemoryError):
            raise
        cause = str(error).partition("\n")[0]
        raise InputError(
            f"{network.name} cannot take rows of shape {images.shape}: {cause} "
            f"Its own --image-size is {network.decoding.size}."
        ) from error

"""From names and a user's own parts to a model that is ready to train."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from fsl_fast._utils.errors import InputError
from fsl_fast._utils.randomness import seeded_torch
from fsl_fast._utils.tensors import evaluating
from fsl_fast.datasets.images import ImageSet, as_float
from fsl_fast.encoders.backbones import build_backbone
from fsl_fast.encoders.backbones.library import naming_a_bad_size
from fsl_fast.encoders.network import Network
from fsl_fast.methods import MethodSource, build_method
from fsl_fast.methods.base import Info, Method


def build_model(
    method: MethodSource,
    images: ImageSet,
    *,
    backbone: str | nn.Module | None = None,
    seed: int = 0,
    way: int = 0,
    options: Mapping[str, Any] | None = None,
) -> Method:
    """A model for `images`, on their device. Its first weights are drawn on the CPU, so they are the same anywhere."""
    device = images.images.device
    if isinstance(method, Method):
        if backbone is not None or options:
            raise InputError("A Method instance has its backbone and options already. Pass its class instead.")
        return method.to(device)
    with seeded_torch(seed, torch.device("cpu")):
        network, info = build_network("conv4" if backbone is None else backbone, images, way)
        return build_method(method, network.backbone, info, options or {}).to(device)


def build_network(backbone: str | nn.Module, images: ImageSet, way: int = 0) -> tuple[Network, Info]:
    network = Network(build_backbone(backbone, images.shape)).to(images.images.device)
    sample = as_float(next(iter(images.images.split(2))))
    with naming_a_bad_size(network.backbone, sample), evaluating(network):
        width = network.backbone(sample)[0].numel()
    return network, Info(width, len(images.counts), way, 0 if images.metadata is None else images.metadata.shape[1])

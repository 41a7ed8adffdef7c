"""From names and a user's own parts to a model that is ready to train."""

from typing import Any

import torch
from torch import nn

from fsl_fast.backbones import build_backbone
from fsl_fast.data.images import ImageSet, as_float
from fsl_fast.errors import InputError
from fsl_fast.methods import MethodSource, build_method
from fsl_fast.methods.base import Info, Method, evaluating
from fsl_fast.randomness import seeded_torch


def build_model(
    method: MethodSource, images: ImageSet, *, backbone: str | nn.Module | None = None, seed: int = 0, **options: Any
) -> Method:
    """A model for `images`, on their device. Its first weights are drawn on the CPU, so they are the same anywhere."""
    device = images.images.device
    if isinstance(method, Method):
        if backbone is not None or options:
            raise InputError("A Method instance has its backbone and options already. Pass its class instead.")
        return method.to(device)
    with seeded_torch(seed, torch.device("cpu")):
        network = build_backbone("conv4" if backbone is None else backbone, images.shape).to(device)
        with evaluating(network):
            width = network(as_float(images.images[:2]))[0].numel()
        return build_method(method, network, Info(width, len(images.counts)), options).to(device)

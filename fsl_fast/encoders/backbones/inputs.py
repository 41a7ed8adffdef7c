"""Images in the form that a backbone takes."""

from dataclasses import replace
from typing import Any

import torch
from torch import nn

from fsl_fast._utils.randomness import seeded_torch
from fsl_fast._utils.tensors import evaluating
from fsl_fast.datasets.images import Data
from fsl_fast.datasets.sources import DataSource, is_published, load_data
from fsl_fast.encoders.backbones.library import LibraryModel
from fsl_fast.io.decoding import Decoding


def load_data_for(
    backbone: str | nn.Module | None, source: DataSource | None, image_size: int | None, **options: Any
) -> Data:
    """Load a data set for a backbone that no run has trained. The `options` are those of `load_data`.

    Photos are kept whole. Only a published benchmark is cropped, so that its figures can be compared with others'.
    """
    decoding = None
    if isinstance(backbone, LibraryModel):
        decoding = backbone.decoding if is_published(source) else backbone.decoding.whole()
    data = load_data(source, image_size, decoding, **options)
    if data.decoding is None:
        return data
    decoding = with_channels_for(backbone, data.decoding)
    if decoding == data.decoding:
        return data
    return load_data(source, image_size, decoding, **options)


def with_channels_for(backbone: str | nn.Module | None, decoding: Decoding) -> Decoding:
    """Return the decoding, with the other number of channels if a user's module takes only that.

    Nothing says what such a module takes, so it is tried. If it takes neither, its first use raises its own error.
    """
    if not isinstance(backbone, nn.Module) or isinstance(backbone, LibraryModel):
        return decoding
    if any(map(nn.parameter.is_lazy, backbone.parameters())):  # a trial would draw its weights, and with another seed
        return decoding
    other = replace(decoding, channels=3 if decoding.channels == 1 else 1)
    if not _takes(backbone, decoding.shape) and _takes(backbone, other.shape):
        return other
    return decoding


def _takes(module: nn.Module, image_shape: tuple[int, int, int]) -> bool:
    device = next(module.parameters(), torch.empty(0)).device
    try:
        with seeded_torch(0, device), evaluating(module):
            module(torch.zeros(2, *image_shape, device=device))
    except Exception:  # a user's code may refuse a shape with an error of any type
        return False
    return True

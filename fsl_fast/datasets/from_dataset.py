"""A user's `torch.utils.data.Dataset` of (image, label) pairs, read into memory."""

import hashlib
from collections import defaultdict
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional
from torch.utils.data import Dataset, IterableDataset

from fsl_fast._utils.errors import InputError
from fsl_fast.datasets.images import Data, ImageSet
from fsl_fast.io.decoding import Decoding
from fsl_fast.io.deep_images import values_of
from fsl_fast.io.image_files import MAPPING_SAMPLES, ImageFile, value_mapping_of, warn_of_losses
from fsl_fast.io.load_options import ValueMapping
from fsl_fast.io.opening import LOSS, NO_MAPPING, upright


def read_dataset(
    dataset: Dataset[Any],
    image_size: int | None = None,
    decoding: Decoding | None = None,
    value_mapping: ValueMapping = NO_MAPPING,
    *,
    finds_value_mapping: bool = True,
) -> Data:
    """`decoding` applies to PIL images. Tensors and arrays have been prepared by their owner, and are only resized."""
    name = type(dataset).__name__
    items = dataset if isinstance(dataset, IterableDataset) else (dataset[i] for i in range(len(dataset)))  # type: ignore[arg-type]
    value_mapping = value_mapping | decoding.value_mapping if decoding else value_mapping
    if finds_value_mapping and not isinstance(dataset, IterableDataset):
        value_mapping = _levels(dataset, value_mapping)
    decoding, losses = decoding and decoding.with_value_mapping(value_mapping), []
    groups: dict[str, list[Tensor]] = defaultdict(list)
    expected = decoded = None
    for index, item in enumerate(items):
        where = f"Item {index} of {name}"
        if not isinstance(item, tuple | list) or len(item) != 2:
            raise InputError(f"{where} is not an (image, label) pair.")
        picture = upright(item[0], value_mapping, where) if isinstance(item[0], Image.Image) else None
        losses += [picture.info[LOSS]] if picture and LOSS in picture.info else []
        if decoding and picture:
            image, decoded = torch.from_numpy(decoding.pixels(picture).copy()), decoding
        else:
            image = _resize(_tensor(picture or item[0], where), image_size, where)
        form = f"{image.dtype} of shape {tuple(image.shape)}"
        expected = expected or form
        if form != expected:
            raise InputError(f"{where} is {form}, but item 0 is {expected}. Give image_size, or make them alike.")
        groups[_label(item[1], where)].append(image)
    if not groups:
        raise InputError(f"{name} is empty.")
    warn_of_losses(losses)
    names = sorted(groups)
    images = torch.stack([image for label in names for image in groups[label]])
    identity = hashlib.sha256(images.numpy().data).hexdigest()
    whole = ImageSet(images, names, [len(groups[label]) for label in names])
    return Data(name, identity, whole, None, drawings=False, decoding=decoded)


def _levels(dataset: Any, given: ValueMapping) -> ValueMapping:
    """Reading an item may draw random numbers, so only a set that begins with a deep image is looked at further."""
    with torch.random.fork_rng([]):
        first = dataset[0] if len(dataset) else None
        if not (
            isinstance(first, tuple | list) and first and isinstance(first[0], Image.Image) and values_of(first[0])
        ):
            return given
        numbers = range(0, len(dataset), -(-len(dataset) // MAPPING_SAMPLES))
        return value_mapping_of([ImageFile.in_memory(f"item {x}", dataset[x][0]) for x in numbers], given)


def _tensor(image: object, where: str) -> Tensor:
    if isinstance(image, Image.Image):
        pixels = np.array(image)
        return torch.from_numpy(np.atleast_3d(pixels)).permute(2, 0, 1).contiguous()
    if isinstance(image, np.ndarray):
        image = torch.from_numpy(image.copy())
    if not isinstance(image, Tensor) or not (image.dtype == torch.uint8 or image.is_floating_point()):
        raise InputError(f"{where} must hold a PIL image, or a uint8 or floating-point tensor or array.")
    if not image.isfinite().all():
        raise InputError(f"{where} holds NaN or infinity.")
    image = image.detach().to("cpu", torch.uint8 if image.dtype == torch.uint8 else torch.float32).contiguous()
    return image.unsqueeze(0) if image.ndim == 2 else image


def _resize(image: Tensor, size: int | None, where: str) -> Tensor:
    if size is None or image.shape[1:] == (size, size):
        return image
    if image.ndim != 3:
        raise InputError(f"{where} has shape {tuple(image.shape)}; image_size needs [channels, height, width].")
    return functional.interpolate(image.unsqueeze(0), (size, size), mode="bilinear", antialias=True)[0].contiguous()


def _label(label: object, where: str) -> str:
    if isinstance(label, Tensor | np.ndarray):
        if label.reshape(-1).shape != (1,):
            raise InputError(f"{where} has a label of shape {tuple(label.shape)}; it must be one number or a string.")
        label = label.item()
    return str(label)

"""A user's `torch.utils.data.Dataset` of (image, label) pairs, read into memory."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional
from torch.utils.data import Dataset, IterableDataset

from fsl_fast._utils.errors import InputError
from fsl_fast._utils.tensors import has_channels_last
from fsl_fast.datasets.groups import groups_in_memory
from fsl_fast.datasets.images import Data, ImageSet
from fsl_fast.io.decoding import Decoding
from fsl_fast.io.deep_images import values_of
from fsl_fast.io.image_files import MAPPING_SAMPLES, ImageFile, refuse_losses, value_mapping_of
from fsl_fast.io.load_options import ValueMapping
from fsl_fast.io.opening import LOSS, NO_MAPPING, upright


def read_dataset(
    dataset: Dataset[Any],
    image_size: int | None = None,
    decoding: Decoding | None = None,
    value_mapping: ValueMapping = NO_MAPPING,
    *,
    finds_value_mapping: bool = True,
    groups: Any = None,
    paths: Sequence[str] | None = None,
) -> Data:
    """Read every item of a Dataset, and group the images by their labels.

    `decoding` applies to PIL images. Tensors and arrays have been prepared by their owner, and are only resized.
    `groups` has one for each item, or is a pattern of the items' `paths`.
    """
    name = type(dataset).__name__
    items = _items(dataset)
    if decoding:
        value_mapping = value_mapping | decoding.value_mapping
    if finds_value_mapping and not isinstance(dataset, IterableDataset):
        value_mapping = _find_value_mapping(dataset, value_mapping)
    if decoding:
        decoding = decoding.with_value_mapping(value_mapping)

    images_by_label: dict[str, list[Tensor]] = defaultdict(list)
    item_labels = []
    losses = []
    first_form = None
    used_decoding = None
    for index, item in enumerate(items):
        where = f"Item {index} of {name}"
        if not isinstance(item, tuple | list) or len(item) != 2:
            raise InputError(f"{where} is not an (image, label) pair.")
        image, label = item
        if isinstance(image, Image.Image):
            image = upright(image, value_mapping, where)
            if LOSS in image.info:
                losses.append(image.info[LOSS])
        if decoding and isinstance(image, Image.Image):
            pixels = torch.from_numpy(decoding.pixels(image).copy())
            used_decoding = decoding
        else:
            pixels = _tensor(image, where)
            is_image = pixels.dtype == torch.uint8 or image_size is not None  # other floats may be anything
            if is_image and has_channels_last(pixels.shape):
                pixels = pixels.permute(2, 0, 1).contiguous()
            pixels = _resize(pixels, image_size, where)
        form = f"{pixels.dtype} of shape {tuple(pixels.shape)}"
        if first_form is None:
            first_form = form
        if form != first_form:
            raise InputError(f"{where} is {form}, but item 0 is {first_form}. Give image_size, or make them alike.")
        item_labels.append(_label(label, where))
        images_by_label[item_labels[-1]].append(pixels)
    if not images_by_label:
        raise InputError(f"{name} is empty.")
    refuse_losses(losses)

    labels = sorted(images_by_label)
    stacked = torch.stack([pixels for label in labels for pixels in images_by_label[label]])
    identity = hashlib.sha256(stacked.numpy().data).hexdigest()
    group_names = None
    if groups is not None:
        order = sorted(range(len(item_labels)), key=item_labels.__getitem__)
        group_names = groups_in_memory(groups, len(order), paths)[order]
    images = ImageSet(stacked, labels, [len(images_by_label[label]) for label in labels], groups=group_names)
    return Data(name, identity, images, class_splits=None, drawings=False, decoding=used_decoding)


def _items(dataset: Any) -> Iterable[Any]:
    if isinstance(dataset, IterableDataset):
        return dataset
    return (dataset[index] for index in range(len(dataset)))


def _find_value_mapping(dataset: Any, given: ValueMapping) -> ValueMapping:
    """Complete the `given` mapping from a sample of the images.

    Reading an item may draw random numbers, so only a set that begins with a deep image is looked at further.
    """
    with torch.random.fork_rng([]):
        if not len(dataset) or not _holds_deep_image(dataset[0]):
            return given
        stride = math.ceil(len(dataset) / MAPPING_SAMPLES)
        sample = [ImageFile.in_memory(f"item {index}", dataset[index][0]) for index in range(0, len(dataset), stride)]
        return value_mapping_of(sample, given)


def _holds_deep_image(item: object) -> bool:
    if not isinstance(item, tuple | list) or not item:
        return False
    return isinstance(item[0], Image.Image) and bool(values_of(item[0]))


def _tensor(image: object, where: str) -> Tensor:
    """Return an item's image as a tensor on the CPU. `where` names the item in a message."""
    if isinstance(image, Image.Image):
        pixels = np.array(image)
        return torch.from_numpy(np.atleast_3d(pixels)).permute(2, 0, 1).contiguous()
    if isinstance(image, np.ndarray):
        image = torch.from_numpy(image.copy())
    if not isinstance(image, Tensor) or not (image.dtype == torch.uint8 or image.is_floating_point()):
        raise InputError(f"{where} must hold a PIL image, or a uint8 or floating-point tensor or array.")
    if not image.isfinite().all():
        raise InputError(f"{where} holds NaN or infinity.")
    dtype = torch.uint8 if image.dtype == torch.uint8 else torch.float32
    image = image.detach().to("cpu", dtype).contiguous()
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

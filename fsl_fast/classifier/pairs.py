"""Examples that bring their labels along: a `Dataset`, or any sequence of (image, label) pairs."""

import os
from collections.abc import Mapping
from numbers import Integral
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader

from fsl_fast._utils.errors import InputError
from fsl_fast.classifier.arrays import as_sequence

# The keys of an item that is a dictionary, as Hugging Face's data sets have them.
IMAGE_KEYS = ("image", "img")
LABEL_KEYS = ("label", "labels", "target")


def unpack(given: Any, *, has_labels: bool, by_name: bool = False) -> tuple[Any, list[Any] | None]:
    """Return the examples as a sequence, and the labels that they came with, if any.

    With `by_name`, numbered labels become the names that a data set has in its `classes`.
    """
    if isinstance(given, DataLoader):
        raise InputError("A DataLoader gives batches. Give its dataset.")
    # An ImageFolder's files are read as any others, and then need not fit in memory.
    items = as_sequence(given.samples if _is_plain_image_folder(given) else given, has_labels=has_labels)
    if not isinstance(items, list) or not items or not _is_record(items[0]):
        return items, None

    pairs = [_as_pair(item, index) for index, item in enumerate(items)]
    examples, labels = [example for example, _ in pairs], [label for _, label in pairs]
    if all(label is None for label in labels):
        return examples, None
    return examples, _as_names(labels, given) if by_name else labels


def _as_names(labels: list[Any], dataset: Any) -> list[Any]:
    """Return the labels by name if they are positions in the data set's `classes`, and otherwise as they are."""
    names = getattr(dataset, "classes", None)
    if not isinstance(names, list) or getattr(dataset, "target_transform", None) is not None:
        return labels
    if all(isinstance(label, Integral) and 0 <= int(label) < len(names) for label in labels):
        return [names[label] for label in labels]
    return labels


def _is_plain_image_folder(given: Any) -> bool:
    """Return whether it is torchvision's `ImageFolder`, with nothing that changes its images or labels."""
    kind = type(given)
    if (kind.__module__, kind.__name__) != ("torchvision.datasets.folder", "ImageFolder"):
        return False
    has_own_loader = getattr(given.loader, "__module__", None) != kind.__module__
    return given.transform is None and given.target_transform is None and not has_own_loader


def _is_record(item: Any) -> bool:
    """Return whether an item wraps an example. A list of numbers, or of rows of pixels, is an example itself."""
    if isinstance(item, Mapping):
        return True
    if not isinstance(item, tuple | list) or not item:
        return False
    if isinstance(item[0], str | os.PathLike | Image.Image):
        return True
    is_array = isinstance(item[0], Tensor | np.ndarray) and item[0].ndim > 0
    return is_array and (isinstance(item, tuple) or (len(item) == 2 and np.ndim(item[1]) == 0))


def _as_pair(item: Any, index: int) -> tuple[Any, Any]:
    """Return an item's example and its label, which is None if it has none."""
    if isinstance(item, Mapping):
        example = next((item[key] for key in IMAGE_KEYS if key in item), None)
        if example is not None:
            return example, _plain(next((item[key] for key in LABEL_KEYS if key in item), None))
    elif isinstance(item, tuple | list) and len(item) in (1, 2):
        return item[0], _plain(item[1]) if len(item) == 2 else None
    raise InputError(f"Item {index} is no image, (image, label) pair or dictionary with an 'image'.")


def _plain(label: Any) -> Any:
    """Return a tensor or an array of one value as that value."""
    if isinstance(label, Tensor | np.ndarray) and label.reshape(-1).shape == (1,):
        return label.item()
    return label

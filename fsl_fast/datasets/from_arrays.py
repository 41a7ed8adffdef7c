"""A pair `(X, y)` of examples and labels, as scikit-learn has it, as a Dataset."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset

from fsl_fast._utils.errors import InputError
from fsl_fast.io.image_files import ImageFile
from fsl_fast.io.load_options import AS_FOUND, LoadOptions
from fsl_fast.store.embedding_files import as_rows


class Arrays(Dataset[Any]):
    """Examples with their labels. An example is an embedding, an image in memory, or the path of an image file."""

    def __init__(self, examples: Any, labels: Any, name: str, load_options: LoadOptions = AS_FOUND) -> None:
        self.name = name
        self.value_mapping = load_options.value_mapping
        self.labels = _checked_labels(labels, len(examples))
        if not isinstance(examples, list | tuple | Tensor):
            examples = np.asarray(examples)  # a data frame
        first = examples[0]
        self.has_embeddings = not isinstance(first, str | os.PathLike | Image.Image) and np.ndim(first) < 2
        self.examples = _as_embeddings(examples) if self.has_embeddings else examples
        self.paths = list(map(str, examples)) if isinstance(first, str | os.PathLike) else None

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        example, label = self.examples[index], self.labels[index]
        if self.has_embeddings or isinstance(example, Image.Image):
            return example, label
        if isinstance(example, str | os.PathLike):
            file = ImageFile.of_file(Path(example).expanduser())
        else:
            file = ImageFile.in_memory(f"image {index} of {self.name}", example)
        return file.open(value_mapping=self.value_mapping), label


def is_pair(data: Any) -> bool:
    """Return whether this is `(X, y)`, and not two data sets."""
    if not isinstance(data, tuple | list) or len(data) != 2:
        return False
    if any(isinstance(part, str | os.PathLike | Dataset) or not hasattr(part, "__len__") for part in data):
        return False
    labels = data[1]
    if not isinstance(labels, tuple | list) or not labels:
        return True
    # The second of two pairs starts with its examples, where labels start with one value.
    return np.isscalar(labels[0]) or not _is_sized(labels[0])


def _is_sized(value: Any) -> bool:
    return hasattr(value, "__len__") and getattr(value, "ndim", 1) > 0


def _as_embeddings(examples: Any) -> Tensor:
    if isinstance(examples, list | tuple):
        if len({tuple(np.shape(row)) for row in examples}) > 1:
            raise InputError("The rows of X have different widths.")
        examples = torch.stack(list(examples)) if isinstance(examples[0], Tensor) else np.array(examples)
    return as_rows(examples, "X").detach().float()


def _checked_labels(given: Any, count: int) -> list[Any]:
    """Return the labels as plain Python values, with whole floats as integers."""
    values = given.tolist() if hasattr(given, "tolist") else given
    labels = [label.item() if hasattr(label, "item") else label for label in values]
    if not count or len(labels) != count:
        raise InputError(f"X has {count:,} examples, and y {len(labels):,} labels. Give one for each.")
    labels = [label[0] if isinstance(label, list) and len(label) == 1 else label for label in labels]  # a column
    for index, label in enumerate(labels):
        if not isinstance(label, str | int) and not (isinstance(label, float) and label.is_integer()):
            raise InputError(f"Label {index} is {str(label)[:40]}. Each must be a string or a whole number.")
    return [int(label) if isinstance(label, float) else label for label in labels]

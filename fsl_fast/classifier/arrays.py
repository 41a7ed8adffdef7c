"""Examples and labels as Python holds them. Some messages carry the words that scikit-learn's users know."""

import os
import warnings
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from fsl_fast._utils.errors import InputError
from fsl_fast.store.embedding_files import as_rows
from fsl_fast.store.embeddings import Embeddings, Part

ARRAY = "the array"  # in messages, and in the names of its rows
MAX_FRACTIONS = 20  # more labels than this, all different and not whole, are a measurement


def as_sequence(examples: Any, *, has_labels: bool) -> Any:
    if hasattr(examples, "toarray"):  # a sparse matrix
        return examples.toarray()
    if isinstance(examples, str | os.PathLike | Image.Image):
        return [examples]
    examples = examples.to_numpy() if hasattr(examples, "to_numpy") else examples  # pandas
    if not isinstance(examples, Tensor | np.ndarray):
        if isinstance(examples, Iterable) or not hasattr(examples, "__array__"):
            return list(examples)
        examples = np.asarray(examples)
    if examples.ndim == 1 and examples.dtype == object:  # such as a Series of rows
        return list(examples)
    if examples.ndim == 2 and isinstance(examples, np.ndarray) and examples.dtype.kind in "OU":
        is_column = examples.shape[1] == 1 and isinstance(examples.flat[0], str | os.PathLike | Image.Image)
        return examples[:, 0] if is_column else examples.astype(np.float32)
    if examples.ndim > 2 and len(examples) and is_row(examples[0]):
        return examples.reshape(len(examples), -1)
    if examples.ndim == 3 and examples.shape[2] <= 4 < len(examples):
        return [examples]
    if examples.ndim == 3 and len(examples) == 3 and not has_labels:
        raise InputError(f"Shape {tuple(examples.shape)} may be one image or three. Give [image], or list(images).")
    return examples


def is_row(example: Any) -> bool:
    """A convolutional network's pooled features come as `[D, 1, 1]`."""
    shape = tuple(np.shape(example))
    return len(shape) < 2 or (shape[0] > 4 and shape[1:] == (1, 1))


def checked_labels(labels: Any, count: int) -> Any:
    # As objects, or NumPy would turn a NaN among strings into "nan".
    labels = np.array(labels, dtype=object) if isinstance(labels, list | tuple) else np.asarray(_on_host(labels))
    if labels.shape not in ((count,), (count, 1)):
        raise InputError(f"{count:,} examples need as many labels, not an array of shape {labels.shape}.")
    if labels.dtype == object:
        for index, label in enumerate(labels.flat):
            if label is None or str(label != label) != "False":  # pandas' NA is neither equal nor unequal
                raise InputError(f"Label {index} is {label}. Give each example a label.")
        labels = np.array([np.asarray(label).item() for label in labels.flat])
    if labels.dtype.kind == "f" and (labels % 1).any() and len(np.unique(labels)) == count > MAX_FRACTIONS:
        raise InputError("Unknown label type: continuous. No two labels are alike, so they are no classes.")
    if labels.ndim == 2:
        from sklearn.exceptions import DataConversionWarning

        message = "A column-vector y was passed when a 1d array was expected. It is read as one."
        warnings.warn(message, DataConversionWarning, stacklevel=4)
    return labels.reshape(-1)


def _on_host(values: Any) -> Any:
    return values.detach().cpu() if isinstance(values, Tensor) else values


def as_embeddings(rows: Any, labels: Any) -> Embeddings:
    if np.ndim(rows[0]) == 0:
        raise InputError("Embeddings must have shape [rows, width]. Reshape your data: give one as [embedding].")
    if isinstance(rows, list):
        for index, row in enumerate(rows):
            if np.shape(row) != np.shape(rows[0]):
                raise InputError(f"Row {index} has shape {tuple(np.shape(row))}, and row 0 {tuple(np.shape(rows[0]))}.")
        rows = torch.stack(rows) if isinstance(rows[0], Tensor) else np.array(rows)
        rows = rows[:, :, 0, 0] if rows.ndim == 4 else rows
    if not rows.shape[1]:
        raise InputError(f"The rows have 0 feature(s) (shape={tuple(rows.shape)}) while a minimum of 1 is required.")
    if rows.is_complex() if isinstance(rows, Tensor) else np.iscomplexobj(rows):
        raise InputError("Complex data not supported. Give the real and the imaginary parts side by side.")
    rows = as_rows(_on_host(rows), ARRAY)
    embeddings = Embeddings.of(Part.of(rows, source=ARRAY), labels)
    embeddings.check_finite()
    if embeddings.fits_in_memory:  # so that the caller may go on to change theirs
        return replace(embeddings, parts=(embeddings.parts[0]._replace(rows=rows.clone()),))
    return embeddings

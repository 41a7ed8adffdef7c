"""Examples and labels as Python holds them. Some messages carry the words that scikit-learn's users know."""

import os
import warnings
from collections.abc import Iterable, Mapping, Set
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from fsl_fast._utils.arguments import is_missing
from fsl_fast._utils.errors import InputError, SeveralLabelsError
from fsl_fast._utils.tensors import MAX_CHANNELS, has_channels_last
from fsl_fast.store.embedding_files import as_rows
from fsl_fast.store.feature_set import FeatureSet, Part
from fsl_fast.store.features import Features

ARRAY = "the array"  # in messages, and in the names of its rows
MAX_BANDS = 16  # a last axis of up to this length, beside a far longer one, may be one image's bands
MIN_FRAME_SIDE = 8  # an array with fewer rows is no picture
LEEWAY = 1.7  # so that embeddings which are much like the support set's never count as a picture
MIN_MEASUREMENTS = 20  # labels; fewer may all differ by chance
SAMPLED_ROWS = 64  # from which a picture is told from embeddings


def as_sequence(examples: Any, *, has_labels: bool) -> Any:
    """Return the examples as a list, an array or a tensor with one entry for each."""
    if hasattr(examples, "toarray"):  # a sparse matrix
        return examples.toarray()
    if isinstance(examples, str | os.PathLike | Image.Image):
        return [examples]
    if hasattr(examples, "to_numpy"):  # from pandas
        examples = examples.to_numpy()
    if not isinstance(examples, Tensor | np.ndarray):
        is_map_style = hasattr(examples, "__getitem__") and hasattr(examples, "__len__")
        if is_map_style and not isinstance(examples, Iterable) and not hasattr(examples, "__array__"):
            return [examples[index] for index in range(len(examples))]  # a Dataset need not raise IndexError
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
    if has_channels_last(examples.shape):
        return [examples]
    if examples.ndim == 3 and len(examples) == 3 and not has_labels:
        raise InputError(f"Shape {tuple(examples.shape)} may be one image or three. Give [image], or list(images).")
    if examples.ndim == 3 and not has_labels and examples.shape[2] <= min(MAX_BANDS, examples.shape[1] // 4):
        raise InputError(
            f"Shape {tuple(examples.shape)} may be one image of many bands, or many narrow ones. "
            "Give [image] with up to four of its bands, or list(images)."
        )
    return examples


def is_row(example: Any) -> bool:
    """Return whether it is an embedding and no image. A convolutional network's comes as `[D, 1, 1]`."""
    shape = tuple(np.shape(example))
    return len(shape) < 2 or (shape[0] > MAX_CHANNELS and shape[1:] == (1, 1))


def checked_labels(given: Any, count: int) -> Any:
    """Return the labels as a flat array, and refuse any that are missing or are no classes."""
    # A list is read as objects, or NumPy would turn a NaN among strings into "nan".
    is_list = isinstance(given, list | tuple)
    labels = np.array(given, dtype=object) if is_list else np.asarray(_on_host(given))
    if _are_several(given, labels):
        raise SeveralLabelsError(
            "y has several labels for an example, or none, and this classifier gives each one class. "
            "Fit a new one on such labels, without multi_label=False.",
            is_meant=True,
        )
    if labels.shape not in ((count,), (count, 1)):
        raise InputError(f"{count:,} examples need as many labels, not an array of shape {labels.shape}.")
    if labels.dtype == object:
        for index, label in enumerate(labels.flat):
            if is_missing(label):
                raise InputError(f"Label {index} is {label}. Give each example a label.")
        labels = np.array([np.asarray(label).item() for label in labels.flat])
    check_not_continuous(labels)
    if labels.ndim == 2:
        from sklearn.exceptions import DataConversionWarning

        message = "A column-vector y was passed when a 1d array was expected. It is read as one."
        warnings.warn(message, DataConversionWarning, stacklevel=4)
    return labels.reshape(-1)


def _are_several(given: Any, labels: np.ndarray) -> bool:
    """Return whether they are an indicator matrix, or a collection for each example. One column is neither."""
    if hasattr(given, "toarray") or (labels.ndim == 2 and labels.shape[1] != 1):
        return True
    if labels.ndim != 1 or labels.dtype != object:
        return False
    others = (label for label in labels if not isinstance(label, str | int | float))
    return any(isinstance(label, Set | Mapping) or np.size(label) != 1 for label in others)


def check_not_continuous(labels: np.ndarray) -> None:
    """Refuse labels that are numbers but not whole ones."""
    if labels.dtype.kind != "f":
        return
    fractions = labels[np.isfinite(labels) & (labels != np.round(labels))]
    if len(fractions):
        raise InputError(
            f"Unknown label type: continuous. A label such as {fractions[0]:g} is a measurement, and no class. "
            "Group the values into classes, or give them as strings if they are names."
        )


def check_not_measured(labels: np.ndarray) -> None:
    """Question whole numbers that mostly differ, as measured areas do. Numbers that count the classes pass.

    Integers may be the ids of a one-shot support set, so they only get scikit-learn's warning. Floats are refused.
    """
    if labels.dtype.kind not in "fiu" or len(labels) < MIN_MEASUREMENTS:
        return
    classes = np.unique(labels)
    are_counted = float(classes[-1]) - float(classes[0]) < len(classes)
    if are_counted or 2 * len(classes) <= len(labels):
        return
    found = f"{len(labels):,} labels have {len(classes):,} different values, from {classes[0]:g} to {classes[-1]:g}"
    if labels.dtype.kind == "f":
        raise InputError(
            f"Unknown label type: continuous. The {found}, as measurements do. "
            "Group the values into classes, or give them as integers or strings if they are ids."
        )
    warnings.warn(
        f"The number of unique classes is greater than 50% of the number of samples: {found}. Each is taken for a "
        "class. If they are measurements, group them into classes; if they are ids, give them as strings.",
        stacklevel=5,
    )


def check_not_a_frame(rows: FeatureSet, support: FeatureSet) -> None:
    """Refuse an array that may be one grey image: it has a trait of pictures that the encoder's embeddings lack."""
    if len(rows) < MIN_FRAME_SIDE:
        return
    if _picture_traits(rows, leeway=1) - _picture_traits(support, leeway=LEEWAY):
        raise InputError(
            f"An array of shape ({len(rows)}, {rows.width}) is read as embeddings, but this one looks like a grey "
            "image, and not like the encoder's embeddings. Give one image as [image]."
        )


def _picture_traits(features: FeatureSet, leeway: float) -> set[str]:
    """Return what these rows share with the rows of a picture. With a `leeway` above 1, nearly so is enough."""
    values = features.vectors(torch.arange(0, len(features), max(len(features) // SAMPLED_ROWS, 1)))
    # An embedding's columns are in no order, so neighbours differ as much as any two.
    near = (values - values.roll(1, dims=1)).abs().mean()
    shuffled = torch.randperm(values.shape[1], generator=torch.Generator().manual_seed(0))
    far = (values - values[:, shuffled]).abs().mean()
    traits = {
        "whole": (values == values.round()).all() and values.max() > 1,
        "not negative": (values < 0).float().mean() <= (leeway - 1) / 4,
        "smooth": near < leeway * far / 2,
    }
    return {name for name, holds in traits.items() if holds}


def as_feature_set(rows: Any, labels: Any) -> FeatureSet:
    """Return an array or a list of embeddings as a feature set."""
    if np.ndim(rows[0]) == 0:
        raise InputError("Embeddings must have shape [rows, width]. Reshape your data: give one as [embedding].")
    if isinstance(rows, list):
        rows = _stacked(rows)
    if not rows.shape[1]:
        raise InputError(f"The rows have 0 feature(s) (shape={tuple(rows.shape)}) while a minimum of 1 is required.")
    is_complex = rows.is_complex() if isinstance(rows, Tensor) else np.iscomplexobj(rows)
    if is_complex:
        raise InputError("Complex data not supported. Give the real and the imaginary parts side by side.")
    feature_set = FeatureSet.of(Part.of(Features(as_rows(_on_host(rows), ARRAY)), source=ARRAY), labels)
    feature_set.check_finite()
    if feature_set.fits_in_memory:  # it is copied, so that the caller may go on to change theirs
        return feature_set.map_features(lambda features: features.map_pooled(Tensor.clone))
    return feature_set


def _stacked(rows: list[Any]) -> Any:
    """Return a list of embeddings as one array or tensor, and refuse rows of different shapes."""
    for index, row in enumerate(rows):
        if np.shape(row) != np.shape(rows[0]):
            raise InputError(f"Row {index} has shape {tuple(np.shape(row))}, and row 0 {tuple(np.shape(rows[0]))}.")
    stacked = torch.stack(rows) if isinstance(rows[0], Tensor) else np.array(rows)
    return stacked[:, :, 0, 0] if stacked.ndim == 4 else stacked


def _on_host(values: Any) -> Any:
    return values.detach().cpu() if isinstance(values, Tensor) else values

"""The `classes` of a comparison as a vector for each class, whose product with a unit embedding is a logit."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fsl_fast._utils.errors import InputError, listed
from fsl_fast.encoders.text import embed_names
from fsl_fast.evaluation.setup import EvaluationSetup
from fsl_fast.io.class_names import read_class_names, spelt_like
from fsl_fast.store.embedding_files import SUFFIXES, as_rows, read_embeddings

LABELS = "labels"  # as `classes`: each class's label is its name
LOGIT_SCALE = 100.0  # CLIP's, for vectors that the user gives


def are_names(classes: Any) -> bool:
    """Return whether the classes are given as words, which an encoder has yet to embed."""
    if isinstance(classes, str | os.PathLike):
        return Path(classes).suffix.lower() not in SUFFIXES
    values = classes.values() if isinstance(classes, Mapping) else classes
    return np.iterable(values) and all(isinstance(value, str) for value in values)


def class_vectors(setup: EvaluationSetup, classes: Any, encoding: str | None) -> dict[str, Tensor]:
    """Return the vector of each class of the data set that `classes` has one for, by its label."""
    labels = _sorted_labels(setup.data.images.names)
    if are_names(classes):
        if setup.config is not None:
            raise InputError("A run has no tower for text. Give --classes as vectors, or use a --backbone.")
        names = _names_by_label(classes, labels, encoding)
        return dict(zip(names, embed_names(setup.encoder_record(), list(names.values())), strict=True))

    keys, rows = _given_vectors(classes)
    if keys is None and len(rows) != len(labels):
        raise InputError(f"There are {len(rows)} class vectors, and {setup.data.name} has {len(labels)} classes.")
    if rows.shape[1] != setup.info.width:
        raise InputError(f"The class vectors have {rows.shape[1]} values, and the embeddings {setup.info.width}.")
    if not rows.isfinite().all() or not rows.any(1).all():
        raise InputError("A class vector holds NaN or infinity, or only zeros.")
    keys = labels if keys is None else spelt_like(keys, labels)
    return dict(zip(keys, LOGIT_SCALE * functional.normalize(rows, dim=1), strict=True))


def stacked_for(setup: EvaluationSetup, vectors: Mapping[str, Tensor]) -> Tensor:
    """Return the vectors of the classes that the setup draws from, in their order."""
    missing = [label for label in setup.images.names if label not in vectors]
    if missing:
        raise InputError(f"--classes has nothing for these classes of {setup.data.name}: {listed(missing)}.")
    return torch.stack([vectors[label] for label in setup.images.names]).to(setup.device)


def _names_by_label(classes: Any, labels: list[str], encoding: str | None) -> dict[str, str]:
    if isinstance(classes, Mapping):
        return dict(zip(spelt_like(list(map(str, classes)), labels), classes.values(), strict=True))
    if isinstance(classes, str) and classes == LABELS:
        return {label: label for label in labels}
    names = read_class_names(classes, encoding)
    spelt = spelt_like(names, labels)
    # A list in other words goes by its order, unless one of its names shows that this is not the labels' order.
    is_in_order = len(names) == len(labels) and all(
        name == label or name not in labels for name, label in zip(spelt, labels, strict=True)
    )
    return dict(zip(labels if is_in_order else spelt, names, strict=True))


def _given_vectors(classes: Any) -> tuple[list[str] | None, Tensor]:
    """Return the label of each vector, if they have labels, and the vectors as rows."""
    if isinstance(classes, str | os.PathLike):
        stored = read_embeddings([Path(classes).expanduser()], labelled=False)
        rows = stored.vectors(torch.arange(len(stored))).float()
        # An .npy has no labels of its own. A labels.npy beside it is that of the images.
        if not stored.classes or Path(classes).suffix.lower() == ".npy":
            return None, rows
        if len(stored.classes) < len(stored):
            raise InputError(f"{classes} has several vectors for one class. Give one for each.")
        return [str(stored.classes[label]) for label in stored.labels.tolist()], rows

    keys = list(map(str, classes)) if isinstance(classes, Mapping) else None
    try:
        values = classes.values() if isinstance(classes, Mapping) else classes
        array = np.array([row.tolist() if isinstance(row, Tensor) else row for row in values], dtype=np.float32)
    except (TypeError, ValueError) as error:
        raise InputError("classes must be names, or a vector of one length for each class.") from error
    return keys, as_rows(array, "classes")


def _sorted_labels(names: Sequence[str]) -> list[str]:
    """Return the distinct labels in scikit-learn's order, in which 2 comes before 10."""
    labels = sorted(set(names))
    if all(label.removeprefix("-").isdecimal() for label in labels):
        labels.sort(key=int)
    return labels

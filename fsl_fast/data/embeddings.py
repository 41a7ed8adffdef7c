"""Stored embeddings as a data set."""

import json
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open

from fsl_fast.data.cache import file_signature
from fsl_fast.data.images import Data, ImageSet, labelled_data
from fsl_fast.data.matlab import class_names, read_mat
from fsl_fast.data.splits import SPLIT_WORDS
from fsl_fast.errors import InputError

SUFFIXES = (".npy", ".npz", ".safetensors", ".mat")
XLSA_FEATURES, XLSA_SPLITS = "res101.mat", "att_splits.mat"


def load_embeddings(path: Path, name: str) -> Data:
    try:
        arrays = _xlsa(path) if path.suffix.lower() == ".mat" else _arrays(path)
    except (zipfile.BadZipFile, SafetensorError, EOFError, ValueError) as error:
        if isinstance(error, InputError):
            raise
        raise InputError(f"{path} is damaged, or holds rows of different widths or Python objects: {error}") from error
    rows = arrays.get("embeddings", arrays.get("features"))
    if rows is None or "labels" not in arrays:
        raise InputError(f"{path} must hold 'embeddings' and 'labels', and holds: {', '.join(arrays) or 'nothing'}.")
    labels = _words(arrays["labels"])
    splits = _words(arrays["splits"]) if "splits" in arrays else None
    if rows.ndim != 2 or not rows.size or rows.dtype.kind not in "fiu":
        raise InputError(f"The embeddings of {path} must be numbers of shape [rows, width], not {rows.shape}.")
    if not len(rows) == len(labels) == len(splits or labels):
        raise InputError(f"{path} has {len(rows):,} embeddings, so it needs as many labels, and splits if any.")
    if unknown := {word for word in splits or [] if word.lower() not in SPLIT_WORDS}:
        raise InputError(f"{path} has the split {unknown.pop()!r}. Each must be train, val or test.")
    values = torch.from_numpy(rows.astype(np.float32))
    if not values.isfinite().all():
        raise InputError(f"Row {int((~values.isfinite()).any(1).nonzero()[0])} of {path} holds NaN or infinity.")

    members: dict[tuple[str, str], list[int]] = {}
    for row, label in enumerate(labels):
        members.setdefault((label, SPLIT_WORDS[splits[row].lower()] if splits else ""), []).append(row)
    members = dict(sorted(members.items()))
    grouped = values[[row for group in members.values() for row in group]]
    images = ImageSet(grouped, [label for label, _ in members], [len(group) for group in members.values()])
    return labelled_data(name, path, images, [split or None for _, split in members], file_signature([path]))


def _arrays(path: Path) -> dict[str, Any]:
    if path.suffix.lower() == ".safetensors":
        with safe_open(path, "pt") as file:
            tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118 (it is no dict)
            texts = {key: value for key, value in (file.metadata() or {}).items() if key in ("labels", "splits")}
        numbers = {
            key: (value.float() if value.is_floating_point() else value).numpy() for key, value in tensors.items()
        }
        return numbers | {key: np.array(json.loads(value)) for key, value in texts.items()}
    if path.suffix.lower() == ".npz":
        with np.load(path) as file:
            return dict(file)
    candidates = [path.with_name(f"{path.stem}_labels.npy"), path.with_name("labels.npy")]
    labels = next((candidate for candidate in candidates if candidate.exists()), None)
    if labels is None:
        raise InputError(f"{path} holds no labels. Save them beside it as {candidates[0].name} or labels.npy.")
    return {"embeddings": np.load(path), "labels": np.load(labels)}


def _xlsa(path: Path) -> dict[str, Any]:
    """Xian et al.'s features, with their proposed split. Indices there start at 1."""
    path = path.with_name(XLSA_FEATURES) if path.name == XLSA_SPLITS else path
    stored = read_mat(path, "features", "labels")
    lists = read_mat(path.with_name(XLSA_SPLITS), "allclasses_names", "trainval_loc", "val_loc", "test_unseen_loc")
    names = np.array(class_names(lists))
    try:
        classes = stored["labels"].ravel().astype(np.int64) - 1
        trainval, val, test = (
            lists[f"{key}_loc"].ravel().astype(np.int64) - 1 for key in ("trainval", "val", "test_unseen")
        )
        splits = [*np.where(np.isin(classes[trainval], classes[val]), "val", "train"), *["test"] * len(test)]
        rows = np.concatenate([trainval, test])
        return {"embeddings": stored["features"].T[rows], "labels": names[classes[rows]], "splits": np.array(splits)}
    except IndexError as error:
        raise InputError(f"{path} and the {XLSA_SPLITS} beside it are not of one data set: {error}.") from error


def _words(values: np.ndarray) -> list[str]:
    return [value.decode() if isinstance(value, bytes) else str(value) for value in values.ravel().tolist()]

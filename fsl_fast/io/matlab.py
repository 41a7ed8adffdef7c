"""The MATLAB files of Xian et al.'s zero-shot benchmark (xlsa17)."""

from pathlib import Path
from typing import Any

import numpy as np

from fsl_fast._utils.errors import InputError

XLSA_FEATURES = "res101.mat"
XLSA_SPLITS = "att_splits.mat"


def read_mat(path: Path, *keys: str) -> dict[str, Any]:
    """Return the variables of these names, and refuse a file that lacks any."""
    from scipy.io import matlab  # slow to import

    with path.open("rb") as file:
        try:
            stored = matlab.loadmat(file, variable_names=keys)
        except (matlab.MatReadError, NotImplementedError, ValueError, IndexError, TypeError, OSError) as error:
            raise InputError(f"{path} is not a whole MATLAB file of version 7 or older: {error}") from error
    missing = [key for key in keys if key not in stored]
    if missing:
        raise InputError(f"{path} lacks the variables {', '.join(missing)}, which xlsa17's files have.")
    return stored


def class_names(stored: dict[str, Any]) -> list[str]:
    return [str(np.ravel(name)[0]).strip() for name in stored["allclasses_names"].ravel()]


def read_xlsa(path: Path) -> dict[str, Any]:
    """Return the embeddings, labels and splits of Xian et al.'s proposed split. `path` is either of its two files."""
    if path.name == XLSA_SPLITS:
        path = path.with_name(XLSA_FEATURES)
    stored = read_mat(path, "features", "labels")
    lists = read_mat(path.with_name(XLSA_SPLITS), "allclasses_names", "trainval_loc", "val_loc", "test_unseen_loc")
    names = np.array(class_names(lists))
    try:
        classes = _from_zero(stored["labels"])
        trainval_rows = _from_zero(lists["trainval_loc"])
        val_rows = _from_zero(lists["val_loc"])
        test_rows = _from_zero(lists["test_unseen_loc"])
        is_val = np.isin(classes[trainval_rows], classes[val_rows])
        splits = np.where(is_val, "val", "train").tolist() + ["test"] * len(test_rows)
        rows = np.concatenate([trainval_rows, test_rows])
        return {"embeddings": stored["features"].T[rows], "labels": names[classes[rows]], "splits": np.array(splits)}
    except IndexError as error:
        raise InputError(f"{path} and the {XLSA_SPLITS} beside it are not of one data set: {error}.") from error


def _from_zero(indices: np.ndarray) -> np.ndarray:
    """Return MATLAB's indices, which start at 1, as a vector of indices that start at 0."""
    return indices.ravel().astype(np.int64) - 1

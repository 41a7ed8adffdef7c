"""The MATLAB files of Xian et al.'s zero-shot benchmark (xlsa17)."""

from pathlib import Path
from typing import Any

import numpy as np

from fsl_fast._utils.errors import InputError

XLSA_FEATURES, XLSA_SPLITS = "res101.mat", "att_splits.mat"


def read_mat(path: Path, *keys: str) -> dict[str, Any]:
    from scipy.io import matlab  # slow to import

    with path.open("rb") as file:
        try:
            stored = matlab.loadmat(file, variable_names=keys)
        except (matlab.MatReadError, NotImplementedError, ValueError, IndexError, TypeError, OSError) as error:
            raise InputError(f"{path} is not a whole MATLAB file of version 7 or older: {error}") from error
    if missing := [key for key in keys if key not in stored]:
        raise InputError(f"{path} lacks the variables {', '.join(missing)}, which xlsa17's files have.")
    return stored


def class_names(stored: dict[str, Any]) -> list[str]:
    return [str(np.ravel(name)[0]).strip() for name in stored["allclasses_names"].ravel()]


def read_xlsa(path: Path) -> dict[str, Any]:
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

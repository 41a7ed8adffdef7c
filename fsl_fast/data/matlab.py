"""The MATLAB files of Xian et al.'s zero-shot benchmark (xlsa17)."""

from pathlib import Path
from typing import Any

import numpy as np

from fsl_fast.errors import InputError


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

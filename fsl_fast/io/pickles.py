"""miniImageNet's published pickles, read without letting them run code."""

import io
import pickle
import re
from typing import Any

import numpy as np

from fsl_fast._utils.errors import InputError

PICKLE_NAME = re.compile(r"mini-imagenet-cache-(train|val|validation|test)\.pkl$")

# All that a pickle may import. NumPy 2 calls its core `_core`.
ALLOWED = {
    ("numpy.core.multiarray", "_reconstruct"),
    ("numpy.core.multiarray", "scalar"),
    ("numpy.core.numeric", "_frombuffer"),
    ("numpy._core.multiarray", "_reconstruct"),
    ("numpy._core.multiarray", "scalar"),
    ("numpy._core.numeric", "_frombuffer"),
    ("numpy", "ndarray"),
    ("numpy", "dtype"),
    ("collections", "OrderedDict"),
    ("_codecs", "encode"),  # how protocol 2 spells bytes
}


class _ArraysOnly(pickle.Unpickler):
    """An unpickler that builds only arrays and plain containers."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in ALLOWED:
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, and may only hold arrays and plain containers")
        return super().find_class(module, name)


def read_pickle(content: bytes, name: str) -> dict[str, list[np.ndarray]]:
    """Return each class's images, as uint8 `[H, W, 3]`."""
    try:
        stored = _ArraysOnly(io.BytesIO(content), encoding="latin1").load()  # they were written by Python 2
        stored = {_text(key): value for key, value in stored.items()}
        images = stored["image_data"]
        if images.dtype != np.uint8 or images.ndim != 4 or images.shape[3] != 3:
            raise ValueError(f"image_data is {images.dtype} of shape {images.shape}, not uint8 N × H × W × 3")
        return {_text(label): [images[row] for row in rows] for label, rows in stored["class_dict"].items()}
    except (pickle.UnpicklingError, EOFError, LookupError, AttributeError, TypeError, ValueError) as error:
        raise InputError(f"{name} is not a miniImageNet cache ({error}). Fetch it again, to the same place.") from error


def _text(value: object) -> str:
    return value.decode("latin1") if isinstance(value, bytes) else str(value)

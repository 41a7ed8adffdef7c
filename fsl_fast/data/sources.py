"""From what the user names to a data set in memory."""

import warnings
from dataclasses import replace
from typing import Any, TypeAlias

from torch.utils.data import Dataset

from fsl_fast.data.glyphs import load_glyphs
from fsl_fast.data.images import Data
from fsl_fast.data.omniglot import load_omniglot
from fsl_fast.data.torch_dataset import read_dataset
from fsl_fast.errors import DataUnavailableError, InputError, check_choice, check_count

DataSource: TypeAlias = str | Dataset[Any]

DATA_SETS = {"omniglot": load_omniglot, "glyphs": load_glyphs}
LARGEST_SIZE = 256  # of a named data set's images; at this size Omniglot and its rotations take 8 GB


def load_data(source: DataSource | None = None, image_size: int | None = None) -> Data:
    """With no `source`: Omniglot, or with a warning the generated glyphs if Omniglot cannot be had."""
    if image_size is not None:
        check_count("image_size", image_size)
    if isinstance(source, Dataset):
        return read_dataset(source, image_size)
    if image_size is not None and image_size > LARGEST_SIZE:
        raise InputError(f"Images of {image_size} px would not fit in memory. Use --image-size {LARGEST_SIZE} or less.")
    if source is not None:
        name = source.lower() if isinstance(source, str) else source
        check_choice("data set", name, DATA_SETS)
        return DATA_SETS[name](image_size)
    try:
        return load_omniglot(image_size)
    except DataUnavailableError as error:
        warnings.warn(f"Using the generated 'glyphs' data set, so no figure is Omniglot's. {error}", stacklevel=3)
        return replace(load_glyphs(image_size), fallback_reason=str(error))

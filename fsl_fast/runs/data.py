"""Data, read as a run's training read it."""

from typing import Any

from torch.utils.data import Dataset

from fsl_fast._utils.errors import InputError
from fsl_fast.datasets.images import Data
from fsl_fast.datasets.sources import DataSource, load_data
from fsl_fast.io.reading import AS_FOUND, Reading
from fsl_fast.runs.config import RunConfig


def load_like_run(
    source: DataSource | None,
    config: RunConfig,
    image_size: int | None = None,
    *,
    skip_broken: bool = False,
    reading: Reading = AS_FOUND,
) -> Data:
    # A run from before value ranges were found has learnt on images that were read without one.
    shape, how = config.image_shape, dict[str, Any](reading=reading, finds_levels=config.reading is not None)
    if isinstance(source, Dataset):  # it is resized only if the training one was
        data = load_data(
            source, image_size or config.image_size, config.image_decoding() if config.decoding else None, **how
        )
    else:
        data = load_data(source, image_size, config.image_decoding(), skip_broken=skip_broken, **how)
    if len(data.images.shape) != len(shape) or data.images.shape[0] != shape[0]:
        raise InputError(f"The run takes rows of shape {tuple(shape)}, and {data.name} has {data.images.shape}.")
    return data

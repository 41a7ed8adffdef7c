"""Data, read as a run's training read it."""

from torch.utils.data import Dataset

from fsl_fast._utils.errors import InputError
from fsl_fast.datasets.images import Data
from fsl_fast.datasets.sources import DataSource, load_data
from fsl_fast.runs.config import RunConfig


def load_like_run(
    source: DataSource | None, config: RunConfig, image_size: int | None = None, *, skip_broken: bool = False
) -> Data:
    shape = config.image_shape
    if isinstance(source, Dataset):  # it is resized only if the training one was
        data = load_data(source, image_size or config.image_size, config.image_decoding() if config.decoding else None)
    else:
        data = load_data(source, image_size, config.image_decoding(), skip_broken=skip_broken)
    if len(data.images.shape) != len(shape) or data.images.shape[0] != shape[0]:
        raise InputError(f"The run takes rows of shape {tuple(shape)}, and {data.name} has {data.images.shape}.")
    return data

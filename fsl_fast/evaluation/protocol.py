"""The data that a model is tested on, read as its training read it, and warnings of an unfair test."""

import logging
import re
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from fsl_fast._utils.errors import InputError, listed
from fsl_fast.datasets.images import Data
from fsl_fast.datasets.metadata import with_metadata
from fsl_fast.datasets.sources import BUILT_IN, DataSource, load_data
from fsl_fast.datasets.splits import recorded_splits
from fsl_fast.encoders.backbones.library import LibraryModel
from fsl_fast.io.load_options import LoadOptions
from fsl_fast.methods.run_config import RunConfig
from fsl_fast.training.runs import load_like_run

IMAGENET_CLASS = re.compile(r"\bn\d{8}\b")

logger = logging.getLogger(__name__)


def load_test_data(
    source: DataSource | None,
    config: RunConfig | None,
    encoder: str | nn.Module | None,
    image_size: int | None,
    metadata: str | Path | None,
    skip_broken: bool,
    load_options: dict[str, Any],
) -> Data:
    if metadata is not None and not (config and config.metadata):
        raise InputError("--metadata is for a zeroshot run.")
    if config is None:
        decoding = encoder.decoding if isinstance(encoder, LibraryModel) else None
        source = "omniglot" if source is None else source
        # A pretrained encoder takes far longer over an image than decoding it does.
        return load_data(
            source,
            image_size,
            decoding,
            skip_broken=skip_broken,
            read_once=decoding is not None,
            load_options=LoadOptions.of(**load_options),
        )
    skip_broken = skip_broken or (source is None and config.skip_broken)
    is_own = source is None or (
        isinstance(source, str | Path) and str(Path(source).resolve()) == config.dataset_identity
    )
    how = LoadOptions.of(**(config.reading or {} if is_own else {}) | load_options)
    data = load_like_run(
        config.data_source() if source is None else source, config, skip_broken=skip_broken, load_options=how
    )
    if source is None:
        data = replace(data, name=config.dataset)
    if config.class_splits and (data.splits_drawn or config.test_classes) and _is_same_data(config, data):
        data = replace(data, class_splits=recorded_splits(data.images.names, config.class_splits))
    if config.metadata:
        data = with_metadata(data, Path(metadata or config.metadata))
        assert data.images.metadata is not None
        if data.images.metadata.shape[1] != config.metadata_width:
            raise InputError(f"The run takes {config.metadata_width} values a class, and {metadata} has other vectors.")
    return data


def default_split(data: Data, config: RunConfig | None) -> str:
    """A split that we would have drawn means nothing to a run that has seen none of the classes."""
    if data.splits_drawn and config and not _is_same_data(config, data):
        return "test" if config.seen_classes() & set(data.images.names) else "all"
    if data.splits_drawn and not config and (tested := len(data.classes_in("test"))):
        logger.info(
            "%s of the %s classes are tested, as for a run on them. --split all takes all",
            tested,
            len(data.images.names),
        )
    return "test" if data.class_splits else "all"


def warn_if_seen(config: RunConfig | None, encoder: nn.Module, data: Data, split: str) -> None:
    tested = [data.images.names[index] for index in data.classes_in(split)]
    is_pretrained = isinstance(encoder, LibraryModel) and encoder.config["pretrained"]
    if is_pretrained and (data.name == "mini-imagenet" or any(map(IMAGENET_CLASS.search, tested))):
        warnings.warn(
            f"These are ImageNet's classes, and {encoder.name} was most likely pretrained on them. "
            "The figure cannot be compared with few-shot results.",
            stacklevel=3,
        )
    if config is None:
        return
    trained = config.seen_classes()
    if seen := [name for name in tested if name in trained]:
        detail = f"classes of these names: {listed(seen, 3)}"
    elif config.dataset_identity == data.identity and data.class_splits is None:
        detail = f"these very images of {data.name}"
    else:
        return
    warnings.warn(f"This is not a few-shot test: the encoder was trained on {detail}.", stacklevel=3)


def _is_same_data(config: RunConfig, data: Data) -> bool:
    """It may have moved, or gained classes."""
    recorded = {name for names in (config.class_splits or {}).values() for name in names}
    has_moved = not Path(config.dataset_identity).exists() and config.dataset_identity not in BUILT_IN
    return config.dataset_identity == data.identity or (has_moved and recorded <= set(data.images.names))

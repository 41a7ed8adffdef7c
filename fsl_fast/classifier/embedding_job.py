"""Writes the embeddings of a folder. Each process of a group writes a shard."""

import uuid
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fsl_fast._utils.errors import InputError, check_choice
from fsl_fast._utils.files import check_destination
from fsl_fast._utils.process_group import SINGLE_PROCESS, ProcessGroup
from fsl_fast.classifier.examples import Examples
from fsl_fast.classifier.extractor import FeatureExtractor
from fsl_fast.io.inventory import check_skipping_keeps_classes
from fsl_fast.store.buffer import empty_tensor
from fsl_fast.store.embedding_files import WRITTEN_SUFFIXES, shard_path, shards_of, write_embeddings
from fsl_fast.store.feature_set import FeatureSet, Label

DTYPES = {"float32": torch.float32, "float16": torch.float16}


class _Shard(NamedTuple):
    path: Path
    rows: int
    classes: list[Label]
    warnings: list[str]


def write_embedded(
    extractor: FeatureExtractor,
    examples: Examples,
    out: Path,
    *,
    dtype: str = "float32",
    layers: bool,
    overwrite: bool,
    group: ProcessGroup = SINGLE_PROCESS,
) -> dict[str, Any]:
    """Encode the images, write their features, and return what `fslfast embed --json` prints."""
    check_choice("dtype", dtype, DTYPES)
    images = examples.as_images("{} holds embeddings already. Give images.")
    if len(images.files) < group.size:
        raise InputError(f"{group.size} processes need as many images, and there are {len(images.files)}.")
    older = [path for path in (out, *shards_of(out)) if path.exists()]
    for path in (out, *older):
        check_destination(path, "--out", WRITTEN_SUFFIXES, overwrite=overwrite)

    extractor.encoder_for(examples)  # by all the images, so that every process reads them alike
    share = images.only(group.shard(range(len(images.files))))
    with warnings.catch_warnings(record=True, action="always") as caught:
        features = _in_dtype(extractor.extract(Examples([share]), layers=layers), dtype)
    splits = None
    if share.splits:
        by_path = {file.path: split for file, split in zip(share.files, share.splits, strict=True)}
        splits = [by_path[features.path(row)] for row in range(len(features))]
    path = shard_path(out, group.rank, group.size)
    messages = [str(warning.message) for warning in caught or ()]
    shards = group.gather(_Shard(path, len(features), list(features.classes), messages))
    for shard in shards:
        for message in shard.warnings:
            warnings.warn(message, stacklevel=2)
    check_skipping_keeps_classes(images.classes, (label for shard in shards for label in shard.classes))

    job = group.gather(uuid.uuid4().hex)[0] if group.size > 1 else None
    write_embeddings(path, features, splits, job)
    written = group.gather(path)  # so nothing is removed before all have written
    for stale in set(older) - set(written):
        stale.unlink(missing_ok=True)
    rows = sum(shard.rows for shard in shards)
    return {
        "files": [str(shard.path) for shard in shards],
        "rows": rows,
        "width": features.width,
        "classes": len({label for shard in shards for label in shard.classes}),
        "skipped": len(images.files) - rows,
        "dtype": dtype,
        "encoder": features.encoder.name if features.encoder else None,
    }


def _in_dtype(features: FeatureSet, dtype: str) -> FeatureSet:
    def converted(values: Tensor) -> Tensor:
        if values.dtype == DTYPES[dtype]:
            return values
        copy = empty_tensor(values.shape, DTYPES[dtype]).copy_(values)
        if max(float(copy.max()), -float(copy.min())) == torch.inf:
            raise InputError(f"The embeddings are too large for {dtype}. Use --dtype float32.")
        return copy

    return features.map_features(lambda batch: batch.map_pooled(converted))

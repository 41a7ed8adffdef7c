"""Writes the embeddings of a folder. Each process of a group writes a shard."""

import uuid
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from fsl_fast._utils.errors import InputError, check_choice
from fsl_fast._utils.files import check_destination
from fsl_fast._utils.process_group import SINGLE_PROCESS, ProcessGroup
from fsl_fast.classifier.embedder import Embedder
from fsl_fast.classifier.examples import Examples, ImageList
from fsl_fast.store.embedding_files import WRITTEN_SUFFIXES, shard_path, shards_of, write_embeddings
from fsl_fast.store.embeddings import empty_rows

DTYPES = {"float32": torch.float32, "float16": torch.float16}


def write_embedded(
    embedder: Embedder,
    examples: Examples,
    out: Path,
    *,
    dtype: str = "float32",
    layers: bool,
    overwrite: bool,
    group: ProcessGroup = SINGLE_PROCESS,
) -> dict[str, Any]:
    check_choice("dtype", dtype, DTYPES)
    if not isinstance(examples, ImageList):
        raise InputError(f"{examples.parts[0].source} holds embeddings already. Give images.")
    if len(examples.files) < group.size:
        raise InputError(f"{group.size} processes need as many images, and there are {len(examples.files)}.")
    older = [path for path in (out, *shards_of(out)) if path.exists()]
    for path in (out, *older):
        check_destination(path, "--out", WRITTEN_SUFFIXES, overwrite=overwrite)
    embedder.encoder_for([examples])  # by all the images, so that every process reads them alike
    own = replace(examples, **{key: group.shard(x) for key, x in vars(examples).items() if x is not None})
    with warnings.catch_warnings(record=True, action="always") as caught:
        embeddings = embedder.embed([own], layers=layers)
    (part,) = embeddings.parts
    if DTYPES[dtype] != part.rows.dtype:
        rows = empty_rows(*part.rows.shape, DTYPES[dtype]).copy_(part.rows)  # type: ignore[call-arg]
        if max(float(rows.max()), -float(rows.min())) == torch.inf:
            raise InputError(f"The embeddings are too large for {dtype}. Use --dtype float32.")
        embeddings = replace(embeddings, parts=(part._replace(rows=rows),))
    by_path = dict(zip((file.path for file in own.files), own.splits or (), strict=False))
    splits = [by_path[embeddings.path(row)] for row in range(len(embeddings))] if by_path else None
    path = shard_path(out, group.rank, group.size)
    job = group.gather(uuid.uuid4().hex)[0] if group.size > 1 else None  # and so nobody writes before all have embedded
    write_embeddings(path, embeddings, splits, job)

    paths, counts, classes, notices = zip(
        *group.gather((path, len(embeddings), embeddings.classes, [str(x.message) for x in caught or ()])), strict=True
    )
    for stale in set(older) - set(paths):
        stale.unlink(missing_ok=True)
    for notice in (notice for some in notices for notice in some):
        warnings.warn(notice, stacklevel=2)
    return {
        "files": list(map(str, paths)),
        "rows": sum(counts),
        "width": embeddings.embedding_width,
        "classes": len(set().union(*classes)),
        "skipped": len(examples.files) - sum(counts),
        "dtype": dtype,
        "encoder": (embeddings.encoder or {}).get("name"),
    }

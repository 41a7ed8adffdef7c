"""A data set with a vector for each class, for a zero-shot method."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

import torch

from fsl_fast._utils.errors import InputError, listed
from fsl_fast.datasets.images import Data
from fsl_fast.io.metadata import plain_name, read_metadata


def with_metadata(data: Data, path: Path, run_columns: list[str] | None = None) -> Data:
    """Give each class its vector from a file, in the order of a run's columns if they are given.

    Names match exactly, or else whatever the letter case and with `_` and `-` as spaces, if only one row then matches.
    """
    rows, columns = read_metadata(path, run_columns)
    by_name = dict(rows)
    plain_name_counts = Counter(plain_name(name) for name, _ in rows)
    by_plain_name = {plain_name(name): vector for name, vector in rows if plain_name_counts[plain_name(name)] == 1}
    vectors = [by_name.get(name) or by_plain_name.get(plain_name(name)) for name in data.images.names]
    missing = [name for name, vector in zip(data.images.names, vectors, strict=True) if vector is None]
    if missing:
        raise InputError(f"{path} has no row for these classes of {data.name}: {listed(missing)}.")
    return replace(data, images=replace(data.images, metadata=torch.tensor(vectors)), metadata_columns=columns)

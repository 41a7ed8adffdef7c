"""A data set with a vector for each class, for a zero-shot method."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

import torch

from fsl_fast._utils.errors import InputError, listed
from fsl_fast.datasets.images import Data
from fsl_fast.io.metadata import plain_name, read_metadata


def with_metadata(data: Data, path: Path) -> Data:
    """Joined by name: exactly, or else whatever the letter case, and with `_` and `-` as spaces."""
    vectors = read_metadata(path)
    exact, alike = dict(vectors), Counter(plain_name(name) for name, _ in vectors)
    loose = {plain_name(name): vector for name, vector in vectors if alike[plain_name(name)] == 1}
    found = [exact.get(name) or loose.get(plain_name(name)) for name in data.images.names]
    if missing := [name for name, vector in zip(data.images.names, found, strict=True) if vector is None]:
        raise InputError(f"{path} has no row for these classes of {data.name}: {listed(missing)}.")
    return replace(data, images=replace(data.images, metadata=torch.tensor(found)))

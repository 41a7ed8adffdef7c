"""Stored embeddings as a data set to draw episodes from."""

from pathlib import Path

import numpy as np
import torch

from fsl_fast._utils.errors import InputError
from fsl_fast.datasets.cache import file_signature
from fsl_fast.datasets.images import Data, ImageSet, labelled_data
from fsl_fast.io.layouts import SPLIT_WORDS
from fsl_fast.store.embedding_files import read_files
from fsl_fast.store.embeddings import Embeddings, numbered


def load_embeddings(path: Path, files: list[Path], name: str) -> Data:
    several, splits, _ = zip(*read_files(files, labelled=True), strict=True)
    stored = Embeddings.joined(several)
    if any(some is None for some in splits):
        row_splits = [""] * len(stored)
    else:
        places, words = numbered(np.concatenate([np.ravel(some) for some in splits]))
        if unknown := [word for word in words if str(word).lower() not in SPLIT_WORDS]:
            raise InputError(f"{path} has the split {unknown[0]!r}. Each must be train, val or test.")
        row_splits = [SPLIT_WORDS[str(words[place]).lower()] for place in places.tolist()]

    members: dict[tuple[str, str], list[int]] = {}
    for row, (label, split) in enumerate(zip(stored.labels.tolist(), row_splits, strict=True)):
        members.setdefault((str(stored.classes[label]), split), []).append(row)
    members = dict(sorted(members.items()))
    grouped = stored.take(torch.tensor([row for group in members.values() for row in group]))
    images = ImageSet(grouped, [label for label, _ in members], [len(group) for group in members.values()])
    return labelled_data(name, path, images, [split or None for _, split in members], file_signature(files))

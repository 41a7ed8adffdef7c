"""A folder or a zip of images, or files of embeddings, as a data set."""

import logging
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch

from fsl_fast._utils.errors import InputError, UnreadableImageError, listed
from fsl_fast.datasets.cache import cached, cached_images, file_signature
from fsl_fast.datasets.images import Data, ImageSet
from fsl_fast.datasets.splits import draw_splits
from fsl_fast.io.decoding import Decoding, are_drawings, suited_decoding
from fsl_fast.io.image_files import ImageFile, open_tree, spread_sample, warn_of_skipped
from fsl_fast.io.layouts import SPLIT_WORDS, Classes, find_classes
from fsl_fast.io.trees import Tree
from fsl_fast.store.embedding_files import read_files
from fsl_fast.store.embeddings import Embeddings, numbered

DECODED_AT_ONCE = 256

logger = logging.getLogger(__name__)


def load_folder(
    path: Path, name: str, image_size: int | None = None, decoding: Decoding | None = None, *, skip_broken: bool = False
) -> Data:
    with closing(open_tree(path)) as tree:
        signature = file_signature(tree.files())
        classes = find_classes(tree)
        if skip_broken:
            classes = _readable(classes, tree, signature)
        files = [file for members in classes.values() for file in members]
        samples = [file.open() for file in spread_sample(files)]
        suited = suited_decoding(samples, image_size)
        decoding = replace(decoding, ink=decoding.ink and are_drawings(samples)) if decoding else suited
        del samples
        shape = (len(files), *decoding.shape)
        pixels = cached_images(f"{tree.root.resolve()} {decoding!r}", signature, shape, _decoded(files, decoding))
    images = ImageSet(pixels, [label for _, label in classes], [len(members) for members in classes.values()])
    data = _as_data(name, path, images, [split for split, _ in classes], signature)
    return replace(data, drawings=suited.ink or decoding.ink, decoding=decoding)


def load_embeddings(path: Path, files: list[Path], name: str) -> Data:
    several, splits, _ = zip(*read_files(files, labelled=True), strict=True)
    stored = Embeddings.joined(several)
    if any(some is None for some in splits):
        row_splits = [""] * len(stored)
    else:
        indices, words = numbered(np.concatenate([np.ravel(some) for some in splits]))
        if unknown := [word for word in words if str(word).lower() not in SPLIT_WORDS]:
            raise InputError(f"{path} has the split {unknown[0]!r}. Each must be train, val or test.")
        row_splits = [SPLIT_WORDS[str(words[index]).lower()] for index in indices.tolist()]

    members = defaultdict(list)
    for row, (label, split) in enumerate(zip(stored.labels.tolist(), row_splits, strict=True)):
        members[str(stored.classes[label]), split].append(row)
    classes = sorted(members)
    grouped = stored.take(torch.tensor([row for key in classes for row in members[key]]))
    images = ImageSet(grouped, [label for label, _ in classes], [len(members[key]) for key in classes])
    return _as_data(name, path, images, [split for _, split in classes], file_signature(files))


def _as_data(name: str, path: Path, images: ImageSet, splits: Sequence[str | None], signature: str) -> Data:
    """The files give each class a split, or none."""
    given = [split for split in splits if split]
    if shared := [label for label, count in Counter(images.names).items() if count > 1]:
        warnings.warn(
            f"The splits of {name} share classes, so this is not a few-shot test: {listed(shared)}.", stacklevel=3
        )
    class_splits, identity = given or draw_splits(images.names), str(path.resolve())
    return Data(name, identity, images, class_splits, drawings=False, signature=signature, splits_drawn=not given)


def _readable(classes: Classes, tree: Tree, signature: str) -> Classes:
    files = [file for members in classes.values() for file in members]

    def check() -> tuple[np.ndarray, list[str | None]]:
        logger.info("Checking %s images", f"{len(files):,}")
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            return np.empty(0, np.uint8), list(pool.map(_fault, files))

    _, faults = cached(f"faults {tree.root} {bool(find_spec('pillow_heif'))}", signature, check)
    warn_of_skipped([fault for fault in faults if fault])
    whole = {file.path for file, fault in zip(files, faults, strict=True) if not fault}
    if not whole:
        raise InputError(f"No image of {tree.root} can be read.")
    classes = {key: [file for file in members if file.path in whole] for key, members in classes.items()}
    return {key: members for key, members in classes.items() if members}


def _fault(file: ImageFile) -> str | None:
    try:
        file.open()
    except UnreadableImageError as error:
        return str(error)
    return None


def _decoded(files: Sequence[ImageFile], decoding: Decoding) -> Iterator[np.ndarray]:
    logger.info("Decoding %s images (%s)", f"{len(files):,}", decoding)
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        for start in range(0, len(files), DECODED_AT_ONCE):
            some = files[start : start + DECODED_AT_ONCE]
            yield np.stack(list(pool.map(lambda file: decoding.pixels(file.open()), some)))

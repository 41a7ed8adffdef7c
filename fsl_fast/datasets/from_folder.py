"""A folder or a zip of images as a data set."""

import logging
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch

from fsl_fast._utils.errors import InputError, UnreadableImageError
from fsl_fast.datasets.cache import cached_images, cached_json, file_signature
from fsl_fast.datasets.images import Data, ImageSet, labelled_data
from fsl_fast.io.decoding import Decoding, are_drawings, suited_decoding
from fsl_fast.io.image_files import ImageFile, is_image_name, warn_of_skipped
from fsl_fast.io.layouts import Classes, find_classes
from fsl_fast.io.trees import Tree

SAMPLES = 48  # images that are looked at to choose a decoding
DECODED_AT_ONCE = 256

logger = logging.getLogger(__name__)


def load_folder(
    path: Path, name: str, image_size: int | None = None, decoding: Decoding | None = None, *, skip_broken: bool = False
) -> Data:
    with closing(open_tree(path)) as tree:
        signature = file_signature(tree.files())
        classes = dict(sorted(find_classes(tree).items(), key=lambda item: (item[0][1], item[0][0] or "")))
        if skip_broken:
            classes = _readable(classes, tree, signature)
        pictures = [picture for members in classes.values() for picture in members]
        samples = [picture.open() for picture in spread_sample(pictures)]
        suited = suited_decoding(samples, image_size)
        decoding = replace(decoding, ink=decoding.ink and are_drawings(samples)) if decoding else suited
        del samples
        shape = (len(pictures), *decoding.shape)
        pixels = cached_images(f"{tree.root.resolve()} {decoding!r}", signature, shape, _decoded(pictures, decoding))
    images = ImageSet(pixels, [label for _, label in classes], [len(members) for members in classes.values()])
    return labelled_data(
        name,
        path,
        images,
        [split for split, _ in classes],
        signature,
        drawings=suited.ink or decoding.ink,
        decoding=decoding,
    )


def open_tree(path: Path) -> Tree:
    """A folder that holds one zip, and no subfolders or images, stands for that zip."""
    tree = Tree(path)
    archives = [name for name in tree.names if name.lower().endswith(".zip")]
    if path.is_dir() and len(archives) == 1 and not any("/" in name or is_image_name(name) for name in tree.names):
        return Tree(path / archives[0])
    return tree


def spread_sample(pictures: Sequence[ImageFile]) -> Sequence[ImageFile]:
    return pictures[:: -(-len(pictures) // SAMPLES)]


def _readable(classes: Classes, tree: Tree, signature: str) -> Classes:
    pictures = [picture for members in classes.values() for picture in members]

    def check() -> list[str | None]:
        logger.info("Checking %s images", f"{len(pictures):,}")
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            return list(pool.map(_fault, pictures))

    faults = cached_json(f"faults {tree.root} {bool(find_spec('pillow_heif'))}", signature, check)
    warn_of_skipped([fault for fault in faults if fault])
    whole = {picture.path for picture, fault in zip(pictures, faults, strict=True) if not fault}
    if not whole:
        raise InputError(f"No image of {tree.root} can be read.")
    classes = {key: [picture for picture in members if picture.path in whole] for key, members in classes.items()}
    return {key: members for key, members in classes.items() if members}


def _fault(picture: ImageFile) -> str | None:
    try:
        picture.open()
    except UnreadableImageError as error:
        return str(error)
    return None


def _decoded(pictures: Sequence[ImageFile], decoding: Decoding) -> Iterator[np.ndarray]:
    logger.info("Decoding %s images (%s); later runs read them from the cache", f"{len(pictures):,}", decoding)
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        for start in range(0, len(pictures), DECODED_AT_ONCE):
            some = pictures[start : start + DECODED_AT_ONCE]
            yield np.stack(list(pool.map(lambda picture: decoding.pixels(picture.open()), some)))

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
from fsl_fast.io.image_files import ImageFile, open_tree, spread_sample, warn_of_skipped
from fsl_fast.io.layouts import Classes, find_classes
from fsl_fast.io.trees import Tree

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
        files = [file for members in classes.values() for file in members]
        samples = [file.open() for file in spread_sample(files)]
        suited = suited_decoding(samples, image_size)
        decoding = replace(decoding, ink=decoding.ink and are_drawings(samples)) if decoding else suited
        del samples
        shape = (len(files), *decoding.shape)
        pixels = cached_images(f"{tree.root.resolve()} {decoding!r}", signature, shape, _decoded(files, decoding))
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


def _readable(classes: Classes, tree: Tree, signature: str) -> Classes:
    files = [file for members in classes.values() for file in members]

    def check() -> list[str | None]:
        logger.info("Checking %s images", f"{len(files):,}")
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            return list(pool.map(_fault, files))

    faults = cached_json(f"faults {tree.root} {bool(find_spec('pillow_heif'))}", signature, check)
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

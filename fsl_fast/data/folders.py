"""A folder or a zip of images as a data set."""

import logging
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from fsl_fast.data.cache import cached_images, file_signature
from fsl_fast.data.decoding import Decoding, are_drawings, suited_decoding
from fsl_fast.data.images import Data, ImageSet, labelled_data
from fsl_fast.data.layouts import Opener, find_classes
from fsl_fast.data.trees import Tree

SAMPLES = 48  # images that are looked at to choose a decoding
DECODED_AT_ONCE = 256

logger = logging.getLogger(__name__)


def load_folder(path: Path, name: str, image_size: int | None = None, decoding: Decoding | None = None) -> Data:
    with closing(_tree(path)) as tree:
        classes = dict(sorted(find_classes(tree).items(), key=lambda item: (item[0][1], item[0][0] or "")))
        openers = [opener for members in classes.values() for opener in members]
        samples = [opener() for opener in openers[:: -(-len(openers) // SAMPLES)]]
        suited = suited_decoding(samples, image_size)
        decoding = replace(decoding, ink=decoding.ink and are_drawings(samples)) if decoding else suited
        del samples
        signature = file_signature(tree.files())
        shape = (len(openers), decoding.channels, decoding.size, decoding.size)
        pixels = cached_images(f"{tree.root.resolve()} {decoding!r}", signature, shape, _decoded(openers, decoding))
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


def _tree(path: Path) -> Tree:
    """A folder that holds one zip and no subfolders stands for that zip."""
    tree = Tree(path)
    archives = [name for name in tree.names if name.lower().endswith(".zip")]
    if path.is_dir() and len(archives) == 1 and not any("/" in name for name in tree.names):
        return Tree(path / archives[0])
    return tree


def _decoded(openers: Sequence[Opener], decoding: Decoding) -> Iterator[np.ndarray]:
    logger.info("Decoding %s images (%s); later runs read them from the cache", f"{len(openers):,}", decoding)
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        for start in range(0, len(openers), DECODED_AT_ONCE):
            some = openers[start : start + DECODED_AT_ONCE]
            yield np.stack(list(pool.map(lambda opener: decoding.pixels(opener()), some)))

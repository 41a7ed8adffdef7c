"""A folder or a zip of images, or files of embeddings, as a data set."""

import logging
import math
import warnings
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fsl_fast._utils.errors import InputError, UnreadableImageError, listed
from fsl_fast.datasets.cache import cached, cached_images, file_signature
from fsl_fast.datasets.groups import group_column, groups_of_files, groups_of_stored
from fsl_fast.datasets.images import Data, ImageSet
from fsl_fast.datasets.mapped import DecodedOnDemand, MappedImages
from fsl_fast.datasets.splits import draw_splits
from fsl_fast.io.coop import is_coop_split, read_coop_split
from fsl_fast.io.decoding import Decoding, are_drawings, sample_of, suited_decoding
from fsl_fast.io.image_files import ImageFile, open_tree, spread_sample, value_mapping_of, warn_of_skipped
from fsl_fast.io.inventory import check_skipping_keeps_classes
from fsl_fast.io.layouts import Classes, find_classes
from fsl_fast.io.load_options import AS_FOUND, LoadOptions, ValueMapping
from fsl_fast.io.opening import LOSS
from fsl_fast.io.splits import SPLIT_WORDS
from fsl_fast.store.embedding_files import read_files
from fsl_fast.store.feature_set import FeatureSet, numbered

DECODED_AT_ONCE = 256  # images
MAX_DECODED_AHEAD = 1 << 27  # bytes, of images that are read once

logger = logging.getLogger(__name__)


def load_folder(
    path: Path,
    name: str,
    image_size: int | None = None,
    decoding: Decoding | None = None,
    *,
    skip_broken: bool = False,
    read_once: bool = False,
    load_options: LoadOptions = AS_FOUND,
    finds_value_mapping: bool = True,
    is_published: bool = False,
    groups: Any = None,
) -> Data:
    """Load a folder or a zip of labelled images, or a split file of CoOp.

    With `read_once`, as for a test, a large set is not decoded ahead, so only the split that is used ever is.
    With no `decoding`, photos are kept whole, unless the set `is_published`: a benchmark's protocol crops them.
    """
    load_options = replace(load_options, group_column=group_column(groups))
    with ExitStack() as stack:
        if is_coop_split(path):
            root, classes = path, read_coop_split(path)
            signature = file_signature([path, *(Path(file.path) for members in classes.values() for file in members)])
        else:
            tree = stack.enter_context(closing(open_tree(path)))
            root, signature = tree.root, file_signature(tree.files())
            classes = find_classes(tree, load_options)
        files = [file for members in classes.values() for file in members]
        value_mapping = load_options.value_mapping
        if decoding:
            value_mapping = value_mapping | decoding.value_mapping
        if finds_value_mapping:
            value_mapping = value_mapping_of(files, value_mapping)
        if skip_broken:
            classes = _readable(classes, root, signature, value_mapping)
            files = [file for members in classes.values() for file in members]
        group_names = None if groups is None else groups_of_files(files, groups, name)
        decoding, drawings = _choose_decoding(files, image_size, decoding, value_mapping, is_published)
        shape = (len(files), *decoding.shape)
        pixels: Tensor | MappedImages
        if read_once and math.prod(shape) > MAX_DECODED_AHEAD:
            on_demand = DecodedOnDemand(files, decoding)
            pixels = MappedImages.of(on_demand)
            weakref.finalize(on_demand, stack.pop_all().close)  # a zip stays open while its images may be read
        else:
            key = f"{root.resolve()} {decoding!r} {load_options} {len(files)}"
            pixels = cached_images(key, signature, shape, _decoded_batches(files, decoding))
    counts = [len(members) for members in classes.values()]
    images = ImageSet(pixels, [label for _, label in classes], counts, groups=group_names)
    data = _as_data(name, path, images, [split for split, _ in classes], signature)
    data = replace(data, drawings=drawings, decoding=decoding)

    if not decoding.crops:
        return data
    load_uncropped = partial(
        load_folder,
        path,
        name,
        decoding=decoding.whole(),
        skip_broken=skip_broken,
        read_once=read_once,
        load_options=load_options,
        finds_value_mapping=False,
        groups=groups,
    )
    return replace(data, whole=load_uncropped)


def _choose_decoding(
    files: list[ImageFile],
    image_size: int | None,
    wanted: Decoding | None,
    value_mapping: ValueMapping,
    is_published: bool,
) -> tuple[Decoding, bool]:
    """Return the decoding that is `wanted`, or else one that suits the images, and whether they are drawings."""
    samples = [sample_of(file.open(value_mapping=value_mapping)) for file in spread_sample(files)]
    suited = suited_decoding(samples, image_size)
    if is_published and not suited.ink:
        suited = replace(suited, fit="crop")
    decoding = replace(wanted, ink=wanted.ink and are_drawings(samples)) if wanted else suited
    decoding = decoding.with_value_mapping(value_mapping)
    return decoding, suited.ink or decoding.ink


def load_embeddings(path: Path, files: list[Path], name: str, groups: Any = None) -> Data:
    """Load the `files` of labelled embeddings that `path` names, with the rows of each class together."""
    parts, splits, _ = zip(*read_files(files, labelled=True), strict=True)
    stored = FeatureSet.joined(parts)
    row_splits = _row_splits(path, splits, len(stored))

    members = defaultdict(list)
    for row, (label, split) in enumerate(zip(stored.labels.tolist(), row_splits, strict=True)):
        members[str(stored.classes[label]), split].append(row)
    classes = sorted(members)
    order = torch.tensor([row for key in classes for row in members[key]])
    group_names = None if groups is None else groups_of_stored(stored, groups)[order.numpy()]
    counts = [len(members[key]) for key in classes]
    images = ImageSet(stored.vectors(order), [label for label, _ in classes], counts, groups=group_names)
    data = _as_data(name, path, images, [split for _, split in classes], file_signature(files))
    data = replace(data, encoder=stored.encoder)
    if not stored.has_layers:
        return data
    return replace(data, with_layers=lambda: stored.take(order).as_rows().unflatten(1, (stored.layout.layers, -1)))


def _row_splits(path: Path, splits_of_files: Sequence[np.ndarray | None], num_rows: int) -> list[str]:
    """Return the split of each row, or "" for all of them unless every file gives its splits."""
    given = [np.ravel(splits) for splits in splits_of_files if splits is not None]
    if len(given) < len(splits_of_files):
        return [""] * num_rows
    indices, words = numbered(np.concatenate(given))
    unknown = [word for word in words if str(word).lower() not in SPLIT_WORDS]
    if unknown:
        raise InputError(f"{path} has the split {unknown[0]!r}. Each must be train, val or test.")
    return [SPLIT_WORDS[str(words[index]).lower()] for index in indices.tolist()]


def _as_data(name: str, path: Path, images: ImageSet, splits: Sequence[str | None], signature: str) -> Data:
    """Return the data set. The files give a split either to every class or to none, and then splits are drawn."""
    given = [split for split in splits if split]
    shared = [label for label, count in Counter(images.names).items() if count > 1]
    if shared:
        warnings.warn(
            f"The splits of {name} share classes, so this is not a few-shot test: {listed(shared)}.", stacklevel=3
        )
    class_splits = given or draw_splits(images.names)
    identity = str(path.resolve())
    return Data(name, identity, images, class_splits, drawings=False, signature=signature, splits_drawn=not given)


def _readable(classes: Classes, root: Path, signature: str, value_mapping: ValueMapping) -> Classes:
    """Leave out the images that cannot be read, with a warning. The result of the check is cached."""
    files = [file for members in classes.values() for file in members]

    def check() -> tuple[np.ndarray, list[str | None]]:
        logger.info("Checking %s images", f"{len(files):,}")
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            return np.empty(0, np.uint8), list(pool.map(partial(_why_unreadable, value_mapping), files))

    _, reasons = cached(f"faults {root} {value_mapping!r} {[file.path for file in files]}", signature, check)
    warn_of_skipped([reason for reason in reasons if reason])
    readable = {file.path for file, reason in zip(files, reasons, strict=True) if not reason}
    if not readable:
        raise InputError(f"No image of {root} can be read.")
    classes = {key: [file for file in members if file.path in readable] for key, members in classes.items()}
    kept = {key: members for key, members in classes.items() if members}
    check_skipping_keeps_classes((label for _, label in classes), (label for _, label in kept))
    return kept


def _why_unreadable(value_mapping: ValueMapping, file: ImageFile) -> str | None:
    """Return why the image cannot be read as the others are, or None if it can."""
    try:
        return file.open(value_mapping=value_mapping).info.get(LOSS)
    except UnreadableImageError as error:
        return str(error)


def _decoded_batches(files: Sequence[ImageFile], decoding: Decoding) -> Iterator[np.ndarray]:
    logger.info("Decoding %s images (%s)", f"{len(files):,}", decoding)
    images = DecodedOnDemand(files, decoding)
    for rows in torch.arange(len(files)).split(DECODED_AT_ONCE):
        yield images.decode(rows, torch.get_num_threads()).numpy()

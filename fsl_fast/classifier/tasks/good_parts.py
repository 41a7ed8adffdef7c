"""Reads an inspector's photos. One bad part among its good ones would teach it to pass their like."""

import logging
import os
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from fsl_fast._utils.errors import InputError, NoClassesError, listed
from fsl_fast.classifier.examples import (
    Examples,
    ImageList,
    read_examples,
    read_labelled_images,
    read_photos,
    read_unlabelled,
)
from fsl_fast.classifier.pairs import unpack
from fsl_fast.io.columns import NoLikelyLabelsError
from fsl_fast.io.image_files import ImageFile
from fsl_fast.io.inspection import GOOD, good_among, is_bad, is_batch, part_of_category
from fsl_fast.io.listings import SUFFIXES, masks_among
from fsl_fast.io.load_options import LoadOptions
from fsl_fast.io.splits import FOR_SUPPORT, FOR_TEST
from fsl_fast.store.embedding_files import embedding_files
from fsl_fast.store.feature_set import FeatureSet, Label

logger = logging.getLogger(__name__)


def read_good(given: Any, options: LoadOptions, label: Label) -> Examples:
    """Read images in any arrangement, and give all that label. Where folders or a table say so, only the good ones."""
    paths = _paths(given, f"train/{GOOD}")
    if not paths:
        return read_examples(_good_items(given), labelled=False, load_options=options).all_labelled(label)
    bad = [str(path) for path in paths if path.is_dir() and is_bad(path.name)]
    if bad and len(paths) > 1:  # a shell's * names every folder
        raise InputError(f"These folders are named for bad parts: {listed(bad)}. Leave them out, or rename them.")
    masks = masks_among(str(path) for path in paths if not _is_a_set(path))  # a shell's * names them too
    if masks:
        logger.info("Left out, as masks: %s (%s)", f"{len(masks):,}", listed(sorted(masks), 3))
    files = [file for path in paths if str(path) not in masks for file in _good_files(path, options)]
    return Examples([ImageList(files)]).all_labelled(label)


def read_test(given: Any, labels: Any, options: LoadOptions) -> Examples:
    """Read good and bad parts. Of a set with splits, only the test split is taken."""
    given = _paths(given, "test") or given
    options = replace(options, multi_label=False)  # "scratch, dent" is one more kind of bad part
    return read_examples(given, labels, labelled=True, known=[GOOD], load_options=options, splits=FOR_TEST)


def _good_items(given: Any) -> Any:
    """Return examples that are in memory. If they come with labels of several classes, return only the good ones."""
    if isinstance(given, Examples | FeatureSet):
        return given
    items, labels = unpack(given, has_labels=False, by_name=True)
    classes = sorted({str(label) for label in labels or ()})
    if labels is None or len(classes) == 1:
        return items
    good = good_among(classes)
    if not good:
        raise InputError(f"The good parts have several labels: {listed(classes, 3)}. Give only the good ones.")
    return [item for item, label in zip(items, labels, strict=True) if str(label) in good]


def _is_a_set(path: Path) -> bool:
    return path.is_dir() or path.suffix.lower() in (".zip", *SUFFIXES)


def _good_files(path: Path, options: LoadOptions) -> Sequence[ImageFile]:
    if embedding_files(path) or not _is_a_set(path):
        return read_unlabelled([path], options).as_images().files
    labelled, options = None, replace(options, multi_label=False)  # "scratch, dent" is just not good
    # It need have no labels. But those that it has must be clear, since they may call some parts bad.
    with suppress(NoClassesError, NoLikelyLabelsError), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Images of .* that have no class")
        labelled = read_labelled_images(path, options, of_good_parts=True).of_split(FOR_SUPPORT, path)
    if labelled is None or labelled.labels is None:
        if path.is_dir() and is_bad(path.name):
            warnings.warn(f"{path} is taken for good parts, whatever its name says.", stacklevel=4)
        return read_photos(path, options).of_split(FOR_SUPPORT, path).files

    classes = sorted(set(labelled.labels), key=str)
    good = good_among(classes)
    if good:
        others = [str(label) for label in classes if label not in good]
        if others:
            warnings.warn(f"Only the good parts of {path} are used, and not: {listed(others)}.", stacklevel=4)
        elif not labelled.splits and path.is_dir():
            return read_photos(path, options, quiet=True).of_split(FOR_SUPPORT, path).files
        return [file for file, label in zip(labelled.files, labelled.labels, strict=True) if label in good]

    bad = [str(label) for label in classes if is_bad(label)]
    if bad:
        fix = "Give only the good ones, or name their class 'good'."
        raise InputError(f"{path} has bad parts too: {listed(bad)}. {fix}")
    if len(classes) > 1:
        names = listed([str(label) for label in classes])
        if not all(map(_lies_in_a_batch, labelled.files, labelled.labels)):
            raise InputError(
                f"{path} has several classes, and none is called good: {names}. Name the good class 'good'. "
                "If several are good, give each one's folder, or give them all the label 'good'."
            )
        logger.info("All of these in %s are taken for good parts: %s", path, names)
    if labelled.splits:
        return labelled.files
    return read_photos(path, options, quiet=True).of_split(FOR_SUPPORT, path).files


def _lies_in_a_batch(file: ImageFile, label: Label) -> bool:
    """Return whether a photo's label is only its folder's name, which tells when or of which part it was taken."""
    return str(label) in Path(file.path).parent.as_posix() and all(map(is_batch, str(label).split("/")))


def _paths(given: Any, part: str) -> list[Path]:
    """Return the given paths, with that part in place of a category of MVTec AD. It is empty unless they are paths."""
    items = given if isinstance(given, list | tuple) else [given]
    if not all(isinstance(item, str | os.PathLike) for item in items):
        return []
    return [part_of_category(Path(item).expanduser(), part) for item in items]

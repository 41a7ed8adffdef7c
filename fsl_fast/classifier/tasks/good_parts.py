"""Reads an inspector's photos. One bad part among its good ones would teach it to pass their like."""

import os
import warnings
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from fsl_fast._utils.errors import InputError, listed
from fsl_fast.classifier.examples import Examples, ImageList, read_examples, read_labelled
from fsl_fast.io.image_files import ImageFile, is_image_name
from fsl_fast.io.inspection import GOOD, good_among, is_bad, part_of_category
from fsl_fast.io.load_options import LoadOptions
from fsl_fast.store.feature_set import Label


def read_good(given: Any, options: LoadOptions, label: Label) -> Examples:
    """Read images in any arrangement, and give all that label. Where folders or a table say so, only the good ones."""
    paths = _paths(given, f"train/{GOOD}")
    if not paths:
        return read_examples(given, labelled=False, load_options=options).all_labelled(label)
    files = [file for path in paths for file in _good_files(path, options)]
    return Examples([ImageList(files)]).all_labelled(label)


def read_test(given: Any, labels: Any, options: LoadOptions) -> Examples:
    """Read good and bad parts. Of a set with splits, only the test split is taken."""
    examples = read_examples(_paths(given, "test") or given, labels, labelled=True, load_options=options)
    return Examples([_of_split(each, "test") if isinstance(each, ImageList) else each for each in examples.sources])


def _good_files(path: Path, options: LoadOptions) -> Sequence[ImageFile]:
    all_files = read_examples([path], labelled=False, load_options=options).as_images().files
    labelled = None
    if not is_image_name(path.name):
        with suppress(InputError), warnings.catch_warnings(action="ignore"):  # it need have no labels
            labelled = _of_split(read_labelled([path], (), options).as_images(), "train")
    if labelled is None or labelled.labels is None:
        if path.is_dir() and is_bad(path.name):
            warnings.warn(f"{path} is taken for good parts, whatever its name says.", stacklevel=4)
        return all_files

    classes = sorted(set(labelled.labels), key=str)
    good = good_among(classes)
    if good:
        others = [str(label) for label in classes if label not in good]
        if others:
            warnings.warn(f"Only the good parts of {path} are used, and not: {listed(others)}.", stacklevel=4)
        elif not labelled.splits and path.is_dir():
            return all_files
        return [file for file, label in zip(labelled.files, labelled.labels, strict=True) if label in good]

    bad = [str(label) for label in classes if is_bad(label)]
    if bad:
        fix = "Give only the good ones, or name their class 'good'."
        raise InputError(f"{path} has bad parts too: {listed(bad)}. {fix}")
    if len(classes) > 1:
        warnings.warn(f"All of these in {path} are taken for good parts: {listed([*map(str, classes)])}.", stacklevel=4)
    return labelled.files if labelled.splits else all_files


def _of_split(images: ImageList, split: str) -> ImageList:
    """Return the images of that split, or all if there is no such split."""
    if not images.splits or split not in images.splits:
        return images
    return images.only([row for row, name in enumerate(images.splits) if name == split])


def _paths(given: Any, part: str) -> list[Path]:
    """Return the given paths, with that part in place of a category of MVTec AD. It is empty unless they are paths."""
    items = given if isinstance(given, list | tuple) else [given]
    if not all(isinstance(item, str | os.PathLike) for item in items):
        return []
    return [part_of_category(Path(item).expanduser(), part) for item in items]

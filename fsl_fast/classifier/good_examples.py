"""Reads an inspector's photos. One bad part among its good ones would teach it to pass their like."""

import os
import warnings
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from fsl_fast._utils.errors import InputError, listed
from fsl_fast.classifier.examples import Examples, ImageList, images_of, read_examples, read_labelled
from fsl_fast.io.image_files import ImageFile, is_image_name
from fsl_fast.io.inspection import GOOD, good_among, is_bad, part_of_category
from fsl_fast.io.load_options import LoadOptions
from fsl_fast.store.embeddings import Label


def read_good(examples: Any, load_options: LoadOptions, label: Label = GOOD) -> list[Examples]:
    """Images in any arrangement. Where folders or a table say that some are good, only those."""
    if paths := _paths(examples, f"train/{GOOD}"):
        files = [file for path in paths for file in _good_files(path, load_options)]
    else:
        files = list(images_of(read_examples(examples, labelled=False, load_options=load_options)).files)
    return [ImageList(files, [label] * len(files))]


def read_test(examples: Any, labels: Any, load_options: LoadOptions) -> list[Examples]:
    """Good and bad parts. Of a set with splits, its test split."""
    several = read_examples(_paths(examples, "test") or examples, labels, labelled=True, load_options=load_options)
    return [_of_split(images_of([some]), "test") for some in several]


def _good_files(path: Path, load_options: LoadOptions) -> Sequence[ImageFile]:
    files, labelled = images_of(read_examples([path], labelled=False, load_options=load_options)).files, None
    if not is_image_name(path.name):
        with suppress(InputError), warnings.catch_warnings(action="ignore"):  # it need have no labels
            labelled = _of_split(images_of(read_labelled([path], (), load_options)), "train")
    if labelled is None or labelled.labels is None:
        if path.is_dir() and is_bad(path.name):
            warnings.warn(f"{path} is taken for good parts, whatever its name says.", stacklevel=4)
        return files
    kinds = sorted(set(labelled.labels), key=str)
    if good := good_among(kinds):
        if others := [str(kind) for kind in kinds if kind not in good]:
            warnings.warn(f"Only the good parts of {path} are used, and not: {listed(others)}.", stacklevel=4)
        elif not labelled.splits and path.is_dir():
            return files
        return [file for file, kind in zip(labelled.files, labelled.labels, strict=True) if kind in good]
    if bad := [str(kind) for kind in kinds if is_bad(kind)]:
        raise InputError(
            f"{path} has bad parts too: {listed(bad)}. Give only the good ones, or name their class 'good'."
        )
    if len(kinds) > 1:
        warnings.warn(
            f"All of these in {path} are taken for good parts: {listed(list(map(str, kinds)))}.", stacklevel=4
        )
    return labelled.files if labelled.splits else files


def _of_split(images: ImageList, split: str) -> ImageList:
    if not (images.splits and images.labels and split in images.splits):
        return images
    rows = [row for row, own in enumerate(images.splits) if own == split]
    return ImageList([images.files[x] for x in rows], [images.labels[x] for x in rows], [split] * len(rows))


def _paths(examples: Any, part: str) -> list[Path]:
    """With that `part` in place of a category of MVTec AD. Empty unless they are paths."""
    given = examples if isinstance(examples, list | tuple) else [examples]
    are_paths = all(isinstance(x, str | os.PathLike) for x in given)
    return [part_of_category(Path(x).expanduser(), part) for x in given] if are_paths else []

"""Reads an inspector's known bad parts with their kinds and marks, and the mask of what it is to ignore."""

import os
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fsl_fast._utils.errors import InputError, NoClassesError, listed
from fsl_fast.classifier.examples import Examples, ImageList, as_image_file, read_examples, read_labelled
from fsl_fast.classifier.pairs import unpack
from fsl_fast.classifier.tasks.marked_photos import with_marks
from fsl_fast.io.columns import NoLikelyLabelsError
from fsl_fast.io.image_files import ImageFile, is_image_name
from fsl_fast.io.inspection import NEW_KIND, good_among
from fsl_fast.io.load_options import LoadOptions
from fsl_fast.io.marks.legend import BACKGROUND, UNMARKED
from fsl_fast.methods.parts.ignoring import is_seen
from fsl_fast.store.features import Patches

DEFECT = "defect"  # the kind of a bad part that nothing names
MASK_SIDE = 256  # the most cells along a side of the mask that is kept
MAX_STRETCH = 1.05  # between the shapes of that mask and of a good photo


def read_bad(given: Any, labels: Any, masks: Any, options: LoadOptions) -> Examples:
    """Read photos of bad parts. Their kind is their label, or else their folder's name or the class of their marks."""
    items, own_labels = unpack(given, has_labels=labels is not None, by_name=True)
    labels = own_labels if labels is None else labels
    if labels is None and len(items) and all(isinstance(item, str | os.PathLike) for item in items):
        paths = [Path(item).expanduser() for item in items]
        loose = [path for path in paths if is_image_name(path.name) and not path.is_dir()]
        lists = [_read_set(path, options) for path in paths if path not in loose]
        if loose:
            lists.insert(0, (_flat(loose, DEFECT, options), False))
    elif labels is None:
        lists = [(_flat(items, DEFECT, options), False)]
    else:
        lists = [(read_examples(items, labels, labelled=True, load_options=options).as_images(), True)]
    photos = Examples([images for images, _ in lists]).as_images()
    is_labelled = [has_labels for images, has_labels in lists for _ in images.files]
    assert photos.labels is not None
    kinds = [str(label) for label in photos.labels]
    if masks is not None:
        photos = with_marks(photos, masks, options)
        triples = zip(photos.files, kinds, is_labelled, strict=True)
        kinds = [kind if has_label else _marked_class(file) or kind for file, kind, has_label in triples]

    good = good_among(set(kinds))
    if good == set(kinds):
        raise InputError(f"The bad parts are called {listed(sorted(kinds)[:1])}. Give good parts as --good.")
    if good:
        warnings.warn(f"These are not taken for bad parts: {listed(sorted(map(str, good)))}.", stacklevel=2)
    photos = replace(photos, labels=[DEFECT if kind in (BACKGROUND, NEW_KIND) else kind for kind in kinds])
    return Examples([photos.only([row for row, kind in enumerate(kinds) if kind not in good])])


def read_ignored(given: Any) -> Tensor:
    """Return the ignored share of each cell of the picture, from a mask that is white where it is to be ignored."""
    if isinstance(given, np.ndarray | Tensor) and given.ndim == 2:
        name, values = "The mask", np.asarray(given).astype(float)
    else:
        file = as_image_file(given)
        name, values = file.path, np.asarray(file.open().convert("RGB")).max(2)
    is_ignored = torch.from_numpy(values > values.max() / 2)  # it may hold 0 and 1, or 0 and 255
    if is_ignored.all() or not is_ignored.any():
        raise InputError(f"{name} must be white where the picture is to be ignored, and black elsewhere. It is plain.")
    scale = min(MASK_SIDE / max(values.shape), 1)
    size = max(round(scale * values.shape[0]), 1), max(round(scale * values.shape[1]), 1)
    return functional.adaptive_avg_pool2d(is_ignored[None].float(), size)[0]


def check_ignored(ignored: Tensor, photos: Sequence[Patches]) -> None:
    """Refuse a mask that has the shape of none of the good photos, or that leaves nothing of one."""
    ratio = ignored.shape[0] / ignored.shape[1]
    if not any(1 / MAX_STRETCH <= ratio * photo.size[1] / photo.size[0] <= MAX_STRETCH for photo in photos):
        height, width = photos[0].size
        raise InputError(f"The mask of --ignore has another shape than the photos. Draw it at {width} × {height}.")
    if not all(is_seen(ignored, grid).any() for grid in {photo.grid for photo in photos}):
        raise InputError("The mask of --ignore leaves no whole patch to inspect. White is what is ignored.")


def _read_set(path: Path, options: LoadOptions) -> tuple[ImageList, bool]:
    """Return the photos of a folder, a zip or a table, and whether it labels them."""
    with suppress(NoClassesError, NoLikelyLabelsError):
        return read_labelled([path], (), replace(options, multi_label=False)).as_images(), True
    return _flat([path], path.resolve().name if path.is_dir() else path.stem, options), False


def _flat(given: Any, kind: str, options: LoadOptions) -> ImageList:
    files = read_examples(given, labelled=False, load_options=options).as_images().files
    files = [file for file in files if not file.is_mask]
    return ImageList(files, [kind] * len(files))


def _marked_class(file: ImageFile) -> str | None:
    """Return the class that covers most of a photo, if its marks tell several kinds of defect apart."""
    if file.marks is None:
        return None
    legend = file.marks.legend
    numbers = [number for number in legend.names if number != legend.background]
    if len(numbers) < 2:
        return None
    counts = np.bincount(file.marks.read().numbers.ravel(), minlength=UNMARKED + 1)[numbers]
    return legend.names[numbers[counts.argmax()]] if counts.any() else None

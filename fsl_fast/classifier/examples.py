"""From what the user hands over to images or stored features, with their labels if they have any."""

import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from PIL import Image

from fsl_fast._utils.errors import InputError, NoClassesError, listed
from fsl_fast.classifier.arrays import as_feature_set, check_not_continuous, check_not_measured, checked_labels, is_row
from fsl_fast.classifier.pairs import unpack
from fsl_fast.classifier.sorting import folder_name
from fsl_fast.io import listings
from fsl_fast.io.folder_tables import groups_in_tables, with_groups
from fsl_fast.io.image_files import ImageFile, is_image_name, open_tree
from fsl_fast.io.inventory import Inventory
from fsl_fast.io.label_sets import classes_among
from fsl_fast.io.layouts import find_classes
from fsl_fast.io.load_options import AS_FOUND, LoadOptions
from fsl_fast.io.spellings import known_spellings
from fsl_fast.io.splits import FOR_SUPPORT, SPLIT_WORDS, splits_of_images
from fsl_fast.store.embedding_files import are_large, embedding_files, read_embeddings, read_files
from fsl_fast.store.feature_set import NO_PATCHES, FeatureSet, Label, numbered

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ImageList:
    files: Sequence[ImageFile]
    labels: Sequence[Label] | None = None
    splits: Sequence[str] | None = None

    @property
    def classes(self) -> Sequence[Label]:
        return [] if self.labels is None else list(set(self.labels))

    def only(self, rows: Sequence[int]) -> "ImageList":
        return ImageList(
            [self.files[row] for row in rows],
            None if self.labels is None else [self.labels[row] for row in rows],
            None if self.splits is None else [self.splits[row] for row in rows],
        )

    def of_split(self, wanted: Sequence[str], source: object) -> "ImageList":
        """Return the first of the `wanted` splits that there is, or all the images if there is none."""
        rows = _rows_of_split(self.splits or (), wanted, self.labels, source)
        return self if rows is None else self.only(rows)


@dataclass(frozen=True)
class Examples:
    """All that a user gave in one argument, in its order: images that are still to be encoded, and stored features."""

    sources: Sequence[ImageList | FeatureSet] = ()

    def __bool__(self) -> bool:
        return bool(self.sources)

    @property
    def classes(self) -> list[Label]:
        return list({label for source in self.sources for label in source.classes})

    @property
    def image_lists(self) -> list[ImageList]:
        return [source for source in self.sources if isinstance(source, ImageList)]

    @property
    def files(self) -> list[ImageFile]:
        return [file for images in self.image_lists for file in images.files]

    @property
    def stored(self) -> list[FeatureSet]:
        return [source for source in self.sources if isinstance(source, FeatureSet)]

    def as_images(self, refusal: str = NO_PATCHES) -> ImageList:
        """Return all as one list. Stored features are refused with that message, which takes their name."""
        if self.stored:
            raise InputError(refusal.format(self.stored[0].source))
        lists = self.image_lists
        labels, splits = None, None
        if all(images.labels is not None for images in lists):
            labels = [label for images in lists if images.labels is not None for label in images.labels]
        if all(images.splits for images in lists):
            splits = [split for images in lists for split in images.splits or ()]
        return ImageList(self.files, labels, splits)

    def all_labelled(self, label: Label) -> "Examples":
        """Return the examples with this one label."""
        sources: list[ImageList | FeatureSet] = []
        for source in self.sources:
            if isinstance(source, ImageList):
                sources.append(ImageList(source.files, [label] * len(source.files)))
            else:
                sources.append(replace(source, labels=torch.zeros_like(source.labels), classes=[label]))
        return Examples(sources)


def read_examples(
    given: Any,
    labels: Any = None,
    *,
    labelled: bool,
    known: Sequence[Label] = (),
    load_options: LoadOptions = AS_FOUND,
    splits: Sequence[str] = (),
) -> Examples:
    """Read examples in any form that the classifier takes. `known` are the classes that it has so far.

    Of labelled files that have splits, only the first of `splits` that they have is read.
    """
    if isinstance(given, Examples):  # they were read early, so that a mistake showed before any long work
        return given
    if isinstance(given, FeatureSet):
        return Examples([_relabelled(given, labels, labelled)])
    knows_names = any(isinstance(label, str) for label in known)
    items, own_labels = unpack([] if given is None else given, has_labels=labels is not None, by_name=knows_names)
    if labelled and labels is None:
        labels = own_labels
    if not len(items):
        raise InputError("There are no examples.")
    if labels is None and all(isinstance(item, str | os.PathLike) for item in items):
        if labelled:
            return read_labelled(items, known, load_options, splits)
        return read_unlabelled(items, load_options, keeps_masks=True)
    if labels is not None:
        labels = checked_labels(labels, len(items))
        if not known:
            check_not_measured(labels)
    elif labelled:
        raise _no_labels_error()
    if not isinstance(items[0], str | os.PathLike | Image.Image | ImageFile) and is_row(items[0]):
        return Examples([as_feature_set(items, labels)])
    return Examples([ImageList([as_image_file(item, index) for index, item in enumerate(items)], labels)])


def read_labelled(
    paths: Sequence[str | os.PathLike],
    known: Sequence[Label] = (),
    load_options: LoadOptions = AS_FOUND,
    splits: Sequence[str] = (),
) -> Examples:
    """Read folders or zips of class folders, tables, or stored embeddings. `splits` is as in `read_examples`."""
    located, mapped = _locate(paths)
    sources: list[ImageList | FeatureSet] = []
    for path, stored in located:
        if stored:
            sources.append(_labelled_embeddings(path, stored, mapped, splits))
            continue
        so_far = [*known, *Examples(sources).classes]
        images = read_labelled_images(path, replace(load_options, known_classes=tuple(map(str, so_far))))
        _check_support_has_every_class(images.splits or (), splits, images.labels or (), path)
        images = images.of_split(splits, path)
        if _is_table(path):
            images = _with_known_spellings(images, so_far, path)
        sources.append(images)
    renamed: list[ImageList | FeatureSet] = []
    for source in sources:
        if isinstance(source, ImageList):
            of_others = {label for other in sources if other is not source for label in other.classes}
            renamed.append(_with_known_names(source, of_others.union(known)))
        else:
            renamed.append(source)
    return Examples(renamed)


def read_unlabelled(
    paths: Sequence[str | os.PathLike], load_options: LoadOptions = AS_FOUND, *, keeps_masks: bool = False
) -> Examples:
    """Read paths as `read_labelled` does. Each may also be an image, or a folder of images in any arrangement.

    A shell's * names masks along with their photos. They are left out, or with `keeps_masks` only marked.
    """
    sources: list[ImageList | FeatureSet] = []
    files: list[ImageFile] = []
    located, mapped = _locate(paths)
    masks = listings.masks_among(str(path) for path, _ in located if is_image_name(path.name) and path.is_file())
    if masks and not keeps_masks:
        logger.info("Left out, as masks: %s (%s)", f"{len(masks):,}", listed(sorted(masks), 3))
    for path, stored in located:
        if str(path) in masks:
            if keeps_masks:
                files.append(replace(ImageFile.of_file(path), is_mask=True))
            continue
        if not stored:
            files += read_photos(path, load_options).files
            continue
        if files:
            sources.append(ImageList(files))
            files = []
        sources.append(read_embeddings(stored, labelled=False, mapped=mapped))
    if files:
        sources.append(ImageList(files))
    return Examples(sources)


def read_photos(path: Path, load_options: LoadOptions, *, quiet: bool = False) -> ImageList:
    """Read an image, or the photos of a table, a folder or a zip, with their splits and without labels.

    Unless `quiet`, the files of a folder that are left out are counted in the log.
    """
    if _is_table(_existing(path)):
        return replace(_as_list(listings.read_listing(path, load_options, labelled=False)), labels=None)
    if not path.is_dir() and path.suffix.lower() != ".zip":
        return ImageList([ImageFile.of_file(path)])
    inventory = Inventory(open_tree(path))
    files = with_groups([inventory.take(name) for name in inventory.photos], groups_in_tables(inventory, load_options))
    if not files:
        left_out = inventory.left_out()
        raise InputError(f"{path} holds no images." + (f" Its files are left out as {left_out}." if left_out else ""))
    if not quiet:
        inventory.log()
    split_of = splits_of_images(inventory.photos)
    return ImageList(files, splits=[split_of.get(name, "") for name in inventory.photos] if split_of else None)


def read_with_any_labels(paths: Sequence[str | os.PathLike], load_options: LoadOptions) -> Examples:
    """Read paths with their labels if they have any."""
    if not any(is_image_name(path.name) or embedding_files(path) for path in map(_existing, paths)):
        with suppress(NoClassesError):
            return read_labelled(paths, (), load_options)
    return read_unlabelled(paths, load_options)


def as_image_file(image: Any, index: int = 0) -> ImageFile:
    """Return a path, a PIL image or an array as a file. `index` names one that has no path."""
    if isinstance(image, ImageFile):
        return image
    if isinstance(image, str | os.PathLike):
        return ImageFile.of_file(Path(image).expanduser())
    return ImageFile.in_memory(f"image {index}", image)


def _relabelled(features: FeatureSet, labels: Any, labelled: bool) -> FeatureSet:
    if labels is not None:
        indices, classes = numbered(checked_labels(labels, len(features)))
        return replace(features, labels=indices, classes=classes)
    if labelled and not features.classes:
        raise _no_labels_error()
    return features


def _no_labels_error() -> InputError:
    return InputError("Give a label for each example (y should be a 1d array), or a folder of class folders.")


def _locate(paths: Sequence[str | os.PathLike]) -> tuple[list[tuple[Path, list[Path]]], bool]:
    """Return each path with its files of embeddings, and whether those are together too large to copy."""
    located = [(path, embedding_files(path)) for path in map(_existing, paths)]
    return located, are_large([file for _, stored in located for file in stored])


def _existing(typed: str | os.PathLike) -> Path:
    path = Path(typed).expanduser()
    if not (path.exists() or embedding_files(path)):
        raise InputError(f"{path} does not exist.")
    return path


def _is_table(path: Path) -> bool:
    return path.is_file() and path.suffix.lower() in listings.SUFFIXES


def _labelled_embeddings(path: Path, stored: list[Path], mapped: bool, wanted: Sequence[str]) -> FeatureSet:
    files = read_files(stored, labelled=True, mapped=mapped)
    features = FeatureSet.joined([file.features for file in files])
    check_not_continuous(np.array(features.classes))
    if not wanted or any(file.splits is None for file in files):
        return features
    indices, words = numbered(np.concatenate([np.ravel(file.splits) for file in files]))
    splits = [SPLIT_WORDS.get(str(word).lower(), "") for word in words]
    labels = [features.classes[label] for label in features.labels.tolist()]
    split_of_row = [splits[index] for index in indices.tolist()]
    _check_support_has_every_class(split_of_row, wanted, labels, path)
    rows = _rows_of_split(split_of_row, wanted, labels, path)
    if rows is None:
        return features
    return features.only(torch.zeros(len(features), dtype=torch.bool).index_fill_(0, torch.tensor(rows), True))


def read_labelled_images(path: Path, load_options: LoadOptions, *, of_good_parts: bool = False) -> ImageList:
    """Read all the splits of a table, a folder or a zip. `of_good_parts` is as in `find_classes`."""
    if _is_table(_existing(path)):
        return _as_list(listings.read_listing(path, load_options))
    if path.is_file() and path.suffix.lower() != ".zip":
        raise InputError(f"{path} has no labels. Give a folder or a zip of class folders, a table or embeddings.")
    classes = find_classes(open_tree(path), load_options, of_good_parts=of_good_parts)
    return _as_list([(split, label, file) for (split, label), members in classes.items() for file in members])


def _as_list(entries: Sequence[tuple[str | None, str, ImageFile]]) -> ImageList:
    splits, labels, files = zip(*entries, strict=True)
    return ImageList(files, labels, splits if all(splits) else None)


def _check_support_has_every_class(
    splits: Sequence[str], wanted: Sequence[str], labels: Sequence[Label], source: object
) -> None:
    """Refuse a support set whose part lacks a class. Splits that share no class, as in a benchmark, are meant so."""
    split = next((name for name in wanted if name in splits), None)
    if split is None or wanted != FOR_SUPPORT:
        return
    used = {label for label, name in zip(labels, splits, strict=True) if name == split}
    others = {label for label, name in zip(labels, splits, strict=True) if name != split}
    absent = sorted(classes_among(others) - classes_among(used))
    if absent and classes_among(others) & classes_among(used):
        raise InputError(
            f"The {split} part of {source} lacks classes of its other parts: {listed(absent)}. "
            "Move some of their examples into it, or give that part alone."
        )


def _rows_of_split(
    splits: Sequence[str], wanted: Sequence[str], labels: Sequence[Label] | None, source: object
) -> list[int] | None:
    """Return the rows of the first `wanted` split that there is, and log the choice. None stands for all rows."""
    present = set(splits)
    split = next((name for name in wanted if name in present), None)
    if split is None or len(present) == 1:
        return None
    rows = [row for row, name in enumerate(splits) if name == split]
    message = f"{source} has splits. Its {split} part is used: {len(rows):,} of {len(splits):,} images"
    if labels is not None:
        absent = classes_among(labels) - classes_among(labels[row] for row in rows)
        if absent:
            message += f", with none of {listed(sorted(absent))}"
    logger.info("%s", message)
    return rows


def _with_known_spellings(images: ImageList, known: Sequence[Label], path: Path) -> ImageList:
    """Spell the labels of a table as the classes that there are already."""
    spellings = known_spellings(map(str, images.classes), known)
    if images.labels is None or not spellings:
        return images
    changes = [f"{label!r} as {spelling!r}" for label, spelling in sorted(spellings.items())]
    logger.info("%s spells some classes in its own way. It is read with %s", path, listed(changes))
    return replace(images, labels=[spellings.get(str(label), label) for label in images.labels])


def _with_known_names(images: ImageList, known: set[Label]) -> ImageList:
    """Give the images of a folder that `--sort-into` made the names of their known classes.

    Such a folder spells a class in its own way, and loses a parent that all its classes share.
    """
    if images.labels is None or not known:
        return images
    by_folder = {PurePath(folder_name(label)).parts: label for label in known}

    def known_name(file: ImageFile, label: Label) -> Label:
        folders = PurePath(file.path).parent.parts
        label_parts = PurePath(str(label)).parts
        if label in known or folders[-len(label_parts) :] != label_parts:
            return label
        for length in range(len(label_parts), len(folders) + 1):
            if folders[-length:] in by_folder:
                return by_folder[folders[-length:]]
        return label

    return replace(images, labels=list(map(known_name, images.files, images.labels)))

"""From what the user hands over to images or stored features, with their labels if they have any."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path, PurePath
from typing import Any

import torch
from PIL import Image

from fsl_fast._utils.errors import InputError, NoClassesError
from fsl_fast.classifier.arrays import as_feature_set, as_sequence, checked_labels, is_row
from fsl_fast.classifier.sorting import folder_name
from fsl_fast.io import listings
from fsl_fast.io.image_files import ImageFile, is_image_name, open_tree
from fsl_fast.io.layouts import find_classes
from fsl_fast.io.load_options import AS_FOUND, LoadOptions
from fsl_fast.store.embedding_files import are_large, embedding_files, read_embeddings
from fsl_fast.store.feature_set import NO_PATCHES, FeatureSet, Label, numbered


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
    given: Any, labels: Any = None, *, labelled: bool, known: Sequence[Label] = (), load_options: LoadOptions = AS_FOUND
) -> Examples:
    """Read examples in any form that the classifier takes. `known` are the classes that it has so far."""
    if isinstance(given, Examples):  # they were read early, so that a mistake showed before any long work
        return given
    if isinstance(given, FeatureSet):
        return Examples([_relabelled(given, labels, labelled)])
    items = as_sequence([] if given is None else given, has_labels=labels is not None)
    if not len(items):
        raise InputError("There are no examples.")
    if labels is None and all(isinstance(item, str | os.PathLike) for item in items):
        return read_labelled(items, known, load_options) if labelled else read_unlabelled(items, load_options)
    if labels is not None:
        labels = checked_labels(labels, len(items))
    elif labelled:
        raise _no_labels_error()
    if not isinstance(items[0], str | os.PathLike | Image.Image | ImageFile) and is_row(items[0]):
        return Examples([as_feature_set(items, labels)])
    return Examples([ImageList([as_image_file(item, index) for index, item in enumerate(items)], labels)])


def read_labelled(
    paths: Sequence[str | os.PathLike], known: Sequence[Label] = (), load_options: LoadOptions = AS_FOUND
) -> Examples:
    """Read folders or zips of class folders, tables, or stored embeddings."""
    located, mapped = _locate(paths)
    sources = [_labelled_source(path, stored, mapped, load_options) for path, stored in located]
    renamed: list[ImageList | FeatureSet] = []
    for source in sources:
        if isinstance(source, ImageList):
            of_others = {label for other in sources if other is not source for label in other.classes}
            renamed.append(_with_known_names(source, of_others.union(known)))
        else:
            renamed.append(source)
    return Examples(renamed)


def read_unlabelled(paths: Sequence[str | os.PathLike], load_options: LoadOptions = AS_FOUND) -> Examples:
    """Read paths as `read_labelled` does. Each may also be an image, or a folder of images in any arrangement."""
    sources: list[ImageList | FeatureSet] = []
    files: list[ImageFile] = []
    located, mapped = _locate(paths)
    for path, stored in located:
        if not stored:
            files += _image_files(path, load_options)
            continue
        if files:
            sources.append(ImageList(files))
            files = []
        sources.append(read_embeddings(stored, labelled=False, mapped=mapped))
    if files:
        sources.append(ImageList(files))
    return Examples(sources)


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


def _labelled_source(path: Path, stored: list[Path], mapped: bool, load_options: LoadOptions) -> ImageList | FeatureSet:
    if stored:
        return read_embeddings(stored, labelled=True, mapped=mapped)
    if path.is_file() and path.suffix.lower() in listings.SUFFIXES:
        files, labels = zip(*listings.read_listing(path, load_options), strict=True)
        return ImageList(files, labels)
    if path.is_file() and path.suffix.lower() != ".zip":
        raise InputError(f"{path} has no labels. Give a folder or a zip of class folders, a table or embeddings.")
    classes = find_classes(open_tree(path), load_options)
    entries = [(file, label, split) for (split, label), members in classes.items() for file in members]
    files, labels, splits = zip(*entries, strict=True)
    return ImageList(files, labels, splits if all(splits) else None)


def _image_files(path: Path, load_options: LoadOptions) -> list[ImageFile]:
    if path.is_file() and path.suffix.lower() in listings.SUFFIXES:
        return [file for file, _ in listings.read_listing(path, load_options, labelled=False)]
    if not path.is_dir() and path.suffix.lower() != ".zip":
        return [ImageFile.of_file(path)]
    tree = open_tree(path)
    files = [ImageFile.in_tree(tree, name) for name in tree.names if is_image_name(name)]
    if not files:
        raise InputError(f"{path} holds no images.")
    return files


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

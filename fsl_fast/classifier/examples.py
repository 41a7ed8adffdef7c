"""From what the user hands over to images or embeddings, with their labels if they have any."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path, PurePath
from typing import Any, TypeAlias

from PIL import Image

from fsl_fast._utils.errors import InputError, NoClassesError
from fsl_fast.classifier.arrays import as_embeddings, as_sequence, checked_labels, is_row
from fsl_fast.classifier.sorting import folder_name
from fsl_fast.io import listings
from fsl_fast.io.image_files import ImageFile, is_image_name, open_tree
from fsl_fast.io.layouts import find_classes
from fsl_fast.io.load_options import AS_FOUND, LoadOptions
from fsl_fast.store.embedding_files import are_large, embedding_files, read_embeddings
from fsl_fast.store.embeddings import Embeddings, Label


@dataclass(frozen=True)
class ImageList:
    files: Sequence[ImageFile]
    labels: Sequence[Label] | None = None
    splits: Sequence[str] | None = None


Examples: TypeAlias = ImageList | Embeddings


def read_labelled(
    paths: Sequence[str | os.PathLike], known: Sequence[Label] = (), load_options: LoadOptions = AS_FOUND
) -> list[Examples]:
    """Each path is a folder or a zip of class folders, a CSV file, or stored embeddings."""
    found, mapped = _found(paths)
    several = [_labelled(path, stored, mapped, load_options) for path, stored in found]
    names = [classes_of([some]) for some in several]
    return [
        _with_known_names(some, set(known).union(*names[:index], *names[index + 1 :]))
        for index, some in enumerate(several)
    ]


def classes_of(several: Sequence[Examples]) -> list[Label]:
    labels = (some.classes if isinstance(some, Embeddings) else some.labels for some in several)
    return list({label for own in labels if own is not None for label in own})


def read_unlabelled(paths: Sequence[str | os.PathLike], load_options: LoadOptions = AS_FOUND) -> list[Examples]:
    """Each path may also be an image, or a folder of images in any arrangement."""
    several: list[Examples] = []
    files: list[ImageFile] = []
    found, mapped = _found(paths)
    for path, stored in found:
        if stored:
            several += [ImageList(files), read_embeddings(stored, labelled=False, mapped=mapped)]
            files = []
        else:
            files += _files(path, load_options)
    return [some for some in (*several, ImageList(files)) if isinstance(some, Embeddings) or some.files]


def read_with_any_labels(paths: Sequence[str | os.PathLike], load_options: LoadOptions) -> list[Examples]:
    if not any(is_image_name(path.name) or embedding_files(path) for path in map(_existing, paths)):
        with suppress(NoClassesError):
            return read_labelled(paths, (), load_options)
    return read_unlabelled(paths, load_options)


def joined(several: Sequence[Examples]) -> Examples:
    """Lists of images as one; or the first of any embeddings."""
    lists = [some for some in several if isinstance(some, ImageList)]
    if len(lists) < len(several):
        return next(some for some in several if isinstance(some, Embeddings))
    columns = ([getattr(some, key) for some in lists] for key in ("files", "labels", "splits"))
    return ImageList(*(None if any(x is None for x in own) else list(chain(*own)) for own in columns))  # type: ignore[arg-type]


def images_of(several: Sequence[Examples]) -> ImageList:
    """As one list, for their patches."""
    if isinstance(images := joined(several), Embeddings):
        raise InputError(f"Patches are taken from images, and {images.parts[0].source} holds embeddings.")
    return images


def read_examples(
    examples: Any,
    labels: Any = None,
    *,
    labelled: bool,
    known: Sequence[Label] = (),
    load_options: LoadOptions = AS_FOUND,
) -> list[Examples]:
    """From Python: as above, or a sequence of images or of their paths, or a 2-d array of embeddings."""
    examples = as_sequence([] if examples is None else examples, has_labels=labels is not None)
    if not len(examples):
        raise InputError("There are no examples.")
    if isinstance(examples[0], ImageList | Embeddings):  # read already, so that a mistake showed before any long work
        return examples
    are_paths = isinstance(examples[0], str | os.PathLike) and all(isinstance(x, str | os.PathLike) for x in examples)
    if labels is None and are_paths:
        return read_labelled(examples, known, load_options) if labelled else read_unlabelled(examples, load_options)
    if labels is None and labelled:
        raise InputError("Give a label for each example (y should be a 1d array), or a folder of class folders.")
    labels = None if labels is None else checked_labels(labels, len(examples))
    if not isinstance(examples[0], str | os.PathLike | Image.Image) and is_row(examples[0]):
        return [as_embeddings(examples, labels)]
    return [ImageList([_file(example, index) for index, example in enumerate(examples)], labels)]


def _found(paths: Sequence[str | os.PathLike]) -> tuple[list[tuple[Path, list[Path]]], bool]:
    """Each path with its files of embeddings, and whether those are together too large to copy."""
    found = [(path, embedding_files(path)) for path in map(_existing, paths)]
    return found, are_large([file for _, stored in found for file in stored])


def _existing(typed: str | os.PathLike) -> Path:
    path = Path(typed).expanduser()
    if not (path.exists() or embedding_files(path)):
        raise InputError(f"{path} does not exist.")
    return path


def _labelled(path: Path, stored: list[Path], mapped: bool, load_options: LoadOptions) -> Examples:
    if stored:
        return read_embeddings(stored, labelled=True, mapped=mapped)
    if path.is_file() and path.suffix.lower() in listings.SUFFIXES:
        files, labels = zip(*listings.read_listing(path, load_options), strict=True)
        return ImageList(files, labels)
    if path.is_file() and path.suffix.lower() != ".zip":
        raise InputError(f"{path} has no labels. Give a folder or a zip of class folders, a table or embeddings.")
    classes = find_classes(open_tree(path), load_options).items()
    entries = [(file, label, split) for (split, label), members in classes for file in members]
    files, labels, splits = zip(*entries, strict=True)
    return ImageList(files, labels, splits if all(splits) else None)


def _files(path: Path, load_options: LoadOptions) -> list[ImageFile]:
    if path.is_file() and path.suffix.lower() in listings.SUFFIXES:
        return [file for file, _ in listings.read_listing(path, load_options, labelled=False)]
    if not path.is_dir() and path.suffix.lower() != ".zip":
        return [ImageFile.of_file(path)]
    tree = open_tree(path)
    if files := [ImageFile.in_tree(tree, name) for name in tree.names if is_image_name(name)]:
        return files
    raise InputError(f"{path} holds no images.")


def _with_known_names(some: Examples, known: set[Label]) -> Examples:
    """A folder that `--sort-into` made names a class in its own way, and loses a parent that all its classes share."""
    if isinstance(some, Embeddings) or some.labels is None or not known:
        return some
    by_folder = {PurePath(folder_name(label)).parts: label for label in known}

    def name(file: ImageFile, label: Label) -> Label:
        parts, own = PurePath(file.path).parent.parts, PurePath(str(label)).parts
        if label in known or parts[-len(own) :] != own:
            return label
        endings = (parts[-length:] for length in range(len(own), len(parts) + 1))
        return next((by_folder[ending] for ending in endings if ending in by_folder), label)

    return replace(some, labels=list(map(name, some.files, some.labels)))


def _file(example: Any, index: int) -> ImageFile:
    if isinstance(example, str | os.PathLike):
        return ImageFile.of_file(Path(example).expanduser())
    return ImageFile.in_memory(f"image {index}", example)

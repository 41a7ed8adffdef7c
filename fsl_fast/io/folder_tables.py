"""A folder whose labels are in tables beside its images, as Kaggle, Roboflow and Hugging Face have them."""

import posixpath
import warnings
from collections.abc import Collection
from pathlib import PurePosixPath
from typing import NamedTuple

from fsl_fast._utils.errors import EncodingError, InputError, NoClassesError, listed
from fsl_fast.io.columns import SPLIT_WORDS, find_column
from fsl_fast.io.image_files import ImageFile, is_image_name
from fsl_fast.io.listings import SUFFIXES, ImageFinder, Listing, labelled_entries, missing_file, parse_listing
from fsl_fast.io.load_options import LoadOptions
from fsl_fast.io.trees import Tree

MAX_TABLES = 20  # with one suffix; more are notes on single images


class LabelledImage(NamedTuple):
    split: str | None
    label: str
    file: ImageFile


def labelled_by_tables(tree: Tree, load_options: LoadOptions, folder_labels: dict[str, str]) -> list[LabelledImage]:
    """Return the images to which the tables of a folder give labels.

    `folder_labels` has each image's class folder. It is empty unless there are two or more of those.
    """
    images = dict.fromkeys(name for name in tree.names if is_image_name(name))  # a set that keeps its order
    if not images:
        return []
    listings = _read_tables(tree, images, load_options, folder_labels)
    listings = _without_unlabelled_tests(listings)
    if folder_labels and listings:
        message = f"The labels are those of {listed(list(listings))}, and not the names of the folders of {tree.root}."
        warnings.warn(f"{message} To use the folders, move the table out.", stacklevel=2)
    return _merge_tables(tree, images, listings)


def _read_tables(
    tree: Tree, images: Collection[str], load_options: LoadOptions, folder_labels: dict[str, str]
) -> dict[str, Listing]:
    """Return the tables that hold labels, by name. A fault in any other table is passed over where that is safe."""
    listings = {}
    test_error = None  # a competition's test table has all columns but the labels
    for name in _table_names(tree):
        try:
            # The warnings are held back until it is known that the table is used.
            with warnings.catch_warnings(record=True, action="always") as notices:
                listing = parse_listing(tree.read(name), tree.describe(name), _finder(name, images), load_options)
        except NoClassesError:
            continue
        except EncodingError as error:
            # Whether it holds labels is unknown, so it is never passed over in silence.
            is_likely_note = name.lower().endswith(".txt") and _split_of(name) is None
            if not folder_labels and not is_likely_note:
                raise
            warnings.warn(f"A file is passed over, with any labels in it. {error}", stacklevel=3)
            continue
        except InputError as error:
            if name.lower().endswith(".txt"):  # most are notes
                continue
            if folder_labels:
                warnings.warn(f"The labels are the folders' names. {error}", stacklevel=3)
            elif _split_of(name) == "test":
                test_error = error
            else:
                raise
            continue
        if _holds_labels(name, listing, folder_labels):
            listings[name] = listing
            for notice in notices or ():
                warnings.warn(notice.message, stacklevel=3)

    if test_error and not listings:
        raise test_error
    return listings


def _without_unlabelled_tests(listings: dict[str, Listing]) -> dict[str, Listing]:
    """Drop a test table whose labels were guessed to be in a column that no other table uses for them."""
    label_columns = {listing.labels_from for name, listing in listings.items() if _split_of(name) != "test"}
    if not label_columns:
        return listings
    return {
        name: listing
        for name, listing in listings.items()
        if listing.is_explicit or listing.labels_from in label_columns
    }


def _merge_tables(tree: Tree, images: Collection[str], listings: dict[str, Listing]) -> list[LabelledImage]:
    """Join the rows of the tables. An image that two tables of one split list counts once, and they must agree."""
    splits = {name: _split_of(name) for name in listings}
    has_splits = len(set(splits.values())) > 1 and all(splits.values())
    if not has_splits:
        splits = dict.fromkeys(listings)

    labelled = []
    first_mentions: dict[str, tuple[str, str]] = {}  # for each image, the first table that lists it, and its label
    for name, listing in listings.items():
        for entry in labelled_entries(listing, tree.describe(name)):
            first_table, first_label = first_mentions.setdefault(entry.path or entry.cell, (name, entry.label))
            if first_table != name:
                if first_label != entry.label:
                    raise InputError(
                        f"{tree.describe(first_table)} and {name} give {entry.cell} different labels. "
                        "Give one, in place of the folder."
                    )
                if splits[first_table] == splits[name]:
                    continue
            file = ImageFile.in_tree(tree, entry.path) if entry.path else missing_file(entry, tree.describe(name))
            labelled.append(LabelledImage(splits[name], entry.label, file))

    unlisted = [name for name in images if name not in first_mentions]
    if labelled and unlisted:
        message = f"Images of {tree.root} that no table gives a label are left out: {listed(unlisted, 3)}."
        warnings.warn(message, stacklevel=3)
    return labelled


def _table_names(tree: Tree) -> list[str]:
    """Return the files that may be tables of labels."""
    tables = []
    for suffix in SUFFIXES:
        names = [name for name in tree.names if name.lower().endswith(suffix)]
        if len(names) > MAX_TABLES:
            continue
        for name in names:
            is_submission = "submission" in PurePosixPath(name).name.lower()  # a sample, whose labels mean nothing
            is_excel_lock = "/~$" in f"/{name}"
            if not is_submission and not is_excel_lock:
                tables.append(name)
    return tables


def _finder(table: str, images: Collection[str]) -> ImageFinder:
    """Return a finder that looks among the `images` of a tree, and first beside the table."""
    folder = posixpath.dirname(table)

    def resolve(cell: str) -> str | None:
        for start in (folder, posixpath.join(folder, "images"), ""):
            path = posixpath.normpath(posixpath.join(start, cell))
            if path in images:
                return path
        return None

    def list_images() -> Collection[str]:
        below_table = [name for name in images if name.startswith(f"{folder}/")]
        return below_table or images

    return ImageFinder(resolve, list_images)


def _holds_labels(name: str, listing: Listing, folder_labels: dict[str, str]) -> bool:
    """Return whether a table is meant to give the labels.

    Beside class folders, a table may only describe the photos, repeat the folders, or hold our own predictions.
    """
    is_of_split = _split_of(name) is not None
    examples = [(entry.path, entry.label) for entry in listing.entries if entry.path and entry.label]
    if not examples:
        # A table such as train.csv is kept, so that its missing images are reported.
        return listing.is_explicit and is_of_split and not folder_labels
    is_prediction = find_column(listing.header, ["probability", "guess"]) is not None
    if is_prediction:
        return False
    if not folder_labels:
        return listing.is_explicit or 2 * len(examples) > len(listing.entries)
    if all(folder_labels.get(path) == label for path, label in examples):
        return False

    is_in_class_folder = posixpath.dirname(name) in {posixpath.dirname(path) for path in folder_labels}
    if is_in_class_folder:
        return listing.is_explicit
    if 2 * len(examples) < len(folder_labels):
        return listing.is_explicit and is_of_split
    is_of_one_folder = len({posixpath.dirname(path) for path, _ in examples}) == 1
    has_classes = len({label for _, label in examples}) > 1 and not name.lower().endswith(".txt")
    return listing.is_explicit or (is_of_one_folder and has_classes)


def _split_of(table: str) -> str | None:
    """Return the split that a table's name mentions, or else the nearest of its folders that is a split."""
    path = PurePosixPath(table.lower())
    words = [*path.stem.replace("-", "_").split("_"), *reversed(path.parent.parts)]
    return next((SPLIT_WORDS[word] for word in words if word in SPLIT_WORDS), None)

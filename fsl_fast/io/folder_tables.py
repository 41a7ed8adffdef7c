"""A folder whose labels are in tables beside its images, as Kaggle, Roboflow and Hugging Face have them."""

import posixpath
import warnings
from pathlib import PurePosixPath

from fsl_fast._utils.errors import InputError, NoClassesError, listed
from fsl_fast.io.columns import SPLIT_WORDS, column_of
from fsl_fast.io.image_files import ImageFile, is_image_name
from fsl_fast.io.listings import SUFFIXES, Finder, Listing, announced, missing_file, parse_listing
from fsl_fast.io.load_options import LoadOptions
from fsl_fast.io.trees import Tree

MAX_TABLES = 20  # of a kind; more are notes on single images


def labelled_by_tables(
    tree: Tree, load_options: LoadOptions, folders: dict[str, str]
) -> list[tuple[str | None, str, ImageFile]]:
    """Each image's split, label and file. `folders` has each image's class folder, if there are two or more."""
    images, listings = {name: None for name in tree.names if is_image_name(name)}, {}
    of_test: InputError | None = None  # a competition's test table has all columns but the labels
    for name in _tables(tree) if images else []:
        try:
            with warnings.catch_warnings(record=True, action="always") as notices:
                listing = parse_listing(tree.read(name), tree.describe(name), _finder(name, images), load_options)
        except NoClassesError:
            continue
        except InputError as error:
            if name.lower().endswith(".txt"):  # most are notes
                continue
            if not folders and _split_of(name) == "test":
                of_test = error
                continue
            if not folders:
                raise
            warnings.warn(f"The labels are the folders' names. {error}", stacklevel=2)
            continue
        if _is_of_labels(name, listing, folders):
            listings[name] = listing
            for notice in notices or ():
                warnings.warn(notice.message, stacklevel=2)
    if of_test and not listings:
        raise of_test
    sources = {x.labels_from for name, x in listings.items() if _split_of(name) != "test"}
    listings = {name: x for name, x in listings.items() if x.is_explicit or not sources or x.labels_from in sources}
    if folders and listings:
        message = f"The labels are those of {listed(list(listings))}, and not the names of the folders of {tree.root}."
        warnings.warn(f"{message} To use the folders, move the table out.", stacklevel=2)
    splits = {name: _split_of(name) for name in listings}
    has_splits = len(set(splits.values())) > 1 and all(splits.values())
    entries, seen = [], dict[str, tuple[str, str]]()
    for name, listing in listings.items():
        for line, cell, path, label in announced(listing, tree.describe(name)):
            other, other_label = seen.setdefault(path or cell, (name, label))
            if other != name and other_label != label:
                raise InputError(
                    f"{tree.describe(other)} and {name} give {cell} different labels. Give one, in place of the folder."
                )
            if other == name or (has_splits and splits[other] != splits[name]):
                file = ImageFile.in_tree(tree, path) if path else missing_file(line, cell, tree.describe(name))
                entries.append((splits[name] if has_splits else None, label, file))
    if entries and (unlisted := [name for name in images if name not in seen]):
        message = f"Images of {tree.root} that no table gives a label are left out: {listed(unlisted, 3)}."
        warnings.warn(message, stacklevel=2)
    return entries


def _tables(tree: Tree) -> list[str]:
    """A competition's sample submission has labels that mean nothing."""
    kinds = ([name for name in tree.names if name.lower().endswith(suffix)] for suffix in SUFFIXES)
    names = [name for kind in kinds if len(kind) <= MAX_TABLES for name in kind]
    return [name for name in names if "submission" not in PurePosixPath(name).name.lower() and "/~$" not in f"/{name}"]


def _finder(table: str, images: dict[str, None]) -> Finder:
    folder = posixpath.dirname(table)

    def direct(cell: str) -> str | None:
        candidates = (
            posixpath.normpath(posixpath.join(start, cell)) for start in (folder, posixpath.join(folder, "images"), "")
        )
        return next((path for path in candidates if path in images), None)

    return Finder(direct, lambda: [name for name in images if name.startswith(f"{folder}/")] or images)


def _is_of_labels(name: str, listing: Listing, folders: dict[str, str]) -> bool:
    """Beside class folders, a table may only describe the photos, repeat the folders, or hold our own predictions."""
    found = [(path, label) for _, _, path, label in listing.entries if path and label]
    if not found or column_of(listing.header, ["probability", "guess"]) is not None:
        return not found and listing.is_explicit and _split_of(name) is not None and not folders
    if not folders:
        return listing.is_explicit or 2 * len(found) > len(listing.entries)
    if all(folders.get(path) == label for path, label in found):
        return False
    is_one_folder = len({posixpath.dirname(path) for path, _ in found}) == 1
    is_inside = posixpath.dirname(name) in {posixpath.dirname(path) for path in folders}
    if 2 * len(found) < len(folders) or is_inside:
        return listing.is_explicit and (is_inside or _split_of(name) is not None)
    has_classes = len({label for _, label in found}) > 1 and not name.lower().endswith(".txt")
    return listing.is_explicit or (is_one_folder and has_classes)


def _split_of(table: str) -> str | None:
    path = PurePosixPath(table.lower())
    words = [*path.stem.replace("-", "_").split("_"), *reversed(path.parent.parts)]
    return next((SPLIT_WORDS[word] for word in words if word in SPLIT_WORDS), None)

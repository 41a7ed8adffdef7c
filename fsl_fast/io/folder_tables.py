"""A folder whose labels are in tables beside its images, as Kaggle, Roboflow and Hugging Face have them."""

import posixpath
import warnings
from collections.abc import Collection
from dataclasses import replace
from pathlib import PurePosixPath

from fsl_fast._utils.errors import EncodingError, InputError, NoClassesError, SeveralLabelsError, listed
from fsl_fast.io.columns import PREDICTION_HEADERS, UnknownSplitError, find_column
from fsl_fast.io.image_files import ImageFile
from fsl_fast.io.inventory import Inventory
from fsl_fast.io.listings import (
    SUFFIXES,
    Entry,
    ImageFinder,
    LabelledImage,
    Listing,
    check_listings_have_one_class,
    labelled_entries,
    missing_file,
    parse_listing,
)
from fsl_fast.io.load_options import LoadOptions
from fsl_fast.io.mask_names import repeated_by_masks, sought_by_name
from fsl_fast.io.several_labels import check_notes_allow_one_class
from fsl_fast.io.spellings import common_spellings, spelling_key
from fsl_fast.io.splits import split_of_file, splits_of_images
from fsl_fast.io.tables import notes_name
from fsl_fast.io.trees import Tree
from fsl_fast.io.unread_tables import may_hold_other_labels

MAX_TABLES = 20  # with one suffix; more are notes on single images


def labelled_by_tables(
    inventory: Inventory, tables: list[str], load_options: LoadOptions, folder_labels: dict[str, str]
) -> list[LabelledImage]:
    """Return the photos to which these tables of a folder give labels.

    `folder_labels` has each photo's class folder. It is empty unless there are two or more of those.
    """
    if not inventory.photos or not tables:
        return []
    listings = _read_tables(inventory, tables, load_options, folder_labels)
    listings = _without_unlabelled_tests(listings)
    _check_have_one_class(inventory.tree, listings, load_options)
    if folder_labels and listings:
        root = inventory.tree.root
        message = f"The labels are those of {listed(list(listings))}, and not the names of the folders of {root}."
        warnings.warn(f"{message} To use the folders, move the table out.", stacklevel=2)
    elif folder_labels:
        listings = _read_split_tables(inventory, tables, load_options, folder_labels)
    inventory.used.update(listings)
    return _merge_tables(inventory, listings, load_options)


def groups_in_tables(inventory: Inventory, load_options: LoadOptions) -> dict[str, str]:
    """Return the group that a folder's tables give each photo, by its path. They need not be those with the labels."""
    if load_options.group_column is None:
        return {}
    tree, photos = inventory.tree, set(inventory.photos)
    groups: dict[str, str] = {}
    for name in table_names(tree):
        finder = _finder(name, photos, inventory.photos)
        try:
            with warnings.catch_warnings(action="ignore"):  # they are given when it is read for labels
                listing = parse_listing(tree.read(name), tree.describe(name), finder, load_options, labelled=False)
        except InputError:  # a photo that is left with no group is refused later
            continue
        for entry in listing.entries:
            if not entry.group:
                continue
            path = tree.describe(entry.path) if entry.path else entry.cell
            if groups.setdefault(path, entry.group) != entry.group:
                raise InputError(f"The tables of {tree.root} give {path} two groups: {groups[path]}, {entry.group}.")
            inventory.used.add(name)
    return groups


def with_groups(files: list[ImageFile], groups: dict[str, str]) -> list[ImageFile]:
    """Return the files with the groups that `groups_in_tables` has found."""
    return [replace(file, group=groups[file.path]) if file.path in groups else file for file in files]


def _read_tables(
    inventory: Inventory, tables: list[str], load_options: LoadOptions, folder_labels: dict[str, str]
) -> dict[str, Listing]:
    """Return the tables that hold labels, by name. A fault in any other table is passed over where that is safe."""
    listings = {}
    test_error = None  # a competition's test table has all columns but the labels
    tree, images = inventory.tree, inventory.masks.union(inventory.photos)
    named = sought_by_name(images, inventory.masks)
    for name in tables:
        finder = _finder(name, images, named)
        try:
            # The warnings are held back until it is known that the table is used.
            with warnings.catch_warnings(record=True, action="always") as notices:
                listing = parse_listing(tree.read(name), tree.describe(name), finder, load_options)
        except NoClassesError:
            continue
        except InputError as error:
            if isinstance(error, SeveralLabelsError) and not folder_labels:  # even a test table then has labels
                raise
            is_text = name.lower().endswith(".txt")  # most are notes
            is_undecodable = isinstance(error, EncodingError)
            if folder_labels:
                if may_hold_other_labels(tree.read(name), name, folder_labels):
                    fix = "To use the names of the class folders as the labels, move that table out."
                    raise InputError(f"{error} {fix}") from error
                if is_undecodable or not is_text:
                    warnings.warn(f"The labels are the folders' names. {error}", stacklevel=3)
            elif is_text and not is_undecodable:
                continue
            elif is_text and split_of_file(name) is None:
                warnings.warn(f"A file is passed over, with any labels in it. {error}", stacklevel=3)
            elif split_of_file(name) == "test" and not is_undecodable:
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


def _check_have_one_class(tree: Tree, listings: dict[str, Listing], load_options: LoadOptions) -> None:
    """Refuse tables that may give a photo several labels. Those of the labelling page have notes that settle it."""
    others = {}
    for name, listing in listings.items():
        if notes_name(name) in tree.hidden:
            check_notes_allow_one_class(tree.read(notes_name(name)), tree.describe(name), load_options)
        else:
            others[tree.describe(name)] = listing
    check_listings_have_one_class(others, load_options)


def _read_split_tables(
    inventory: Inventory, tables: list[str], load_options: LoadOptions, folder_labels: dict[str, str]
) -> dict[str, Listing]:
    """Return the tables that give most photos of the class folders a split, with those folders as their labels."""
    tree, photos = inventory.tree, set(inventory.photos)
    listings = {}
    for name in tables:
        finder = _finder(name, photos, inventory.photos)
        try:
            with warnings.catch_warnings(action="ignore"):  # they were given when it was read for labels
                listing = parse_listing(tree.read(name), tree.describe(name), finder, load_options, labelled=False)
        except UnknownSplitError:
            raise
        except InputError:
            continue
        entries = [row._replace(label=folder_labels[row.path]) for row in listing.entries if row.path in folder_labels]
        if len({entry.split for entry in entries}) > 1 and 2 * len(entries) > len(folder_labels):
            listings[name] = listing._replace(entries=entries, labels_from="the folders")
    return listings


def _without_unlabelled_tests(listings: dict[str, Listing]) -> dict[str, Listing]:
    """Drop a test table whose labels were guessed to be in a column that no other table uses for them."""
    label_columns = {listing.labels_from for name, listing in listings.items() if split_of_file(name) != "test"}
    if not label_columns:
        return listings
    return {
        name: listing
        for name, listing in listings.items()
        if listing.is_explicit or listing.labels_from in label_columns
    }


def _merge_tables(inventory: Inventory, listings: dict[str, Listing], load_options: LoadOptions) -> list[LabelledImage]:
    """Join the rows of the tables. An image that two tables of one split list counts once, and they must agree."""
    tree = inventory.tree
    rows = []
    for name, listing in listings.items():
        entries = labelled_entries(listing, tree.describe(name))
        masks = repeated_by_masks(((entry.path, entry.label) for entry in entries), inventory.masks)
        rows += [(name, entry) for entry in entries if entry.path not in masks]
    is_from_page = all(notes_name(name) in tree.hidden for name in listings)
    splits = [None] * len(rows) if is_from_page else _splits_of_rows(rows)
    tables = listed([tree.describe(name) for name in listings])
    spellings = {entry.label: entry.label for _, entry in rows}
    if not is_from_page:  # whose user has typed each class once, and means it
        trusts_letters = load_options.label_column is not None
        spellings = common_spellings((entry.label for _, entry in rows), tables, trusts_letters=trusts_letters)

    labelled = []
    first_mentions: dict[str, tuple[str, Entry, str | None]] = {}  # for each image, its first table, row and split
    for (name, entry), split in zip(rows, splits, strict=True):
        first_table, first, first_split = first_mentions.setdefault(entry.path or entry.cell, (name, entry, split))
        if first_table != name:
            differs_in_label = spellings[first.label] != spellings[entry.label]
            if differs_in_label or (first.split and entry.split and first.split != entry.split):
                raise InputError(
                    f"{tree.describe(first_table)} and {name} give {entry.cell} different "
                    f"{'labels' if differs_in_label else 'splits'}. Give one, in place of the folder."
                )
            if first_split == split:
                continue
        file = inventory.take(entry.path, is_listed=True) if entry.path else missing_file(entry, tree.describe(name))
        labelled.append(LabelledImage(split, spellings[entry.label], file))
    return labelled


def _splits_of_rows(rows: list[tuple[str, Entry]]) -> list[str | None]:
    """Return each row's split by its column, its table's name or its image's folder, if that gives one to all."""
    of_table = {name: split_of_file(name) for name in {name for name, _ in rows}}
    of_column = {entry.path: entry.split for _, entry in rows if entry.path and entry.split}
    splits = [entry.split or of_table[name] or of_column.get(entry.path or "") for name, entry in rows]
    if not all(splits) or len(set(splits)) < 2:
        of_folder = splits_of_images(entry.path or entry.cell for _, entry in rows)
        splits = [entry.split or of_folder.get(entry.path or entry.cell) for _, entry in rows]
    if not all(splits) or len(set(splits)) < 2:
        return [None] * len(rows)
    return splits


def table_names(tree: Tree) -> list[str]:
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


def _finder(table: str, images: Collection[str], photos: Collection[str]) -> ImageFinder:
    """Return a finder that looks first beside the table. A path may be of any image, and a name only of a photo."""
    folder = posixpath.dirname(table)

    def resolve(cell: str) -> str | None:
        for start in (folder, posixpath.join(folder, "images"), ""):
            path = posixpath.normpath(posixpath.join(start, cell))
            if path in images:
                return path
        return None

    def list_images() -> Collection[str]:
        below_table = [name for name in photos if name.startswith(f"{folder}/")]
        return below_table or photos

    return ImageFinder(resolve, list_images)


def _holds_labels(name: str, listing: Listing, folder_labels: dict[str, str]) -> bool:
    """Return whether a table is meant to give the labels.

    Beside class folders, a table may only describe the photos, repeat the folders, or hold our own predictions.
    """
    is_of_split = split_of_file(name) is not None
    examples = [(entry.path, entry.label) for entry in listing.entries if entry.path and entry.label]
    if not examples:
        # A table such as train.csv is kept, so that its missing images are reported.
        return listing.is_explicit and is_of_split and not folder_labels
    is_prediction = find_column(listing.header, PREDICTION_HEADERS) is not None
    if is_prediction:
        return False
    if not folder_labels:
        return listing.is_explicit or 2 * len(examples) > len(listing.entries)
    if _repeats_folders(listing, folder_labels):
        return False

    is_in_class_folder = posixpath.dirname(name) in {posixpath.dirname(path) for path in folder_labels}
    if is_in_class_folder:
        return listing.is_explicit
    if 2 * len(examples) < len(folder_labels):
        return listing.is_explicit and is_of_split
    is_of_one_folder = len({posixpath.dirname(path) for path, _ in examples}) == 1
    has_classes = len({label for _, label in examples}) > 1 and not name.lower().endswith(".txt")
    return listing.is_explicit or (is_of_one_folder and has_classes)


def _repeats_folders(listing: Listing, folder_labels: dict[str, str]) -> bool:
    pairs = {(folder_labels.get(row.path, ""), row.label) for row in listing.entries if row.path and row.label}
    return all(spelling_key(folder) == spelling_key(label) for folder, label in pairs)

"""A table of images and their labels, as people and other tools write it."""

import logging
import os
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache
from itertools import repeat
from pathlib import Path, PurePosixPath
from typing import NamedTuple
from urllib.parse import unquote

from fsl_fast._utils.caching import cached_property
from fsl_fast._utils.errors import InputError, NoClassesError, SeveralLabelsError, listed
from fsl_fast.io.columns import SAMPLED_ROWS, Columns, Labels, find_column
from fsl_fast.io.image_files import ImageFile, is_image_name, spread_sample
from fsl_fast.io.image_formats import SUFFIXES as IMAGE_SUFFIXES
from fsl_fast.io.label_sets import FLAG_HINT, classes_among, is_label_set, parts_of
from fsl_fast.io.label_tables import joined_rows, read_label_sets
from fsl_fast.io.load_options import AS_FOUND, LoadOptions
from fsl_fast.io.mask_names import repeated_by_masks, sought_by_name
from fsl_fast.io.masks import find_masks
from fsl_fast.io.several_labels import (
    Row,
    are_meant_as_several,
    check_is_one_class_a_photo,
    check_notes_allow_one_class,
)
from fsl_fast.io.spellings import common_spellings
from fsl_fast.io.splits import SPLIT_WORDS, is_split_name, splits_of_images
from fsl_fast.io.tables import Table, cell_at, notes_name, parse_csv, read_sheets, read_table, read_text
from fsl_fast.io.trees import walk

SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx", ".jsonl")
SEARCH_DEPTH = 3  # of the folders beside a table in which its images are sought by name
UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")  # which Label Studio puts before a file's name
SEVERAL_LABELS = re.compile(r"""(\{"choices": *)?\[["'].*["'], *["'].*["']\]\}?""")  # a list, in Python or JSON
BOX_HEADERS = ("xmin", "x1", "bbox", "bboxx", "xcenter")  # of a table that has a row for each box
# An image's path, spaces, and a label.
SPACED_ROW = re.compile(rf"(.*?(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))})) +([^,;|\t ].*)", re.IGNORECASE)

logger = logging.getLogger(__name__)


class Entry(NamedTuple):
    """One row of a table."""

    line: int
    cell: str  # how the table names the image
    path: str | None  # of the image, if it is there
    label: str  # empty if it has none
    split: str | None = None
    is_unsure: bool = False  # its label is a guess of `predict` that still waits for review
    group: str = ""

    @property
    def photo(self) -> str:
        """The image's name, which is the same in all its rows."""
        return os.path.normpath(self.path or self.cell)


class LabelledImage(NamedTuple):
    split: str | None
    label: str
    file: ImageFile


class Listing(NamedTuple):
    """The rows of a table, and how they were read."""

    entries: list[Entry]
    paths_from: str  # the path column, in words
    labels_from: str  # the label column, in words
    is_explicit: bool  # the table or the user says that they are labels
    header: list[str]


class ImageFinder:
    """Finds the image that a cell names: by its path, or else by the end of it, which may lack the extension.

    `resolve` returns the image at a path, if there is one. `list_images` returns those that are searched by name.
    """

    def __init__(self, resolve: Callable[[str], str | None], list_images: Callable[[], Iterable[str]]) -> None:
        self._resolve = cache(resolve)
        self._list_images = list_images

    def by_path(self, cell: str) -> str | None:
        path = self._resolve(cell)
        if path is None and "\\" in cell:
            path = self._resolve(cell.replace("\\", "/"))
        return path

    def by_name(self, cell: str) -> list[str]:
        """Return the images of that name whose folders end most like the cell's."""
        for text in (cell, unquote(cell)):
            # Label Studio gives a local file as /data/local-files/?d=PATH.
            separators = r"[/\\=]" if "?d=" in text else r"[/\\]"
            *folders, name = re.split(separators, text)
            for key in (name, UPLOAD_PREFIX.sub("", name)):
                paths = self._paths_by_name.get(key.casefold())
                if paths:
                    lengths = [_common_ending(folders, path.split("/")[:-1]) for path in paths]
                    longest = max(lengths)
                    return [path for path, length in zip(paths, lengths, strict=True) if length == longest]
        return []

    @cached_property
    def _paths_by_name(self) -> dict[str, list[str]]:
        index = defaultdict(list)
        for path in self._list_images():
            name = PurePosixPath(path).name.casefold()
            stem = name.rpartition(".")[0]
            as_uploaded = name.replace(" ", "_")
            as_number = stem.lstrip("0") or "0"  # a spreadsheet drops leading zeros
            for key in {name, stem, as_uploaded, as_number}:
                index[key].append(path)
        return index


def read_listing(path: Path, load_options: LoadOptions = AS_FOUND, *, labelled: bool = True) -> list[LabelledImage]:
    """Return the photos that a table lists, with their splits and labels. Unless `labelled`, the labels are empty."""

    real_path = path.resolve()  # which differs if the table is given by a link

    def resolve(cell: str) -> str | None:
        # Unlike pathlib, os.path raises neither for an unknown ~user nor for a name that is too long.
        for folder in (path.parent, path.parent / "images", Path(), real_path.parent):
            candidate = folder / os.path.expanduser(cell)  # noqa: PTH111
            if os.path.isfile(candidate):  # noqa: PTH113
                return str(candidate)
        return None

    def list_images() -> Iterable[str]:
        paths = [(path.parent / name).as_posix() for name in walk(path.parent, SEARCH_DEPTH) if is_image_name(name)]
        return sought_by_name(paths, masks_among(paths))

    notes = [own.with_name(notes_name(own.name)) for own in (path, real_path)]
    notes = [own for own in notes if own.is_file()]
    if labelled and notes:
        check_notes_allow_one_class(notes[0].read_bytes(), str(path), load_options)
    finder = ImageFinder(resolve, list_images)
    listing = parse_listing(path.read_bytes(), str(path), finder, load_options, labelled=labelled)
    if load_options.group_column is not None and not any(entry.group for entry in listing.entries):
        raise InputError(
            f"{path} has no groups in a column {load_options.group_column!r}. "
            f"Give --groups a number from 1, or one of: {listed(listing.header)}."
        )
    if labelled and not notes:
        check_listings_have_one_class({str(path): listing}, load_options)
    entries = labelled_entries(listing, str(path)) if labelled else listing.entries
    masks = masks_among([entry.path for entry in entries if entry.path])
    masks = repeated_by_masks(((entry.path, entry.label) for entry in entries), masks)
    if masks:
        logger.info("Left out of %s, as masks: %s (%s)", path, f"{len(masks):,}", listed(sorted(masks), 3))
    entries = [entry for entry in entries if entry.path not in masks]
    # Each row of the page's table was labelled to be used as it is.
    is_from_page = bool(notes)
    spellings = {entry.label: entry.label for entry in entries}
    if not is_from_page:
        entries = _with_splits_of_folders(entries, path.parent)
        trusts_letters = load_options.label_column is not None
        spellings = common_spellings((entry.label for entry in entries), str(path), trusts_letters=trusts_letters)
    examples = []
    for entry in entries:
        file = ImageFile.of_file(Path(entry.path)) if entry.path else missing_file(entry, str(path))
        if entry.group:
            file = replace(file, group=entry.group)
        examples.append(LabelledImage(entry.split, spellings[entry.label], file))
    return examples


def _with_splits_of_folders(entries: list[Entry], folder: Path) -> list[Entry]:
    """Give rows that have no split that of their image's folder, if this gives one to all, and not the same."""
    if any(entry.split for entry in entries) or all(map(is_split_name, {entry.label for entry in entries})):
        return entries
    paths = [(entry.path or str(folder / entry.cell)).replace("\\", "/") for entry in entries]
    split_of = splits_of_images(paths)
    if split_of.keys() != set(paths) or len(set(split_of.values())) < 2:
        return entries
    return [entry._replace(split=split_of[path]) for entry, path in zip(entries, paths, strict=True)]


def masks_among(paths: Iterable[str]) -> set[str]:
    """Return those of these images on disk that are certain to be masks."""
    path_by_name = {path.replace(os.sep, "/"): path for path in paths}
    masks = find_masks(list(path_by_name), lambda name: ImageFile.of_file(Path(name)).content())
    return {path_by_name[name] for name in masks.certain}


def parse_listing(
    content: bytes, name: str, finder: ImageFinder, load_options: LoadOptions, *, labelled: bool = True
) -> Listing:
    """Read a table, choose its columns, and find the image of each row."""
    if name.lower().endswith(".xlsx"):
        columns, has_paths = _find_sheet(read_sheets(content, name), name, finder, load_options)
    else:
        columns, has_paths = _find_columns(_read_rows(content, name, load_options.encoding), name, finder, load_options)
    cells = columns.paths()
    paths_from = columns.title(columns.path_column)
    if has_paths:
        paths = [finder.by_path(cell) for cell in cells]
    else:
        paths = _find_by_name(cells, finder, name)
        folders = {_folder_of(path) for path in paths if path} - {""}
        if folders:
            paths_from += f" (found in {listed(sorted(folders), 3)})"

    labels = Labels([""] * len(cells), source="", is_explicit=False)
    if labelled:
        labels = read_label_sets(columns, load_options) if load_options.multi_label else columns.labels(load_options)
    splits = columns.splits(load_options) or repeat(None)
    groups = columns.groups(load_options) or repeat("")
    entries = list(map(Entry, columns.rows, cells, paths, labels.values, splits, _are_unsure(columns, labels), groups))
    if labelled and load_options.multi_label:
        entries = _with_rows_joined(entries, name)
    return Listing(entries, paths_from, labels.source, labels.is_explicit, columns.header)


def _with_rows_joined(entries: list[Entry], name: str) -> list[Entry]:
    """Return one entry for each photo, with the labels of all its rows."""
    joined: dict[str, Entry] = {}
    for entry in entries:
        where = f"Line {entry.line} of {name}"
        first = joined.setdefault(entry.photo, entry)
        if first is entry:
            continue
        if first.split != entry.split or (first.group and entry.group and first.group != entry.group):
            raise InputError(f"{where} gives {entry.cell} another split or group than line {first.line} does.")
        label = joined_rows(first.label, entry.label, where)
        joined[entry.photo] = first._replace(label=label, group=first.group or entry.group)
    return list(joined.values())


def _find_columns(table: Table, name: str, finder: ImageFinder, load_options: LoadOptions) -> tuple[Columns, bool]:
    """Return a table's columns, and whether it gives its images by their paths, and not only by their names."""
    # A path that is wrong must not be taken for another file of its name, so names count only where no path does.
    sampled_cells = (cell for row in spread_sample(list(table.values()), SAMPLED_ROWS) for cell in row)
    has_paths = any(finder.by_path(cell) for cell in sampled_cells if is_image_name(cell))

    def exists(cell: str) -> bool:
        return bool(finder.by_path(cell) if has_paths else finder.by_name(cell))

    return Columns.of(table, name, exists, load_options), has_paths


def _find_sheet(
    sheets: dict[str, Table], name: str, finder: ImageFinder, load_options: LoadOptions
) -> tuple[Columns, bool]:
    """Return what `_find_columns` does for the one sheet that lists images."""
    found = {}
    errors = []
    for title, table in sheets.items():
        try:
            found[title] = _find_columns(table, name, finder, load_options)
        except NoClassesError:
            continue
        except InputError as error:
            errors.append(error)
    # Where files are numbered, the numbers on a sheet of totals seem to name them too.
    with_file_names = [title for title, (columns, _) in found.items() if _has_file_names(columns)]
    titles = with_file_names or list(found)
    if len(titles) > 1:
        raise InputError(f"Several sheets of {name} list images: {listed(titles)}. Hide all but one, or join them.")
    if titles:
        if len(sheets) > 1:
            logger.info("%s has %s sheets, and %s is read", name, len(sheets), titles[0])
        return found[titles[0]]
    if errors:
        raise errors[0]
    seen = listed(list(sheets)) or "none"
    raise NoClassesError(f"No visible sheet of {name} lists image files that are there. Those with cells: {seen}.")


def _has_file_names(columns: Columns) -> bool:
    return any(map(is_image_name, columns.cells(columns.path_column)))


def check_listings_have_one_class(listings: dict[str, Listing], load_options: LoadOptions) -> None:
    """Refuse tables that were read with one class a photo, if they have several labels or may have. Keys are names."""
    rows = []
    for name, listing in listings.items():
        if _has_answers_of_several_labels(listing) and load_options.multi_label is None:
            raise SeveralLabelsError(f"{name} has answers with several labels a photo, not one class.", is_meant=True)
        entries = [entry for entry in listing.entries if entry.label and not entry.is_unsure]
        for entry in entries:
            if SEVERAL_LABELS.fullmatch(entry.label):
                raise SeveralLabelsError(
                    f"Line {entry.line} of {name} has several classes: {entry.label}. If that is a slip, keep one or "
                    f"delete the row. {FLAG_HINT} to fit, predict, eval or label.",
                    is_meant=are_meant_as_several([len(parts_of(other.label)) for other in entries]),
                )
        if _lists_boxes(listing):  # a photo with boxes of several classes is refused later
            entries = list({entry.photo: entry for entry in entries}.values())
        rows += [Row(entry.photo, entry.label, (name, entry.split)) for entry in entries]
    check_is_one_class_a_photo(rows, listed(list(listings)), load_options)


def _has_answers_of_several_labels(listing: Listing) -> bool:
    """Return whether `predict` wrote it so. In a few such rows, it may be chance that no photo has two labels."""
    return "status" in listing.header and any(heading.startswith("probability_of_") for heading in listing.header)


def _lists_boxes(listing: Listing) -> bool:
    return find_column(listing.header, BOX_HEADERS) is not None


def labelled_entries(listing: Listing, name: str) -> list[Entry]:
    """Return the entries that have a label. Log how they were read, and warn of the others."""
    if not any(entry.label for entry in listing.entries):
        raise NoClassesError(f"No row of {name} has a label.")
    logger.info("%s: paths from %s, labels from %s", name, listing.paths_from, listing.labels_from)
    unlabelled = [str(entry.line) for entry in listing.entries if not entry.label]
    if unlabelled:
        message = f"These lines of {name} have no label, and are left out: {listed(unlabelled)}. Label or delete them."
        if any(is_label_set(entry.label) for entry in listing.entries):
            message += " For a photo that has none of the labels, write none, or 0 in each label's column."
        elif "one-hot" in listing.labels_from:
            message += f" {FLAG_HINT}."
        warnings.warn(message, stacklevel=3)
    entries = _without_unsure([entry for entry in listing.entries if entry.label], name)
    if _lists_boxes(listing):
        return _one_row_for_each_photo(entries, name)
    return entries


def _without_unsure(entries: list[Entry], name: str) -> list[Entry]:
    """Leave out the guesses that wait for review, as those in a folder `_review` are. No class may be lost by that."""
    unsure = [str(entry.line) for entry in entries if entry.is_unsure]
    if not unsure:
        return entries
    kept = [entry for entry in entries if not entry.is_unsure]
    fix = "Correct each one's label, or set its status to ok."
    lost = classes_among(entry.label for entry in entries) - classes_among(entry.label for entry in kept)
    if lost:
        raise InputError(f"In {name}, every row of these classes is marked for review: {listed(sorted(lost))}. {fix}")
    message = f"These lines of {name} are guesses that are marked for review, and are left out: {listed(unsure)}. {fix}"
    warnings.warn(message, stacklevel=4)
    return kept


def _one_row_for_each_photo(boxes: list[Entry], name: str) -> list[Entry]:
    """Return each photo's first box, and refuse a photo whose boxes are of several classes."""
    first_boxes: dict[str, Entry] = {}
    for box in boxes:
        first = first_boxes.setdefault(box.path or box.cell, box)
        if first.label != box.label:
            raise InputError(
                f"{name} lists boxes, and {box.cell} has several classes: {first.label}, {box.label}. "
                f"Keep one, or delete its rows. {FLAG_HINT} to fit, predict, eval or label."
            )
    return list(first_boxes.values())


def missing_file(entry: Entry, name: str) -> ImageFile:
    """Return a stand-in for an image that the table `name` lists in vain. Reading it raises an error that says so."""
    message = (
        f"Line {entry.line} of {name} lists {entry.cell}, which is not there: "
        "neither beside that file nor in the current folder."
    )
    return ImageFile.unreadable(entry.cell, message)


def path_from(folder: Path, path: str) -> str:
    """Return `path` as a table in `folder` gives it: relative if it lies below, so that the two can move together."""
    # Unlike Path.resolve, abspath leaves links as they are.
    absolute_path = Path(os.path.abspath(path))  # noqa: PTH100
    absolute_folder = Path(os.path.abspath(folder))  # noqa: PTH100
    if absolute_path.is_relative_to(absolute_folder):
        return absolute_path.relative_to(absolute_folder).as_posix()
    return str(absolute_path)


def _read_rows(content: bytes, name: str, encoding: str | None) -> Table:
    """Read a table. A .txt file may have only spaces between a path and its label, either of which may hold more."""
    if not name.lower().endswith(".txt"):
        return read_table(content, name, encoding, has_flag=True)

    text = read_text(content, name, encoding, has_flag=True)
    lines = {number: line.strip() for number, line in enumerate(text.splitlines(), 1) if line.strip()}
    matches = {number: SPACED_ROW.fullmatch(line) for number, line in lines.items()}
    is_mostly_spaced = 2 * sum(map(bool, matches.values())) >= len(lines)
    if not is_mostly_spaced and any(re.search(r"[,;|\t]", line) or is_image_name(line) for line in lines.values()):
        return parse_csv(text, name)

    table = {}
    for number, match in matches.items():
        table[number] = list(match.groups()) if match else lines[number].split(maxsplit=1)
    return table


def _are_unsure(columns: Columns, labels: Labels) -> list[bool]:
    """Return, for each row of a table of our predictions, whether it is marked for review and is uncorrected."""
    status, label, probability, guess = (
        find_column(columns.header, [heading]) for heading in ("status", "label", "probability", "top1")
    )
    if status is None or label is None or probability is None or labels.source != columns.title(label):
        return [False] * len(columns.rows)
    are_unsure = []
    for row in columns.rows.values():
        # An inspector's row has no probability, and any label in it is the user's.
        is_guess = bool(cell_at(row, probability)) and (guess is None or cell_at(row, guess) == cell_at(row, label))
        are_unsure.append(is_guess and cell_at(row, status).lower() == "review")
    return are_unsure


def _find_by_name(cells: list[str], finder: ImageFinder, name: str) -> list[str | None]:
    """Return the image that each cell names, and refuse a name that fits several."""
    matches = []
    for cell in cells:
        matches.append([path for path in finder.by_name(cell) if _agree_on_split(path, cell, name)])
    matches = _in_folder_of_table(matches, name)
    for cell, paths in zip(cells, matches, strict=True):
        if len(paths) > 1:
            choices = listed(sorted(paths), 3)
            raise InputError(f"{name} lists {cell}, which may be any of {choices}. Give it their paths.")
    return [paths[0] if paths else None for paths in matches]


def _in_folder_of_table(matches: list[list[str]], name: str) -> list[list[str]]:
    """Narrow each row's matches to the folder that the table is about. train/ and test/ may hold the same names."""
    rows_per_folder: Counter[str] = Counter()
    for paths in matches:
        rows_per_folder.update({_folder_of(path) for path in paths})
    main_folders = [folder for folder, count in rows_per_folder.items() if 2 * count > len(matches)]

    rivals = set()
    if len(main_folders) == 1:
        ambiguous = [paths for paths in matches if len(paths) > 1]
        rivals = {_folder_of(path) for paths in ambiguous for path in paths} - set(main_folders)
    elif len(main_folders) > 1:
        # train.csv is about train_images/.
        first_word = _words(PurePosixPath(name).stem)[0]
        namesakes = [folder for folder in main_folders if first_word in _words(_relative_to_table(folder, name))]
        if first_word and len(namesakes) == 1:
            rivals = set(rows_per_folder) - set(namesakes)
    return [[path for path in paths if _folder_of(path) not in rivals] for paths in matches]


def _agree_on_split(path: str, cell: str, table: str) -> bool:
    """Return False if the folders of the two name different splits: a cell with train/ names no image in test/."""
    of_cell = _splits_in_folders(cell.replace("\\", "/"))
    of_path = _splits_in_folders(_relative_to_table(path, table))
    return not of_cell or not of_path or bool(of_cell & of_path)


def _splits_in_folders(path: str) -> set[str]:
    return {SPLIT_WORDS[word] for word in _words(_folder_of(path)) if word in SPLIT_WORDS}


def _common_ending(first: list[str], second: list[str]) -> int:
    """Return how many items the two lists share at their ends."""
    length = 0
    for first_item, second_item in zip(reversed(first), reversed(second), strict=False):
        if first_item != second_item:
            break
        length += 1
    return length


def _folder_of(path: str) -> str:
    return path.rpartition("/")[0]


def _relative_to_table(path: str, table: str) -> str:
    return path.removeprefix(f"{PurePosixPath(table).parent}/")


def _words(text: str) -> list[str]:
    return re.split(r"[\W_]", text.casefold())

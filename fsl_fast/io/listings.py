"""A table of images and their labels, as people and other tools write it."""

import logging
import os
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from functools import cache, cached_property
from itertools import takewhile
from operator import eq
from pathlib import Path, PurePosixPath
from typing import NamedTuple
from urllib.parse import unquote

from fsl_fast._utils.errors import InputError, NoClassesError, listed
from fsl_fast.io.columns import SAMPLED, SPLIT_WORDS, Columns, column_of
from fsl_fast.io.image_files import ImageFile, is_image_name, spread_sample
from fsl_fast.io.load_options import AS_FOUND, LoadOptions
from fsl_fast.io.opening import SUFFIXES as IMAGE_SUFFIXES
from fsl_fast.io.tables import Table, read_table, read_text
from fsl_fast.io.trees import walk

SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx", ".jsonl")
DEPTH = 3  # of the folders beside a table in which its images are sought by name
UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")  # Label Studio's
SEVERAL_LABELS = re.compile(r"""(\{"choices": *)?\[["'].*["'], *["'].*["']\]\}?""")
SPACED = re.compile(rf"(.*?(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))})) +([^,;|\t ].*)", re.IGNORECASE)

logger = logging.getLogger(__name__)


class Listing(NamedTuple):
    entries: list[tuple[int, str, str | None, str]]  # each row's line, its cell, the image's path if found, its label
    paths_from: str  # these two in words
    labels_from: str
    is_explicit: bool  # the table itself says that they are labels
    header: list[str]


class Finder:
    """Finds the image that a cell names: by its path, or else by the end of it, which may lack the extension."""

    def __init__(self, direct: Callable[[str], str | None], images: Callable[[], Iterable[str]]) -> None:
        self._direct, self._images = cache(direct), images

    def direct(self, cell: str) -> str | None:
        return self._direct(cell) or ("\\" in cell and self._direct(cell.replace("\\", "/"))) or None

    def by_name(self, cell: str) -> list[str]:
        """Those whose paths end most like it."""
        for text in (cell, unquote(cell)):
            *folders, name = re.split(r"[/\\=]" if "?d=" in text else r"[/\\]", text)
            for key in (name, UPLOAD_PREFIX.sub("", name)):
                if found := self._index.get(key.casefold()):
                    shared = [sum(takewhile(bool, map(eq, folders[::-1], path.split("/")[-2::-1]))) for path in found]
                    return [path for path, length in zip(found, shared, strict=True) if length == max(shared)]
        return []

    @cached_property
    def _index(self) -> dict[str, list[str]]:
        index = defaultdict(list)
        for path in self._images():
            name = PurePosixPath(path).name.casefold()
            for key in {name, stem := name.rpartition(".")[0], name.replace(" ", "_"), stem.lstrip("0") or "0"}:
                index[key].append(path)  # an upload's spaces become _, and a spreadsheet drops leading zeros
        return index


def read_listing(
    path: Path, load_options: LoadOptions = AS_FOUND, *, labelled: bool = True
) -> list[tuple[ImageFile, str]]:
    def direct(cell: str) -> str | None:
        candidates = (folder / os.path.expanduser(cell) for folder in (path.parent, path.parent / "images", Path()))  # noqa: PTH111
        return next((str(candidate) for candidate in candidates if os.path.isfile(candidate)), None)  # noqa: PTH113

    def images() -> Iterable[str]:
        return ((path.parent / name).as_posix() for name in walk(path.parent, DEPTH) if is_image_name(name))

    listing = parse_listing(path.read_bytes(), str(path), Finder(direct, images), load_options, labelled=labelled)
    entries = announced(listing, str(path)) if labelled else listing.entries
    return [
        (ImageFile.of_file(Path(found)) if found else missing_file(line, cell, str(path)), label)
        for line, cell, found, label in entries
    ]


def parse_listing(
    content: bytes, name: str, finder: Finder, load_options: LoadOptions, *, labelled: bool = True
) -> Listing:
    table = _table(content, name, load_options.encoding)
    # A path that is wrong must not be taken for another file of its name, so names count only where no path does.
    cells = (cell for row in spread_sample(list(table.values()), SAMPLED) for cell in row)
    has_paths = any(finder.direct(cell) for cell in cells if is_image_name(cell))
    columns = Columns.of(
        table, name, lambda x: bool(finder.direct(x) if has_paths else finder.by_name(x)), load_options
    )
    paths = columns.paths()
    found = list(map(finder.direct, paths)) if has_paths else _by_name(paths, finder, name)
    labels, source, is_explicit = columns.labels(load_options) if labelled else ([""] * len(paths), "", False)
    status = column_of(columns.header, ["status"]) if labelled else None
    if unsure := [str(line) for line, row in columns.rows.items() if status and row[status : status + 1] == ["review"]]:
        message = f"These lines of {name} are marked for review, and are taken as they are: {listed(unsure)}."
        warnings.warn(message, stacklevel=3)
    entries = list(zip(columns.rows, paths, found, labels, strict=True))
    folders = {path.rpartition("/")[0] for path in found if path and not has_paths} - {""}
    place = columns.title(columns.path) + f" (found in {listed(sorted(folders), 3)})" * bool(folders)
    return Listing(entries, place, source, is_explicit, columns.header)


def announced(listing: Listing, name: str) -> list[tuple[int, str, str | None, str]]:
    """The entries that have a label. It says how they were read."""
    if not any(label for *_, label in listing.entries):
        raise NoClassesError(f"No row of {name} has a label.")
    for line, *_, label in listing.entries:
        if SEVERAL_LABELS.fullmatch(label):
            raise InputError(f"Line {line} of {name} has several classes: {label}. Keep one, or delete the row.")
    logger.info("%s: paths from %s, labels from %s", name, listing.paths_from, listing.labels_from)
    if unlabelled := [str(line) for line, *_, label in listing.entries if not label]:
        message = f"These lines of {name} have no label, and are left out: {listed(unlabelled)}. Label or delete them."
        warnings.warn(message, stacklevel=3)
    return [entry for entry in listing.entries if entry[-1]]


def missing_file(line: int, cell: str, name: str) -> ImageFile:
    message = (
        f"Line {line} of {name} lists {cell}, which is not there: neither beside that file nor in the current folder."
    )
    return ImageFile.unreadable(cell, message)


def path_from(folder: Path, path: str) -> str:
    """As a list in that folder gives it: relative if it lies below, so that the two can move together."""
    whole, folder = Path(os.path.abspath(path)), Path(os.path.abspath(folder))  # noqa: PTH100  # links stay links
    return whole.relative_to(folder).as_posix() if whole.is_relative_to(folder) else str(whole)


def _table(content: bytes, name: str, encoding: str | None) -> Table:
    """A text file may have only spaces between a path and its label, either of which may hold more."""
    if not name.lower().endswith(".txt"):
        return read_table(content, name, encoding)
    text = read_text(content, name, encoding)
    lines = {number: line.strip() for number, line in enumerate(text.splitlines(), 1) if line.strip()}
    matches = {number: SPACED.fullmatch(line) for number, line in lines.items()}
    if 2 * sum(map(bool, matches.values())) >= len(lines) > 0 or not any(
        re.search(r"[,;|\t]", x) or is_image_name(x) for x in lines.values()
    ):
        return {number: list(x.groups()) if x else lines[number].split(None, 1) for number, x in matches.items()}
    return read_table(text.encode(), name, "utf-8")


def _by_name(cells: list[str], finder: Finder, name: str) -> list[str | None]:
    """Two folders may have the same names, as train/ and test/ do. Then only the table's own counts."""
    found = [[x for x in finder.by_name(cell) if _suits(x, cell, name)] for cell in cells]
    counts = Counter(folder for paths in found for folder in {path.rpartition("/")[0] for path in paths})
    full, stem = [x for x, count in counts.items() if 2 * count > len(cells)], _words(PurePosixPath(name).stem)[0]
    if len(full) > 1 and len(own := [x for x in full if stem and stem in _words(_below(x, name))]) == 1:
        found = [[x for x in paths if x.rpartition("/")[0] == own[0]] for paths in found]
    elif len(full) == 1:
        rivals = {x.rpartition("/")[0] for paths in found if len(paths) > 1 for x in paths} - set(full)
        found = [[x for x in paths if x.rpartition("/")[0] not in rivals] for paths in found]
    for cell, paths in zip(cells, found, strict=True):
        if len(paths) > 1:
            choices = listed(sorted(paths), 3)
            raise InputError(f"{name} lists {cell}, which may be any of {choices}. Give it their paths.")
    return [paths[0] if paths else None for paths in found]


def _suits(path: str, cell: str, name: str) -> bool:
    """A cell that says train/ does not name an image in test/."""
    said, found = (
        {SPLIT_WORDS[word] for word in _words(x.rpartition("/")[0]) if word in SPLIT_WORDS}
        for x in (cell.replace("\\", "/"), _below(path, name))
    )
    return not (said and found) or bool(said & found)


def _below(path: str, table: str) -> str:
    return path.removeprefix(f"{PurePosixPath(table).parent}/")


def _words(text: str) -> list[str]:
    return re.split(r"[\W_]", text.casefold())

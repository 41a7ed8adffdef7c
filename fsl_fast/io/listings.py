"""A CSV file of image paths and labels."""

import re
import warnings
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from fsl_fast._utils.errors import InputError, NoClassesError, UnreadableImageError, listed
from fsl_fast.io.image_files import ImageFile, is_image_name
from fsl_fast.io.tables import as_typed, cell_at, read_table

SUFFIXES = (".csv", ".tsv", ".txt")
PATH_HEADERS = ("path", "filepath", "imagepath", "filename", "file", "image", "imagefile", "photo", "img")
LABEL_HEADERS = ("label", "labels", "labelname", "classname", "class", "category", "target")


def read_listing(path: Path, *, labelled: bool = True) -> list[tuple[ImageFile, str]]:
    found, unlabelled = [], []
    for line, file, label in (files_and_labels if labelled else _files)(path.read_bytes(), str(path)):
        if labelled and not label:
            unlabelled.append(str(line))
            continue
        candidates = [folder / Path(file).expanduser() for folder in (path.parent, path.parent / "images", Path())]
        image = next((ImageFile.of_file(candidate) for candidate in candidates if candidate.is_file()), None)
        missing = f"Line {line} of {path} lists {file}, which is neither beside that file nor in the current folder."
        found.append((image or ImageFile(file, partial(_refuse, missing)), label))
    if not found:
        raise NoClassesError(f"No row of {path} has a label.")
    if unlabelled:
        warnings.warn(f"These lines of {path} have no label, and are left out: {listed(unlabelled)}.", stacklevel=2)
    return found


def files_and_labels(content: bytes, name: str) -> list[tuple[int, str, str]]:
    """Each row's line, path and label. Titles and the header are what stands above the first image's name."""
    table = read_table(content, name)
    header = next((line for line, row in table.items() if _headed_columns(row)), None)
    if header is None:
        first = next((line for line, row in table.items() if sum(map(bool, row)) > 1 and _image_columns(row)), None)
        rows = {line: row for line, row in table.items() if first and line >= first}
        columns = _columns_by_content(rows, name)
    else:
        rows = {line: row for line, row in table.items() if line > header and row != table[header]}
        columns = _headed_columns(table[header])
    if not rows:
        raise InputError(f"{name} has no rows below its header.")
    status = None if header is None else _column(table[header], ["status"])
    if unsure := [str(line) for line, row in rows.items() if status and cell_at(row, status) == "review"]:
        warnings.warn(
            f"These lines of {name} are marked for review, and are taken as they are: {listed(unsure)}.", stacklevel=3
        )
    width = max(columns) + 1 if header is None else len(table[header])
    found = []
    for line, row in rows.items():
        file, label = (as_typed(cell_at(row, column)) for column in columns)
        if not file:
            raise InputError(f"Line {line} of {name} has no path.")
        if any(row[width:]):
            raise InputError(f"Line {line} of {name} has more cells than its header. Put quotes round such a name.")
        found.append((line, file.replace("\\", "/"), label))
    return found


def _refuse(message: str) -> bytes:
    raise UnreadableImageError(message)


def _files(content: bytes, name: str) -> list[tuple[int, str, str]]:
    """Of a list of queries, which needs no labels."""
    table = read_table(content, name)
    first = next((line for line, row in table.items() if _image_columns(row)), None)
    if first is None:
        raise InputError(f"{name} lists no image files.")
    headed = [_column(row, PATH_HEADERS) for line, row in table.items() if line < first]
    column = next((column for column in headed if column is not None), None)
    if column is None or column not in _image_columns(table[first]):
        column = _image_columns(table[first])[0]
    cells = {line: cell_at(row, column) for line, row in table.items() if line >= first}
    return [(line, as_typed(cell).replace("\\", "/"), "") for line, cell in cells.items()]


def _headed_columns(row: list[str]) -> list[int]:
    path, label = _column(row, PATH_HEADERS), _column(row, LABEL_HEADERS)
    return [] if path is None or label is None else [path, label]


def _column(row: list[str], headers: Sequence[str]) -> int | None:
    words = [re.sub(r"[\W_]", "", cell.lower()) for cell in row]
    return next((words.index(header) for header in headers if header in words), None)


def _image_columns(row: list[str]) -> list[int]:
    return [column for column, cell in enumerate(row) if is_image_name(cell)]


def _columns_by_content(rows: dict[int, list[str]], name: str) -> list[int]:
    used = {column for row in rows.values() for column, cell in enumerate(row) if cell}
    paths = _image_columns(next(iter(rows.values()), []))
    if len(used) != 2 or len(paths) != 1:
        raise (InputError if rows else NoClassesError)(
            f"It is unclear which columns of {name} to read. Head them 'path' and 'label'."
        )
    return [paths[0], *(used - set(paths))]

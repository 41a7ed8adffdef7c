"""Class names, as they are typed or listed in a file."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from fsl_fast._utils.errors import InputError
from fsl_fast.io.columns import LABEL_HEADERS, find_column
from fsl_fast.io.listings import SUFFIXES
from fsl_fast.io.spellings import spelling_key, without_missing
from fsl_fast.io.tables import as_typed, cell_at, count_filled, parse_csv, read_table, read_text

NAME_HEADERS = (*LABEL_HEADERS, "classes", "classnames", "name", "names")
OTHER_HEADERS = ("id", "index", "idx", "classid", "labelid", "categoryid", "number", "no", "code", "description")
ALSO_CLASSES = ("label", "target")  # which are no heading in the middle of a plain list


def read_class_names(given: str | os.PathLike | Iterable[str], encoding: str | None = None) -> list[str]:
    """Return the names in a list, in text with commas between them, or in a file. Each is kept once."""
    if isinstance(given, str | os.PathLike):
        path = Path(given).expanduser()
        # Unlike Path.is_file, os.path.isfile does not raise for text that is too long to be a path.
        is_file = not isinstance(given, str) or path.suffix.lower() in SUFFIXES or os.path.isfile(path)  # noqa: PTH113
        names = _names_in_file(path, encoding) if is_file else re.split("[,;\n]", str(given))
    elif isinstance(given, Iterable):
        names = list(given)
    else:
        names = [given]
    if not all(isinstance(name, str) for name in names):
        raise InputError('classes must be names, such as ["glass", "metal"] or "glass, metal", or a file of names.')

    first_spellings: dict[str, str] = {}
    for name in map(str.strip, names):
        if name:
            first_spellings.setdefault(spelling_key(as_words(name)), str(name))
    if not first_spellings:
        raise InputError('There are no class names. Give some, such as --classes "glass, metal".')
    return list(first_spellings.values())


def as_words(label: object) -> str:
    """Return a label with single spaces in place of its underscores and slashes."""
    return " ".join(re.sub("[_/]", " ", str(label)).split())


def spelt_like(names: Sequence[str], labels: Iterable[object]) -> list[str]:
    """Spell each name as the label with the same words, if there is one: `Sea lion` becomes `sea_lion`."""
    spellings = {spelling_key(as_words(label)): str(label) for label in labels}
    return [spellings.get(spelling_key(as_words(name)), name) for name in names]


def _names_in_file(path: Path, encoding: str | None) -> list[str]:
    content = path.read_bytes()
    if path.suffix.lower() in (".csv", ".tsv", ".xlsx", ".jsonl"):
        table = read_table(content, str(path), encoding, has_flag=True)
    else:
        text = read_text(content, str(path), encoding, has_flag=True)
        lines = [line.strip() for line in text.splitlines() if line.strip()]
        first_cells = re.split("[,;\t]", lines[0]) if lines else []
        if not _is_header(first_cells) or (len(first_cells) == 1 and len(lines) > 1):
            return without_missing(first_cells if len(lines) == 1 else lines)
        table = parse_csv(text, str(path))

    rows = list(table.values())
    for index, header in enumerate(rows[:-1]):
        column = find_column(header, NAME_HEADERS)
        is_a_class = index > 0 and count_filled(header) == 1 and find_column(header, ALSO_CLASSES) is not None
        if column is not None and not is_a_class:
            return without_missing([as_typed(cell_at(row, column)) for row in rows[index + 1 :]])
    if rows and _is_header(rows[-1]) and (len(rows) == 1 or count_filled(rows[-1]) > 1):
        raise InputError(f"{path} has only a header. List the names of the classes below it.")
    if len(rows) > 1 and find_column(rows[0], OTHER_HEADERS) is not None and all(map(_has_only_numbers, rows[1:])):
        raise InputError(f"{path} has only numbers, and no names of classes. Add a column headed 'name'.")
    if len(rows) > 1 and any(count_filled(row) > 1 for row in rows):
        raise InputError(f"It is unclear which column of {path} has the names. Head it 'name'.")
    return without_missing([as_typed(cell) for row in rows for cell in row])


def _has_only_numbers(row: list[str]) -> bool:
    return all(cell.isdecimal() for cell in row if cell)


def _is_header(row: list[str]) -> bool:
    """Return whether a row is a header, and no list of classes of which one is called "label" or the like."""
    if find_column(row, NAME_HEADERS) is None:
        return False
    has_only_headings = all(find_column([cell], NAME_HEADERS) is not None for cell in row if cell)
    return has_only_headings or find_column(row, OTHER_HEADERS) is not None

"""Class names, as they are typed or listed in a file."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from fsl_fast._utils.errors import InputError
from fsl_fast.io.columns import LABEL_HEADERS, find_column
from fsl_fast.io.listings import SUFFIXES
from fsl_fast.io.tables import as_typed, cell_at, count_filled, read_table, read_text

NAME_HEADERS = (*LABEL_HEADERS, "classes", "classnames", "name", "names")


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
            first_spellings.setdefault(as_words(name).casefold(), str(name))
    if not first_spellings:
        raise InputError('There are no class names. Give some, such as --classes "glass, metal".')
    return list(first_spellings.values())


def as_words(label: object) -> str:
    """Return a label with single spaces in place of its underscores and slashes."""
    return " ".join(re.sub("[_/]", " ", str(label)).split())


def spelt_like(names: Sequence[str], labels: Iterable[object]) -> list[str]:
    """Spell each name as the label with the same words, if there is one: `Sea lion` becomes `sea_lion`."""
    spellings = {as_words(label).casefold(): str(label) for label in labels}
    return [spellings.get(as_words(name).casefold(), name) for name in names]


def _names_in_file(path: Path, encoding: str | None) -> list[str]:
    content = path.read_bytes()
    if path.suffix.lower() not in (".csv", ".tsv", ".xlsx", ".jsonl"):
        text = read_text(content, str(path), encoding, has_flag=True)
        lines = [line for line in text.splitlines() if line.strip()]
        return re.split("[,;\t]", lines[0]) if len(lines) == 1 else lines

    rows = list(read_table(content, str(path), encoding, has_flag=True).values())
    for index, header in enumerate(rows[:-1]):
        column = find_column(header, NAME_HEADERS)
        if column is not None:
            return [as_typed(cell_at(row, column)) for row in rows[index + 1 :]]
    if len(rows) > 1 and any(count_filled(row) > 1 for row in rows):
        raise InputError(f"It is unclear which column of {path} has the names. Head it 'name'.")
    return [as_typed(cell) for row in rows for cell in row]

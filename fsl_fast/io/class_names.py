"""Class names, as they are typed or listed in a file."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from fsl_fast._utils.errors import InputError
from fsl_fast.io.columns import LABEL_HEADERS, column_of
from fsl_fast.io.listings import SUFFIXES
from fsl_fast.io.tables import as_typed, cell_at, read_table, read_text

HEADERS = (*LABEL_HEADERS, "classes", "classnames", "name", "names")


def read_class_names(given: str | os.PathLike | Iterable[str], encoding: str | None = None) -> list[str]:
    """From a list, from text with commas between the names, or from a file. Each is kept once."""
    if isinstance(given, str | os.PathLike):
        path = Path(given).expanduser()
        is_file = not isinstance(given, str) or path.suffix.lower() in SUFFIXES or os.path.isfile(path)  # noqa: PTH113
        given = _in_file(path, encoding) if is_file else re.split("[,;\n]", str(given))
    given = list(given) if isinstance(given, Iterable) else [given]
    if not all(isinstance(name, str) for name in given):
        raise InputError('classes must be names, such as ["glass", "metal"] or "glass, metal", or a file of names.')
    names: dict[str, str] = {}
    for name in filter(None, map(str.strip, given)):
        names.setdefault(as_words(name).casefold(), str(name))
    if not names:
        raise InputError('There are no class names. Give some, such as --classes "glass, metal".')
    return list(names.values())


def as_words(label: object) -> str:
    return " ".join(re.sub("[_/]", " ", str(label)).split())


def spelt_like(names: Sequence[str], labels: Iterable[object]) -> list[str]:
    """`Sea lion` is the class of the folder `sea_lion`."""
    known = {as_words(label).casefold(): str(label) for label in labels}
    return [known.get(as_words(name).casefold(), name) for name in names]


def _in_file(path: Path, encoding: str | None) -> list[str]:
    content = path.read_bytes()
    if path.suffix.lower() not in (".csv", ".tsv", ".xlsx", ".jsonl"):
        lines = [line for line in read_text(content, str(path), encoding).splitlines() if line.strip()]
        return re.split("[,;\t]", lines[0]) if len(lines) == 1 else lines
    rows = list(read_table(content, str(path), encoding).values())
    for number, row in enumerate(rows[:-1], 1):
        if (column := column_of(row, HEADERS)) is not None:
            return [as_typed(cell_at(below, column)) for below in rows[number:]]
    if len(rows) > 1 and any(sum(map(bool, row)) > 1 for row in rows):
        raise InputError(f"It is unclear which column of {path} has the names. Head it 'name'.")
    return [as_typed(cell) for row in rows for cell in row]

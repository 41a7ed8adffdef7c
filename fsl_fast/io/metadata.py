"""A vector for each class, from which a zero-shot method makes its prototypes."""

import math
import re
import warnings
from collections import Counter
from pathlib import Path

from fsl_fast._utils.errors import InputError, listed
from fsl_fast.io.matlab import class_names, read_mat
from fsl_fast.io.tables import read_table, read_text

CUB_ATTRIBUTES = "class_attribute_labels_continuous.txt"
NAME_HEADERS = ("class", "classname", "name", "label")
ID_HEADERS = ("id", "index", "class id", "#")
TRUTH = {"true": "1", "yes": "1", "false": "0", "no": "0"}
Vectors = list[tuple[str, list[float]]]


def read_metadata(path: Path) -> Vectors:
    vectors = _read(path)
    if twice := [name for name, count in Counter(name for name, _ in vectors).items() if count > 1]:
        raise InputError(f"{path} has more than one row for: {listed(twice)}.")
    if broken := [name for name, vector in vectors if not all(map(math.isfinite, vector))]:
        raise InputError(f"{path} holds NaN or infinity for: {listed(broken)}.")
    return vectors


def _read(path: Path) -> Vectors:
    if path.suffix.lower() == ".mat":
        stored = read_mat(path, "att", "allclasses_names")
        names, rows = class_names(stored), stored["att"].T.tolist()
    elif path.name == CUB_ATTRIBUTES:
        listing = next(
            (file for file in (path.with_name("classes.txt"),) if file.exists()),
            path.resolve().parent.parent / "classes.txt",
        )
        names = [line.split()[-1] for line in _lines(listing)]
        rows = [_numbers(line.split(), number, path) for number, line in enumerate(_lines(path), 1)]
    else:
        return _read_csv(path)
    if len(names) != len(rows) or len(set(map(len, rows))) != 1:
        raise InputError(f"{path} must hold one vector, all of one length, for each of its {len(names)} classes.")
    return list(zip(names, rows, strict=True))


def _read_csv(path: Path) -> Vectors:
    """A row for each class: its name, and numbers. Titles and the header are what stands above the first such row."""
    table = read_table(path.read_bytes(), str(path))
    numeric = {line: row for line, row in table.items() if any(map(_is_number, row[1:]))}
    header = next(
        (line for line, row in table.items() if _name_column(row) is not None and sum(map(bool, row)) > 1), None
    )
    first = min(numeric, default=math.inf)
    if header is None and numeric and _numbers_columns(numeric[min(numeric)]):
        header = min(numeric)
    if header is not None and header <= first:
        first = header + 1
    rows = {line: row for line, row in table.items() if line >= first and (header is None or row != table[header])}
    if not rows:
        raise InputError(f"{path} holds no metadata. Each row needs a class's name, then its numbers.")
    used = sorted({column for row in rows.values() for column, cell in enumerate(row) if cell})
    named = _name_column(table[header]) if header is not None and header < first else None
    if named is not None and not table[header or 0][0]:
        used = [column for column in used if column]  # a spreadsheet's row numbers
    if named is not None:
        used = [
            column for column in used if plain_name("".join(table[header or 0][column : column + 1])) not in ID_HEADERS
        ]
    name_column = used[0] if named is None else named
    cells = {line: dict(enumerate(row)) for line, row in rows.items()}
    if plain_name(cells[max(cells)].get(name_column, "")) == "total":
        warnings.warn(f"Line {max(cells)} of {path} is taken for a sum, and left out.", stacklevel=2)
        del cells[max(cells)]
    # A column with no number at all holds notes.
    columns = [c for c in used if c != name_column and any(_is_number(row.get(c, "")) for row in cells.values())]
    if not columns:
        raise InputError(f"{path} holds no numbers. Each row needs a class's name, then its numbers.")
    values = {line: [row.get(column, "") for column in columns] for line, row in cells.items()}
    _check_commas(values, path)
    return [(cells[line].get(name_column, ""), _numbers(row, line, path)) for line, row in values.items()]


def _numbers_columns(row: list[str]) -> bool:
    """Whether it is a header such as pandas writes for columns with no names."""
    counts = any(row[1:] == [str(start + place) for place in range(len(row) - 1)] for start in (0, 1))
    return counts and (not row[0] or len(row) > 3)


def _check_commas(values: dict[int, list[str]], path: Path) -> None:
    commas = [(line, cell) for line, row in values.items() for cell in row if "," in cell]
    has_points = any("." in cell for row in values.values() for cell in row)
    if commas and (has_points or all(re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", cell) for _, cell in commas)):
        line, cell = commas[0]
        raise InputError(
            f"Line {line} of {path} has {cell!r}, whose comma may mark thousands. Use decimal points only."
        )


def _name_column(row: list[str]) -> int | None:
    return next((column for column, cell in enumerate(row) if plain_name(cell).replace(" ", "") in NAME_HEADERS), None)


def _numbers(cells: list[str], line: int, path: Path) -> list[float]:
    for cell in cells:
        if not _is_number(cell):
            raise InputError(f"Line {line} of {path} has {repr(cell) if cell else 'nothing'} where a number belongs.")
    return [float(TRUTH.get(cell.lower(), cell).replace(",", ".").replace("−", "-")) for cell in cells]


def _is_number(cell: str) -> bool:
    return cell.lower() in TRUTH or bool(re.fullmatch(r"[-+−]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?", cell))


def _lines(path: Path) -> list[str]:
    return [line for line in read_text(path.read_bytes(), str(path)).splitlines() if line.strip()]


def plain_name(name: str) -> str:
    return " ".join(re.split(r"[\s_-]+", name.casefold())).strip()

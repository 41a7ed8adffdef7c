"""A vector for each class, from which a zero-shot method makes its prototypes."""

import math
import re
import warnings
from collections import Counter
from pathlib import Path

from fsl_fast._utils.errors import InputError, listed
from fsl_fast.io.matlab import class_names, read_mat
from fsl_fast.io.tables import cell_at, read_table, read_text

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
        beside = path.with_name("classes.txt")
        listing = beside if beside.exists() else path.resolve().parent.parent / "classes.txt"
        names = [line.split()[-1] for line in _lines(listing)]
        rows = [_numbers(line.split(), number, path) for number, line in enumerate(_lines(path), 1)]
    else:
        return _read_csv(path)
    if len(names) != len(rows) or len(set(map(len, rows))) != 1:
        raise InputError(f"{path} must hold one vector, all of one length, for each of its {len(names)} classes.")
    return list(zip(names, rows, strict=True))


def _read_csv(path: Path) -> Vectors:
    """A row for each class: its name, and numbers."""
    header, rows = _header_and_rows(read_table(path.read_bytes(), str(path)))
    if not rows:
        raise InputError(f"{path} holds no metadata. Each row needs a class's name, then its numbers.")
    used = sorted({column for row in rows.values() for column, cell in enumerate(row) if cell})
    if (name_column := _name_column(header)) is None:
        name_column, firsts = used[0], [cell_at(row, used[0]) for row in rows.values()]
        if all(map(_is_number, firsts)) and not all(x.isdecimal() or x.lower() in TRUTH for x in firsts):
            raise InputError(
                f"{path} has no column of class names: its first holds {firsts[0]}. Add one, headed 'class'."
            )
    else:
        used = used if header[0] else [column for column in used if column]  # a spreadsheet's row numbers
        used = [column for column in used if plain_name(cell_at(header, column)) not in ID_HEADERS]
    if plain_name(cell_at(rows[max(rows)], name_column)) == "total":
        warnings.warn(f"Line {max(rows)} of {path} is taken for a sum, and left out.", stacklevel=2)
        del rows[max(rows)]
    # A column with no number at all holds notes.
    columns = [c for c in used if c != name_column and any(_is_number(cell_at(row, c)) for row in rows.values())]
    if not columns:
        raise InputError(f"{path} holds no numbers. Each row needs a class's name, then its numbers.")
    values = {line: [cell_at(row, column) for column in columns] for line, row in rows.items()}
    _check_commas(values, path)
    return [(cell_at(rows[line], name_column), _numbers(row, line, path)) for line, row in values.items()]


def _header_and_rows(table: dict[int, list[str]]) -> tuple[list[str], dict[int, list[str]]]:
    """Titles and the header are what stands above the first row with a number. A repeated header is no row."""
    first = next((line for line, row in table.items() if any(map(_is_number, row[1:]))), 0)
    named = next((line for line, row in table.items() if _name_column(row) is not None and sum(map(bool, row)) > 1), 0)
    header = named or (first if first and _numbers_columns(table[first]) else 0)
    rows = {line: row for line, row in table.items() if row != table.get(header)}
    if header and (header <= first or not first):
        return table[header], {line: row for line, row in rows.items() if line > header}
    return [], {line: row for line, row in rows.items() if first and line >= first}


def _numbers_columns(row: list[str]) -> bool:
    """Whether it is a header such as pandas writes for columns with no names."""
    counts = any(row[1:] == [str(start + index) for index in range(len(row) - 1)] for start in (0, 1))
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

"""A vector for each class, from which a zero-shot method makes its prototypes."""

import math
import re
import warnings
from collections import Counter
from pathlib import Path
from typing import NamedTuple, TypeAlias

from fsl_fast._utils.errors import InputError, listed
from fsl_fast.io.matlab import class_names, read_mat
from fsl_fast.io.spellings import without_missing
from fsl_fast.io.tables import Table, cell_at, count_filled, read_table, read_text

CUB_ATTRIBUTES = "class_attribute_labels_continuous.txt"
NAME_HEADERS = ("class", "classname", "name", "label")
ID_HEADERS = ("id", "index", "class id", "#")
NUMBERING = re.compile(r"class|label|category|target|unnamed|#|\b(id|idx|index|no|nr|number|code)\b")
TRUTH_VALUES = {"true": "1", "yes": "1", "false": "0", "no": "0"}
NUMBER = re.compile(r"[-+−]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")  # with a decimal point or comma
MAYBE_THOUSANDS = re.compile(r"-?[1-9]\d{0,2},\d{3}")  # such as 1,200

Vectors: TypeAlias = list[tuple[str, list[float]]]  # each class's name and its vector


class Metadata(NamedTuple):
    vectors: Vectors
    columns: list[str] | None  # the heading of each value, if the file has headings


def read_metadata(path: Path, run_columns: list[str] | None = None) -> Metadata:
    """Read a table, xlsa17's MATLAB file or CUB's attributes.

    Values that have headings are put into the order of `run_columns`, which are those that a run was trained on.
    """
    columns = None
    if path.suffix.lower() == ".mat":
        vectors = _from_mat(path)
    elif path.name == CUB_ATTRIBUTES:
        vectors = _from_cub(path)
    else:
        vectors, columns = _from_table(path)

    row_counts = Counter(name for name, _ in vectors)
    repeated = [name for name, count in row_counts.items() if count > 1]
    if repeated:
        raise InputError(f"{path} has more than one row for: {listed(repeated)}.")
    not_finite = [name for name, vector in vectors if not all(map(math.isfinite, vector))]
    if not_finite:
        raise InputError(f"{path} holds NaN or infinity for: {listed(not_finite)}.")
    if columns is None or run_columns is None:
        return Metadata(vectors, columns)
    order = _column_order(columns, run_columns, path)
    return Metadata([(name, [vector[index] for index in order]) for name, vector in vectors], run_columns)


def plain_name(name: str) -> str:
    """Return a name in lower case, with single spaces in place of its underscores and hyphens."""
    return " ".join(re.split(r"[\s_-]+", name.casefold())).strip()


def _column_order(columns: list[str], run_columns: list[str], path: Path) -> list[int]:
    """Return where each of the run's columns is among a file's, and refuse a file that has other columns."""
    found, wanted = columns, run_columns
    if sorted(found) != sorted(wanted):
        found, wanted = list(map(plain_name, columns)), list(map(plain_name, run_columns))
    if found == wanted:
        return list(range(len(found)))
    repeated = [key for key in dict.fromkeys(found + wanted) if found.count(key) > 1 or wanted.count(key) > 1]
    faults = {
        "It lacks": [repr(column) for column, key in zip(run_columns, wanted, strict=True) if key not in found],
        "The run has no": [repr(column) for column, key in zip(columns, found, strict=True) if key not in wanted],
        "Several are headed": [repr(key) for key in repeated],
    }
    details = " ".join(f"{fault} {listed(names)}." for fault, names in faults.items() if names)
    if details:
        raise InputError(f"{path} must have the columns that the run was trained on. {details}")
    return [found.index(key) for key in wanted]


def _from_mat(path: Path) -> Vectors:
    stored = read_mat(path, "att", "allclasses_names")
    return _paired(class_names(stored), stored["att"].T.tolist(), path)


def _from_cub(path: Path) -> Vectors:
    """Read CUB's attributes, with the names from the classes.txt beside them or one folder up."""
    names_path = path.with_name("classes.txt")
    if not names_path.exists():
        names_path = path.resolve().parent.parent / "classes.txt"
    names = [line.split()[-1] for line in _read_lines(names_path)]
    rows = [_parse_numbers(line.split(), number, path) for number, line in enumerate(_read_lines(path), 1)]
    return _paired(names, rows, path)


def _paired(names: list[str], rows: list[list[float]], path: Path) -> Vectors:
    if len(names) != len(rows) or len(set(map(len, rows))) != 1:
        raise InputError(f"{path} must hold one vector, all of one length, for each of its {len(names)} classes.")
    return list(zip(names, rows, strict=True))


def _from_table(path: Path) -> Metadata:
    """Read a table that has a row for each class, with its name and its numbers."""
    table = read_table(path.read_bytes(), str(path))
    header, rows = _split_header(table)
    if not rows:
        raise InputError(f"{path} holds no metadata. Each row needs a class's name, then its numbers.")
    name_column, other_columns = _choose_columns(header, rows, path)
    if not header:
        header = _row_above(table, min(rows))
        _check_numbers_are_names(header, rows, name_column, path)
    names = without_missing([cell_at(row, name_column) for row in rows.values()])
    unnamed = [str(line) for line, name in zip(rows, names, strict=True) if not name]
    if unnamed:
        raise InputError(
            f"These lines of {path} have no class name in column {name_column + 1}: {listed(unnamed)}. "
            "Fill it in, or delete them."
        )

    last_line = max(rows)
    if plain_name(cell_at(rows[last_line], name_column)) == "total":
        warnings.warn(f"Line {last_line} of {path} is taken for a sum, and left out.", stacklevel=2)
        del rows[last_line]

    # A column with no number at all holds notes.
    columns = [column for column in other_columns if any(_is_number(cell_at(row, column)) for row in rows.values())]
    if not columns:
        raise InputError(f"{path} holds no numbers. Each row needs a class's name, then its numbers.")
    values = {line: [cell_at(row, column) for column in columns] for line, row in rows.items()}
    _check_commas(values, path)
    vectors = [(cell_at(rows[line], name_column), _parse_numbers(cells, line, path)) for line, cells in values.items()]
    headings = [cell_at(header, column) for column in columns]
    has_headings = 2 * count_filled(headings) > len(headings)  # a title fills few
    return Metadata(vectors, headings if has_headings else None)


def _row_above(table: Table, first_line: int) -> list[str]:
    """Return the row above the first of data, unless there is none or it is a title, which has one cell."""
    above = [row for line, row in table.items() if line < first_line]
    return above[-1] if above and count_filled(above[-1]) > 1 else []


def _choose_columns(header: list[str], rows: Table, path: Path) -> tuple[int, list[int]]:
    """Return the column of the class names, and the other columns that are neither empty nor ids."""
    columns = sorted({column for row in rows.values() for column, cell in enumerate(row) if cell})
    name_column = _find_name_column(header)
    if name_column is None:
        name_column = columns[0]
        names = [cell_at(row, name_column) for row in rows.values()]
        # Classes may be numbered, but a fraction is a value.
        if all(map(_is_number, names)) and not all(name.isdecimal() or name.lower() in TRUTH_VALUES for name in names):
            raise InputError(
                f"{path} has no column of class names: its first holds {names[0]}. Add one, headed 'class'."
            )
    else:
        if not header[0]:  # the first column has a spreadsheet's row numbers
            columns = [column for column in columns if column != 0]
        columns = [column for column in columns if plain_name(cell_at(header, column)) not in ID_HEADERS]
    return name_column, [column for column in columns if column != name_column]


def _check_numbers_are_names(header: list[str], rows: Table, name_column: int, path: Path) -> None:
    """Refuse whole numbers as the classes' names if the row above them heads them as values, such as `legs`."""
    heading = cell_at(header, name_column)
    names = [cell_at(row, name_column) for row in rows.values()]
    if heading and all(map(_is_number, names)) and not NUMBERING.search(plain_name(heading)):
        raise InputError(
            f"{path} has no column of class names: its first is headed {heading!r}, and holds numbers. "
            "Add one, or if the classes are numbered head that one 'class'."
        )


def _split_header(table: Table) -> tuple[list[str], Table]:
    """Return the header, which may be empty, and the rows of data.

    Titles and the header are what stands above the first row with a number. A repeated header is no row.
    """
    # Each of these two lines is 0 if there is none.
    first_numbers = next((line for line, row in table.items() if any(map(_is_number, row[1:]))), 0)
    header_line = next((line for line, row in table.items() if _is_named_header(row)), 0)
    if not header_line and first_numbers and _is_numbered_header(table[first_numbers]):
        header_line = first_numbers

    rows = {line: row for line, row in table.items() if row != table.get(header_line)}
    if header_line and (header_line <= first_numbers or not first_numbers):
        return table[header_line], {line: row for line, row in rows.items() if line > header_line}
    if not first_numbers:
        return [], {}
    return [], {line: row for line, row in rows.items() if line >= first_numbers}


def _is_named_header(row: list[str]) -> bool:
    return _find_name_column(row) is not None and count_filled(row) > 1


def _is_numbered_header(row: list[str]) -> bool:
    """Return whether the row counts up from 0 or 1, as the header that pandas writes for columns with no names."""
    from_zero = [str(number) for number in range(len(row) - 1)]
    from_one = [str(number) for number in range(1, len(row))]
    return row[1:] in (from_zero, from_one) and (not row[0] or len(row) > 3)


def _find_name_column(row: list[str]) -> int | None:
    for column, cell in enumerate(row):
        if plain_name(cell).replace(" ", "") in NAME_HEADERS:
            return column
    return None


def _check_commas(values: Table, path: Path) -> None:
    """Refuse commas that may mark thousands as well as decimals."""
    with_commas = [(line, cell) for line, row in values.items() for cell in row if "," in cell]
    has_points = any("." in cell for row in values.values() for cell in row)
    if with_commas and (has_points or all(MAYBE_THOUSANDS.fullmatch(cell) for _, cell in with_commas)):
        line, cell = with_commas[0]
        raise InputError(
            f"Line {line} of {path} has {cell!r}, whose comma may mark thousands. Use decimal points only."
        )


def _parse_numbers(cells: list[str], line: int, path: Path) -> list[float]:
    numbers = []
    for cell in cells:
        if not _is_number(cell):
            shown = repr(cell) if cell else "nothing"
            raise InputError(f"Line {line} of {path} has {shown} where a number belongs.")
        text = TRUTH_VALUES.get(cell.lower(), cell)
        numbers.append(float(text.replace(",", ".").replace("−", "-")))
    return numbers


def _is_number(cell: str) -> bool:
    return cell.lower() in TRUTH_VALUES or bool(NUMBER.fullmatch(cell))


def _read_lines(path: Path) -> list[str]:
    """Return the lines that are not blank."""
    return [line for line in read_text(path.read_bytes(), str(path)).splitlines() if line.strip()]

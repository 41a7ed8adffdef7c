"""CSV files: read as people and spreadsheets save them, and written so that text stays text."""

import csv
import io
import re
from collections.abc import Iterable
from contextlib import suppress

import chardet
import clevercsv

from fsl_fast._utils.errors import InputError

ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]
DIALECT_LINES = 40  # a million would take ten seconds
FORMULA = re.compile(r"'*[=+\-@\t\r]")


def read_text(content: bytes, name: str) -> str:
    encoding = chardet.detect(content, max_bytes=len(content) + 1, include_encodings=ENCODINGS)["encoding"]
    with suppress(UnicodeDecodeError):
        if "\0" not in (text := content.decode(encoding or "ascii")):  # it names none for text with control codes
            return text
    raise InputError(f"{name} is not text. Save it as CSV in UTF-8.")


def read_table(content: bytes, name: str) -> dict[int, list[str]]:
    """The rows that are not empty, by line number, with their cells trimmed."""
    lines = io.StringIO(read_text(content, name), newline="").readlines()
    dialect = clevercsv.Detector().detect("".join(lines[:DIALECT_LINES]), delimiters=",;\t|")
    if dialect is None or not any(map(str.strip, lines)):
        raise InputError(f"{name} is empty, or its separator is unclear. Save it as CSV with commas.")
    # Detected quoting alone would take the apostrophes off 'Gala', or a path's backslashes.
    quote = "'" if dialect.quotechar == "'" == lines[0][0] else '"'
    reader = csv.reader(lines, delimiter=dialect.delimiter or "\t", quotechar=quote, skipinitialspace=True, strict=True)
    try:
        rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
    except csv.Error as error:
        raise InputError(f"Check the quotation marks of {name}, up to line {reader.line_num}: {error}.") from error
    return {line: row for line, row in rows if any(row)}


def cell_at(row: list[str], column: int) -> str:
    """A row may end early."""
    return row[column] if column < len(row) else ""


def table_bytes(rows: Iterable[Iterable[object]]) -> bytes:
    """Text that a spreadsheet would run as a formula gets an apostrophe before it."""
    text = io.StringIO()
    csv.writer(text).writerows(
        [f"'{cell}" if isinstance(cell, str) and FORMULA.match(cell) else cell for cell in row] for row in rows
    )
    return text.getvalue().encode(errors="surrogateescape")


def as_typed(cell: str) -> str:
    """Takes that apostrophe off again."""
    return cell.removeprefix("'") if FORMULA.match(cell) else cell

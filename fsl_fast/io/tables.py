"""CSV files: read as people and spreadsheets save them, and written so that text stays text."""

import csv
import io
import re
from collections.abc import Iterable

import charset_normalizer
import clevercsv

from fsl_fast._utils.errors import InputError

ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "cp1252"]
DIALECT_LINES = 40
FORMULA = re.compile(r"'*[=+\-@\t\r]")


def read_text(content: bytes, name: str) -> str:
    matches = charset_normalizer.from_bytes(content, cp_isolation=ENCODINGS, threshold=1.0)
    # It ranks by how much a text looks like prose, which a table does not. Bytes are hardly ever valid UTF-8 by chance.
    match = min(matches, key=lambda x: ("\0" in str(x), "utf_8" not in x.could_be_from_charset), default=None)
    if match is None or "\0" in str(match):
        raise InputError(f"{name} is not text. Save it as CSV in UTF-8.")
    return str(match)


def read_table(content: bytes, name: str) -> dict[int, list[str]]:
    """The rows that are not empty, by line number, with their cells trimmed."""
    text = read_text(content, name)
    sample = "".join(text.splitlines(keepends=True)[:DIALECT_LINES])
    dialect = clevercsv.Detector().detect(sample, delimiters=[",", ";", "\t", "|"]) if sample.strip() else None
    if dialect is None:
        raise InputError(f"{name} is empty, or its separator is unclear. Save it as CSV with commas.")
    dialect.escapechar = ""  # a backslash is part of a path
    reader = clevercsv.reader(io.StringIO(text, newline=""), dialect)
    rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
    return {line: row for line, row in rows if any(row)}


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

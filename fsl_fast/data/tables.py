"""Reading a CSV file as people and spreadsheets save it."""

import io

import charset_normalizer
import clevercsv

from fsl_fast.errors import InputError

ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "cp1252"]
DIALECT_LINES = 40


def read_text(content: bytes, name: str) -> str:
    match = charset_normalizer.from_bytes(content, cp_isolation=ENCODINGS, threshold=1.0).best()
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

"""Tables: read as people and programs save them, and written so that text stays text and reads back the same."""

import codecs
import csv
import io
import json
import logging
import re
import warnings
from collections.abc import Iterable
from typing import Any, TypeAlias

from fsl_fast._utils.errors import EncodingError, InputError

Table: TypeAlias = dict[int, list[str]]  # the rows that are not empty, by line number

BYTE_ORDER_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32",  # before UTF-16, whose mark is the start of this one
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# What Excel's plain "CSV" is in, by the language of Windows. A refusal suggests one of these.
WINDOWS_ENCODINGS = "cp1250 cp1251 cp1252 cp1253 cp1254 cp1255 cp1256 cp1257 cp874 cp932 cp949 gb18030 big5"
MAX_SHOWN = 40  # characters of a file that a message quotes
DIALECT_LINES = 40  # from which the separator is found; a million would take ten seconds
OWN_HEADER = "path,label"  # how the tables that fslfast writes begin
FORMULA = re.compile(r"'*[=+\-@\t\r]")  # the start of a cell that a spreadsheet would run
# A byte of a file's name that is not UTF-8 is written as the replacement character and two hex digits.
RAW_BYTE = re.compile("[\udc80-\udcff]")
WRITTEN_BYTE = re.compile("\ufffd([89A-F][0-9A-F])")

logger = logging.getLogger(__name__)


def read_text(content: bytes, name: str, encoding: str | None = None, *, has_flag: bool = False) -> str:
    """Decode a file by its byte order mark, or else as `encoding`, or else as UTF-8. Refuse it if that fails.

    An encoding is never guessed, since a wrong guess would garble labels. `has_flag` says that `--encoding` applies
    to this file, so that a refusal may offer it.
    """
    marked = next((codec for mark, codec in BYTE_ORDER_MARKS.items() if content.startswith(mark)), None)
    codec = marked or encoding or "utf-8"
    fix = 'Save it as UTF-8 (in Excel, "CSV UTF-8")'
    if has_flag and not marked:
        fix += ", or give its --encoding"

    try:
        text = content.decode(codec).removeprefix("\ufeff")
    except UnicodeError as error:
        if marked:
            raise EncodingError(f"{name} starts as {codec}, but is cut short or mixes encodings. {fix}.") from error
        if b"\0" in content:
            raise InputError(f"{name} is not text in {codec}. {fix}.") from error
        raise EncodingError(f"{name} is not in {codec}. {fix}.{_suggestion(content)}") from error
    if "\0" in text:
        raise InputError(f"{name} is not text in {codec}. {fix}.")
    if encoding and not marked:
        _warn_if_also_utf_8(content, text, name, encoding)
    return text


def _suggestion(content: bytes) -> str:
    """Return a sentence with the likely encoding and a sample to check it by, or nothing if none fits.

    On a table, chardet's answer is often wrong, and its confidence does not tell when. So it is only shown.
    """
    import chardet  # slow to import

    words = content.replace(b",", b" ").replace(b";", b" ").replace(b"/", b" ").split()
    sample = b" ".join(dict.fromkeys(word for word in words if not word.isascii()))
    detected = chardet.detect(
        sample, include_encodings=WINDOWS_ENCODINGS.split(), compat_names=False, no_match_encoding=None
    )
    if detected["encoding"] is None:
        return ""
    shown = sample.decode(detected["encoding"], "replace")[:MAX_SHOWN]
    return f" It is likely {detected['encoding']}, if this reads right: {shown}"


def _warn_if_also_utf_8(content: bytes, text: str, name: str, encoding: str) -> None:
    """Warn of a UTF-8 file that `--encoding` may have garbled, since that applies to every table of a command."""
    as_utf_8 = content.decode("utf-8", "ignore")
    if not content.isascii() and as_utf_8.encode() == content and as_utf_8 != text:
        warnings.warn(
            f"{name} is read as {encoding}, but it may be UTF-8, and its text would then be garbled. "
            "If so, save every table as UTF-8, and leave out --encoding.",
            stacklevel=3,
        )


def read_table(content: bytes, name: str, encoding: str | None = None, *, has_flag: bool = False) -> Table:
    """Read a workbook, lines of JSON or CSV, as the ending of `name` says. Cells are trimmed.

    `encoding` and `has_flag` are those of `read_text`.
    """
    if name.lower().endswith(".xlsx"):
        return _parse_workbook(content, name)
    text = read_text(content, name, encoding, has_flag=has_flag)
    if name.lower().endswith(".jsonl"):
        return _parse_json_lines(text, name)
    return parse_csv(text, name)


def parse_csv(text: str, name: str) -> Table:
    """Split text into cells at commas, semicolons, tabs or bars, whichever it uses."""
    import clevercsv  # slow to import

    lines = io.StringIO(text, newline="").readlines()
    # Our own tables are judged by their header alone, since names such as a;b in every row would outvote it.
    is_own_table = text.startswith(OWN_HEADER)
    sample = lines[:1] if is_own_table else lines[:DIALECT_LINES]
    dialect = clevercsv.Detector().detect("".join(sample), delimiters=",;\t|")
    if dialect is None or not text.strip():
        raise InputError(f"{name} is empty, or its separator is unclear. Save it as CSV with commas.")
    # Detected quoting alone would take the apostrophes off 'Gala', or a path's backslashes.
    quote = "'" if dialect.quotechar == "'" and text.startswith("'") else '"'
    reader = csv.reader(lines, delimiter=dialect.delimiter or "\t", quotechar=quote, skipinitialspace=True, strict=True)

    table = {}
    lines_read = 0
    try:
        for row in reader:
            keeps_spaces = is_own_table and _is_quoted_whole(row, lines[lines_read])
            lines_read = reader.line_num
            table[lines_read] = row if keeps_spaces else [cell.strip() for cell in row]
    except csv.Error as error:
        raise InputError(f"Check the quotation marks of {name}, up to line {reader.line_num}: {error}.") from error
    return _without_empty_rows(table)


def _is_quoted_whole(row: list[str], line: str) -> bool:
    """Return whether the line starts with two quoted cells, which is how `table_bytes` keeps a cell's spaces."""
    if not row:
        return False
    first_cell = row[0].replace('"', '""')
    return line.startswith(f'"{first_cell}","')


def read_sheets(content: bytes, name: str) -> dict[str, Table]:
    """Return a workbook's sheets by title, but for those that are hidden or empty."""
    import openpyxl

    sheets = {}
    try:
        with warnings.catch_warnings(action="ignore"):  # about styles and extensions
            for sheet in openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True).worksheets:
                if sheet.sheet_state != "visible":
                    continue
                sheet.reset_dimensions()  # some programs state them wrongly
                rows = [list(map(_as_cell, row)) for row in sheet.iter_rows(values_only=True)]
                sheets[sheet.title] = _without_empty_rows(dict(enumerate(rows, 1)))
    except Exception as error:  # of zip, XML or openpyxl itself
        raise InputError(f"{name} is not a whole .xlsx workbook. Save it again, or as CSV.") from error
    return {title: table for title, table in sheets.items() if table}


def _parse_workbook(content: bytes, name: str) -> Table:
    """Return the first sheet that is neither hidden nor empty."""
    sheets = read_sheets(content, name)
    if len(sheets) > 1:
        logger.info("%s has %s sheets, and %s is read", name, len(sheets), next(iter(sheets)))
    return next(iter(sheets.values()), {})


def _parse_json_lines(text: str, name: str) -> Table:
    """Return a row for each line's object. Their keys make a header, which is line 0."""
    records = {}
    for number, line in enumerate(text.split("\n"), 1):
        try:
            record = json.loads(line.strip() or "{}")
        except ValueError:
            record = None
        if not isinstance(record, dict):
            raise InputError(f"Line {number} of {name} is not a JSON object.")
        records[number] = record

    header = list(dict.fromkeys(key for record in records.values() for key in record))
    table = {0: header}
    for number, record in records.items():
        table[number] = [_as_cell(record.get(key)) for key in header]
    return _without_empty_rows(table)


def _as_cell(value: Any) -> str:
    """Return a value of a sheet or of JSON as the text that a CSV would hold."""
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if value is None:
        return ""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return str(value).strip()


def _without_empty_rows(table: Table) -> Table:
    return {line: row for line, row in table.items() if any(row)}


def notes_name(table_name: str) -> str:
    """Return the name of the hidden file that the labelling page keeps beside its table, and by which that is known."""
    folder, slash, name = table_name.rpartition("/")
    return f"{folder}{slash}.{name}.json"


def cell_at(row: list[str], column: int) -> str:
    """Return the cell in that column, which is empty if the row ends before it."""
    return row[column] if column < len(row) else ""


def count_filled(row: list[str]) -> int:
    """Return how many cells of the row are not empty."""
    return sum(map(bool, row))


def table_bytes(rows: Iterable[Iterable[object]]) -> bytes:
    """Return the rows as CSV in UTF-8, with the byte order mark that Excel needs if there is any accent.

    Text that a spreadsheet would run as a formula gets an apostrophe before it. A row with spaces at the edge of a
    cell is quoted whole, which keeps them.
    """
    buffer = io.StringIO()
    plain_writer = csv.writer(buffer)
    quoting_writer = csv.writer(buffer, quoting=csv.QUOTE_ALL)
    for row in rows:
        cells = [_as_written(cell) if isinstance(cell, str) else cell for cell in row]
        if any(isinstance(cell, str) and cell != cell.strip() for cell in cells):
            quoting_writer.writerow(cells)
        else:
            plain_writer.writerow(cells)
    text = buffer.getvalue()
    return text.encode("utf-8" if text.isascii() else "utf-8-sig", "replace")


def _as_written(cell: str) -> str:
    """Escape a cell's raw bytes, and keep a spreadsheet from running it."""
    if not cell.isascii():
        cell = RAW_BYTE.sub(lambda match: f"\ufffd{ord(match[0]) - 0xDC00:02X}", cell)
    return f"'{cell}" if FORMULA.match(cell) else cell


def as_typed(cell: str) -> str:
    """Undo the escapes of `table_bytes`, and return the text that it was given."""
    if not cell.isascii():
        cell = WRITTEN_BYTE.sub(lambda match: chr(0xDC00 + int(match[1], 16)), cell)
    return cell.removeprefix("'") if FORMULA.match(cell) else cell

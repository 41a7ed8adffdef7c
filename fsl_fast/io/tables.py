"""Tables: read as people and programs save them, and written so that text stays text and reads back the same."""

import csv
import io
import json
import logging
import re
import warnings
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, TypeAlias

from fsl_fast._utils.errors import InputError

Table: TypeAlias = dict[int, list[str]]  # the rows that are not empty, by line number

ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]
# Among all of these at once, a few accents would pass for Chinese. So they are asked for only where no Western word
# could look like the result: `¹·`, `êîøêà` or `AÀà`.
OTHER_ENCODINGS = ["gb18030", "big5", "cp932", "cp949", "cp1251"]
NOT_WESTERN = re.compile(
    r"(?<![A-Za-z\x80-\uffff])(?!(.)\1)[\x80-\uffff]{2,}(?![A-Za-z\x80-\uffff])|(.)(?<=[\x80-\uffff])(?!\2)[\x80-\uffff]{3}"
    r"|[A-Za-z0-9](?:[\xb0-\xba\xc0-\xde][\xe0-\xfe]|[\xb1-\xba\xbc-\xbf][\xb1-\xde])"
)
DIALECT_LINES = 40  # a million would take ten seconds
OWN_HEADER = "path,label"
FORMULA = re.compile(r"'*[=+\-@\t\r]")
# A byte of a file's name that is not UTF-8 is written as the replacement character and two hex digits.
RAW_BYTE, WRITTEN_BYTE = re.compile("[\udc80-\udcff]"), re.compile("\ufffd([89A-F][0-9A-F])")

logger = logging.getLogger(__name__)


def read_text(content: bytes, name: str, encoding: str | None = None) -> str:
    if encoding is not None:
        try:
            return content.decode(encoding).removeprefix("\ufeff")
        except UnicodeError as error:
            raise InputError(f"{name} is not in {encoding}. Give another --encoding.") from error
    encoding, text = _detected(content, ENCODINGS)
    is_unicode = encoding.lower().startswith(("utf", "ascii"))
    if not is_unicode and (text is None or NOT_WESTERN.search(text)):
        encoding, text = _detected(content, OTHER_ENCODINGS)
        if text is not None:
            word = (re.findall(r"[^\0-\x7f]+", text) or [""])[0][:12]
            message = f"{name} is not in Unicode. It is read as {encoding}, which gives {word}."
            warnings.warn(f"{message} If that is wrong, give --encoding.", stacklevel=2)
    elif not (is_unicode or content.isascii()):
        word = (re.findall(r"\w{0,12}[^\0-\x7f]\w{0,12}", text or "") or [""])[0]
        logger.info("%s is read as %s, which gives %s. If that is wrong, give --encoding", name, encoding, word)
    if text is None:
        raise InputError(f"{name} is not text. Save it as CSV in UTF-8, or give its --encoding.")
    return text


def _detected(content: bytes, encodings: list[str]) -> tuple[str, str | None]:
    import chardet  # it and clevercsv are imported late, as they would add a fifth of a second to every command

    with warnings.catch_warnings(action="ignore"):  # that its own last resort is not among them
        found = chardet.detect(content, max_bytes=len(content) + 1, include_encodings=encodings)["encoding"]
    with suppress(UnicodeDecodeError):
        if "\0" not in (text := content.decode(found or "ascii")):  # it names none for text with control codes
            return found or "ascii", text
    return found or "", None


def read_table(content: bytes, name: str, encoding: str | None = None) -> Table:
    """By the name's ending, a workbook's first sheet or lines of JSON. Otherwise CSV. Cells are trimmed."""
    if name.lower().endswith(".xlsx"):
        rows = _sheet(content, name)
    elif name.lower().endswith(".jsonl"):
        rows = _records(read_text(content, name, encoding), name)
    else:
        rows = _separated(read_text(content, name, encoding), name)
    return {line: row for line, row in rows if any(row)}


def _separated(text: str, name: str) -> list[tuple[int, list[str]]]:
    import clevercsv

    lines = io.StringIO(text, newline="").readlines()
    # Ours are known by their header, since names such as a;b in every row would outvote it.
    is_own = text.startswith(OWN_HEADER)
    dialect = clevercsv.Detector().detect("".join(lines[: 1 if is_own else DIALECT_LINES]), delimiters=",;\t|")
    if dialect is None or not text.strip():
        raise InputError(f"{name} is empty, or its separator is unclear. Save it as CSV with commas.")
    # Detected quoting alone would take the apostrophes off 'Gala', or a path's backslashes.
    quote = "'" if dialect.quotechar == "'" == lines[0][0] else '"'
    reader = csv.reader(lines, delimiter=dialect.delimiter or "\t", quotechar=quote, skipinitialspace=True, strict=True)
    rows, start = [], 0
    try:
        for row in reader:
            keeps_spaces = is_own and lines[start].startswith(f'"{row and row[0].replace(chr(34), 2 * chr(34))}","')
            rows.append((start := reader.line_num, row if keeps_spaces else [cell.strip() for cell in row]))
    except csv.Error as error:
        raise InputError(f"Check the quotation marks of {name}, up to line {reader.line_num}: {error}.") from error
    return rows


def _sheet(content: bytes, name: str) -> list[tuple[int, list[str]]]:
    import openpyxl

    try:
        with warnings.catch_warnings(action="ignore"):  # about styles and extensions
            sheets = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True).worksheets
            for sheet in sheets:
                sheet.reset_dimensions()  # some programs state them wrongly
                rows = [list(map(_as_cell, row)) for row in sheet.iter_rows(values_only=True)]
                if any(map(any, rows)):
                    break
    except Exception as error:  # of zip, XML or its own
        raise InputError(f"{name} is not a whole .xlsx workbook. Save it again, or as CSV.") from error
    if len(sheets) > 1:
        logger.info("%s has %s sheets, and %s is read", name, len(sheets), sheet.title)
    return list(enumerate(rows, 1))


def _records(text: str, name: str) -> list[tuple[int, list[str]]]:
    """The header is line 0."""
    records = {}
    for number, line in enumerate(text.split("\n"), 1):
        with suppress(ValueError):
            records[number] = json.loads(line.strip() or "{}")
        if not isinstance(records.get(number), dict):
            raise InputError(f"Line {number} of {name} is not a JSON object.")
    header = list({key: None for record in records.values() for key in record})
    return [(0, header), *((line, [_as_cell(record.get(key)) for key in header]) for line, record in records.items())]


def _as_cell(value: Any) -> str:
    value = value[0] if isinstance(value, list) and len(value) == 1 else value
    return (
        "" if value is None else str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()
    )


def cell_at(row: list[str], column: int) -> str:
    """A row may end early."""
    return row[column] if column < len(row) else ""


def table_bytes(rows: Iterable[Iterable[object]]) -> bytes:
    """In UTF-8, with the mark that Excel needs if there is any accent.

    Text that a spreadsheet would run as a formula gets an apostrophe before it. A row with spaces at the edge of a
    cell is quoted whole, which keeps them.
    """
    text = io.StringIO()
    plain, quoted = csv.writer(text), csv.writer(text, quoting=csv.QUOTE_ALL)
    for row in rows:
        cells = [_as_written(cell) if isinstance(cell, str) else cell for cell in row]
        (quoted if any(isinstance(cell, str) and cell != cell.strip() for cell in cells) else plain).writerow(cells)
    return text.getvalue().encode("utf-8" if text.getvalue().isascii() else "utf-8-sig", "replace")


def _as_written(cell: str) -> str:
    cell = cell if cell.isascii() else RAW_BYTE.sub(lambda match: f"\ufffd{ord(match[0]) - 0xDC00:02X}", cell)
    return f"'{cell}" if FORMULA.match(cell) else cell


def as_typed(cell: str) -> str:
    """What `table_bytes` was given."""
    cell = cell if cell.isascii() else WRITTEN_BYTE.sub(lambda match: chr(0xDC00 + int(match[1], 16)), cell)
    return cell.removeprefix("'") if FORMULA.match(cell) else cell

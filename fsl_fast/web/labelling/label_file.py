"""The CSV file of the labels. Whatever else the user has put in it is written back as it was."""

import logging
import os
import re
from collections import UserString
from collections.abc import Callable, Mapping, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

from fsl_fast._utils.errors import InputError, listed
from fsl_fast._utils.files import write_atomically
from fsl_fast.io.label_sets import joined_cells
from fsl_fast.io.tables import as_typed, cell_at, read_table, read_text, table_bytes

HEADER = ("path", "label")
SEPARATORS = ',;|" \t\r\n'  # all that a file of empty cells holds
SIGNED_NUMBER = re.compile(r"[-+][\d.,]+([eE][-+]?\d+)?%?")

logger = logging.getLogger(__name__)


class Row(NamedTuple):
    """What a photo's row holds beside its label."""

    path: str  # as it was typed
    others: list[str]  # the cells of the other columns
    is_kept_empty: bool  # whether the row stays when the photo has no label


class LabelFile:
    """Reads and writes labels by photo. `key_of` gives one key for all the ways to spell a photo's path.

    With `multi_label`, a photo that has several rows has the labels of them all. Otherwise the last row counts.
    """

    def __init__(self, path: Path, key_of: Callable[[str], str], *, multi_label: bool = False) -> None:
        self.path = path
        self._multi_label = multi_label
        self._key_of = key_of
        self._stamp: tuple[int, ...] | None = None  # of the file, when it was last read or written
        self._above: list[list[str]] = [[*HEADER]]  # the header, after any title
        self._rows: dict[str, Row] = {}
        self._below: list[list[str]] = []  # the rows that have no path

    def read_if_changed(self) -> dict[str, str] | None:
        """Return the labels, or None if the file is missing or is as it was last read or written."""
        stamp = stamp_of(self.path)
        if stamp is None or stamp == self._stamp:
            return None
        labels = self._read()
        self._stamp = stamp
        return labels

    def labelled_rows(self) -> list[tuple[str, str]]:
        """Return the photo and the label of each row that has both."""
        _, table = self._split()
        return [(self._key_of(path), label) for path, label, *_ in table if path and label]

    def write(self, labels: Mapping[str, str]) -> None:
        if self.path.exists() and not os.access(self.path, os.W_OK):
            raise InputError(f"{self.path} is read-only. Make it writable, or give --labels another name.")
        table: list[Sequence[object]] = [*self._above]
        for key, row in self._rows.items():
            if row.is_kept_empty and key not in labels:
                table.append([row.path, "", *map(_number_kept, row.others)])
        no_others = [""] * (len(self._above[-1]) - len(HEADER))
        for key, label in labels.items():
            known = self._rows.get(key)
            if known:
                table.append([known.path, label, *map(_number_kept, known.others)])
            else:
                table.append([key, label, *no_others])
        write_atomically(self.path, table_bytes([*table, *self._below]))
        self._stamp = stamp_of(self.path)

    def _read(self) -> dict[str, str]:
        above, table = self._split()
        labels: dict[str, str] = {}
        rows: dict[str, Row] = {}
        below, contradicted = [], []
        for path, label, *others in table:
            if not path:
                below.append([path, label, *others])
                continue
            key = self._key_of(path)
            if key in rows:
                others = _merged(rows[key].others, others)
            rows[key] = Row(path, others, is_kept_empty=any(others) or not label)
            # The page's script reads only labels with commas between them, and no list in brackets.
            if label and self._multi_label and (key in labels or label.startswith("[")):
                labels[key] = joined_cells(labels.get(key, ""), label)
            elif label:
                if labels.pop(key, label) != label:
                    contradicted.append(path)
                labels[key] = label
        if contradicted:
            logger.info("%s gives these photos two labels, and the last counts: %s", self.path, listed(contradicted, 3))
        self._above, self._rows, self._below = above, rows, below
        return labels

    def _split(self) -> tuple[list[list[str]], list[list[str]]]:
        """Return the rows down to the header, and those below it. From the header on, path and label come first."""
        content = self.path.read_bytes()
        if not read_text(content, str(self.path)).strip(SEPARATORS):
            return [[*HEADER]], []
        rows = [[*map(as_typed, row)] for row in read_table(content, str(self.path)).values()]
        for line, row in enumerate(rows):
            headings = [cell.lower() for cell in row]
            if all(headings.count(heading) == 1 for heading in HEADER):
                first = [headings.index(heading) for heading in HEADER]
                filled = {column for cells in rows[line:] for column, cell in enumerate(cells) if cell}
                columns = [*first, *sorted(filled.difference(first))]
                header, *table = ([cell_at(cells, column) for column in columns] for cells in rows[line:])
                return [*rows[:line], [*HEADER, *header[len(HEADER) :]]], table
        raise InputError(
            f'{self.path} needs one column named "path" and one named "label". '
            "Name them so, or give it as --support and give --labels another name."
        )


def behind_link(path: Path) -> Path:
    """Return the file that a symbolic link names. Any other path stays as it was typed."""
    return path.resolve() if path.is_symlink() else path


def stamp_of(path: Path) -> tuple[int, ...] | None:
    """Return what changes whenever a file is written, or None if there is no file."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return status.st_mtime_ns, status.st_size, status.st_ino


def _number_kept(cell: str) -> object:
    """Return a number such as -3.5 as something other than a `str`, before which `table_bytes` puts an apostrophe."""
    return UserString(cell) if SIGNED_NUMBER.fullmatch(cell) else cell


def _merged(first: list[str], second: list[str]) -> list[str]:
    """Return the cells of two rows of one photo as one row, with the text of both."""
    return ["; ".join(dict.fromkeys(filter(None, cells))) for cells in zip_longest(first, second)]

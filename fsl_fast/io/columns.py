"""Which column of a table names the images, and which has their labels."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fsl_fast._utils.errors import InputError, NoClassesError, listed
from fsl_fast.io.image_files import is_image_name, spread_sample
from fsl_fast.io.load_options import LoadOptions
from fsl_fast.io.tables import Table, as_typed, cell_at

# The values decide. These only settle a tie.
PATH_HEADERS = ("path", "filepath", "imagepath", "filename", "file", "image", "imagefile", "photo", "img")
LABEL_HEADERS = ("label", "labels", "labelname", "classname", "class", "category", "target", "choice")
ROW_NUMBERS = ("", "index", "unnamed0")  # as pandas heads them
SPELLINGS = {"train": ("train", "training"), "val": ("val", "valid", "validation"), "test": ("test", "testing")}
SPLIT_WORDS = {word: split for split, words in SPELLINGS.items() for word in words}
ONE, ZERO = ("1", "1.0", "1,0", "true"), ("0", "0.0", "0,0", "false", "")
MEASURE = re.compile(r"[-+]?\d*[.,]\d+(?:[eE][-+]?\d+)?|\d{4}-\d\d-\d\d.*")  # or a date
SAMPLED = 200  # rows


@dataclass(frozen=True)
class Columns:
    name: str  # the table's
    header: list[str]  # empty if it has none
    rows: Table
    path: int

    @classmethod
    def of(cls, table: Table, name: str, exists: Callable[[str], bool], load_options: LoadOptions) -> "Columns":
        """The path column is the one whose values name images. Titles and the header stand above the first of those."""
        width = max(map(len, table.values()), default=0)
        if load_options.path_column is None:
            path = _path_column(list(table.values()), width, name, exists)
        else:
            path = _asked(load_options.path_column, list(table.values())[:SAMPLED], "--path-column", name)
        lines = list(table)
        first = next(
            (n for n, line in enumerate(lines) if _names_image(as_typed(cell_at(table[line], path)), exists)),
            len(lines),
        )
        # An id with digits just above is that of an image which is missing, and no header.
        while (
            first > 1
            and re.search(r"\d", cell_at(table[lines[first - 1]], path))
            and sum(map(bool, table[lines[first - 2]])) > 1
        ):
            first -= 1
        above = [table[line] for line in lines[:first] if sum(map(bool, table[line])) > 1 or width == 1]
        header = next(
            (row for row in reversed(above) if column_of(row, PATH_HEADERS + LABEL_HEADERS) is not None),
            above[-1] if above else [],
        )
        if column_of(header, PATH_HEADERS + LABEL_HEADERS) is not None and header is not above[-1]:
            first = next(n for n, line in enumerate(lines) if table[line] is above[above.index(header) + 1])
        rows = {line: table[line] for line in lines[first:] if table[line] != header}
        if not rows:
            raise NoClassesError(f"{name} has no rows below its header.")
        return cls(name, header, rows, path)

    def paths(self) -> list[str]:
        if empty := [line for line, row in self.rows.items() if not cell_at(row, self.path)]:
            raise InputError(f"Line {empty[0]} of {self.name} has no path.")
        return self.cells(self.path)

    def cells(self, column: int) -> list[str]:
        return [as_typed(cell_at(row, column)) for row in self.rows.values()]

    def title(self, column: int) -> str:
        return repr(cell_at(self.header, column)) if cell_at(self.header, column) else f"column {column + 1}"

    def labels(self, load_options: LoadOptions) -> tuple[list[str], str, bool]:
        """A label or nothing for each row; where they are from; and whether the table itself calls them labels."""
        if long := [line for line, row in self.rows.items() if self.header and any(row[len(self.header) :])]:
            raise InputError(
                f"Line {long[0]} of {self.name} has more cells than its header. Put quotes round such a name."
            )
        column, width = column_of(self.header, LABEL_HEADERS), max(map(len, self.rows.values()))
        others = {x: cells for x in range(width) if x != self.path and any(cells := self.cells(x))}
        flags = {x: cells for x, cells in others.items() if all(cell.lower() in ONE + ZERO for cell in cells)}
        ones = [sum(cell.lower() in ONE for cell in row) for row in zip(*flags.values(), strict=True)]
        if column in flags and len(others) == len(flags) > 1 and ones.count(1) >= 0.9 * len(ones):
            column = None  # one of the classes is called that
        if load_options.label_column is not None:
            column = _asked(load_options.label_column, [self.header], "--label-column", self.name)
        if column is not None and column != self.path:
            return self.cells(column), self.title(column), True
        if not others:
            raise NoClassesError(f"{self.name} has no labels. Give it a column headed 'label'.")
        if self.header and len(flags) > 1 and not any(_could_label(others[x]) for x in others.keys() - flags.keys()):
            return self._of_one_hot(flags), f"the {len(flags)} one-hot columns", True
        likely = [
            x for x, cells in others.items() if (len(others) == 1 and not _is_measured(cells)) or _could_label(cells)
        ]
        if len(likely) != 1:
            choices = listed([self.title(x) for x in likely or others])
            raise InputError(
                f"It is unclear which columns of {self.name} to read. Give --label-column one of: {choices}."
            )
        return others[likely[0]], self.title(likely[0]), False

    def _of_one_hot(self, flags: dict[int, list[str]]) -> list[str]:
        labels = []
        for number, line in enumerate(self.rows):
            ones = [cell_at(self.header, x) for x, cells in flags.items() if cells[number].lower() in ONE]
            if len(ones) > 1:
                raise InputError(
                    f"Line {line} of {self.name} has several classes: {listed(ones)}. A photo can have one. "
                    "Keep one, delete the row, or give --label-column to tell one class from the rest."
                )
            labels.append("".join(ones))
        return labels


def _path_column(rows: list[list[str]], width: int, name: str, exists: Callable[[str], bool]) -> int:
    sample, top = spread_sample(rows, SAMPLED), next((row for row in rows if len(row) == width), [])
    cells = [[as_typed(cell_at(row, column)) for row in sample] for column in range(width)]
    found = [{cell for cell in set(own) if cell and exists(cell)} for own in cells]
    merits = [(len(found[x]), sum(map(is_image_name, set(cells[x])))) for x in range(width)]
    named = next((x for row in rows[:SAMPLED] if (x := column_of(row, PATH_HEADERS)) is not None), None)
    if not any(map(any, merits)):
        fault = "has no rows below its header" if named is not None and len(rows) == 1 else None
        raise NoClassesError(f"{name} {fault or 'lists no image files that are there'}.")
    best = named if named is not None and found[named] else max(range(width), key=merits.__getitem__)
    if merits[best][1]:
        rivals = [x for x in range(width) if merits[x] == merits[best]]
    else:  # where files are numbered, so are rows
        rivals = [x for x in range(width) if len(found[x]) >= 0.9 * len(found[best]) and named in (x, None)] or [best]
        rivals = [x for x in rivals if _plain(cell_at(top, x)) not in (*ROW_NUMBERS, *LABEL_HEADERS)] or rivals
        best = best if best in rivals else rivals[0]
    if any(
        a != b and a in found[x] and b in found[best]
        for x in rivals
        for a, b in zip(cells[x], cells[best], strict=True)
    ):
        raise InputError(f"Several columns of {name} name images. Choose one with --path-column.")
    return best


def column_of(row: list[str], headers: Sequence[str]) -> int | None:
    words = list(map(_plain, row))
    return next((words.index(header) for header in headers if header in words), None)


def _plain(cell: str) -> str:
    return re.sub(r"[\W_]", "", cell.casefold())


def _names_image(cell: str, exists: Callable[[str], bool]) -> bool:
    return bool(cell) and (is_image_name(cell) or exists(cell))


def _asked(column: str | int, rows: list[list[str]], flag: str, name: str) -> int:
    """By its heading, or by its number from 1."""
    for row in rows if isinstance(column, str) else []:
        if (found := row.index(column) if column in row else column_of(row, [_plain(str(column))])) is not None and (
            row is rows[0] or not str(column).isdecimal()
        ):
            return found
    if str(column).isdecimal() and int(column) >= 1:
        return int(column) - 1
    headings = max(rows[:3], key=lambda row: sum(map(bool, row)), default=[])
    raise InputError(f"{name} has no column {column!r}. Give {flag} a number from 1, or one of: {listed(headings)}.")


def _is_measured(cells: list[str]) -> bool:
    """A few may be missing, or mistyped."""
    return len(set(cells)) > 3 and 3 * sum(bool(MEASURE.fullmatch(cell)) for cell in cells) > 2 * len(cells)


def _could_label(cells: list[str]) -> bool:
    """Classes repeat and differ. Ids, measurements, dates and splits are none."""
    values = set(filled := list(filter(None, cells)))
    is_other = (
        _is_measured(filled)
        or all(map(MEASURE.fullmatch, values))
        or all(value.lower() in SPLIT_WORDS for value in values)
    )
    is_id = len(values) == len(filled) and (len(filled) > 10 or all(value.isdecimal() for value in values))
    return len(values) > 1 and not (is_other or is_id)

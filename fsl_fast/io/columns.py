"""Which column of a table names the images, and which has their labels."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fsl_fast._utils.caching import cached_property
from fsl_fast._utils.errors import InputError, NoClassesError, SeveralLabelsError, listed
from fsl_fast.io.image_files import is_image_name, spread_sample
from fsl_fast.io.label_sets import FLAG_HINT, HAS, LACKS, NOT_KNOWN
from fsl_fast.io.load_options import LoadOptions
from fsl_fast.io.several_labels import STRAY_SHARE, are_meant_as_several
from fsl_fast.io.spellings import group_name, sure_values, without_missing
from fsl_fast.io.splits import SPLIT_WORDS
from fsl_fast.io.tables import Table, as_typed, cell_at, count_filled

# A column is chosen by its values. These headings only settle a tie.
PATH_HEADERS = ("path", "filepath", "imagepath", "filename", "file", "image", "imagefile", "photo", "img")
LABEL_HEADERS = ("label", "labels", "labelname", "classname", "class", "category", "target", "choice")
PREDICTION_HEADERS = ("probability", "guess")  # of the tables that `predict` and `suggest` write
ROW_NUMBER_HEADERS = ("", "index", "unnamed0")  # as pandas writes them
SPLIT_HEADERS = ("split", "subset", "set", "partition", "dataset", "datasplit", "phase", "usage")
SPLIT_CELLS = SPLIT_WORDS | {"dev": "val", "trainval": "train"}
MASK_HEADER = re.compile(r"mask|segment|groundtruth|annotation|^(gt|seg|label)")
# The cells of a one-hot column.
ONES = ("1", "1.0", "1,0", "true")
ZEROS = ("0", "0.0", "0,0", "false", "")
# The cells of a label's column, where a photo may have several.
VALUES = {
    **dict.fromkeys((*ONES, "yes", "y", "x"), HAS),
    **dict.fromkeys((*ZEROS, "no", "n"), LACKS),
    **dict.fromkeys(("", "?"), NOT_KNOWN),
}
MAX_SLIPS = 2  # in a column of ones and zeros; more of another number make it one of grades
MEASUREMENT = re.compile(r"[-+]?\d*[.,]\d+(?:[eE][-+]?\d+)?|\d{4}-\d\d-\d\d.*")  # a decimal number or a date
SAMPLED_ROWS = 200  # from which the path column is found


class NoLikelyLabelsError(InputError):
    """A table has further columns, but none of them looks like classes."""


class UnknownSplitError(InputError):
    """A row of a table has a split that is none of train, val and test."""


class Labels(NamedTuple):
    """The labels of a table."""

    values: list[str]  # one for each row, which is empty if the row has none
    source: str  # the columns that they are from, in words
    is_explicit: bool  # the table or the user says that they are labels


@dataclass(frozen=True)
class Columns:
    """A table whose header and path column have been found."""

    name: str  # of the table
    header: list[str]  # empty if it has none
    rows: Table
    path_column: int

    @classmethod
    def of(cls, table: Table, name: str, exists: Callable[[str], bool], load_options: LoadOptions) -> "Columns":
        """Find the path column and the header. `exists` tells whether a cell names an image that is there."""
        rows = list(table.values())
        width = max(map(len, rows), default=0)
        if load_options.path_column is None:
            path_column = _find_path_column(rows, width, name, exists)
        else:
            path_column = _requested_column(load_options.path_column, rows[:SAMPLED_ROWS], "--path-column", name)

        first_image = _first_image_row(rows, path_column, exists)
        header, start = _find_header(rows[:first_image], width)
        body = {line: row for line, row in list(table.items())[start:] if row != header}
        if not body:
            raise NoClassesError(f"{name} has no rows below its header.")
        return cls(name, header, body, path_column)

    def paths(self) -> list[str]:
        for line, row in self.rows.items():
            if not cell_at(row, self.path_column):
                raise InputError(f"Line {line} of {self.name} has no path.")
        return self.cells(self.path_column)

    def cells(self, column: int) -> list[str]:
        return [as_typed(cell_at(row, column)) for row in self.rows.values()]

    def title(self, column: int) -> str:
        """Return how a message names the column: by its heading, or else by its number."""
        heading = cell_at(self.header, column)
        return repr(heading) if heading else f"column {column + 1}"

    def labels(self, load_options: LoadOptions) -> Labels:
        """Return the labels of the column that is asked for or headed so, or else of the only one that can be it."""
        candidates = self.label_candidates(load_options)
        flags = {column: cells for column, cells in candidates.items() if _are_flags(cells)}

        label_column = find_column(self.header, LABEL_HEADERS)
        if label_column in flags and len(candidates) == len(flags) > 1 and _are_one_hot(list(flags.values())):
            label_column = None  # one of the classes is called "label", or the like
        if load_options.label_column is not None:
            label_column = self.requested_label_column(load_options)
        if label_column is not None and label_column != self.path_column:
            labels = sure_values(self.cells(label_column))
            if load_options.label_column is None and _are_measurements(labels) and 2 * len(set(labels)) > len(labels):
                raise InputError(
                    f"The column {self.title(label_column)} of {self.name} holds measurements, such as {max(labels)}. "
                    "Group them into classes, or name the column of classes with --label-column."
                )
            return Labels(without_missing(self.cells(label_column)), self.title(label_column), is_explicit=True)

        not_flags = [cells for column, cells in candidates.items() if column not in flags]
        if self.header and len(flags) > 1 and not any(map(could_be_labels, not_flags)):
            return Labels(self._one_hot_labels(flags), f"the {len(flags)} one-hot columns", is_explicit=True)
        self._check_are_not_several(candidates)
        label_column = self.only_likely_column(candidates)
        return Labels(without_missing(self.cells(label_column)), self.title(label_column), is_explicit=False)

    def label_candidates(self, load_options: LoadOptions) -> dict[int, list[str]]:
        """Return the cells of each column that may hold labels."""
        self._check_row_lengths()
        group_column = self._group_column(load_options)
        return {column: cells for column, cells in self._other_columns().items() if column != group_column}

    def requested_label_column(self, load_options: LoadOptions) -> int | None:
        if load_options.label_column is None:
            return None
        return _requested_column(load_options.label_column, [self.header], "--label-column", self.name)

    def splits(self, load_options: LoadOptions) -> list[str] | None:
        """Return each row's split, or None if no column gives them."""
        column = self._split_column
        if column is None or column == self.requested_label_column(load_options):
            return None
        cells = self.cells(column)
        for line, cell in zip(self.rows, cells, strict=True):
            if cell.lower() not in SPLIT_CELLS:
                raise UnknownSplitError(
                    f"Line {line} of {self.name} has {cell!r} as its split, in {self.title(column)}. "
                    "Each must be train, val or test."
                )
        return [SPLIT_CELLS[cell.lower()] for cell in cells]

    def groups(self, load_options: LoadOptions) -> list[str] | None:
        """Return each row's group, or None if no column of this table is asked for."""
        column = self._group_column(load_options)
        return None if column is None else [group_name(cell) for cell in sure_values(self.cells(column))]

    def _group_column(self, load_options: LoadOptions) -> int | None:
        if load_options.group_column is None:
            return None
        try:
            return _requested_column(load_options.group_column, [self.header], "--groups", self.name)
        except InputError:  # another table of its folder may have it
            return None

    @cached_property
    def _split_column(self) -> int | None:
        """The column that is headed as the splits and has some, or else one that has nothing but several splits."""
        label_column = find_column(self.header, LABEL_HEADERS)
        unheaded = None
        for column in range(max(map(len, self.rows.values()))):
            if column in (self.path_column, label_column):
                continue
            values = {cell_at(row, column).lower() for row in self.rows.values()} - {""}
            splits = {SPLIT_CELLS[value] for value in values if value in SPLIT_CELLS}
            if splits and _plain_heading(cell_at(self.header, column)) in SPLIT_HEADERS:
                return column
            if len(splits) > 1 and values <= SPLIT_CELLS.keys():
                unheaded = column
        return unheaded

    def _check_row_lengths(self) -> None:
        if not self.header:
            return
        for line, row in self.rows.items():
            if any(row[len(self.header) :]):
                raise InputError(
                    f"Line {line} of {self.name} has more cells than its header. Put quotes round such a name."
                )

    def _other_columns(self) -> dict[int, list[str]]:
        """Return the cells of each column that is not empty, and holds neither paths nor splits."""
        width = max(map(len, self.rows.values()))
        columns = {}
        for column in range(width):
            cells = sure_values(self.cells(column))
            has_other_text = any(cell and not is_image_name(cell) for cell in cells)
            if has_other_text and column not in (self.path_column, self._split_column):
                columns[column] = cells
        return columns

    def only_likely_column(self, candidates: dict[int, list[str]], *, names_flag: bool = True) -> int:
        """Return the one candidate whose values can be labels, and refuse the table if there is not exactly one.

        With `names_flag`, the refusal names the flag for several labels a photo too.
        """
        if not candidates:
            raise NoClassesError(f"{self.name} has no labels. Give it a column headed 'label'.")
        likely = []
        for column, cells in candidates.items():
            is_only_choice = len(candidates) == 1 and not _are_measurements(cells)
            if is_only_choice or could_be_labels(cells):
                likely.append(column)
        if len(likely) != 1:
            choices = listed([self.title(column) for column in likely or candidates])
            message = f"It is unclear which columns of {self.name} to read. Give --label-column one of: {choices}."
            if len(likely) > 1 and names_flag:
                message += f" {FLAG_HINT}."
            raise InputError(message) if likely else NoLikelyLabelsError(message)
        return likely[0]

    def _check_are_not_several(self, candidates: dict[int, list[str]]) -> None:
        """Refuse a table whose only likely columns are one for each label, with yes and no, or with a few slips."""
        likely = {column: cells for column, cells in candidates.items() if could_be_labels(cells)}
        if not self.header or not all(map(are_mostly_values, likely.values())):
            return
        counts = [sum(VALUES.get(cell.lower()) == HAS for cell in row) for row in zip(*likely.values(), strict=True)]
        if are_meant_as_several(counts):
            titles = listed([self.title(column) for column in likely])
            raise SeveralLabelsError(
                f"{self.name} gives a photo several labels, and not one class. To read one column as the classes, "
                f"give --label-column one of: {titles}.",
                is_meant=True,
            )

    def _one_hot_labels(self, flags: dict[int, list[str]]) -> list[str]:
        """Return for each row the heading of the column that has its 1."""
        labels = []
        for index, line in enumerate(self.rows):
            classes = [cell_at(self.header, column) for column, cells in flags.items() if cells[index].lower() in ONES]
            if len(classes) > 1:
                ones = [sum(cell.lower() in ONES for cell in row) for row in zip(*flags.values(), strict=True)]
                raise SeveralLabelsError(
                    f"Line {line} of {self.name} has several classes: {listed(classes)}. If that is a slip, keep one "
                    f"or delete the row. {FLAG_HINT} to fit, predict, eval or label.",
                    is_meant=are_meant_as_several(ones),
                )
            labels.append(classes[0] if classes else "")
        return labels


def find_column(row: list[str], headers: Sequence[str]) -> int | None:
    """Return the column that has the first of the `headers` to be in the row, whatever its case and punctuation."""
    headings = [_plain_heading(cell) for cell in row]
    for header in headers:
        if header in headings:
            return headings.index(header)
    return None


def are_mostly_values(cells: Sequence[str]) -> bool:
    """Return whether a column is one label's. It may have slips, or a −1, which some sets write for "no"."""
    filled = [cell.lower() for cell in sure_values(cells) if cell]
    others = [cell for cell in filled if cell not in VALUES]
    are_many = len(set(others)) > 1 or len(others) > max(MAX_SLIPS, STRAY_SHARE * len(filled))
    if are_many and all(cell.isdecimal() for cell in filled):  # a count or a grade
        return False
    return 2 * sum(cell in VALUES or cell in ("-1", "-1.0") for cell in filled) > len(filled)


def _plain_heading(cell: str) -> str:
    return re.sub(r"[\W_]", "", cell.casefold())


def _find_path_column(rows: list[list[str]], width: int, name: str, exists: Callable[[str], bool]) -> int:
    """Return the column whose values name images, and refuse the table if none does or several do."""
    sample = spread_sample(rows, SAMPLED_ROWS)
    columns = range(width)
    cells = [[as_typed(cell_at(row, column)) for row in sample] for column in columns]
    existing = [{cell for cell in set(cells[column]) if cell and exists(cell)} for column in columns]
    image_name_counts = [sum(map(is_image_name, set(cells[column]))) for column in columns]
    merits = [(len(existing[column]), image_name_counts[column]) for column in columns]
    headed = _column_headed_as_paths(rows[:SAMPLED_ROWS])

    if not any(existing) and not any(image_name_counts):
        if headed is not None and len(rows) == 1:
            raise NoClassesError(f"{name} has no rows below its header.")
        raise NoClassesError(f"{name} lists no image files that are there.")

    best = max(columns, key=lambda column: merits[column])
    if headed is not None and existing[headed]:
        best = headed
    if image_name_counts[best]:
        rivals = [column for column in columns if merits[column] == merits[best]]
        rivals = _without_masks(rivals, next(row for row in rows if len(row) == width))
        if best not in rivals:
            best = rivals[0]
    else:
        # The cells have no extension. Where files are numbered, row numbers and numbered labels seem to name them too.
        eligible = columns if headed is None else [headed]
        rivals = [column for column in eligible if len(existing[column]) >= 0.9 * len(existing[best])]
        top_row = next(row for row in rows if len(row) == width)
        rivals = _without_row_numbers_and_labels(rivals or [best], top_row)
        if best not in rivals:
            best = rivals[0]

    for rival in rivals:
        for rival_cell, best_cell in zip(cells[rival], cells[best], strict=True):
            if rival_cell != best_cell and rival_cell in existing[rival] and best_cell in existing[best]:
                raise InputError(f"Several columns of {name} name images. Choose one with --path-column.")
    return best


def _column_headed_as_paths(rows: list[list[str]]) -> int | None:
    for row in rows:
        column = find_column(row, PATH_HEADERS)
        if column is not None:
            return column
    return None


def _without_row_numbers_and_labels(columns: list[int], header: list[str]) -> list[int]:
    """Drop the columns that are headed as row numbers or as labels, unless none would be left."""
    unwanted = ROW_NUMBER_HEADERS + LABEL_HEADERS
    kept = [column for column in columns if _plain_heading(cell_at(header, column)) not in unwanted]
    return kept or columns


def _without_masks(columns: list[int], header: list[str]) -> list[int]:
    """Drop the columns that are headed as masks, unless none would be left."""
    if any(map(is_image_name, header)):  # it is a row of data
        return columns
    kept = [column for column in columns if not MASK_HEADER.search(_plain_heading(cell_at(header, column)))]
    return kept or columns


def _first_image_row(rows: list[list[str]], path_column: int, exists: Callable[[str], bool]) -> int:
    """Return the index of the first row that names an image. Titles and the header stand above it."""
    first = len(rows)
    for index, row in enumerate(rows):
        cell = as_typed(cell_at(row, path_column))
        if cell and (is_image_name(cell) or exists(cell)):
            first = index
            break
    # An id with digits just above is that of an image which is missing, and no header.
    while first > 1 and re.search(r"\d", cell_at(rows[first - 1], path_column)) and count_filled(rows[first - 2]) > 1:
        first -= 1
    return first


def _find_header(top_rows: list[list[str]], width: int) -> tuple[list[str], int]:
    """Return the header among the rows above the first image, and the index of the row where the data start."""
    # A row with one cell is a title.
    candidates = [index for index, row in enumerate(top_rows) if count_filled(row) > 1 or width == 1]
    if not candidates:
        return [], len(top_rows)
    known = [index for index in candidates if find_column(top_rows[index], PATH_HEADERS + LABEL_HEADERS) is not None]
    if not known or known[-1] == candidates[-1]:
        return top_rows[candidates[-1]], len(top_rows)
    # The rows between a known header and the first image are data whose images are missing.
    header = top_rows[known[-1]]
    header_index = top_rows.index(header)  # it may be repeated
    return header, next(index for index in candidates if index > header_index)


def _requested_column(requested: str | int, rows: list[list[str]], flag: str, name: str) -> int:
    """Return the column that the user has asked for, by its heading or by its number from 1."""
    is_number = str(requested).isdecimal()
    if isinstance(requested, str):
        # Below the first row, a number is a value and no heading.
        for row in rows[:1] if is_number else rows:
            column = row.index(requested) if requested in row else find_column(row, [_plain_heading(requested)])
            if column is not None:
                return column
    if is_number and int(requested) >= 1:
        return int(requested) - 1
    headings = max(rows[:3], key=count_filled, default=[])
    raise InputError(f"{name} has no column {requested!r}. Give {flag} a number from 1, or one of: {listed(headings)}.")


def _are_flags(cells: list[str]) -> bool:
    return all(cell.lower() in ONES + ZEROS for cell in cells)


def _are_one_hot(columns: list[list[str]]) -> bool:
    """Return whether nearly every row has exactly one 1 in these columns."""
    ones_per_row = [sum(cell.lower() in ONES for cell in row) for row in zip(*columns, strict=True)]
    return ones_per_row.count(1) >= 0.9 * len(ones_per_row)


def _are_measurements(cells: list[str]) -> bool:
    """Return whether most cells are decimal numbers or dates. A few may be missing, or mistyped."""
    return len(set(cells)) > 3 and 3 * sum(bool(MEASUREMENT.fullmatch(cell)) for cell in cells) > 2 * len(cells)


def could_be_labels(cells: list[str]) -> bool:
    """Return whether the cells repeat and differ, as classes do, and are no ids, measurements, dates or splits."""
    filled = [cell for cell in cells if cell]
    values = set(filled)
    if len(values) < 2:
        return False
    if _are_measurements(filled) or all(MEASUREMENT.fullmatch(value) for value in values):
        return False
    if all(value.lower() in SPLIT_WORDS for value in values):
        return False
    are_ids = len(values) == len(filled) and (len(filled) > 10 or all(value.isdecimal() for value in values))
    return not are_ids

"""Tables in which a photo may have several labels: a column for each, a list in a cell, or a row for each."""

import logging
import re
from collections.abc import Iterable

from fsl_fast._utils.errors import InputError, listed
from fsl_fast.io.columns import (
    LABEL_HEADERS,
    ROW_NUMBER_HEADERS,
    VALUES,
    Columns,
    Labels,
    are_mostly_values,
    could_be_labels,
    find_column,
)
from fsl_fast.io.label_sets import HAS, LACKS, NOT_KNOWN, LabelSet, Name, are_indicator_rows, parts_of
from fsl_fast.io.load_options import LoadOptions
from fsl_fast.io.spellings import common_spellings, without_missing
from fsl_fast.io.tables import cell_at

LIST_HEADERS = (*LABEL_HEADERS, "tags", "tag", "classes", "categories")
VALUE_HEADERS = ("value", "present", "confidence")  # of a column that says whether the photo has its row's label
NUMBERED_HEADER = re.compile(r"(label|tag|class|category)[ _-]?\d*", re.IGNORECASE)  # as in label1, label2

logger = logging.getLogger(__name__)


def read_label_sets(columns: Columns, load_options: LoadOptions) -> Labels:
    """Return the text of each row's `LabelSet`. It is empty for a row that says nothing."""
    candidates = columns.label_candidates(load_options)
    flags = {column: cells for column, cells in candidates.items() if are_mostly_values(cells)}
    column = columns.requested_label_column(load_options)
    if column in flags and columns.header:
        return _from_columns(columns, {column: flags[column]})
    if column is None:
        numbered = [own for own in candidates if NUMBERED_HEADER.fullmatch(cell_at(columns.header, own))]
        if len(numbered) > 1 and flags.keys().isdisjoint(numbered):
            return _from_lists(columns, numbered, {}, load_options)
        column = find_column(columns.header, LIST_HEADERS)
        if column == columns.path_column or (column in flags and len(flags) > 1):  # one of the labels is called so
            column = None
    if column is not None:
        return _from_lists(columns, [column], flags, load_options)

    flags = {column: cells for column, cells in flags.items() if not _numbers_rows(columns, column)}
    others = [column for column in candidates if column not in flags]
    # Beside a column that may hold the labels, a lone column of ones and zeros may only describe the photos.
    varying = sum(len(set(cells)) > 1 for cells in flags.values())
    is_outdone = varying < 2 and any(could_be_labels(candidates[column]) for column in others)
    if not (columns.header and flags) or is_outdone:
        column = columns.only_likely_column(candidates, names_flag=False)
        return _from_lists(columns, [column], {}, load_options)._replace(is_explicit=False)
    if others:
        titles = listed([columns.title(column) for column in others])
        logger.info("These columns of %s hold more than 1 and 0, and are no labels: %s", columns.name, titles)
    return _from_columns(columns, flags)


def joined_rows(first: str, second: str, where: str) -> str:
    """Return the labels of a photo that has two rows. `where` names the second in a message."""
    if not (first and second):
        return first or second
    old, new = LabelSet.of_text(first), LabelSet.of_text(second)
    values = dict(old.values)
    for name, value in new.values.items():
        if {value, values.get(name)} == {HAS, LACKS}:
            raise InputError(f"{where} contradicts an earlier row of that photo on {name}. Correct one of them.")
        values[name] = max(value, values.get(name, NOT_KNOWN))
    return LabelSet(values, old.is_complete).renamed(lambda name: name).as_text()


def _from_columns(columns: Columns, flags: dict[int, list[str]]) -> Labels:
    names = [cell_at(columns.header, column) for column in flags]
    for column, name in zip(flags, names, strict=True):
        if not name or names.count(name) > 1:
            raise InputError(f"Column {column + 1} of {columns.name} needs a heading of its own, to name its label.")
    rows = list(zip(*(_values(columns, column, cells) for column, cells in flags.items()), strict=True))
    texts = []
    for row in rows:
        own = LabelSet(dict(zip(names, row, strict=True)), is_complete=False)
        texts.append(own.as_text() if max(row) > NOT_KNOWN else "")
    return Labels(texts, f"a column for each of {listed(names)}", is_explicit=True)


def _from_lists(columns: Columns, chosen: list[int], flags: dict[int, list[str]], load_options: LoadOptions) -> Labels:
    """Read the labels that the `chosen` columns name. One of the `flags` may say whether the photo has them."""
    rows = zip(*(without_missing(columns.cells(column)) for column in chosen), strict=True)
    cells = [", ".join(filter(None, row)) for row in rows]
    title = " and ".join(map(columns.title, chosen))
    if are_indicator_rows(set(cells) - {""}):
        return Labels([_indicator_row(cell) if cell else "" for cell in cells], title, is_explicit=True)

    sets = {cell: LabelSet.of_cell(cell) for cell in set(cells) if cell}
    if _are_parted_by_spaces(sets):
        sets = {cell: LabelSet.of_list(cell.split() if own.names else []) for cell, own in sets.items()}
    names = (str(name) for cell in cells if cell for name in sets[cell].values)
    spellings = common_spellings(names, columns.name, trusts_letters=load_options.label_column is not None)
    sets = {cell: own.renamed(lambda name: spellings[str(name)]) for cell, own in sets.items()}

    value_column = find_column(columns.header, VALUE_HEADERS)
    if value_column is None or value_column not in flags:
        texts = {cell: own.as_text() for cell, own in sets.items()}
        return Labels([texts.get(cell, "") for cell in cells], title, is_explicit=True)
    with_values = []
    for cell, value in zip(cells, _values(columns, value_column, flags[value_column]), strict=True):
        values: dict[Name, int] = dict.fromkeys(sets[cell].names, value) if cell else {}
        with_values.append(LabelSet(values, is_complete=False).as_text() if values else "")
    return Labels(with_values, f"{title} with {columns.title(value_column)}", is_explicit=True)


def _indicator_row(cell: str) -> str:
    """Return the text of the labels in a cell such as [0, 1, 1], which are named by their places."""
    values: dict[Name, int] = {place: int(value) for place, value in enumerate(parts_of(cell))}
    return LabelSet(values, is_complete=False).as_text()


def _are_parted_by_spaces(sets: dict[str, LabelSet]) -> bool:
    """Return whether cells are as Kaggle has them: "scab rust", where no cell has commas and each word is a label."""
    if any(own.names not in ([], [cell]) or NOT_KNOWN in own.values.values() for cell, own in sets.items()):
        return False
    phrases = [cell.split() for cell in sets if " " in cell]
    return any(all(word in sets for word in words) for words in phrases)


def _values(columns: Columns, column: int, cells: Iterable[str]) -> list[int]:
    """Return what each cell of a label's column says. A slip in one must not make the label vanish."""
    values = []
    for line, cell in zip(columns.rows, cells, strict=True):
        if cell.lower() not in VALUES:
            raise InputError(
                f"Line {line} of {columns.name} has {cell!r} in {columns.title(column)}. "
                "Write 1 or 0, or leave the cell empty if it is not known."
            )
        values.append(VALUES[cell.lower()])
    return values


def _numbers_rows(columns: Columns, column: int) -> bool:
    """Return whether it is the index that pandas writes, which in a tiny table is mostly 0 and 1."""
    is_headed_so = find_column([cell_at(columns.header, column)], ROW_NUMBER_HEADERS) is not None
    return is_headed_so and len(set(columns.cells(column))) == len(columns.rows)

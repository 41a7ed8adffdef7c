"""The labels of a photo that may have several, or none.

A set of labels travels as one piece of text, in the place of a class. So whatever keeps, joins, groups or stores
examples needs to know nothing of it.
"""

import ast
import json
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple, Self, TypeAlias

Name: TypeAlias = str | int

HAS, LACKS, NOT_KNOWN = 1, 0, -1
SIGNS = {HAS: "1", LACKS: "0", NOT_KNOWN: "?"}
PREFIX = "labels:[["  # of a set's text, and of no class that a person would name
NONE = "none"  # the cell of a photo that has no label
MEANS_NONE = (NONE, "-", "[]")
DOUBT = " (?)"  # follows a label in a cell, if it is not known whether the photo has it
SEPARATOR = re.compile(r"[,;|，；、\n]")
# NumPy writes ['rust' 'miner'] and [0 2], and so does pandas for a column of arrays. Python would join the strings.
NUMPY_ITEM = re.compile(r"""'[^']*'|"[^"]*"|\d+""")
NUMPY_LIST = re.compile(rf"\[\s*(?:{NUMPY_ITEM.pattern})(?:\s+(?:{NUMPY_ITEM.pattern}))+\]")
BARE_LIST = re.compile(r"""\[([^][,'"]+(?:,[^][,'"]+)*)\]""")  # [rust, miner]
FLAG_HINT = "If a photo may have several labels or none, give --multi-label"


class LabelSet(NamedTuple):
    """What is known of one photo's labels."""

    values: Mapping[Name, int]  # HAS, LACKS or NOT_KNOWN
    is_complete: bool  # the photo lacks all other labels, as with a list. A row of columns says nothing of them

    @classmethod
    def of_list(cls, names: Iterable[Name], not_known: Iterable[Name] = ()) -> Self:
        values = dict.fromkeys(not_known, NOT_KNOWN) | dict.fromkeys(names, HAS)
        return cls({name: values[name] for name in in_order(values)}, is_complete=True)

    @classmethod
    def of_text(cls, text: object) -> Self:
        """Undo `as_text`."""
        names, signs, is_complete = json.loads(str(text).partition(":")[2])
        value_of = {sign: value for value, sign in SIGNS.items()}
        return cls({name: value_of[sign] for name, sign in zip(names, signs, strict=True)}, is_complete)

    @classmethod
    def of_cell(cls, cell: str) -> Self:
        """Read a cell such as "rust, miner", "none", or a list as Python, JSON or Label Studio writes it."""
        parts = parts_of(cell)
        not_known = [part.removesuffix(DOUBT) for part in parts if part.endswith(DOUBT)]
        return cls.of_list([part for part in parts if not part.endswith(DOUBT)], not_known)

    @property
    def names(self) -> list[Name]:
        """The labels that the photo has."""
        return [name for name, value in self.values.items() if value == HAS]

    def value(self, name: Name) -> int:
        return self.values.get(name, LACKS if self.is_complete else NOT_KNOWN)

    def renamed(self, new_name: Callable[[Name], Name]) -> "LabelSet":
        values = {new_name(name): value for name, value in self.values.items()}
        if self.is_complete:  # a row of columns keeps their order
            values = {name: values[name] for name in in_order(values)}
        return self._replace(values=values)

    def as_text(self) -> str:
        signs = "".join(SIGNS[value] for value in self.values.values())
        return "labels:" + json.dumps([list(self.values), signs, self.is_complete])

    def as_cell(self) -> str:
        """Return the labels as a person reads them, and as `of_cell` does."""
        not_known = [f"{name}{DOUBT}" for name, value in self.values.items() if value == NOT_KNOWN]
        return cell_of([*self.names, *not_known])


def parts_of(cell: str) -> list[str]:
    """Return the labels in a cell, as they are written and in their order."""
    if cell.casefold() in MEANS_NONE:
        return []
    parts = _written_list(cell)
    if parts is None:
        parts = [part.strip() for part in SEPARATOR.split(cell)]
        parts = [part for part in parts if part and part.casefold() not in MEANS_NONE]
    return parts


def are_indicator_rows(cells: Collection[str]) -> bool:
    """Return whether each cell is a row of ones and zeros, such as [0, 1, 1], and no list of numbered labels."""
    rows = [parts_of(cell) for cell in cells]
    lengths = {len(row) for row in rows}
    return len(lengths) == 1 and min(lengths) > 1 and all(set(row) <= {"0", "1"} for row in rows)


def cell_of(names: Sequence[Name]) -> str:
    """Return these labels as one cell. It is a list in JSON where commas would not tell them apart."""
    parts = [str(name) for name in names]
    if all(map(fits_in_cell, parts)):
        return ", ".join(parts) or NONE
    return json.dumps(parts, ensure_ascii=False)


def joined_cells(first: str, second: str) -> str:
    """Return one cell with the labels of both."""
    return LabelSet.of_cell(cell_of([*parts_of(first), *parts_of(second)])).as_cell()


def fits_in_cell(name: str) -> bool:
    """Return whether a label would be read as itself in a cell with commas."""
    return not (SEPARATOR.search(name) or name.casefold() in MEANS_NONE or _written_list(name) is not None)


def is_label_set(label: object) -> bool:
    return isinstance(label, str) and label.startswith(PREFIX)


def in_words(label: object) -> str:
    """Return a class or a set of labels as a person reads it."""
    return LabelSet.of_text(label).as_cell() if is_label_set(label) else str(label)


def classes_among(labels: Iterable[object]) -> set[str]:
    """Return the classes that these labels name, where a set of labels counts for each that it has."""
    classes: set[str] = set()
    for label in set(labels):
        classes.update(map(str, LabelSet.of_text(label).names if is_label_set(label) else [label]))
    return classes


def names_in(texts: Iterable[object]) -> list[Name]:
    """Return all the labels that these sets name. Those of columns keep their order, and the others follow, sorted."""
    sets = [LabelSet.of_text(text) for text in texts]
    rows = sorted((own for own in sets if not own.is_complete), key=lambda own: -len(own.values))
    listed = in_order({name for own in sets for name in own.values})
    return list(dict.fromkeys([*(name for own in rows for name in own.values), *listed]))


def in_order(names: Iterable[Name]) -> list[Name]:
    return sorted(names, key=lambda name: (isinstance(name, str), name))


def _written_list(cell: str) -> list[str] | None:
    """Return the items of a cell such as ['rust', 'miner'], or None if it is no such list."""
    if not cell.startswith(("[", "{", "(")):
        return None
    if NUMPY_LIST.fullmatch(cell):
        return [item.strip("'\"").strip() for item in NUMPY_ITEM.findall(cell)]
    if BARE_LIST.fullmatch(cell):
        return [item.strip() for item in cell[1:-1].split(",") if item.strip()]
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        items = ast.literal_eval(cell)
        if isinstance(items, dict):
            items = items.get("choices")
        if isinstance(items, list | tuple | set) and all(isinstance(item, str | int) for item in items):
            return [str(item).strip() for item in items]
    return None

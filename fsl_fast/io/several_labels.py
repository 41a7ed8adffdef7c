"""Whether a table that can be read with one class a photo is meant to give several labels.

"rust, miner" is two labels, and "tench, Tinca tinca" is one name. Only the rest of the table tells them apart.
"""

import json
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple

from fsl_fast._utils.errors import SeveralLabelsError
from fsl_fast.io.label_sets import DOUBT, FLAG_HINT, are_indicator_rows, parts_of
from fsl_fast.io.load_options import LoadOptions
from fsl_fast.io.spellings import spelling_key

STRAY_SHARE = 0.1  # of the photos: so many may have another number of labels than one by mistake
MIN_RELISTED = 4  # photos with rows of different labels; fewer may be corrections
MIN_COMBINATIONS = 3  # so many different ones are no slips, however long the table is
CHANCE_SHARE = 0.25  # of the names in a list: so many may share a synonym, as some of ImageNet's do
DECIMAL_COMMA = re.compile(r"\d+,\d+")
WHOLE_NUMBER = re.compile(r"-?\d+,00?")  # as a spreadsheet with decimal commas writes it
BRACKETS = (("(", ")"), ("[", "]"), ("（", "）"))


class Row(NamedTuple):
    photo: str
    label: str
    part: Hashable = None  # its table and its split. Rows of different parts are no list of one photo's labels


class Sign(NamedTuple):
    """What speaks for several labels a photo."""

    example: str  # as it goes on from the table's name in a sentence
    is_clear: bool


def check_is_one_class_a_photo(rows: Sequence[Row], name: str, options: LoadOptions) -> None:
    """Refuse to read one class a photo from a table that has several labels, or may have, unless the user says so."""
    if options.multi_label is not None:
        return
    signs = [_sign_in_cells([row.label for row in rows], options.known_classes), _sign_in_rows(rows)]
    sign = max(filter(None, signs), key=lambda sign: sign.is_clear, default=None)
    if sign is None:
        return
    if options.has_multi_label_flag:
        raise SeveralLabelsError(
            f"{name} {sign.example}. {FLAG_HINT}. If each row names one class, give --no-multi-label.",
            is_meant=sign.is_clear,
        )
    if sign.is_clear and options.label_column is None:
        raise SeveralLabelsError(
            f"{name} {sign.example}, and so gives a photo several labels, which only fit, predict, eval --test, label "
            "and suggest take. To read each row as one class, name the column with --label-column."
        )
    warnings.warn(f"{name} {sign.example}. Each row is read as an example of one class.", stacklevel=3)


def check_notes_allow_one_class(notes: bytes, name: str, options: LoadOptions) -> None:
    """Refuse to read one class a photo from a table of the labelling page, whose `notes` say that it has several."""
    try:
        has_several = json.loads(notes)["multi_label"] is True
    except (ValueError, KeyError, TypeError):  # they are damaged, or of an earlier release
        return
    if has_several and not options.multi_label:
        raise SeveralLabelsError(f"{name} gives a photo several labels, and not one class.", is_meant=True)


def are_meant_as_several(counts: Sequence[int]) -> bool:
    """Return whether so many rows have another number of labels than one that it can hardly be a slip."""
    return sum(count > 1 for count in counts) > 1 and counts.count(1) < (1 - STRAY_SHARE) * len(counts)


def _sign_in_rows(rows: Sequence[Row]) -> Sign | None:
    """Look for photos that have rows with different labels."""
    labels_of: dict[tuple[Hashable, str], list[str]] = defaultdict(list)
    first_spellings: dict[str, str] = {}
    labels = list(dict.fromkeys(row.label for row in rows))
    spelt = {label: first_spellings.setdefault(spelling_key(label), label) for label in labels}
    for row in rows:
        labels_of[row.part, row.photo].append(spelt[row.label])
    relisted = {key: labels for key, labels in labels_of.items() if len(set(labels)) > 1}
    if not relisted:
        return None
    (_, photo), labels = next(iter(relisted.items()))
    first, second, *_ = dict.fromkeys(labels)
    # Where rows also repeat a photo's label, they may be the votes of several people.
    repeated = sum(len(set(labels)) < len(labels) for labels in labels_of.values())
    are_votes = 2 * repeated > len(relisted)
    are_many = len(relisted) >= MIN_RELISTED and len(relisted) > STRAY_SHARE * len(labels_of)
    return Sign(f"lists {photo} as {first!r} and as {second!r}", is_clear=are_many and not are_votes)


def _sign_in_cells(cells: Sequence[str], known: Collection[str]) -> Sign | None:
    """Look for cells whose parts also stand in other cells. A classifier's `known` classes count as such cells."""
    if known and _sign_in_cells(list(known), ()):  # its classes were settled as they are
        return None
    if are_indicator_rows(set(cells)) and not any(map(WHOLE_NUMBER.fullmatch, cells)):
        return _sign_in_indicator_rows(cells)
    parts = {cell: _parts(cell) for cell in dict.fromkeys([*cells, *known])}
    if any(len(own) > 1 for own in parts.values()):
        return _sign_in_lists(cells, parts)
    return _sign_in_phrases(cells, parts.keys())


def _sign_in_indicator_rows(cells: Sequence[str]) -> Sign | None:
    ones = {cell: parts_of(cell).count("1") for cell in dict.fromkeys(cells)}
    example = max(ones, key=ones.__getitem__)
    if ones[example] < 2:
        return None
    return Sign(f"has {example!r} in a cell", are_meant_as_several([ones[cell] for cell in cells]))


def _sign_in_lists(cells: Sequence[str], parts: dict[str, list[str]]) -> Sign | None:
    lists = {cell: own for cell, own in parts.items() if len(own) > 1}
    alone = {own[0] for own in parts.values() if len(own) == 1}
    uses = Counter(part for own in parts.values() for part in own)
    sharing = [cell for cell, own in lists.items() if any(uses[part] > 1 for part in own)]
    with_class = [cell for cell in sharing if alone.intersection(lists[cell])]
    of_classes = [cell for cell in with_class if alone.issuperset(lists[cell])]
    are_few = len(sharing) <= CHANCE_SHARE * len(parts) and len(with_class) <= CHANCE_SHARE * len(lists)
    if not of_classes and (are_few or _are_proper_names(parts)):
        return None

    # In "apple, red" and "pear, red" each name keeps its place, while a label moves as others come and go.
    places = defaultdict(set)
    for own in parts.values():
        for place, part in enumerate(own):
            places[part].add(place)
    combinations = []
    for cell, own in lists.items():
        recurring = [part for part in own if uses[part] > 1]
        if len(recurring) > 1 and any(len(places[part]) > 1 for part in recurring):
            combinations.append(cell)
    are_many = len(combinations) >= MIN_COMBINATIONS or are_meant_as_several([len(parts[cell]) for cell in cells])
    may_be_numbers = all(map(DECIMAL_COMMA.fullmatch, lists))
    is_clear = are_many and 2 * len(combinations) >= len(lists) and not may_be_numbers
    return Sign(f"has {(of_classes or combinations or sharing)[0]!r} in a cell", is_clear)


def _sign_in_phrases(cells: Sequence[str], classes: Collection[str]) -> Sign | None:
    """Look for cells such as "scab rust". Most names have spaces, so only words that are classes too count."""
    phrases = [cell for cell in dict.fromkeys(cells) if len(cell.split()) > 1]
    of_classes = [cell for cell in phrases if all(word in classes for word in cell.split())]
    if 2 * len(of_classes) <= len(phrases):
        return None
    return Sign(f"has {of_classes[0]!r} in a cell", is_clear=len(of_classes) >= MIN_COMBINATIONS)


def _parts(cell: str) -> list[str]:
    """Return the labels that a cell would give, in its order and in one spelling."""
    parts = [spelling_key(part.removesuffix(DOUBT)) for part in parts_of(cell)]
    cuts_brackets = any(part.count(left) != part.count(right) for part in parts for left, right in BRACKETS)
    if cuts_brackets or WHOLE_NUMBER.fullmatch(cell):  # as in "crack (long, deep)"
        return [spelling_key(cell)]
    return list(dict.fromkeys(parts))


def _are_proper_names(parts: dict[str, list[str]]) -> bool:
    """Return whether the cells are like "Smith, John" or "Lyon, France", of which a few share a part by chance."""
    are_pairs = all(len(own) == 2 for own in parts.values())
    have_capitals = all(part[:1].isupper() for cell in parts for part in parts_of(cell))
    return are_pairs and have_capitals and len({part for own in parts.values() for part in own}) > len(parts)

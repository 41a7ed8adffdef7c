"""Reads examples that may each have several labels, or none."""

import hashlib
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from fsl_fast._utils.errors import InputError, listed
from fsl_fast.classifier.arrays import is_missing
from fsl_fast.classifier.examples import Examples, ImageList, read_examples
from fsl_fast.classifier.pairs import unpack
from fsl_fast.classifier.sorting import folder_name
from fsl_fast.io.label_sets import HAS, LACKS, NONE, NOT_KNOWN, LabelSet, Name, is_label_set, names_in
from fsl_fast.io.load_options import LoadOptions
from fsl_fast.io.spellings import known_spellings
from fsl_fast.store.feature_set import FeatureSet, Label, numbered

logger = logging.getLogger(__name__)


def read_with_label_sets(
    given: Any, labels: Any, options: LoadOptions, classes: Sequence[Label], splits: Sequence[str]
) -> Examples:
    """Read examples, and give each the text of a `LabelSet` as its label. `classes` are such texts of those so far."""
    known = names_in(classes)
    if labels is None and not isinstance(given, Examples | FeatureSet):
        given, labels = unpack([] if given is None else given, has_labels=False)
    texts = None if labels is None else [own.as_text() for own in _label_sets_of(labels, known)]
    examples = read_examples(
        given, texts, labelled=True, load_options=replace(options, multi_label=True), splits=splits
    )

    sources: list[ImageList | FeatureSet] = []
    for source in examples.sources:
        if isinstance(source, FeatureSet):  # the class of a stored embedding is read as a cell
            source = relabelled(source, lambda label: _label_set_of(label, 0))
        elif not all(map(is_label_set, source.classes)):
            source = _from_class_folders(source, known)
        source = relabelled(source, _spelt_like(known, names_in(source.classes), is_from_files=labels is None))
        known = list(dict.fromkeys([*known, *names_in(source.classes)]))
        sources.append(source)
    return Examples(sources)


def memberships_of(examples: FeatureSet, names: Sequence[Name]) -> Tensor:
    """Return `[examples, labels]`: whether each has, lacks, or is not known to have each of these labels."""
    sets = map(LabelSet.of_text, examples.classes)
    return torch.tensor([[own.value(name) for name in names] for own in sets], dtype=torch.int8)[examples.labels]


def relabelled(source: Any, change: Callable[[Label], LabelSet]) -> Any:
    """Return a list of images or a set of features with a change to each of its labels."""
    texts = {label: change(label).as_text() for label in source.classes}
    if isinstance(source, ImageList):
        assert source.labels is not None
        return replace(source, labels=[texts[label] for label in source.labels])
    indices, classes = numbered(list(texts.values()))
    return replace(source, labels=indices[source.labels], classes=classes)


def _spelt_like(known: Sequence[Name], names: Sequence[Name], is_from_files: bool) -> Callable[[Label], LabelSet]:
    """Return the change that gives labels their known names, and keeps the known ones first among the columns."""
    by_text = {str(name): name for name in known}
    if is_from_files:  # those that are given in Python are taken as they are
        spellings = known_spellings({str(name) for name in names} - by_text.keys(), known)
        if spellings:
            logger.info(
                "Labels are read as the known ones: %s", listed([f"{a!r} as {b!r}" for a, b in spellings.items()])
            )
        by_text |= {spelling: by_text[name] for spelling, name in spellings.items()}
    for name in names:  # 1 and "1" are one label
        by_text.setdefault(str(name), name)

    def change(text: Label) -> LabelSet:
        own = LabelSet.of_text(text).renamed(lambda name: by_text.get(str(name), name))
        return own if own.is_complete else own._replace(values=dict.fromkeys(known, NOT_KNOWN) | dict(own.values))

    return change


def _from_class_folders(source: ImageList, known: Sequence[Name]) -> ImageList:
    """Read class folders as `--sort-into` writes them: a photo has a copy for each label, or else lies in "none"."""
    by_folder = {folder_name(name): name for name in known}

    def names_of(label: Label) -> list[Name]:
        return [] if label == NONE and NONE not in known else [by_folder.get(str(label), _as_name(label, 0))]

    assert source.labels is not None
    photos: dict[object, tuple[int, list[Name]]] = {}  # by their content: the first row, and the labels
    for row, (file, label) in enumerate(zip(source.files, source.labels, strict=True)):
        key: object = row
        with suppress(InputError):  # one that cannot be read is named when it is encoded
            key = hashlib.sha256(file.content()).digest()
        photos.setdefault(key, (row, []))[1].extend(names_of(label))
    kept = source.only([row for row, _ in photos.values()])
    return replace(kept, labels=[LabelSet.of_list(names).as_text() for _, names in photos.values()])


def _label_sets_of(labels: Any, known: Sequence[Name]) -> list[LabelSet]:
    """Read an indicator matrix, a data frame with a column for each label, or a list of labels for each example."""
    names = list(labels.columns) if hasattr(labels, "columns") else None
    if hasattr(labels, "toarray"):  # a sparse matrix
        labels = labels.toarray()
    if hasattr(labels, "to_numpy"):
        labels = labels.to_numpy()
    is_array = getattr(labels, "ndim", 0) == 2
    rows = [_plain(row) for row in _plain(labels)]
    if names is None and not _is_indicator_matrix(rows, is_array, known):
        return [_label_set_of(row, index) for index, row in enumerate(rows)]

    if names is None:
        names = list(known or range(len(rows[0])))
        if len(names) != len(rows[0]):
            raise InputError(f"y has {len(rows[0])} columns, and there are {len(names)} labels: {listed(names)}.")
    if len(set(map(str, names))) < len(names):
        raise InputError(f"Each column of y needs a name of its own, and they have: {listed(names)}.")
    names = [_as_name(name, 0) for name in names]
    return [_row_of_columns(dict(zip(names, row, strict=True)), index) for index, row in enumerate(rows)]


def _is_indicator_matrix(rows: list[Any], is_array: bool, known: Sequence[Name]) -> bool:
    """Return whether the rows are of ones and zeros, and no lists of labels that happen to be numbers."""
    if not rows or not all(isinstance(row, list | tuple) and len(row) == len(rows[0]) for row in rows):
        return False
    cells = [cell for row in rows for cell in row if not is_missing(cell)]
    if not cells or not all(isinstance(cell, Real) for cell in cells):
        return False
    has_columns = len(rows[0]) > 1 or len(known) == 1
    return is_array or (has_columns and set(cells) <= {HAS, LACKS, NOT_KNOWN})


def _row_of_columns(cells: Mapping[Name, Any], index: int) -> LabelSet:
    values = {}
    for name, cell in cells.items():
        if not (is_missing(cell) or cell in (HAS, LACKS)):
            raise InputError(
                f"Row {index} of y has {cell!r} for the label {name}. An indicator matrix holds 1 and 0, and NaN for "
                "what is not known. Or give a list of labels for each example."
            )
        values[name] = NOT_KNOWN if is_missing(cell) else int(cell)
    return LabelSet(values, is_complete=False)


def _label_set_of(row: Any, index: int) -> LabelSet:
    if is_label_set(row):
        return LabelSet.of_text(row)
    if isinstance(row, Mapping):
        return _row_of_columns({_as_name(name, index): _plain(cell) for name, cell in row.items()}, index)
    if isinstance(row, str) and row.strip():
        return LabelSet.of_cell(row.strip())
    if isinstance(row, str) or not isinstance(row, Iterable):
        row = [row]
    return LabelSet.of_list(_as_name(name, index) for name in row)


def _as_name(label: Any, index: int) -> Name:
    label = _plain(label)
    if isinstance(label, str) and label:
        return label
    if isinstance(label, Real) and float(label).is_integer():
        return int(float(label))
    raise InputError(f"Example {index} has the label {label!r}. Give names or whole numbers, and [] for no label.")


def _plain(value: Any) -> Any:
    """Return an array, a tensor or one of their numbers as Python's own."""
    return value.tolist() if hasattr(value, "tolist") else value

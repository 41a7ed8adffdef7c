"""Which examples show one part, patient or slide, as the user says: by a list, a table's column or a pattern."""

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fsl_fast._utils.errors import InputError
from fsl_fast.classifier.arrays import is_missing
from fsl_fast.classifier.examples import Examples, ImageList
from fsl_fast.io.load_options import LoadOptions
from fsl_fast.store.feature_set import FeatureSet

PATTERN_EXAMPLE = "such as '(.+)_' for part7_2.jpg"


def read_grouped(read: Callable[[LoadOptions], Examples], given: Any, groups: Any, options: LoadOptions) -> Examples:
    """Read the `given` examples by calling `read`, and give each its group.

    `groups` has a value for each example, or it is text: a pattern if it has round brackets, and otherwise a column.
    """
    if groups is None:
        return read(options)
    if not isinstance(groups, str):
        _check_order_is_known(given)
        examples = read(options)
        return _with_groups(examples, _as_names(groups, sum(map(_count, examples.sources))))
    if "(" in groups:
        pattern = _compiled(groups)
        examples = read(options)
        return _with_groups(examples, [_matched(pattern, path) for path in _paths(examples)])
    examples = read(replace(options, group_column=groups))
    ungrouped = [features.source for features in examples.stored]
    ungrouped += [file.path for file in examples.files if not file.group]
    if ungrouped:
        raise InputError(
            f"No table gives {ungrouped[0]} a group in a column {groups!r}. List it in one, or give --groups a pattern "
            f"of the file names with the group in round brackets, {PATTERN_EXAMPLE}."
        )
    return examples


def _with_groups(examples: Examples, names: Sequence[str]) -> Examples:
    sources: list[ImageList | FeatureSet] = []
    start = 0
    for source in examples.sources:
        own = names[start : start + _count(source)]
        start += len(own)
        if isinstance(source, FeatureSet):
            sources.append(replace(source, groups=np.array(own)))
        else:
            files = [replace(file, group=name) for file, name in zip(source.files, own, strict=True)]
            sources.append(replace(source, files=files))
    return Examples(sources)


def _count(source: ImageList | FeatureSet) -> int:
    return len(source.files if isinstance(source, ImageList) else source)


def _check_order_is_known(given: Any) -> None:
    """Refuse a list of groups for a folder or a zip. It would be matched to the photos in an order that nobody sees."""
    for item in given if isinstance(given, list | tuple) else [given]:
        if isinstance(item, str | os.PathLike) and (Path(item).expanduser().is_dir() or Path(item).suffix == ".zip"):
            raise InputError(
                f"The photos of {item} are in no order that a list of groups could follow. Give a list of paths, or "
                f"give groups a table's column or a pattern of the file names, {PATTERN_EXAMPLE}."
            )


def _as_names(groups: Any, count: int) -> list[str]:
    """Return the groups as text, so that 7, 7.0 and "7" are one group wherever they come from."""
    if hasattr(groups, "tolist"):
        groups = groups.tolist()
    if not isinstance(groups, Iterable) or isinstance(groups, Mapping | set | bytes):
        raise InputError(f"groups must be a list, a column's heading or a pattern, not a {type(groups).__name__}.")
    names = []
    for index, group in enumerate(groups):
        value = group.tolist() if hasattr(group, "tolist") else group
        if isinstance(value, list) and len(value) == 1:  # of a column vector
            value = value[0]
        if is_missing(value) or value == "":
            raise InputError(f"Group {index} is {value!r}. Give each example a group, which may be its own.")
        names.append(str(int(value) if isinstance(value, float) and value.is_integer() else value))
    if len(names) != count:
        raise InputError(f"{count:,} examples need as many groups, not {len(names):,}.")
    return names


def _compiled(text: str) -> re.Pattern[str]:
    try:
        pattern = re.compile(text)
    except re.error as error:
        raise InputError(f"--groups {text} is no regular expression: {error}.") from error
    if not pattern.groups:
        raise InputError(f"--groups {text} captures nothing. Put the group in round brackets, {PATTERN_EXAMPLE}.")
    return pattern


def _paths(examples: Examples) -> list[str]:
    """Return every example's path. The names that stand in for missing paths must not be matched."""
    paths = []
    for source in examples.sources:
        if isinstance(source, ImageList):
            has_paths = all(file.is_file for file in source.files)
            paths += [file.path for file in source.files]
        else:
            has_paths = all(part.paths.shape[1] for part in source.parts)
            paths += [source.path(row) for row in range(len(source))]
        if not has_paths:
            raise InputError("These examples have no file names for a pattern to match. In Python, list their groups.")
    return paths


def _matched(pattern: re.Pattern[str], path: str) -> str:
    """Return what the pattern captures in the file's name or, if it has a slash, in the whole path."""
    path = path.replace(os.sep, "/")
    match = pattern.search(path if "/" in pattern.pattern else path.rpartition("/")[2])
    if match is None or not any(match.groups()):
        raise InputError(f"--groups {pattern.pattern} finds no group in {path}. Change the pattern, or rename it.")
    return "/".join(text for text in match.groups() if text)

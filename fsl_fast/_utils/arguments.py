"""Refuses an argument of the wrong type, which might otherwise be taken for true or turned into text."""

import os
from collections.abc import Callable, Mapping
from functools import cache
from numbers import Integral, Real
from pathlib import Path
from types import UnionType
from typing import Any, Union, get_args, get_origin, get_type_hints

import numpy as np

from fsl_fast._utils.errors import InputError

WORDS = {
    bool: "True or False",
    int: "a whole number",
    float: "a number",
    str: "text",
    Path: "a path",
    Callable: "a function",
}


def check_types(function: Callable[..., Any], given: Mapping[str, Any]) -> None:
    """By its annotations. One that allows more than the plain types is left to the code that uses it."""
    for name, kinds in _plain_types(function).items():
        if name in given and not any(_is_a(given[name], kind) for kind in kinds):
            wanted = " or ".join(WORDS[kind] for kind in kinds if kind in WORDS)
            shown = f"a {type(given[name]).__name__}" if callable(given[name]) else repr(given[name])[:60]
            raise InputError(f"{name} must be {wanted}, not {shown}.")


@cache
def _plain_types(function: Callable[..., Any]) -> dict[str, list[Any]]:
    found = {}
    for name, hint in get_type_hints(function).items():
        kinds = [get_origin(x) or x for x in (get_args(hint) if get_origin(hint) in (Union, UnionType) else [hint])]
        if all(kind in WORDS or kind is type(None) for kind in kinds):
            found[name] = kinds
    return found


def _is_a(value: Any, kind: Any) -> bool:
    is_flag = isinstance(value, bool | np.bool_)
    if kind is bool:
        return is_flag or value is None or (isinstance(value, Integral) and value in (0, 1))
    return not is_flag and isinstance(value, {int: Integral, float: Real, Path: os.PathLike}.get(kind, kind))

"""A check of arguments' types. One of the wrong type might otherwise be taken for true, or turned into text."""

import os
from collections.abc import Callable, Mapping
from functools import cache
from numbers import Integral, Real
from pathlib import Path
from types import UnionType
from typing import Any, Union, get_args, get_origin, get_type_hints

import numpy as np

from fsl_fast._utils.errors import InputError

# The types that are checked, and how a message names each.
PLAIN_TYPES = {
    bool: "True or False",
    int: "a whole number",
    float: "a number",
    str: "text",
    Path: "a path",
    Callable: "a function",
}
# What is accepted for a type, where that is more than the type itself, such as NumPy's numbers.
WIDER_TYPES = {int: Integral, float: Real, Path: os.PathLike}


def check_types(function: Callable[..., Any], given: Mapping[str, Any]) -> None:
    """Refuse a `given` argument that does not fit the function's annotation.

    An argument that allows more than the plain types is left to the code that uses it.
    """
    for name, kinds in _plain_parameters(function).items():
        if name not in given:
            continue
        value = given[name]
        if not any(_fits(value, kind) for kind in kinds):
            wanted = " or ".join(PLAIN_TYPES[kind] for kind in kinds if kind in PLAIN_TYPES)
            shown = f"a {type(value).__name__}" if callable(value) else repr(value)[:60]
            raise InputError(f"{name} must be {wanted}, not {shown}.")


def as_python(value: Any) -> Any:
    """Return a NumPy scalar as Python's own, which JSON can hold, and anything else as it is."""
    return value.item() if isinstance(value, np.generic) else value


def is_missing(label: Any) -> bool:
    """Return whether the label is None, NaN or pandas' NA."""
    # NaN is unequal to itself. NA is neither equal nor unequal, and refuses to be a bool.
    return label is None or str(label != label) != "False"


@cache
def _plain_parameters(function: Callable[..., Any]) -> dict[str, list[Any]]:
    """Return the types that each parameter allows, for those that allow only plain types and None."""
    parameters = {}
    for name, hint in get_type_hints(function).items():
        is_union = get_origin(hint) in (Union, UnionType)
        alternatives = get_args(hint) if is_union else [hint]
        kinds = [get_origin(alternative) or alternative for alternative in alternatives]
        if all(kind in PLAIN_TYPES or kind is type(None) for kind in kinds):
            parameters[name] = kinds
    return parameters


def _fits(value: Any, kind: Any) -> bool:
    """Return whether the value is of that type. A flag may also be None, 0 or 1, but True is no number."""
    is_flag = isinstance(value, bool | np.bool_)
    if kind is bool:
        return is_flag or value is None or (isinstance(value, Integral) and value in (0, 1))
    return not is_flag and isinstance(value, WIDER_TYPES.get(kind, kind))

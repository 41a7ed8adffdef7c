"""A user's own method, named as `FILE.py:Class`, `module:Class` or an entry point."""

import hashlib
import importlib
import importlib.util
import os
import sys
from importlib import metadata
from pathlib import Path
from types import ModuleType
from typing import Any

from fsl_fast._utils.errors import InputError, listed
from fsl_fast.methods.base import Method

ENTRY_POINTS = "fslfast.methods"


def entry_points() -> metadata.EntryPoints:
    """Return the methods that installed packages offer."""
    return metadata.entry_points(group=ENTRY_POINTS)


def own_method(name: str) -> type[Method]:
    """Import the class that this name stands for, and return it."""
    if name.endswith(".py"):
        raise InputError(f"Name the class too, as in {name}:MyMethod.")
    place, colon, class_name = name.rpartition(":")
    method = _import_class(place, class_name) if colon else entry_points()[name].load()
    if not _is_method(method):
        raise InputError(f"{name} is no subclass of fsl_fast.Method.")
    return method


def _import_class(place: str, class_name: str) -> Any:
    """Return what has this name in a file or a module."""
    module = _import_file(Path(place).expanduser()) if place.endswith(".py") else _import_module(place)
    method = getattr(module, class_name, None)
    if method is None:
        raise InputError(f"{place} has no {class_name}. Its methods are: {listed(_methods_in(module)) or 'none'}.")
    return method


def _methods_in(module: ModuleType) -> list[str]:
    """Return the names of the methods that a module defines, and not of those that it imports."""
    return [name for name, value in vars(module).items() if _is_method(value) and value.__module__ == module.__name__]


def _is_method(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, Method)


def _import_module(name: str) -> ModuleType:
    message = f"There is no module {name!r}. Give a file as FILE.py:Class."
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # the module is there, and lacks another
        raise InputError(message) from error
    except (ValueError, TypeError) as error:
        if name[:1].isidentifier():
            raise  # the name is neither empty nor relative, so the error is the module's own
        raise InputError(message) from error


def _import_file(path: Path) -> ModuleType:
    """Return the file as a module. It is run once for each content, and can then import the files beside it."""
    if not path.is_file():
        raise InputError(f"{path} does not exist.")
    path = path.resolve()
    digest = hashlib.sha256(os.fsencode(path) + path.read_bytes()).hexdigest()
    name = f"fslfast_method_{digest[:16]}"
    if name in sys.modules:
        return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module
    folder = str(path.parent)
    sys.path.append(folder)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    finally:
        sys.path.remove(folder)
    return sys.modules[name]

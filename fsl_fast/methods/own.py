"""A user's own method, named as `FILE.py:Class`, `module:Class` or an entry point."""

import hashlib
import importlib
import importlib.util
import os
import sys
from importlib import metadata
from pathlib import Path
from types import ModuleType

from fsl_fast._utils.errors import InputError, listed
from fsl_fast.methods.base import Method

ENTRY_POINTS = "fslfast.methods"


def entry_points() -> metadata.EntryPoints:
    return metadata.entry_points(group=ENTRY_POINTS)


def own_method(name: str) -> type[Method]:
    place, colon, attribute = name.rpartition(":")
    if name.endswith(".py"):
        raise InputError(f"Name the class too, as in {name}:MyMethod.")
    if not colon:
        found = entry_points()[name].load()
    else:
        module = _file(Path(place).expanduser()) if place.endswith(".py") else _module(place)
        if (found := getattr(module, attribute, None)) is None:
            methods = [key for key, x in vars(module).items() if _is_method(x) and x.__module__ == module.__name__]
            raise InputError(f"{place} has no {attribute}. Its methods are: {listed(methods) or 'none'}.")
    if not _is_method(found):
        raise InputError(f"{name} is no subclass of fsl_fast.Method.")
    return found


def _is_method(thing: object) -> bool:
    return isinstance(thing, type) and issubclass(thing, Method)


def _module(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except (ModuleNotFoundError, ValueError, TypeError) as error:
        if isinstance(error, ModuleNotFoundError) and not f"{name}.".startswith(f"{error.name}."):
            raise  # the module is there, and lacks another
        if not isinstance(error, ModuleNotFoundError) and name[:1].isidentifier():
            raise
        raise InputError(f"There is no module {name!r}. Give a file as FILE.py:Class.") from error


def _file(path: Path) -> ModuleType:
    """Run once for each content. While it runs, it can import the files beside it."""
    if not path.is_file():
        raise InputError(f"{path} does not exist.")
    name = f"fslfast_method_{hashlib.sha256(os.fsencode(path.resolve()) + path.read_bytes()).hexdigest()[:16]}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path.resolve())
        assert spec is not None and spec.loader is not None
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        sys.path.append(folder := str(path.resolve().parent))
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
        finally:
            sys.path.remove(folder)
    return sys.modules[name]

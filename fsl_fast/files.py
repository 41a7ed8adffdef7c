"""Writing a file so that a reader sees all of it or none of it."""

import os
import uuid
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from fsl_fast.errors import InputError


def write_atomically(path: Path, content: bytes) -> None:
    with writing_atomically(path) as file:
        file.write(content)


@contextmanager
def writing_atomically(path: Path) -> Iterator[BinaryIO]:
    with replacing(path) as partial, partial.open("wb") as file:
        yield file


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write, which then takes the place of `path`."""
    partial = path.with_name(f".{path.name[:50]}.{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.touch(exist_ok=False)
        try:
            mode = partial.stat().st_mode
            yield partial
            partial.chmod(mode)  # a library may have made it anew, for its owner alone
            with partial.open("r+b") as file:
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        if error.errno and error.filename in (None, str(partial)):
            error.filename, error.filename2 = str(path), None
        raise


def check_destination(path: Path | None, flag: str, suffixes: Collection[str] = (), *, overwrite: bool) -> None:
    """Refuses, before the work begins, what could not be written after it."""
    if path is None:
        return
    if suffixes and path.suffix.lower() not in suffixes:
        raise InputError(f"{flag} must end in {' or '.join(suffixes)}, and {path} does not.")
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give {flag} a file's name.")
    if path.exists() and not overwrite:
        raise InputError(f"{path} exists. Give {flag} another name, or pass --overwrite.")
    check_writable(path.parent)


def check_writable(folder: Path) -> None:
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise InputError(f"{existing} is not a folder that can be written to. Choose another place.")

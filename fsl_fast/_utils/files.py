"""Writing a file so that a reader sees all of it or none of it."""

import os
import shutil
import tempfile
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from fsl_fast._utils.errors import InputError

PARTIAL = ".fslfast-partial"
ABANDONED_AFTER = 24 * 3600  # seconds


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
    prefix = f".{path.name[:50]}."
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        remove_partials(path.parent, prefix, older_than=ABANDONED_AFTER)
        # A folder, so that whatever temporary files a library makes beside its target are in it too.
        with tempfile.TemporaryDirectory(PARTIAL, prefix, path.parent, ignore_cleanup_errors=True) as folder:
            partial = Path(folder) / "content"
            partial.touch()
            mode = partial.stat().st_mode
            yield partial
            if partial.stat().st_mode != mode:  # a library has made it anew, for its owner alone
                partial.chmod(mode)
            with partial.open("r+b") as file:
                os.fsync(file.fileno())
            partial.replace(path)
    except OSError as error:
        if error.errno and (error.filename is None or PARTIAL in str(error.filename)):
            error.filename, error.filename2 = str(path), None
        raise


def write_new(folder: Path, names: Iterator[str], content: bytes) -> None:
    """Under the first of the `names` that is free. It replaces nothing."""
    path = folder / next(names)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(PARTIAL, ".", folder, ignore_cleanup_errors=True) as hidden:
            (partial := Path(hidden, "content")).write_bytes(content)
            while True:
                try:
                    return os.link(partial, path)
                except OSError:  # the name is taken, or this file system has no links
                    if not os.path.lexists(path):
                        return os.rename(partial, path)  # noqa: PTH104
                path = folder / next(names)
    except OSError as error:
        error.filename, error.filename2 = str(path), None
        raise


def remove_partials(folder: Path, prefix: str = ".", older_than: float = 0) -> None:
    """Those that killed processes have left."""
    for partial in folder.glob(f".*{PARTIAL}"):
        with suppress(OSError):
            if partial.name.startswith(prefix) and time.time() - partial.stat().st_mtime >= older_than:
                shutil.rmtree(partial)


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
        raise InputError(f"{existing} is not a folder that can be written to. Choose another.")

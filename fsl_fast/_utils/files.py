"""Writing a file so that a reader sees all of it or none of it."""

import functools
import itertools
import os
import shutil
import tempfile
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from fsl_fast._utils.errors import InputError

PARTIAL = ".fslfast-partial"  # the suffix of the hidden folder in which a file is written
ABANDONED_AFTER = 24 * 3600  # seconds, after which such a folder is taken to be a killed process's


def write_atomically(path: Path, content: bytes, *, mode_of: Path | None = None) -> None:
    with replacing(path, mode_of=mode_of) as partial:
        partial.write_bytes(content)


@contextmanager
def writing_atomically(path: Path) -> Iterator[BinaryIO]:
    """Yield a file to write, which then takes the place of `path`."""
    with replacing(path) as partial, partial.open("wb") as file:
        yield file


@contextmanager
def replacing(path: Path, *, mode_of: Path | None = None) -> Iterator[Path]:
    """Yield a path to write, which then takes the place of `path`.

    It gets the permissions of the file that it replaces, or those of `mode_of`, so that a private file stays private.
    """
    prefix = f".{path.name[:50]}."
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        _remove_abandoned(path.parent.absolute(), prefix)
        # A folder, so that whatever temporary files a library makes beside its target are in it too.
        with _partial_folder(path.parent, prefix) as folder:
            partial = Path(folder) / "content"
            partial.touch()
            mode = partial.stat().st_mode
            yield partial
            if partial.stat().st_mode != mode:  # a library has made it anew, for its owner alone
                partial.chmod(mode)
            with partial.open("r+b") as file:
                os.fsync(file.fileno())
            with suppress(OSError):  # there is no such file yet, or this file system has no permissions
                shutil.copymode(mode_of or path, partial)
            partial.replace(path)
    except OSError as error:
        if error.errno and (error.filename is None or PARTIAL in str(error.filename)):
            _name_in_error(error, path)
        raise


def write_new(folder: Path, names: Iterator[str], content: bytes) -> None:
    """Write a file under the first of the `names` that is free. Nothing is replaced."""
    path = folder / next(names)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with _partial_folder(folder, prefix=".") as hidden:
            partial = Path(hidden, "content")
            partial.write_bytes(content)
            while not _claim_name(partial, path):
                path = folder / next(names)
    except OSError as error:
        _name_in_error(error, path)
        raise


def keep_aside(path: Path) -> Path:
    """Copy a file that is about to be replaced to `NAME-old-1`, or the next number that is free, and return that."""
    numbered = (path.with_name(f"{path.stem}-old-{number}{path.suffix}") for number in itertools.count(1))
    aside = next(name for name in numbered if not os.path.lexists(name))
    with replacing(aside, mode_of=path) as partial:
        shutil.copy2(path, partial)
    return aside


def _claim_name(partial: Path, path: Path) -> bool:
    """Give a finished file that name unless it is taken, and return whether it was free."""
    try:
        os.link(partial, path)  # unlike a rename, this never replaces a file
    except OSError:  # the name is taken, or this file system has no links
        if os.path.lexists(path):
            return False
        os.rename(partial, path)  # noqa: PTH104
    return True


def _partial_folder(parent: Path, prefix: str) -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(suffix=PARTIAL, prefix=prefix, dir=parent, ignore_cleanup_errors=True)


def _name_in_error(error: OSError, path: Path) -> None:
    """Make the error name the file that the user asked for, and not the hidden one."""
    error.filename = str(path)
    error.filename2 = None


@functools.lru_cache(maxsize=256)
def _remove_abandoned(folder: Path, prefix: str) -> None:
    """Delete what killed processes have left of a file, once: listing a folder takes longer than writing in it."""
    remove_partials(folder, prefix, older_than=ABANDONED_AFTER)


def remove_partials(folder: Path, prefix: str = ".", older_than: float = 0) -> None:
    """Delete the unfinished files that killed processes have left. `older_than` is in seconds."""
    for partial in folder.glob(f".*{PARTIAL}"):
        with suppress(OSError):
            if partial.name.startswith(prefix) and time.time() - partial.stat().st_mtime >= older_than:
                shutil.rmtree(partial)


def check_destination(path: Path | None, flag: str, suffixes: Collection[str] = (), *, overwrite: bool) -> None:
    """Refuse, before the work begins, a file that could not be written after it."""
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
    """Refuse a folder that can be neither written to nor made."""
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise InputError(f"{existing} is not a folder that can be written to. Choose another.")

"""The size limit of the caches. What was used least recently goes first, and a file's modification time says when."""

import os
import re
import sqlite3
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import IO, Any

from fsl_fast._utils.errors import InputError
from fsl_fast._utils.files import PARTIAL
from fsl_kernels.cache import cache_dir

if sys.platform != "win32":  # where a mapped file cannot be deleted anyway
    import fcntl

CACHE_VERSION = 3  # raise it whenever the same files would decode to other pixels
DEFAULT_LIMIT = "20GB"
LIMITED = ("embeddings", "decoded")  # the folders that count towards the limit
KEPT = ("downloads", "native", "kernel-checks", "tunings")  # the folders from which nothing is deleted
# Nothing of another name is counted or deleted. Earlier releases wrote .npy and .safetensors.
OWN_FILE = re.compile(r"([0-9a-f-]{16,33}|[a-z-]+-\d+px)-v\d+\.(sqlite|bin|npy|safetensors)")
ABANDONED_AFTER = 600  # seconds without a write to an unfinished file

_are_off = ContextVar("caches_are_off", default=False)


@contextmanager
def caches_off() -> Iterator[None]:
    """Neither read nor write the caches of embeddings and decoded images in this block. Other threads still do.

    Examples
    --------
    >>> with caches_off():
    ...     labels = classifier.predict("new")
    """
    token = _are_off.set(True)
    try:
        yield
    finally:
        _are_off.reset(token)


def cache_limit() -> int:
    """Return the limit that FSLFAST_CACHE_LIMIT sets, in bytes. It is 0 where the caches are off."""
    if _are_off.get():
        return 0
    text = os.environ.get("FSLFAST_CACHE_LIMIT", "").strip() or DEFAULT_LIMIT
    if text == "0":
        return 0
    # Of our dependencies only transformers parses sizes, and it reads 20gb as bits.
    match = re.fullmatch(r"(\d+\.?\d*) *([KMGT])(I?)B?", text.upper())
    if match is None:
        raise InputError(f"FSLFAST_CACHE_LIMIT must be a size such as 500MB or 20GB, or 0 for no caches, not {text!r}.")
    number, prefix, binary = match.groups()
    base = 1024 if binary else 1000
    power = "KMGT".index(prefix) + 1
    return round(float(number) * base**power)


def cache_usage() -> dict[str, Any]:
    """Return the `limit`, the `size` that counts towards it, and the folder and size of each of the `parts`."""
    parts: dict[str, dict[str, Any]] = {}
    for name in (*LIMITED, *KEPT):
        size = sum(status.st_size for status in _cached_files(name).values())
        parts[name] = {"folder": str(cache_dir() / name), "size": size, "limited": name in LIMITED}
    return {"limit": cache_limit(), "size": sum(parts[name]["size"] for name in LIMITED), "parts": parts}


def clear_caches() -> int:
    """Delete the files that count towards the limit and are not in use, and return the bytes freed."""
    freed = 0
    for path, status in _cached_files(*LIMITED).items():
        if remove_unless_held(path):
            freed += status.st_size
    return freed


def enforce_limit(limit: int) -> None:
    """Delete what was used least recently, until the caches take at most `limit` bytes."""
    files = _cached_files(*LIMITED)
    excess = sum(status.st_size for status in files.values()) - limit
    for path in sorted(files, key=lambda path: files[path].st_mtime_ns):
        if excess <= 0:
            return
        status = files[path]
        if path.suffix == ".sqlite" and _shrink(path, status, size=status.st_size - excess):
            return
        if remove_unless_held(path):
            excess -= status.st_size


def record_use(path: Path, limit: int) -> None:
    """Mark a file as just used, and then enforce the limit."""
    with suppress(OSError):
        os.utime(path)
    enforce_limit(limit)


def hold(file: IO[bytes]) -> None:
    """Keep a file in the cache while it is open or mapped. On a network drive, deleting it would crash its reader."""
    if sys.platform != "win32":
        with suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_SH)


def remove_unless_held(path: Path) -> bool:
    """Delete a file unless it is in use, and return whether it is gone."""
    try:
        if _is_held(path):
            return False
        path.unlink(missing_ok=True)
    except OSError:
        return False
    with suppress(OSError):
        if path.parent.name.endswith(PARTIAL):
            path.parent.rmdir()
        else:
            Path(f"{path}-journal").unlink()  # SQLite's
    return True


def _is_held(path: Path) -> bool:
    """Return whether a file is still being written, or a process has called `hold` on it."""
    if path.parent.name.endswith(PARTIAL):
        return time.time() - path.stat().st_mtime < ABANDONED_AFTER
    if sys.platform != "win32" and path.suffix != ".sqlite":
        try:
            with path.open("r+b") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)  # not every file system has locks
    return False


def _shrink(path: Path, status: os.stat_result, size: int) -> bool:
    """Delete an embedding cache's oldest rows, and return whether that has brought it down to `size` bytes."""
    if size <= 0:
        return False
    delete_oldest = "DELETE FROM rows WHERE rowid IN (SELECT rowid FROM rows ORDER BY used LIMIT ?)"
    try:
        uri = f"{path.absolute().as_uri()}?mode=rw"
        with closing(sqlite3.connect(uri, timeout=30, isolation_level=None, uri=True)) as database:
            database.execute("PRAGMA synchronous = OFF")
            while (excess := path.stat().st_size - size) > 0:
                # Few enough not to overshoot with wide rows, nor to keep other processes waiting.
                row_count = min(10_000, 1 + excess // 16_384)
                deleted = database.execute(delete_oldest, (row_count,)).rowcount
                if not deleted:
                    return False
    except (sqlite3.Error, OSError, UnicodeDecodeError):
        return False
    with suppress(OSError):
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))  # shrinking is no use of it
    return True


def _cached_files(*parts: str) -> dict[Path, os.stat_result]:
    """Return the files in these folders of the cache, each with its status."""
    paths: list[Path] = []
    for part in parts:
        folder = cache_dir() / part
        with suppress(OSError):
            if part in LIMITED:
                paths += [path for path in folder.iterdir() if OWN_FILE.fullmatch(path.name)]
                paths += folder.glob(f".*{PARTIAL}/*")
            else:
                paths += filter(Path.is_file, folder.rglob("*"))
    statuses = {}
    for path in paths:
        with suppress(OSError):  # another process has just deleted it
            statuses[path] = path.lstat()
    return statuses

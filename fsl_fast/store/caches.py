"""The size limit of the caches. What was used least recently goes first, and a file's modification time says when."""

import os
import re
import sqlite3
import sys
import time
from contextlib import closing, suppress
from pathlib import Path
from typing import IO, Any

from fsl_fast._utils.errors import InputError
from fsl_fast._utils.files import PARTIAL
from fsl_kernels.cache import cache_dir

if sys.platform != "win32":  # where a mapped file cannot be deleted anyway
    import fcntl

CACHE_VERSION = 2  # raise it whenever the same files would decode to other pixels
DEFAULT_LIMIT = "20GB"
LIMITED, KEPT = ("embeddings", "decoded"), ("downloads", "native", "kernel-checks", "tunings")
# Nothing of another name is counted or deleted. Earlier releases wrote .npy and .safetensors.
OWN_FILE = re.compile(r"([0-9a-f-]{16,33}|[a-z-]+-\d+px)-v\d+\.(sqlite|bin|npy|safetensors)")
ABANDONED_AFTER = 600  # seconds without a write to an unfinished file


def cache_limit() -> int:
    """In bytes; 0 turns the caches off. Of our dependencies only transformers parses sizes, and reads 20gb as bits."""
    text = os.environ.get("FSLFAST_CACHE_LIMIT", "").strip() or DEFAULT_LIMIT
    if match := re.fullmatch(r"(\d+\.?\d*) *([KMGT])(I?)B?", text.upper()):
        return round(float(match[1]) * (1024 if match[3] else 1000) ** " KMGT".index(match[2]))
    if text != "0":
        raise InputError(f"FSLFAST_CACHE_LIMIT must be a size such as 500MB or 20GB, or 0 for no caches, not {text!r}.")
    return 0


def cache_usage() -> dict[str, Any]:
    """`size` is what counts towards the `limit`."""
    parts: dict[str, dict[str, Any]] = {}
    for name in (*LIMITED, *KEPT):
        size = sum(status.st_size for status in _files(name).values())
        parts[name] = {"folder": str(cache_dir() / name), "size": size, "limited": name in LIMITED}
    return {"limit": cache_limit(), "size": sum(parts[name]["size"] for name in LIMITED), "parts": parts}


def clear_caches() -> int:
    """Gives the bytes freed."""
    return sum(status.st_size for path, status in _files(*LIMITED).items() if remove_unless_held(path))


def enforce_limit(limit: int) -> None:
    files = _files(*LIMITED)
    excess = sum(status.st_size for status in files.values()) - limit
    for path, status in sorted(files.items(), key=lambda item: item[1].st_mtime_ns):
        if excess <= 0 or (path.suffix == ".sqlite" and _shrink(path, status, status.st_size - excess)):
            return
        excess -= status.st_size if remove_unless_held(path) else 0


def record_use(path: Path, limit: int) -> None:
    with suppress(OSError):
        os.utime(path)
    enforce_limit(limit)


def hold(file: IO[bytes]) -> None:
    """Keeps it in the cache while it is open or mapped. On a network drive, deleting it would crash its reader."""
    if sys.platform != "win32":
        with suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_SH)


def remove_unless_held(path: Path) -> bool:
    try:
        if _is_held(path):
            return False
        path.unlink(missing_ok=True)
    except OSError:
        return False
    with suppress(OSError):
        path.parent.rmdir() if path.parent.name.endswith(PARTIAL) else Path(f"{path}-journal").unlink()
    return True


def _is_held(path: Path) -> bool:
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
    """Deletes an embedding cache's oldest rows. False if that cannot bring it down to `size`."""
    oldest = "DELETE FROM rows WHERE rowid IN (SELECT rowid FROM rows ORDER BY used LIMIT ?)"
    if size <= 0:
        return False
    try:
        with closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=rw", 30, isolation_level=None, uri=True)) as db:
            db.execute("PRAGMA synchronous = OFF")
            while (excess := path.stat().st_size - size) > 0:
                # Few enough not to overshoot with wide rows, nor to keep other processes waiting.
                if not db.execute(oldest, (min(10_000, 1 + excess // 16_384),)).rowcount:
                    return False
    except (sqlite3.Error, OSError, UnicodeDecodeError):
        return False
    with suppress(OSError):
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))  # this was no use of it
    return True


def _files(*parts: str) -> dict[Path, os.stat_result]:
    paths: list[Path] = []
    for part in parts:
        folder = cache_dir() / part
        with suppress(OSError):
            if part in LIMITED:
                paths += [path for path in folder.iterdir() if OWN_FILE.fullmatch(path.name)]
                paths += folder.glob(f".*{PARTIAL}/*")
            else:
                paths += filter(Path.is_file, folder.rglob("*"))
    found = {}
    for path in paths:
        with suppress(OSError):  # another process has just deleted it
            found[path] = path.lstat()
    return found

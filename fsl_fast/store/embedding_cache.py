"""Embeddings that have been computed before, by the content of their image. A failure here only costs time."""

import hashlib
import sqlite3
import threading
import time
import warnings
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

import torch
from torch import Tensor

from fsl_fast.store.caches import CACHE_VERSION, cache_limit, record_use, remove_unless_held
from fsl_kernels.cache import cache_dir

SCHEMA = """
    PRAGMA auto_vacuum = FULL;  -- the file shrinks as rows are deleted
    CREATE TABLE IF NOT EXISTS rows (key BLOB PRIMARY KEY, row BLOB, crc INT, used REAL);
    CREATE INDEX IF NOT EXISTS by_use ON rows (used);
    PRAGMA user_version = 1;
"""
# What SQLite says when another process has cleared or evicted the database.
DELETED = ("SQLITE_READONLY_DBMOVED", "SQLITE_IOERR_DELETE_NOENT", "SQLITE_IOERR_FSTAT")


def as_row(stored: bytes) -> Tensor:
    """Read the bytes that `EmbeddingCache.put` has stored for one embedding."""
    return torch.frombuffer(bytearray(stored), dtype=torch.float32)


class EmbeddingCache:
    """The database for one encoder's `key`. With None, nothing is cached. Threads and processes may share it."""

    def __init__(self, key: str | None) -> None:
        name = hashlib.sha256(f"{key} {SCHEMA}".encode()).hexdigest()[:32]
        self._path = cache_dir() / "embeddings" / f"{name}-v{CACHE_VERSION}.sqlite"
        self._limit = cache_limit() if key else 0
        self._lock = threading.Lock()
        self._is_writable = self._limit > 0
        self._database: sqlite3.Connection | None = None
        self._hits: list[tuple[float, bytes]] = []  # recorded together, so that reading takes no write lock
        with self._surviving_errors():  # if it is damaged, `put` makes it anew
            self._connect()

    def get(self, key: bytes) -> Tensor | None:
        stored = self.get_bytes(key)
        return as_row(stored) if stored else None

    def put(self, keys: Iterable[bytes], rows: Tensor) -> None:
        self.put_bytes([(key, row.tobytes()) for key, row in zip(keys, rows.numpy(), strict=True)])

    def get_bytes(self, key: bytes) -> bytes | None:
        with self._surviving_errors():
            if self._database is None:
                return None
            query = "SELECT CAST(row AS BLOB), crc FROM rows WHERE key = ?"
            row, crc = self._database.execute(query, (key,)).fetchone() or (None, None)
            if row and zlib.crc32(key + row) == crc:
                self._hits.append((time.time(), key))
                return row
        return None

    def put_bytes(self, entries: Iterable[tuple[bytes, bytes]]) -> None:
        values = [(key, row, zlib.crc32(key + row), time.time()) for key, row in entries]
        for is_last_try in (False, True):  # it may have been cleared or evicted meanwhile
            with self._surviving_errors(is_last_try):
                self._connect()
                if self._database and self._is_writable:
                    with self._database:
                        self._database.executemany("INSERT OR REPLACE INTO rows VALUES (?, ?, ?, ?)", values)
                    self._record_use()
                return

    def close(self) -> None:
        with self._lock:
            self._record_use()
            self._disconnect()

    def _connect(self) -> None:
        if self._database is None and self._is_writable:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._database = sqlite3.connect(self._path, timeout=30, check_same_thread=False)
            self._database.execute("PRAGMA synchronous = OFF")
            if self._database.execute("PRAGMA user_version").fetchone() == (0,):
                self._database.executescript(SCHEMA)

    def _disconnect(self) -> None:
        if self._database:
            self._database.close()
        self._database = None

    def _record_use(self) -> None:
        if self._database:
            hits, self._hits = self._hits, []
            with suppress(sqlite3.Error, UnicodeDecodeError), self._database:
                self._database.executemany("UPDATE rows SET used = ? WHERE key = ?", hits)
            record_use(self._path, self._limit)

    @contextmanager
    def _surviving_errors(self, is_last_try: bool = False) -> Iterator[None]:
        """Take the lock, and swallow the database's errors.

        A damaged file is deleted. After any other error it connects anew, or on the last try warns and stops writing.
        """
        with self._lock:
            try:
                yield
            except (sqlite3.OperationalError, OSError) as error:
                if not is_last_try or getattr(error, "sqlite_errorname", "") in DELETED:
                    self._disconnect()
                elif self._is_writable:
                    fix = "Set XDG_CACHE_HOME to a writable folder with room."
                    warnings.warn(f"Embeddings cannot be cached in {self._path} ({error}). {fix}", stacklevel=3)
                    self._is_writable = False
            except (sqlite3.DatabaseError, UnicodeDecodeError):
                self._disconnect()
                remove_unless_held(self._path)

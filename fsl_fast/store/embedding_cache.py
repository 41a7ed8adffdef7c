"""Embeddings that have been computed before, by the content of their image. A fault here only costs time."""

import sqlite3
import threading
import warnings
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

import torch
from torch import Tensor

from fsl_fast.io.decoding import CACHE_VERSION
from fsl_kernels.cache import cache_dir


class EmbeddingCache:
    """One database an encoder. Threads and processes may share it."""

    def __init__(self, identity: str | None) -> None:
        self._path = cache_dir() / "embeddings" / f"{(identity or '')[:32]}-v{CACHE_VERSION}.sqlite"
        self._lock, self._is_writable = threading.Lock(), True
        self._database: sqlite3.Connection | None = None
        for _ in range(2 if identity else 0):  # a damaged one is made anew
            with self._tolerating():
                if self._database is None and self._is_writable:
                    self._path.parent.mkdir(parents=True, exist_ok=True)
                    self._database = sqlite3.connect(self._path, timeout=30, check_same_thread=False)
                    self._database.execute("PRAGMA synchronous = OFF")
                    self._database.execute("CREATE TABLE IF NOT EXISTS rows (key BLOB PRIMARY KEY, row BLOB, crc INT)")

    def get(self, key: bytes) -> Tensor | None:
        with self._tolerating():
            query = "SELECT CAST(row AS BLOB), crc FROM rows WHERE key = ?"
            found = self._database.execute(query, (key,)).fetchone() if self._database else None
            if found and found[0] and zlib.crc32(key + found[0]) == found[1]:
                return torch.frombuffer(bytearray(found[0]), dtype=torch.float32)
        return None

    def put(self, keys: Iterable[bytes], rows: Tensor) -> None:
        entries = [(key, row.tobytes()) for key, row in zip(keys, rows.numpy(), strict=True)]
        with self._tolerating():
            if self._database and self._is_writable:
                with self._database:
                    values = [(key, row, zlib.crc32(key + row)) for key, row in entries]
                    self._database.executemany("INSERT OR REPLACE INTO rows VALUES (?, ?, ?)", values)

    def close(self) -> None:
        if self._database:
            self._database.close()
        self._database = None

    @contextmanager
    def _tolerating(self) -> Iterator[None]:
        with self._lock:
            try:
                yield
            except (sqlite3.OperationalError, OSError) as error:
                if self._is_writable:
                    fix = "Set XDG_CACHE_HOME to a writable folder with room."
                    warnings.warn(f"Embeddings cannot be cached in {self._path} ({error}). {fix}", stacklevel=3)
                self._is_writable = False
            except (sqlite3.DatabaseError, UnicodeDecodeError):
                self.close()
                with suppress(OSError):
                    self._path.unlink()

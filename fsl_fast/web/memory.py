"""Gives the memory that large images took back to the system."""

import asyncio
import ctypes
import gc
import platform
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

LARGE_BYTES = 30_000_000  # decoded, of a request


class MemoryReleaser:
    """Releases memory after a large request, once no request is left that would use it again or be held up."""

    def __init__(self) -> None:
        self._requests = 0
        self._is_due = False

    @asynccontextmanager
    async def request(self, size: int) -> AsyncIterator[None]:
        """Mark the work on a request of that many decoded bytes."""
        self._requests += 1
        if size >= LARGE_BYTES:
            self._is_due = True
        try:
            yield
        finally:
            self._requests -= 1
            if self._is_due and not self._requests:
                self._is_due = False
                await asyncio.to_thread(release_memory)


def release_memory() -> None:
    """Free what only reference cycles hold, and return to the system what the allocator keeps for later."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)

"""Decodes the images of waiting requests, so that a GPU never waits for that between two batches."""

import asyncio
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager

from fsl_fast._utils.errors import InputError
from fsl_fast.io.decoding import Decoded, DecodedFile
from fsl_fast.io.image_files import ImageFile


class DecoderPool:
    """Holds the pixels of at most `capacity` images, which must be enough for any one request."""

    def __init__(self, decode: Callable[[ImageFile, bytes], Decoded], threads: int, capacity: int) -> None:
        self._decode, self._threads = decode, ThreadPoolExecutor(threads)
        self._room, self._turn = asyncio.Semaphore(capacity), asyncio.Lock()

    @asynccontextmanager
    async def decoded(self, files: list[ImageFile]) -> AsyncIterator[list[ImageFile]]:
        """Give the files with their pixels, as soon as there is room for them. It is freed when the block ends."""
        async with AsyncExitStack() as room:
            async with self._turn:  # two requests that each held a part of their room could wait for ever
                for _ in files:
                    await room.enter_async_context(self._room)
            loop = asyncio.get_running_loop()
            yield await asyncio.gather(*(loop.run_in_executor(self._threads, self._with_pixels, x) for x in files))

    def _with_pixels(self, file: ImageFile) -> ImageFile:
        try:
            return DecodedFile(file.path, file.read, file.is_file, decoded=self._decode(file, file.content()))
        except InputError:  # the classifier will meet the fault again, and report it
            return file

"""Decodes the images of waiting requests, so that a GPU never waits for that between two batches."""

import asyncio
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager

from fsl_fast._utils.errors import InputError
from fsl_fast.io.image_files import ImageFile


class DecoderPool:
    """Holds the pixels of at most `capacity` images, which must be enough for any one request."""

    def __init__(self, decode: Callable[[ImageFile], ImageFile], threads: int, capacity: int) -> None:
        self._decode = decode
        self._threads = ThreadPoolExecutor(threads)
        self._room = asyncio.Semaphore(capacity)
        self._turn = asyncio.Lock()

    @asynccontextmanager
    async def decoded(self, files: list[ImageFile]) -> AsyncIterator[list[ImageFile]]:
        """Give the files with their pixels, as soon as there is room for them. It is freed when the block ends."""
        async with AsyncExitStack() as room:
            async with self._turn:  # two requests that each held a part of their room could wait for ever
                for _ in files:
                    await room.enter_async_context(self._room)
            loop = asyncio.get_running_loop()
            tasks = [loop.run_in_executor(self._threads, self._with_pixels, file) for file in files]
            yield await asyncio.gather(*tasks)

    def _with_pixels(self, file: ImageFile) -> ImageFile:
        try:
            return self._decode(file)
        except InputError:  # the classifier will meet the fault again, and report it
            return file

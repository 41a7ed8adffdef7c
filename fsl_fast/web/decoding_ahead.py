"""Decodes the images of waiting requests, within limits on memory, while the encoder answers earlier ones."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

from fsl_fast.io.image_files import ImageFile
from fsl_fast.web.refusals import Refusal


class _Allowance:
    """A semaphore of which a caller takes any amount. Callers are served in order, so a large amount is not starved."""

    def __init__(self, total: int) -> None:
        self._free = total
        self._turn = asyncio.Lock()
        self._has_grown = asyncio.Event()

    async def take(self, amount: int) -> None:
        async with self._turn:
            while amount > self._free:
                self._has_grown.clear()
                await self._has_grown.wait()
            self._free -= amount

    def give_back(self, amount: int) -> None:
        self._free += amount
        self._has_grown.set()


class DecoderPool:
    """Decodes at most `max_bytes` at once, and holds at most `max_images` that are resized for the encoder.

    `max_bytes` must be enough for any one image, and `max_images` for any one request.
    """

    def __init__(
        self, decode: Callable[[ImageFile], ImageFile], threads: int, *, max_images: int, max_bytes: int
    ) -> None:
        self._decode = decode
        self._threads = ThreadPoolExecutor(threads)
        self._images = _Allowance(max_images)
        self._bytes = _Allowance(max_bytes)

    @asynccontextmanager
    async def decoded(
        self, files: Sequence[ImageFile], sizes: Sequence[int]
    ) -> AsyncIterator[list[ImageFile] | Refusal]:
        """Give the files with their pixels, or the first one's refusal. Their room is freed when the block ends.

        `sizes` has each file's decoded bytes.
        """
        await self._images.take(len(files))
        try:
            yield await self._decode_all(files, sizes)
        finally:
            self._images.give_back(len(files))

    async def _decode_all(self, files: Sequence[ImageFile], sizes: Sequence[int]) -> list[ImageFile] | Refusal:
        # One file at a time asks for its bytes, so that other requests get their turns in between.
        futures = [await self._start(file, size) for file, size in zip(files, sizes, strict=True)]
        decoded = []
        for outcome in await asyncio.gather(*futures):
            if isinstance(outcome, Refusal):
                return outcome
            decoded.append(outcome)
        return decoded

    async def _start(self, file: ImageFile, size: int) -> asyncio.Future[ImageFile | Refusal]:
        """Give the file to a thread, as soon as there is room for its pixels."""
        await self._bytes.take(size)
        future = asyncio.get_running_loop().run_in_executor(self._threads, self._decode_or_refuse, file)
        future.add_done_callback(lambda _: self._bytes.give_back(size))
        return future

    def _decode_or_refuse(self, file: ImageFile) -> ImageFile | Refusal:
        try:
            return self._decode(file)
        except Exception as error:
            return Refusal.of(error)

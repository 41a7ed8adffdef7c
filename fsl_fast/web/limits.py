"""Limits that refuse a request that is too large, too slow or one too many. docs/data.md lists them."""

import asyncio
import math
from collections.abc import Sequence

from fastapi import HTTPException
from fastapi.responses import JSONResponse
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fsl_fast._utils.errors import ImageTooLargeError
from fsl_fast.io.image_files import ImageFile
from fsl_fast.io.opening import decoded_bytes

MAX_BYTES = 50_000_000  # of a request, as it is sent
MAX_IMAGES = 64  # in a request, and in a batch
# A small file may hold a huge image, so these count the bytes of its pixels.
MAX_DECODED_IMAGE = 220_000_000  # enough for a colour photo of 50 megapixels
MAX_DECODED_REQUEST = 4_000_000_000  # enough for a full request of colour photos of 12 megapixels
MAX_DECODED_AT_ONCE = 500_000_000  # of all requests together
MAX_REQUESTS = 64  # being uploaded, waiting or being answered
UPLOAD_SECONDS = 60.0  # for the body of a request to arrive


class Limits:
    """Middleware that refuses a body before it is taken in. It limits uploads only, so that /health always answers."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._requests = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST":
            await self._app(scope, receive, send)
        elif int(Headers(scope=scope).get("content-length", 0)) > MAX_BYTES:
            await JSONResponse({"detail": _too_large()}, 413)(scope, receive, send)
        elif self._requests >= MAX_REQUESTS:
            busy = {"detail": f"{MAX_REQUESTS} requests are waiting already. Try again shortly."}
            await JSONResponse(busy, 503, {"Retry-After": "1"})(scope, receive, send)
        else:
            self._requests += 1
            try:
                await self._app(scope, _bounded(receive), send)
            finally:
                self._requests -= 1


def decoded_sizes(files: Sequence[ImageFile]) -> list[int]:
    """Return the bytes to set aside for decoding each of a request's files, or refuse them. Only headers are parsed."""
    sizes = []
    for file in files:
        size = decoded_bytes(file.content())
        if size > MAX_DECODED_IMAGE:
            raise ImageTooLargeError(
                f"{file.path} has over {_megabytes(MAX_DECODED_IMAGE)} once it is decoded, which is the limit for an "
                "image. Scale it down, or cut it into parts."
            )
        sizes.append(size)
    if sum(sizes) > MAX_DECODED_REQUEST:
        raise ImageTooLargeError(
            f"These images have {_megabytes(sum(sizes))} once they are decoded, and a request may have "
            f"{_megabytes(MAX_DECODED_REQUEST)}. Send fewer or smaller images at a time."
        )
    # An image whose header does not tell its size is given the room of the largest.
    return [size or MAX_DECODED_IMAGE for size in sizes]


def too_many_images() -> str:
    return f"A request may have {MAX_IMAGES} images. Send fewer at a time."


def _bounded(receive: Receive) -> Receive:
    """Return a `receive` that limits a body's time and size as it arrives, since one in chunks states no length."""
    size = 0
    deadline = asyncio.get_running_loop().time() + UPLOAD_SECONDS

    async def bounded_receive() -> Message:
        nonlocal size
        try:
            async with asyncio.timeout_at(deadline):
                message = await receive()
        except TimeoutError:
            raise HTTPException(408, f"The upload took over {UPLOAD_SECONDS:g} seconds.") from None
        size += len(message.get("body", b""))
        if size > MAX_BYTES:
            raise HTTPException(413, _too_large())
        return message

    return bounded_receive


def _too_large() -> str:
    return f"A request may have {_megabytes(MAX_BYTES)}. Send fewer or smaller images at a time."


def _megabytes(size: int) -> str:
    return f"{math.ceil(size / 1e6):,} MB"

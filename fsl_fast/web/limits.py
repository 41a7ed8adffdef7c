"""Limits that refuse a request that is too large, too slow or one too many, before its body is taken in."""

import asyncio

from fastapi import HTTPException
from fastapi.responses import JSONResponse
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

MAX_BYTES = 50_000_000  # of a request
MAX_REQUESTS = 64  # being uploaded, waiting or being answered
UPLOAD_SECONDS = 60.0  # for the body of a request to arrive


class Limits:
    """Middleware that limits uploads only, so that the health route answers under any load."""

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
    return f"A request may have {MAX_BYTES / 1e6:g} MB. Send fewer or smaller images at a time."

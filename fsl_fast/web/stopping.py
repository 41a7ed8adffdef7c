"""A web server that no stalled client can keep from stopping."""

import asyncio
import socket
from typing import Any

import uvicorn
from starlette.types import ASGIApp

GRACE_SECONDS = 3.0  # that a stopping server waits for a client to send its request, or to take its answer


class Server(uvicorn.Server):
    """When it is told to stop, it answers the requests that have arrived, and hangs up on clients that stall.

    Uvicorn's own `timeout_graceful_shutdown` would cut off both alike.
    """

    def __init__(self, app: ASGIApp) -> None:
        super().__init__(uvicorn.Config(app, http="h11", ws="none", log_level="warning"))

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        watcher = asyncio.create_task(self._hang_up_on_stalled())
        try:
            await super().shutdown(sockets)
        finally:
            watcher.cancel()

    async def _hang_up_on_stalled(self) -> None:
        while True:
            waited_for = self._waiting_for_clients()
            await asyncio.sleep(GRACE_SECONDS)
            for connection in waited_for & self._waiting_for_clients():
                connection.transport.abort()

    def _waiting_for_clients(self) -> set[Any]:
        return {connection for connection in self.server_state.connections if not _is_being_answered(connection)}


def _is_being_answered(connection: Any) -> bool:
    """Return whether a connection's request has arrived whole, and its answer is still being worked out."""
    request = connection.cycle
    if request is None or connection.flow.write_paused:  # its client does not take the earlier answers
        return False
    return not request.more_body and not request.response_started

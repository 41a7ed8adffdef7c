"""The socket and the web server that `serve` and `label` share."""

import socket
from typing import Any


def listen(host: str, port: int) -> socket.socket:
    from fsl_fast._utils.errors import InputError

    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise InputError(f"{host}:{port} cannot be used: {error.strerror}. Give another --port.") from error


def address(host: str, listener: socket.socket) -> str:
    """Return the server's URL, with the port that the system gave it."""
    port = listener.getsockname()[1]
    if ":" in host:  # IPv6
        return f"http://[{host}]:{port}"
    return f"http://{host}:{port}"


def run(app: Any, listener: socket.socket) -> None:
    """Serve an ASGI application on the socket until the process is interrupted."""
    from fsl_fast.web.stopping import Server

    # Otherwise each answer's body waits some 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    Server(app).run([listener])

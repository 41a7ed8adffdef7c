"""`fslfast serve`."""

import socket
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fsl_cli import options
from fsl_cli.console import notice
from fsl_cli.process import tune_process


def serve(
    classifier: Annotated[Path, Argument(metavar="FILE", help="What 'fslfast fit' saved.")],
    host: Annotated[str, Option(help="The address to listen on; 0.0.0.0 lets other machines in.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65_535, help="0 takes any that is free.")] = 8000,
    *,
    hardware: options.Hardware,
) -> None:
    """Label photos over HTTP: POST them to /predict in the field 'images'."""
    import uvicorn

    from fsl_fast._utils.errors import InputError
    from fsl_fast.classifier.base import BaseFewShotClassifier
    from fsl_fast.web.service import make_app

    tune_process()
    app = make_app(BaseFewShotClassifier.load(classifier, device=hardware.device, backend=hardware.backend.value))
    family, shown = (socket.AF_INET6, f"[{host}]") if ":" in host else (socket.AF_INET, host)
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise InputError(f"{shown}:{port} cannot be used: {error.strerror}. Give another --port or --host.") from error
    with listener:
        notice(f"Serving {classifier} on http://{shown}:{listener.getsockname()[1]}. Ctrl-C stops it.")
        uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])

"""`fslfast serve`."""

import hashlib
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fsl_cli import listening, options
from fsl_cli.console import notice
from fsl_cli.process import tune_process


def serve(
    classifier: Annotated[Path, Argument(metavar="FILE", help="What 'fslfast fit' saved.")],
    host: Annotated[str, Option(help="The address to listen on; 0.0.0.0 lets other machines in.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65_535, help="0 takes any that is free.")] = 8000,
    *,
    method: options.OwnMethod = None,
    image_values: options.ImageValues,
    hardware: options.Hardware,
    precision: options.Precision = None,
) -> None:
    """Label photos over HTTP: POST them to /predict in the field 'images'."""
    tune_process()
    from fsl_fast.classifier.base import BaseFewShotClassifier
    from fsl_fast.web.service import make_app

    loaded = BaseFewShotClassifier.load(classifier, method=method, **hardware.given(), precision=precision)
    for name, value in image_values.given().items():
        setattr(loaded, name, value)
    with classifier.expanduser().open("rb") as file:
        sha256 = hashlib.file_digest(file, "sha256").hexdigest()
    app = make_app(loaded, sha256)
    with listening.listen(host, port) as listener:
        notice(f"Serving {classifier} on {listening.address(host, listener)}. Ctrl-C stops it.")
        listening.run(app, listener)

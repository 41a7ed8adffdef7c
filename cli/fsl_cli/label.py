"""`fslfast label`."""

import os
import socket
import sys
import warnings
import webbrowser
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fsl_cli import listening, options
from fsl_cli.console import notice
from fsl_cli.process import tune_process

HOST = "127.0.0.1"  # only this machine can open the page
PORT = 8765


def label(
    photos: Annotated[list[Path], Argument(help="Folders of photos, image files or CSV lists.")],
    labels: Annotated[
        Path | None,
        Option(metavar="FILE.csv", help="Where each label is saved.", show_default="PHOTOS-labels.csv, here"),
    ] = None,
    support: Annotated[
        list[Path] | None, Option(metavar="DIR", help="Labels to start from: class folders or a CSV file.")
    ] = None,
    port: Annotated[int | None, Option(min=0, max=65_535, show_default=f"{PORT}, or any that is free")] = None,
    *,
    multi_label: options.MultiLabel = None,
    groups: options.Groups = None,
    model_options: options.ModelOptions,
    files: options.Files,
    computing: options.Computing,
    precision: options.Precision = None,
) -> None:
    """Label a folder of photos in a local web page, which suggests, predicts, and saves a classifier."""
    tune_process()
    from fsl_fast.classifier.base import BaseFewShotClassifier
    from fsl_fast.web.labelling.app import make_app
    from fsl_fast.web.labelling.session import Session

    path = labels or _default_labels_path(photos[0])
    listener = _listen(port)
    # The page says what it still needs.
    warnings.filterwarnings("ignore", "The probabilities are a guess|There are too few good photos")
    with listener:
        classifier = BaseFewShotClassifier(
            **model_options.given(), **files.given(), **computing.given(), precision=precision or "auto"
        )
        classifier.multi_label = multi_label
        session = Session(classifier, photos, support or [], path, groups)
        with session.running():
            url = listening.address(HOST, listener)
            notice(f"Label {len(session.paths):,} photos at {url}", "bold")
            notice(f"Each label is saved in {path}. Ctrl-C stops, and the same command goes on.")
            # With no desktop, Python would start a text browser in this terminal.
            if _has_desktop() and sys.stderr.isatty():
                webbrowser.open(url)
            listening.run(make_app(session), listener)


def _default_labels_path(photos: Path) -> Path:
    """Return a file in the working folder that is named after the photos."""
    photos = photos.resolve()
    name = photos.name if photos.is_dir() else photos.stem
    return Path(f"{name}-labels.csv")


def _listen(port: int | None) -> socket.socket:
    """Listen on the port. With none, take the usual one, or any that is free."""
    from fsl_fast._utils.errors import InputError

    if port is not None:
        return listening.listen(HOST, port)
    try:
        return listening.listen(HOST, PORT)
    except InputError:
        return listening.listen(HOST, 0)


def _has_desktop() -> bool:
    return sys.platform != "linux" or "DISPLAY" in os.environ or "WAYLAND_DISPLAY" in os.environ

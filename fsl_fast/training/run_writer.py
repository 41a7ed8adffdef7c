"""Writes a run folder."""

import json
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from torch import Tensor

from fsl_fast._utils.errors import InputError
from fsl_fast._utils.files import check_writable, remove_partials, write_atomically
from fsl_fast.io.tensor_files import write_tensors
from fsl_fast.methods.base import Method
from fsl_fast.methods.models import stored_weights
from fsl_fast.methods.run_config import RunConfig
from fsl_fast.training.curves import TensorBoardEvents, plot_curves
from fsl_fast.training.runs import (
    CHECKPOINT,
    CONFIG,
    CURVES,
    FORMAT,
    METRICS,
    REPLACEMENT,
    REPORTS,
    WEIGHTS,
    Checkpoint,
    is_run,
    read_metrics,
)

FILES = (CONFIG, METRICS, CURVES, CHECKPOINT, WEIGHTS)
LOCK = ".lock"


def check_free(folder: Path, *, overwrite: bool = False, resume: bool = False) -> None:
    """Refuse a folder where writing a run would destroy something unasked."""
    if overwrite and resume:
        raise InputError("--resume goes on with a run, and --overwrite replaces it. Choose one.")
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. Choose a folder for --out.")
    check_writable(folder)
    for run in (folder, folder / REPLACEMENT):
        taken = [name for name in FILES if (run / name).exists()]
        if not taken:
            continue
        # A replacement that is being moved in has lost its config to the outer folder.
        folder_with_config = run if (run / CONFIG).exists() else folder
        if not is_run(folder_with_config):
            raise InputError(f"{run} holds a {taken[0]} that is damaged or not an fslfast run's. Choose another --out.")
        if not (overwrite or resume):
            raise InputError(f"{folder} already holds a run. Choose another --out, or pass --resume or --overwrite.")


@contextmanager
def claiming(folder: Path, *, overwrite: bool, resume: bool) -> Iterator[None]:
    """Lock the folder against other trainings. The system drops the lock if this process dies."""
    check_free(folder, overwrite=overwrite, resume=resume)
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / LOCK).acquire(blocking=False)
    except Timeout as error:
        raise InputError(f"Another process is training into {folder}. Wait for it, or choose another --out.") from error
    try:
        with lock:
            check_free(folder, overwrite=overwrite, resume=resume)  # it may have been filled meanwhile
            remove_partials(folder)
            remove_partials(folder / REPLACEMENT)
            _move_in(folder)
            yield
    finally:
        if is_new and _is_unused(folder):
            shutil.rmtree(folder, ignore_errors=True)


class RunWriter:
    """The writer of one training's files. It starts a run in `out`, or goes on from a checkpoint there.

    The caller must have claimed `out`. If that holds a run already, the new one is written to a subfolder, and takes
    the place of the old one only when it has finished.
    """

    def __init__(
        self, out: Path, config: RunConfig, checkpoint: Checkpoint | None, *, tensorboard: bool = False
    ) -> None:
        self.out = out
        self.config = config
        self._header = FORMAT.stamp() | {"config": config.checksums()}
        if checkpoint:
            self.folder = checkpoint.folder
            steps_done = checkpoint.header.get("step", 0)
        else:
            _remove_run(out / REPLACEMENT)
            self.folder = out / REPLACEMENT if is_run(out) else out
            steps_done = 0
        config_text = json.dumps(FORMAT.stamp() | asdict(config), indent=2) + "\n"
        write_atomically(self.folder / CONFIG, config_text.encode())
        # The steps after the checkpoint will be taken, and reported, again.
        reports = [report for report in read_metrics(self.folder) if report["step"] <= steps_done]
        write_atomically(self.folder / METRICS, _as_lines(reports))
        self._events = TensorBoardEvents(out, reports) if tensorboard else None

    def close(self) -> None:
        if self._events:
            self._events.close()

    @property
    def has_checkpoint(self) -> bool:
        return (self.folder / CHECKPOINT).exists()

    def report(self, metrics: dict[str, Any]) -> None:
        """Add a line to metrics.jsonl."""
        try:
            with (self.folder / METRICS).open("ab") as file:
                file.write(_as_lines([metrics]))
        except OSError as error:
            error.filename = str(self.folder / METRICS)
            raise
        if self._events:
            self._events.write(metrics)

    def checkpoint(self, tensors: dict[str, Tensor], position: dict[str, Any]) -> None:
        """Save the weights and the optimiser's state, with the loop's `position` in the header."""
        write_tensors(self.folder / CHECKPOINT, tensors, self._header | position)

    def finish(self, weights: dict[str, Tensor], last_report: dict[str, Any] | None) -> None:
        """Save the final weights in place of the checkpoint, and plot the curves."""
        write_tensors(self.folder / WEIGHTS, weights, self._header | {"last_report": last_report})
        (self.folder / CHECKPOINT).unlink(missing_ok=True)
        title = f"{self.config.method} on {self.config.dataset}"
        write_atomically(self.folder / CURVES, plot_curves(read_metrics(self.folder), title))
        _move_in(self.out)


@contextmanager
def new_run_folder(parent: Path, name: str) -> Iterator[Path]:
    """Claim the first free `parent/name-N`, and give it up again if nothing is written there."""
    parent.mkdir(parents=True, exist_ok=True)
    for number in count(1):
        folder = parent / f"{name}-{number}"
        with suppress(FileExistsError):
            folder.mkdir()
            break
    try:
        yield folder
    finally:
        if _is_unused(folder):
            shutil.rmtree(folder)


def _is_unused(folder: Path) -> bool:
    return all(path.name == LOCK for path in folder.iterdir())


def _move_in(folder: Path) -> None:
    """Move a finished replacement over the old run.

    Its weights move last. Until then readers take the run from the subfolder, so a kill at any point leaves it whole.
    """
    replacement = folder / REPLACEMENT
    if not (replacement / WEIGHTS).exists():
        return
    if (replacement / CONFIG).exists():
        (folder / CHECKPOINT).unlink(missing_ok=True)
        for name in (CONFIG, METRICS, CURVES):
            if (replacement / name).exists():
                write_atomically(folder / name, (replacement / name).read_bytes())
            else:
                (folder / name).unlink(missing_ok=True)
    for name in (CONFIG, METRICS, CURVES, CHECKPOINT):
        (replacement / name).unlink(missing_ok=True)
    (replacement / WEIGHTS).replace(folder / WEIGHTS)
    _remove_run(replacement)


def _remove_run(folder: Path) -> None:
    if folder.is_dir():
        for name in reversed(FILES):  # the config last, since it marks the others as ours
            (folder / name).unlink(missing_ok=True)
        with suppress(OSError):
            folder.rmdir()


def _as_lines(metrics: Sequence[dict[str, Any]]) -> bytes:
    return "".join(json.dumps(line) + "\n" for line in metrics).encode()


def save_run(model: Method, out: str | Path, *, overwrite: bool = False) -> None:
    """Write a run folder for a trained model, with its current weights.

    Parameters
    ----------
    model : Method
        What `train` or `load_run` returned.
    out : str or Path
        The folder to write. It is made if it does not exist.
    overwrite : bool, default=False
        Whether to replace a run that `out` already holds.

    Examples
    --------
    >>> from fsl_fast import save_run, train
    >>> model = train("proto", "glyphs", way=5, episodes=20)
    >>> save_run(model, "saved")
    """
    if not isinstance(model, Method) or model.run_config is None:
        raise InputError("model must be what train or load_run returns.")
    reports = vars(model).get(REPORTS, [])
    folder = Path(out).expanduser()
    with claiming(folder, overwrite=overwrite, resume=False):
        writer = RunWriter(folder, model.run_config, None)
        for report in reports:
            writer.report(report)
        writer.finish(stored_weights(model), reports[-1] if reports else None)

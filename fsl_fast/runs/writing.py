"""Writing a run folder, so that it holds a whole run whenever the process dies."""

import json
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from torch import Tensor

from fsl_fast._utils.errors import InputError
from fsl_fast._utils.files import check_writable, remove_partials, write_atomically
from fsl_fast.io.tensor_files import write_tensors
from fsl_fast.runs.config import CONFIG, FORMAT, RunConfig, is_run, write_config
from fsl_fast.runs.curves import plot_curves
from fsl_fast.runs.reading import CHECKPOINT, CURVES, METRICS, REPLACEMENT, WEIGHTS, read_metrics

FILES = (CONFIG, METRICS, CURVES, CHECKPOINT, WEIGHTS)
LOCK = ".lock"


def check_free(folder: Path, *, overwrite: bool = False, resume: bool = False) -> None:
    """Refuse a folder where writing a run would destroy something unasked."""
    if overwrite and resume:
        raise InputError("--resume goes on with a run, and --overwrite replaces it. Choose one.")
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. Choose a folder for --out.")
    check_writable(folder)
    for place in (folder, folder / REPLACEMENT):
        taken = [name for name in FILES if (place / name).exists()]
        if taken and not is_run(place if (place / CONFIG).exists() else folder):
            raise InputError(
                f"{place} holds a {taken[0]} that is damaged or not an fslfast run's. Choose another --out."
            )
        if taken and not (overwrite or resume):
            raise InputError(f"{folder} already holds a run. Choose another --out, or pass --resume or --overwrite.")


def latest_run(folder: Path) -> Path | None:
    """Where the training that was begun last lies."""
    return next((place for place in (folder / REPLACEMENT, folder) if (place / CONFIG).exists()), None)


@contextmanager
def claiming(folder: Path, *, overwrite: bool, resume: bool) -> Iterator[None]:
    """Keeps other trainings out. The system drops the lock if this process dies."""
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
        if is_new and {path.name for path in folder.iterdir()} <= {LOCK}:
            shutil.rmtree(folder, ignore_errors=True)


@dataclass(frozen=True)
class RunWriter:
    """For a folder that has been claimed."""

    folder: Path
    place: Path  # the folder, or its replacement
    config: RunConfig

    @classmethod
    def start(cls, folder: Path, config: RunConfig) -> "RunWriter":
        _remove_run(folder / REPLACEMENT)
        place = folder / REPLACEMENT if is_run(folder) else folder
        write_config(place, config)
        (place / METRICS).touch()
        return cls(folder, place, config)

    @classmethod
    def resume(cls, folder: Path, place: Path, config: RunConfig, step: int) -> "RunWriter":
        write_config(place, config)
        write_atomically(place / METRICS, _as_lines([line for line in read_metrics(place) if line["step"] <= step]))
        return cls(folder, place, config)

    @property
    def has_checkpoint(self) -> bool:
        return (self.place / CHECKPOINT).exists()

    def report(self, metrics: dict[str, Any]) -> None:
        try:
            with (self.place / METRICS).open("ab") as file:
                file.write(_as_lines([metrics]))
        except OSError as error:
            error.filename = str(self.place / METRICS)
            raise

    def checkpoint(self, tensors: dict[str, Tensor], position: dict[str, Any]) -> None:
        write_tensors(self.place / CHECKPOINT, tensors, self._header() | position)

    def finish(self, weights: dict[str, Tensor], last_report: dict[str, Any]) -> None:
        write_tensors(self.place / WEIGHTS, weights, self._header() | {"last_report": last_report})
        (self.place / CHECKPOINT).unlink(missing_ok=True)
        title = f"{self.config.method} on {self.config.dataset}"
        write_atomically(self.place / CURVES, plot_curves(read_metrics(self.place), title))
        _move_in(self.folder)

    def _header(self) -> dict[str, Any]:
        return FORMAT.stamp() | {"config": self.config.checksums()}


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
        if {path.name for path in folder.iterdir()} <= {LOCK}:
            shutil.rmtree(folder)


def _move_in(folder: Path) -> None:
    """A finished replacement takes the old run's place. Until its weights move, last of all, readers take it there."""
    new = folder / REPLACEMENT
    if not (new / WEIGHTS).exists():
        return
    if (new / CONFIG).exists():
        (folder / CHECKPOINT).unlink(missing_ok=True)
        for name in (CONFIG, METRICS, CURVES):
            if (new / name).exists():
                write_atomically(folder / name, (new / name).read_bytes())
            else:
                (folder / name).unlink(missing_ok=True)
    for name in (CONFIG, METRICS, CURVES, CHECKPOINT):
        (new / name).unlink(missing_ok=True)
    (new / WEIGHTS).replace(folder / WEIGHTS)
    _remove_run(new)


def _remove_run(place: Path) -> None:
    if place.is_dir():
        for name in reversed(FILES):  # the config last, since it marks the others as ours
            (place / name).unlink(missing_ok=True)
        with suppress(OSError):
            place.rmdir()


def _as_lines(metrics: Sequence[dict[str, Any]]) -> bytes:
    return "".join(json.dumps(line) + "\n" for line in metrics).encode()

"""Reading a run folder."""

import json
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from fsl_fast._utils.errors import InputError
from fsl_fast.io.tensor_files import read_tensors
from fsl_fast.runs.config import CONFIG, FORMAT, RunConfig, read_config

WEIGHTS, CHECKPOINT, METRICS, CURVES = "model.safetensors", "checkpoint.safetensors", "metrics.jsonl", "curves.png"
REPLACEMENT = "replacement"  # the subfolder in which an overwrite trains, so that the old run stays whole


class Checkpoint(NamedTuple):
    """The latest state of a training: no file before the first save, and the model's after the last step."""

    folder: Path
    config: RunConfig
    file: Path | None
    tensors: dict[str, Tensor]
    header: dict[str, Any]


def read_checkpoint(folder: Path, config: RunConfig) -> Checkpoint:
    file = next((folder / name for name in (WEIGHTS, CHECKPOINT) if (folder / name).exists()), None)
    if file is None:
        return Checkpoint(folder, config, None, {}, {})
    tensors, header = read_tensors(file, FORMAT)
    now = config.checksums()
    if changed := [key for key, then in header["config"].items() if now.get(key, then) != then]:
        raise InputError(
            f"{folder / CONFIG} has been changed since {file.name} was saved: {', '.join(changed)}. Restore it."
        )
    return Checkpoint(folder, config, file, tensors, header)


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    """Up to the first line that is not whole, as a kill or a full disk leaves one."""
    lines = []
    with suppress(FileNotFoundError, ValueError):
        for line in (folder / METRICS).read_bytes().splitlines():
            values = json.loads(line)
            if not isinstance(values, dict) or not isinstance(values.get("step"), int) or "val_shot" not in values:
                break
            lines.append(values)
    return lines


def read_run(folder: Path) -> tuple[Path, RunConfig, dict[str, Tensor]]:
    newest = folder / REPLACEMENT if (folder / REPLACEMENT / WEIGHTS).exists() else folder  # killed while moving in
    config = read_config(newest if (newest / CONFIG).exists() else folder)
    saved = read_checkpoint(newest, config)
    if saved.file is None:
        raise InputError(f"{folder} has no {WEIGHTS}: its training has not finished. Go on with it: train --resume")
    if saved.file.name == CHECKPOINT:
        step = f"step {saved.header['step']} of {config.settings.get('episodes')}"
        warnings.warn(f"The training of {folder} has not finished. This is its checkpoint at {step}.", stacklevel=3)
    return saved.file, config, saved.tensors

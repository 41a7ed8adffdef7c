"""Reading a run folder."""

import json
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import Tensor

from fsl_fast._utils.errors import InputError
from fsl_fast.io.tensor_files import read_tensors
from fsl_fast.runs.config import CONFIG, FORMAT, RunConfig, read_config

WEIGHTS, CHECKPOINT, METRICS, CURVES = "model.safetensors", "checkpoint.safetensors", "metrics.jsonl", "curves.png"
REPLACEMENT = "replacement"  # the subfolder in which an overwrite trains, so that the old run stays whole


def read_weights(path: Path, config: RunConfig) -> tuple[dict[str, Tensor], dict[str, Any]]:
    tensors, header = read_tensors(path, FORMAT)
    now = config.checksums()
    if changed := [key for key, then in header["config"].items() if now.get(key, then) != then]:
        raise InputError(
            f"{path.with_name(CONFIG)} has been changed since {path.name} was saved: {', '.join(changed)}. Restore it."
        )
    return tensors, header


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
    place = folder / REPLACEMENT if (folder / REPLACEMENT / WEIGHTS).exists() else folder  # killed while moving in
    config = read_config(place if (place / CONFIG).exists() else folder)
    path = next((place / name for name in (WEIGHTS, CHECKPOINT) if (place / name).is_file()), None)
    if path is None:
        raise InputError(f"{folder} has no {WEIGHTS}: its training has not finished. Go on with it: train --resume")
    tensors, header = read_weights(path, config)
    if path.name == CHECKPOINT:
        steps = f"{header['step']} of {config.settings.get('episodes')}"
        warnings.warn(
            f"The training of {folder} has not finished. This is its checkpoint at step {steps}.", stacklevel=3
        )
    return path, config, tensors

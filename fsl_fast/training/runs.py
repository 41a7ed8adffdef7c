"""Reads a run folder: its configuration, its model, and data in the way that its training read it."""

import json
import warnings
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import MISSING, fields
from pathlib import Path
from types import UnionType
from typing import Any, NamedTuple, get_args, get_origin

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from fsl_fast._utils.devices import choose_device
from fsl_fast._utils.errors import InputError
from fsl_fast.datasets.images import SPLITS, Data
from fsl_fast.datasets.sources import DataSource, load_data
from fsl_fast.io.load_options import AS_FOUND, LoadOptions
from fsl_fast.io.tensor_files import Format, read_tensors
from fsl_fast.methods import MethodSource, method_name
from fsl_fast.methods.base import Method
from fsl_fast.methods.models import ModelConfig, load_weights
from fsl_fast.methods.run_config import RunConfig

FORMAT = Format("fslfast-run", 1)
CONFIG = "config.json"


def read_config(folder: Path) -> RunConfig:
    path = folder / CONFIG
    if not path.is_file():
        if seeds := runs_of_seeds(folder):
            raise InputError(
                f"{folder} holds a run for each seed. Name one, such as {seeds[0]}, or use 'fslfast compare'."
            )
        raise InputError(f"{folder} is not a run folder: it has no {CONFIG}. Make one with 'fslfast train'.")
    return as_config(_stored(path), path)


def as_config(stored: dict[str, Any], path: Path) -> RunConfig:
    FORMAT.check(stored, path)
    try:
        keys = [field.name for field in fields(RunConfig) if field.name in stored or field.default is MISSING]
        config = RunConfig(**{key: stored[key] for key in keys})
    except KeyError as error:
        raise InputError(f"{path} is damaged: it has no {error}.") from error
    wrong = [field.name for field in fields(config) if not _is_of_type(getattr(config, field.name), field.type)]
    wrong += ["settings"] * ("settings" not in wrong and "way" not in config.settings)
    if wrong or config.trained_on not in SPLITS:
        raise InputError(f"{path} is damaged: {[*wrong, 'trained_on'][0]} has a value that no run has.")
    return config


def _is_of_type(value: object, annotation: Any) -> bool:
    choices = get_args(annotation) if isinstance(annotation, UnionType) else [annotation]
    return isinstance(value, tuple(get_origin(choice) or choice for choice in choices))


def runs_of_seeds(folder: Path) -> list[Path]:
    """What `train --seeds` has written there."""
    return [] if (folder / CONFIG).exists() else sorted(path.parent for path in folder.glob(f"seed-*/{CONFIG}"))


def is_of_method(folder: Path, name: str) -> bool:
    return folder.is_dir() and _stored(folder / CONFIG).get("method") == name


def is_run(folder: Path) -> bool:
    return _stored(folder / CONFIG).get("format") == FORMAT.name


def _stored(path: Path) -> dict[str, Any]:
    with suppress(FileNotFoundError, ValueError):
        if isinstance(stored := json.loads(path.read_bytes()), dict):
            return stored
    return {}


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


REPORTS = "_reports"  # where a model keeps the lines of its metrics.jsonl


def load_run(
    run: str | Path,
    *,
    method: MethodSource | None = None,
    backbone: str | nn.Module | None = None,
    device: str | torch.device = "auto",
) -> Method:
    """The trained model, in evaluation mode. Pass `method` or `backbone` again if they were your own."""
    device = choose_device(device)
    path, config, tensors = read_run(Path(run))
    model = ModelConfig.of_run(config).build(Path(run), method, backbone)
    assert isinstance(model, Method)
    load_weights(model, tensors, path)
    model.run_config, vars(model)[REPORTS] = config, read_metrics(Path(run))
    return model.to(device).eval()


def load_run_for(run: str | Path, methods: Iterable[MethodSource | None], device: str | torch.device) -> Method:
    """Of the `methods` that the user has named as heads, one may be the run's own."""
    own = (x for x in methods if x and not isinstance(x, Method) and is_of_method(Path(run), method_name(x)))
    return load_run(run, method=next(own, None), device=device)


def load_backbone(folder: Path, backbone: str | nn.Module | None = None) -> tuple[nn.Module, RunConfig]:
    """A run's trained encoder alone."""
    path, config, tensors = read_run(folder)
    network = ModelConfig.of_run(config).build_backbone(folder, backbone)
    load_weights(network, tensors, path, backbone_only=True)
    return network, config


def load_like_run(
    source: DataSource | None,
    config: RunConfig,
    image_size: int | None = None,
    *,
    skip_broken: bool = False,
    load_options: LoadOptions = AS_FOUND,
) -> Data:
    # A run from before value ranges were found has learnt on images that were read without one.
    shape, how = (
        config.image_shape,
        dict[str, Any](load_options=load_options, finds_value_mapping=config.reading is not None),
    )
    if isinstance(source, Dataset):  # it is resized only if the training one was
        data = load_data(
            source, image_size or config.image_size, config.image_decoding() if config.decoding else None, **how
        )
    else:
        data = load_data(source, image_size, config.image_decoding(), skip_broken=skip_broken, **how)
    if len(data.images.shape) != len(shape) or data.images.shape[0] != shape[0]:
        raise InputError(f"The run takes rows of shape {tuple(shape)}, and {data.name} has {data.images.shape}.")
    return data

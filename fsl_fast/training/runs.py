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

# The content of a run folder.
CONFIG = "config.json"
WEIGHTS = "model.safetensors"
CHECKPOINT = "checkpoint.safetensors"
METRICS = "metrics.jsonl"
CURVES = "curves.png"
REPLACEMENT = "replacement"  # the subfolder in which an overwrite trains, so that the old run stays whole

REPORTS = "_reports"  # the attribute in which a model keeps the lines of its metrics.jsonl


def read_config(folder: Path) -> RunConfig:
    path = folder / CONFIG
    if not path.is_file():
        seed_runs = runs_of_seeds(folder)
        if seed_runs:
            raise InputError(
                f"{folder} holds a run for each seed. Name one, such as {seed_runs[0]}, or use 'fslfast compare'."
            )
        raise InputError(f"{folder} is not a run folder: it has no {CONFIG}. Make one with 'fslfast train'.")
    return as_config(_read_json_object(path), path)


def as_config(stored: dict[str, Any], path: Path) -> RunConfig:
    """Check the content of the config.json at `path`, and return it as a `RunConfig`."""
    FORMAT.check(stored, path)
    try:
        keys = [field.name for field in fields(RunConfig) if field.name in stored or field.default is MISSING]
        config = RunConfig(**{key: stored[key] for key in keys})
    except KeyError as error:
        raise InputError(f"{path} is damaged: it has no {error}.") from error
    wrong = [field.name for field in fields(config) if not _is_of_type(getattr(config, field.name), field.type)]
    if "settings" not in wrong and "way" not in config.settings:
        wrong.append("settings")
    if not wrong and config.trained_on not in SPLITS:
        wrong.append("trained_on")
    if wrong:
        raise InputError(f"{path} is damaged: {wrong[0]} has a value that no run has.")
    return config


def _is_of_type(value: object, annotation: Any) -> bool:
    choices = get_args(annotation) if isinstance(annotation, UnionType) else [annotation]
    return isinstance(value, tuple(get_origin(choice) or choice for choice in choices))


def runs_of_seeds(folder: Path) -> list[Path]:
    """Return the run folders that `train --seeds` has written in this folder."""
    if (folder / CONFIG).exists():
        return []
    return sorted(path.parent for path in folder.glob(f"seed-*/{CONFIG}"))


def is_of_method(folder: Path, name: str) -> bool:
    """Return whether the folder holds a run of the method with this name."""
    return folder.is_dir() and _read_json_object(folder / CONFIG).get("method") == name


def is_run(folder: Path) -> bool:
    return _read_json_object(folder / CONFIG).get("format") == FORMAT.name


def _read_json_object(path: Path) -> dict[str, Any]:
    """Return the object in a JSON file, or an empty one if the file is missing or holds something else."""
    try:
        stored = json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return {}
    return stored if isinstance(stored, dict) else {}


class Checkpoint(NamedTuple):
    """The latest saved state of a training."""

    folder: Path
    config: RunConfig
    file: Path | None  # None before the first save, and the final weights after the last step
    tensors: dict[str, Tensor]
    header: dict[str, Any]

    @property
    def is_finished(self) -> bool:
        return self.file is not None and self.file.name == WEIGHTS


def read_checkpoint(folder: Path, config: RunConfig) -> Checkpoint:
    """Read the folder's final weights or else its checkpoint, and check that they were saved under this `config`."""
    file = folder / WEIGHTS if (folder / WEIGHTS).exists() else folder / CHECKPOINT
    if not file.exists():
        return Checkpoint(folder, config, None, {}, {})
    tensors, header = read_tensors(file, FORMAT)
    checksums = config.checksums()
    changed = [key for key, saved in header["config"].items() if key in checksums and checksums[key] != saved]
    if changed:
        raise InputError(
            f"{folder / CONFIG} has been changed since {file.name} was saved: {', '.join(changed)}. Restore it."
        )
    return Checkpoint(folder, config, file, tensors, header)


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    """Return the lines of metrics.jsonl up to the first that is not whole, as a kill or a full disk may leave one."""
    lines = []
    with suppress(FileNotFoundError, ValueError):
        for line in (folder / METRICS).read_bytes().splitlines():
            values = json.loads(line)
            if not isinstance(values, dict) or not isinstance(values.get("step"), int) or "val_shot" not in values:
                break
            lines.append(values)
    return lines


def read_run(folder: Path) -> tuple[Path, RunConfig, dict[str, Tensor]]:
    """Return the file that holds a run's weights, its config and the weights. An unfinished run gives a warning."""
    # A replacement still has its weights if the training was killed while it was moved in.
    newest = folder / REPLACEMENT if (folder / REPLACEMENT / WEIGHTS).exists() else folder
    config = read_config(newest if (newest / CONFIG).exists() else folder)
    saved = read_checkpoint(newest, config)
    if saved.file is None:
        raise InputError(f"{folder} has no {WEIGHTS}: its training has not finished. Go on with it: train --resume")
    if not saved.is_finished:
        step = f"step {saved.header['step']} of {config.settings.get('episodes')}"
        warnings.warn(f"The training of {folder} has not finished. This is its checkpoint at {step}.", stacklevel=3)
    return saved.file, config, saved.tensors


def load_run(
    run: str | Path,
    *,
    method: MethodSource | None = None,
    backbone: str | nn.Module | None = None,
    device: str | torch.device = "auto",
) -> Method:
    """Load the trained model of a run folder.

    A run that has not finished gives its checkpoint, with a warning.

    Parameters
    ----------
    run : str or Path
        A folder that `train` or `save_run` wrote.
    method : str, subclass of Method, or Method, optional
        The method, if it was your own. A run folder holds no code, so it must be passed again.
    backbone : str or nn.Module, optional
        A fresh copy of the backbone, if it was your own.
    device : str or torch.device, default="auto"
        Where the model is put. "auto" takes a GPU if there is one.

    Returns
    -------
    Method
        The model, in evaluation mode. Its `run_config` records how it was trained.

    Examples
    --------
    >>> from fsl_fast import load_run, train
    >>> _ = train("proto", "glyphs", way=5, episodes=20, out="run")
    >>> load_run("run").run_config.method
    'proto'
    """
    device = choose_device(device)
    folder = Path(run).expanduser()
    path, config, tensors = read_run(folder)
    model = ModelConfig.of_run(config).build(folder, method, backbone)
    assert isinstance(model, Method)
    load_weights(model, tensors, path)
    model.run_config = config
    vars(model)[REPORTS] = read_metrics(folder)
    return model.to(device).eval()


def load_run_for(run: str | Path, methods: Iterable[MethodSource | None], device: str | torch.device) -> Method:
    """Load a run on which `methods` are to be used. If the run's own method is among them, it supplies the code."""
    for method in methods:
        if method and not isinstance(method, Method) and is_of_method(Path(run).expanduser(), method_name(method)):
            return load_run(run, method=method, device=device)
    return load_run(run, device=device)


def load_backbone(folder: Path, backbone: str | nn.Module | None = None) -> tuple[nn.Module, RunConfig]:
    """Return a run's trained backbone without its head, and the run's config."""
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
    groups: Any = None,
) -> Data:
    """Load a data set with the decoding that the run was trained with."""
    decoding = config.image_decoding()
    if isinstance(source, Dataset):  # it is resized only if the training one was
        image_size = image_size or config.image_size
        if not config.decoding:
            decoding = None
    data = load_data(
        source,
        image_size,
        decoding,
        skip_broken=skip_broken,
        load_options=load_options,
        # A run that records no way of reading has learnt on images that were read without a value range.
        finds_value_mapping=config.reading is not None,
        groups=groups,
    )
    shape = config.image_shape
    if len(data.images.shape) != len(shape) or data.images.shape[0] != shape[0]:
        raise InputError(f"The run takes rows of shape {tuple(shape)}, and {data.name} has {data.images.shape}.")
    return data

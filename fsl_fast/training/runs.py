"""Run folders: what a training leaves behind, and how it is read back."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import MISSING, asdict, dataclass, fields
from itertools import count
from pathlib import Path
from types import UnionType
from typing import Any, get_args, get_origin

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import nn

from fsl_fast.backbones import build_backbone, from_library
from fsl_fast.data.decoding import Decoding
from fsl_fast.data.images import SPLITS
from fsl_fast.errors import InputError
from fsl_fast.files import write_atomically
from fsl_fast.hardware import choose_device
from fsl_fast.methods import MethodSource, build_method
from fsl_fast.methods.base import Info, Method
from fsl_fast.randomness import seeded_torch

FORMAT, FORMAT_VERSION = "fslfast-run", 1
CONFIG, WEIGHTS, METRICS = "config.json", "model.safetensors", "metrics.jsonl"
FILES = (CONFIG, WEIGHTS, METRICS)


@dataclass(frozen=True)
class RunConfig:
    """The content of config.json; docs/formats.md describes each field."""

    method: str
    options: dict[str, Any]
    backbone: str
    width: int
    num_classes: int
    dataset: str
    dataset_identity: str
    fallback_reason: str | None
    image_shape: list[int]
    image_size: int | None
    trained_on: str
    recipe: str
    settings: dict[str, Any]
    seed: int
    device: str
    backend: str
    precision: str
    torch_version: str
    decoding: dict[str, Any] | None = None
    class_splits: dict[str, list[str]] | None = None
    backbone_config: dict[str, Any] | None = None
    metadata: str | None = None
    metadata_width: int = 0
    init: str | None = None
    init_classes: list[str] | None = None

    def image_decoding(self) -> Decoding | None:
        return Decoding(**self.decoding) if self.decoding else None

    def seen_classes(self) -> set[str]:
        """Those that its encoder was trained on, here or before `--init`, as far as they have names."""
        own = (name for split in SPLITS[self.trained_on] for name in (self.class_splits or {}).get(split, []))
        return {*own, *(self.init_classes or [])}


def load_run(
    run: str | Path,
    *,
    method: MethodSource | None = None,
    backbone: str | nn.Module | None = None,
    device: str | torch.device = "auto",
) -> Method:
    """The trained model, in evaluation mode. Pass `method` or `backbone` again if they were your own."""
    folder, device = Path(run), choose_device(device)
    config = read_config(folder)
    if isinstance(method, Method):
        model = method
    else:
        _check_given("method", method, config.method, folder)
        with seeded_torch(config.seed, torch.device("cpu")):
            info = Info(config.width, config.num_classes, config.settings["way"], config.metadata_width)
            network = _empty_backbone(folder, config, backbone)
            model = build_method(config.method if method is None else method, network, info, config.options)
    _load_weights(model, folder / WEIGHTS)
    model.run_config = config
    return model.to(device).eval()


def load_backbone(folder: Path, backbone: str | nn.Module | None = None) -> nn.Module:
    """A run's trained encoder alone."""
    network = _empty_backbone(folder, read_config(folder), backbone)
    _load_weights(network, folder / WEIGHTS, only="backbone.")
    return network


def _empty_backbone(folder: Path, config: RunConfig, backbone: str | nn.Module | None) -> nn.Module:
    _check_given("backbone", backbone, config.backbone, folder)
    source = config.backbone if backbone is None else backbone
    stored = config.backbone_config if source == config.backbone else None
    network = from_library(source, pretrained=False, config=stored)
    assert network is not None
    return build_backbone(network, config.image_shape)


def _check_given(kind: str, given: object, name: str, folder: Path) -> None:
    if given is None and name.startswith("custom:"):
        raise InputError(f"{folder} has a {kind} of its own ({name}). In Python, pass it again as {kind}=.")


def read_config(folder: Path) -> RunConfig:
    path = folder / CONFIG
    if not path.is_file():
        raise InputError(f"{folder} is not a run folder: it has no {CONFIG}. Make one with 'fslfast train'.")
    stored = _stored_config(path)
    if stored is None or not isinstance(stored.get("format_version"), int):
        raise InputError(f"{path} is damaged, or was not written by fslfast.")
    if stored["format_version"] > FORMAT_VERSION:
        raise InputError(
            f"{folder} has format version {stored['format_version']}, and this fslfast reads up to {FORMAT_VERSION}. "
            "Upgrade fslfast."
        )
    try:
        keys = [field.name for field in fields(RunConfig) if field.name in stored or field.default is MISSING]
        config = RunConfig(**{key: stored[key] for key in keys})
    except KeyError as error:
        raise InputError(f"{path} is damaged: it has no {error}.") from error
    wrong = [field.name for field in fields(config) if not _is_of_type(getattr(config, field.name), field.type)]
    if wrong or config.trained_on not in SPLITS:
        raise InputError(f"{path} is damaged: {[*wrong, 'trained_on'][0]} has a value that no run has.")
    return config


def _is_of_type(value: object, annotation: Any) -> bool:
    choices = get_args(annotation) if isinstance(annotation, UnionType) else [annotation]
    return isinstance(value, tuple(get_origin(choice) or choice for choice in choices))


def check_free(folder: Path, *, overwrite: bool) -> None:
    """Refuse a folder where writing a run would destroy something unasked."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. Choose a folder for --out.")
    taken = [name for name in FILES if (folder / name).exists()]
    if taken and _stored_config(folder / CONFIG) is None:
        raise InputError(f"{folder} holds a {taken[0]} that is not an fslfast run's. Choose another --out.")
    if taken and not overwrite:
        raise InputError(f"{folder} already holds a run. Choose another --out, or pass --overwrite.")


@contextmanager
def writing_run(folder: Path, config: RunConfig, *, overwrite: bool) -> Iterator[None]:
    """Start a run in `folder`. One that it overwrites is only set aside, and comes back if the new one fails."""
    check_free(folder, overwrite=overwrite)
    content = json.dumps({"format": FORMAT, "format_version": FORMAT_VERSION, **asdict(config)}, indent=2) + "\n"
    folder.mkdir(parents=True, exist_ok=True)
    if overwrite and (folder / f"{WEIGHTS}.previous").exists() and not (folder / WEIGHTS).exists():
        for path in folder.glob("*.previous"):  # an overwrite was killed, and the run worth keeping is the one aside
            if path.stem in FILES:
                path.replace(folder / path.stem)
    taken = [name for name in FILES if overwrite and (folder / name).exists()]
    previous = {name: (folder / name).replace(folder / f"{name}.previous") for name in taken}
    try:
        (folder / METRICS).touch(exist_ok=False)  # of two processes that found the folder free, one fails here
        write_atomically(folder / CONFIG, content.encode())
        yield
    except BaseException:
        for name, path in previous.items():
            path.replace(folder / name)
        raise
    for path in previous.values():
        path.unlink()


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
        if not any(folder.iterdir()):
            folder.rmdir()


def append_metrics(folder: Path, metrics: dict[str, Any]) -> None:
    with (folder / METRICS).open("a") as file:
        file.write(json.dumps(metrics) + "\n")


def save_weights(folder: Path, model: Method) -> None:
    # Copies, since safetensors takes neither channels-last nor tied tensors.
    weights = {_stored_key(key): tensor.to("cpu", copy=True).contiguous() for key, tensor in model.state_dict().items()}
    write_atomically(folder / WEIGHTS, safetensors.torch.save(weights))


def _load_weights(model: nn.Module, path: Path, only: str = "") -> None:
    if not path.is_file():
        raise InputError(f"{path.parent} has no {WEIGHTS}: its training has not finished.")
    try:
        weights = safetensors.torch.load_file(path)
    except SafetensorError as error:
        raise InputError(f"{path} is damaged ({error}). Restore it, or train again.") from error
    try:
        model.load_state_dict(
            {key.removeprefix(only or "head."): tensor for key, tensor in weights.items() if key.startswith(only)}
        )
    except RuntimeError as error:
        raise InputError(f"{path} does not fit this method and backbone. {error}") from error


def _stored_key(key: str) -> str:
    return key if key.startswith("backbone.") else f"head.{key}"


def _stored_config(path: Path) -> dict[str, Any] | None:
    try:
        stored = json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return None
    return stored if isinstance(stored, dict) and stored.get("format") == FORMAT else None

"""The arguments of `train`, from a file that the user wrote or from a run's own config.json."""

import json
import tomllib
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from fsl_fast._utils.errors import InputError, listed
from fsl_fast.io.tables import read_text
from fsl_fast.methods.run_config import RunConfig
from fsl_fast.training.runs import CONFIG, FORMAT, as_config, runs_of_seeds

SUFFIXES = (".json", ".toml", ".yaml", ".yml")


def read_arguments(path: Path, known: Collection[str]) -> dict[str, Any] | RunConfig:
    """A key that is not `known` is left for the method, which takes it as an option or refuses it."""
    path = [*runs_of_seeds(path), path][0] / CONFIG if path.is_dir() else path
    if (suffix := path.suffix.lower()) not in SUFFIXES:
        raise InputError(f"--config must be a run, or end in {listed(SUFFIXES)}. {path} does not.")
    import yaml

    parse: Any = {".json": json.loads, ".toml": tomllib.loads}.get(suffix, yaml.safe_load)
    text = read_text(path.read_bytes(), str(path))
    try:
        stored = parse(text)
    except (ValueError, yaml.YAMLError) as error:
        raise InputError(f"{path} cannot be read: {' '.join(str(error).split())}") from error
    if not isinstance(stored, dict) or not all(isinstance(key, str) for key in stored):
        raise InputError(f"{path} must give each setting by its name, such as way = 20.")
    if stored.get("format") == FORMAT.name:
        return as_config(stored, path)
    plain = {key: key.removeprefix("--").replace("-", "_") for key in stored}
    found = {x.lower() if x.lower() in known else x: stored[key] for key, x in plain.items()}
    for key in [key for key, x in found.items() if key.startswith("no_") and key[3:] in known and isinstance(x, bool)]:
        found[key[3:]] = not found.pop(key)
    for key in found.keys() & {"lr", "weight_decay"}:
        with suppress(ValueError):  # YAML takes 1e-3 for text
            found[key] = float(found[key]) if isinstance(found[key], str) else found[key]
    return found


def arguments_of_run(run: RunConfig, given: Collection[str]) -> dict[str, Any]:
    """Those that repeat it, but for its `settings`. Its method is named only if it is ours."""
    arguments = {
        key: getattr(run, key) for key in ("metadata", "image_size", "recipe", "seed", "skip_broken", "precision")
    }
    arguments |= {"method_options": run.options} | (run.reading or {})
    if "backbone" not in given and "init" not in given:
        if run.backbone.startswith("custom:"):
            raise InputError(f"That run has a backbone of its own ({run.backbone}). In Python, pass it as backbone=.")
        arguments |= {"init": run.init} if run.init else {"backbone": run.backbone, "pretrained": run.pretrained}
    if "data" not in given:
        arguments |= {"data": run.data_source(), "test_classes": run.test_classes}
    return arguments

"""What a training was asked to be, and how a run that is resumed fills in the rest."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from torch import nn

from fsl_fast._utils.errors import InputError, listed
from fsl_fast.datasets.sources import DataSource
from fsl_fast.methods import MethodSource, method_name
from fsl_fast.methods.base import Method
from fsl_fast.methods.models import check_given
from fsl_fast.methods.run_config import ENVIRONMENT_KEYS, RunConfig
from fsl_fast.training.recipes import Recipe
from fsl_fast.training.runs import CONFIG, Checkpoint

DERIVED_KEYS = ("width", "num_classes", "image_size", "trained_on", "class_splits", "backbone_config", "data_checksum")


@dataclass
class Request:
    """None is whatever was not given."""

    method: MethodSource
    options: dict[str, Any]
    data: DataSource | None
    backbone: str | nn.Module | None
    pretrained: bool | None
    init: str | Path | None
    metadata: str | Path | None
    image_size: int | None
    skip_broken: bool
    recipe: str | None
    settings: dict[str, Any]  # those that replace the recipe's
    seed: int | None
    reading: dict[str, Any]  # as `LoadOptions.of` takes it
    test_classes: list[str] | None
    finds_value_mapping: bool = True
    checkpointed: RunConfig | None = None  # the run, if its checkpoint holds the encoder that is asked for

    def inherit(self, checkpoint: Checkpoint) -> None:
        run, folder = checkpoint.config, checkpoint.folder
        if method_name(self.method) != run.method:
            raise _refusal(folder, [f"method is {run.method}, not {method_name(self.method)}"])
        inherited = {
            key: getattr(run, key) for key in ("init", "metadata", "image_size", "recipe", "seed", "test_classes")
        }
        self.reading, self.finds_value_mapping = (run.reading or {}) | self.reading, run.reading is not None
        if not isinstance(self.method, Method):  # an instance has its backbone and options already
            check_given("backbone", self.backbone, run.backbone, folder)
            if checkpoint.file and self.backbone in (None, run.backbone) and self.pretrained in (None, run.pretrained):
                self.checkpointed = run
            inherited["backbone"], self.options = run.backbone, run.options | self.options
        try:
            self.settings = asdict(Recipe(**run.settings)) | self.settings
        except TypeError as error:
            raise InputError(f"The settings in {folder / CONFIG} are damaged: {error}.") from error
        self.data = run.data_source() if self.data is None else self.data
        self.skip_broken = self.skip_broken or run.skip_broken
        for key, value in (inherited | {"pretrained": run.pretrained}).items():
            if getattr(self, key) is None:
                setattr(self, key, value)


def check_same_training(run: RunConfig, asked: RunConfig, folder: Path) -> None:
    """Names each difference."""
    then, now = _settings(run), _settings(asked)
    differences = [
        f"{key} is {then.get(key)}, not {now.get(key)}" for key in then | now if then.get(key) != now.get(key)
    ]
    if not differences and run.data_checksum != asked.data_checksum:
        differences = [f"data is {run.dataset} as it was then, and {asked.dataset} now holds other images"]
    if not differences and run.class_splits != asked.class_splits:
        old, new = (
            {(split, x) for split, names in (each.class_splits or {}).items() for x in names} for each in (run, asked)
        )
        differences = [f"classes have been moved or renamed: {listed(sorted({name for _, name in old ^ new}))}"]
    if differences:
        raise _refusal(folder, differences)


def _settings(config: RunConfig) -> dict[str, Any]:
    stored = json.loads(json.dumps(asdict(config)))  # where a tuple is a list
    values = {key: value for key, value in stored.items() if key not in (*ENVIRONMENT_KEYS, *DERIVED_KEYS)}
    nested = asdict(Recipe(**values.pop("settings")))
    nested |= {f"option {key}": value for key, value in values.pop("options").items()}
    del values["decoding"], values["init_classes"]  # the first shows in the data's checksum
    return values | nested | {"pretrained": config.pretrained, "init": config.init and Path(config.init).name}


def _refusal(folder: Path, differences: list[str]) -> InputError:
    return InputError(
        f"{folder} cannot be resumed with other settings: its {'; its '.join(differences)}. "
        "What you leave out is taken from the run."
    )

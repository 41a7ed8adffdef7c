"""The arguments of `train`, in groups.

What the caller leaves out may come from a config file, from a run that is repeated, or from a run that is resumed.
Each of these gives a second `TrainingArguments`, on which the caller's fall back.
"""

import json
import tomllib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import nn

from fsl_fast._utils.arguments import as_python, check_types
from fsl_fast._utils.errors import InputError, check_count, listed
from fsl_fast.datasets.sources import DataSource
from fsl_fast.io.load_options import LoadOptions
from fsl_fast.io.tables import read_text
from fsl_fast.methods import MethodSource, merged_options, method_name, stored_method
from fsl_fast.methods.base import Method
from fsl_fast.methods.models import check_given
from fsl_fast.methods.run_config import RunConfig
from fsl_fast.training.curves import check_tensorboard
from fsl_fast.training.loop import Progress
from fsl_fast.training.recipes import Recipe
from fsl_fast.training.runs import CONFIG, FORMAT, Checkpoint, as_config, runs_of_seeds

CONFIG_SUFFIXES = (".json", ".toml", ".yaml", ".yml")
# A run records these settings, but `train` has no keyword for them: they follow from the recipe and the data.
DERIVED_SETTINGS = ("schedule", "mirror", "batch", "photos")
FITTED_SETTINGS = ("way", "query")  # unless they are given, they shrink to suit the data


@dataclass(frozen=True)
class ArgumentGroup:
    """Some of the arguments of `train`, under the same names and with the same defaults."""

    def __post_init__(self) -> None:
        for name, value in list(vars(self).items()):
            object.__setattr__(self, name, as_python(value))

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> Self:
        """Take this group's arguments from the content of a file, which may hold others too."""
        return cls(**{argument.name: stored[argument.name] for argument in fields(cls) if argument.name in stored})

    def or_else(self, fallback: Self) -> Self:
        """Return a copy in which each argument that is at its default has the value of `fallback`."""
        filled_in = {}
        for argument in fields(self):
            if _is_default(getattr(self, argument.name), argument.default):
                filled_in[argument.name] = getattr(fallback, argument.name)
        return replace(self, **filled_in)


def _is_default(value: object, default: object) -> bool:
    # Only text is compared by value, since an array's == gives no single answer.
    return value is default or (isinstance(value, str) and value == default)


@dataclass(frozen=True)
class ModelArguments(ArgumentGroup):
    """The method, and the encoder that it starts from."""

    method: MethodSource | None = None
    method_options: dict[str, Any] = field(default_factory=dict)
    backbone: str | nn.Module | None = None
    pretrained: bool | None = None
    init: str | Path | None = None

    def or_else(self, fallback: Self) -> Self:
        """Fall back for each of the method's options too."""
        return replace(super().or_else(fallback), method_options=fallback.method_options | self.method_options)

    def required_method(self) -> MethodSource:
        if self.method is None:
            raise InputError("Say which method to train, such as proto, or give a --config that does.")
        return self.method


@dataclass(frozen=True)
class DataArguments(ArgumentGroup):
    """The data set, and how its files are read."""

    data: DataSource | None = None
    metadata: str | Path | None = None
    image_size: int | None = None
    skip_broken: bool = False
    test_classes: str | Sequence[str] | None = None
    groups: Any = None
    value_range: Any = None
    bands: Any = None
    path_column: str | int | None = None
    label_column: str | int | None = None
    encoding: str | None = None

    def load_options(self) -> LoadOptions:
        return LoadOptions.of(self.value_range, self.bands, self.path_column, self.label_column, self.encoding)

    def test_class_names(self) -> list[str] | None:
        if self.test_classes is None:
            return None
        if not isinstance(self.test_classes, Iterable):
            raise InputError(f"test_classes must be names, such as ['a', 'b'], not {self.test_classes!r}.")
        names = self.test_classes.split(",") if isinstance(self.test_classes, str) else self.test_classes
        return [str(name).strip() for name in names]

    def parsed(self) -> Self:
        """Return a copy with plain values in place of text or iterators, or refuse what cannot be parsed."""
        test_classes = self.test_class_names()
        mapping = self.load_options().value_mapping
        return replace(
            self,
            skip_broken=bool(self.skip_broken),
            test_classes=test_classes,
            value_range=mapping.value_range,
            bands=mapping.bands,
        )


@dataclass(frozen=True)
class RecipeArguments(ArgumentGroup):
    """The recipe's name, the seed, and the settings that replace the recipe's."""

    recipe: str | None = None
    seed: int | None = None
    way: int | None = None
    shot: int | None = None
    query: int | None = None
    episodes: int | None = None
    train_on: str | None = None
    lr: float | None = None
    optimizer: str | None = None
    weight_decay: float | None = None
    augment: bool | None = None
    rotations: bool | None = None
    freeze: bool | None = None
    # The DERIVED_SETTINGS, which only a run supplies.
    schedule: str | None = None
    mirror: bool | None = None
    batch: int | None = None
    photos: bool | None = None

    def settings(self) -> dict[str, Any]:
        """Return the settings as `choose_recipe` takes them, with None for those that the recipe decides."""
        return {setting.name: getattr(self, setting.name) for setting in fields(Recipe)}


@dataclass(frozen=True)
class OutputArguments(ArgumentGroup):
    """The run folder, and what is written there."""

    out: str | Path | None = None
    overwrite: bool = False
    resume: bool = False
    checkpoint_every: int | None = None
    tensorboard: bool | None = None

    @property
    def folder(self) -> Path | None:
        return None if self.out is None else Path(self.out).expanduser()

    def check(self) -> None:
        if self.out is None and (self.resume or self.tensorboard or self.checkpoint_every is not None):
            raise InputError("--tensorboard, --resume and --checkpoint-every need the run's folder. Give it as --out.")
        if self.checkpoint_every is not None:
            check_count("checkpoint_every", self.checkpoint_every)
        if self.tensorboard:
            check_tensorboard()


@dataclass(frozen=True)
class RuntimeArguments(ArgumentGroup):
    """Where and how the steps are computed, and the caller's callbacks."""

    device: str | torch.device = "auto"
    backend: str = "auto"
    precision: str = "auto"
    cuda_graph: bool = True
    distributed: bool = False
    stop: Callable[[], bool] | None = None
    progress: Callable[[Progress], None] | None = None


GROUPS = (ModelArguments, DataArguments, RecipeArguments, OutputArguments, RuntimeArguments)
KEYWORDS = {"config", *(argument.name for group in GROUPS for argument in fields(group))} - set(DERIVED_SETTINGS)


@dataclass(frozen=True)
class TrainingArguments:
    """All the arguments of `train`."""

    model: ModelArguments = field(default_factory=ModelArguments)
    data: DataArguments = field(default_factory=DataArguments)
    recipe: RecipeArguments = field(default_factory=RecipeArguments)
    output: OutputArguments = field(default_factory=OutputArguments)
    runtime: RuntimeArguments = field(default_factory=RuntimeArguments)
    config: str | Path | None = None
    once_fitted: Sequence[str] = ()  # the settings that come from a run, in which they were left to suit the data
    repeated: RunConfig | None = None  # the run that `config` names, if its data and its backbone are used again

    def fitted_settings(self) -> list[str]:
        """Return the settings that the user has not chosen, either now or in a run that is repeated."""
        return [name for name in FITTED_SETTINGS if getattr(self.recipe, name) is None or name in self.once_fitted]

    def check_types(self) -> None:
        for group in (self.model, self.data, self.recipe, self.output, self.runtime, self):
            check_types(type(group), vars(group))

    def or_else(self, fallback: "TrainingArguments") -> "TrainingArguments":
        """Return a copy in which each argument that was left out has the value of `fallback`."""
        return TrainingArguments(
            model=self.model.or_else(fallback.model),
            data=self.data.or_else(fallback.data),
            recipe=self.recipe.or_else(fallback.recipe),
            output=self.output.or_else(fallback.output),
            runtime=self.runtime.or_else(fallback.runtime),
            config=self.config,
            once_fitted=[name for name in fallback.once_fitted if getattr(self.recipe, name) is None],
        )


def with_config(given: TrainingArguments) -> TrainingArguments:
    """Fill in what was left out from the file or the run that `given.config` names."""
    if given.config is None:
        return given
    stored = read_config_file(Path(given.config).expanduser(), KEYWORDS)
    if isinstance(stored, RunConfig):
        arguments = given.or_else(_arguments_that_repeat(stored, given))
        if given.data.data is None and given.model.backbone is None:
            arguments = replace(arguments, repeated=stored)
    else:
        seeds = stored.pop("seeds", None)
        if seeds is not None and given.recipe.seed is None:
            raise InputError(f"{given.config} has seeds, which is for the command. In Python, give each as seed=.")
        arguments = given.or_else(_arguments_in_file(stored))
    arguments.check_types()
    return arguments


def read_config_file(path: Path, keywords: Collection[str]) -> dict[str, Any] | RunConfig:
    """Return the settings in a file that the user wrote, or the configuration of a run.

    A key may be spelt as a flag is. One that is not among the `keywords` is left for the method, which takes it as an
    option or refuses it.
    """
    if path.is_dir():
        seed_runs = runs_of_seeds(path)
        path = (seed_runs[0] if seed_runs else path) / CONFIG
    stored = _parse(path)
    if stored.get("format") == FORMAT.name:
        return as_config(stored, path)

    settings = {}
    for key, value in stored.items():
        name = key.removeprefix("--").replace("-", "_")
        settings[name.lower() if name.lower() in keywords else name] = value
    for name, value in list(settings.items()):
        if name.startswith("no_") and name.removeprefix("no_") in keywords and isinstance(value, bool):
            del settings[name]
            settings[name.removeprefix("no_")] = not value
    for name in ("lr", "weight_decay"):
        if isinstance(settings.get(name), str):  # YAML takes 1e-3 for text
            with suppress(ValueError):
                settings[name] = float(settings[name])
    return settings


def _parse(path: Path) -> dict[str, Any]:
    suffix = path.suffix.lower()
    if suffix not in CONFIG_SUFFIXES:
        raise InputError(f"--config must be a run, or end in {listed(CONFIG_SUFFIXES)}. {path} does not.")
    import yaml

    text = read_text(path.read_bytes(), str(path))
    try:
        if suffix == ".json":
            stored = json.loads(text)
        elif suffix == ".toml":
            stored = tomllib.loads(text)
        else:
            stored = yaml.safe_load(text)
    except (ValueError, yaml.YAMLError) as error:
        raise InputError(f"{path} cannot be read: {' '.join(str(error).split())}") from error
    if not isinstance(stored, dict) or not all(isinstance(key, str) for key in stored):
        raise InputError(f"{path} must give each setting by its name, such as way = 20.")
    return stored


def _arguments_in_file(stored: dict[str, Any]) -> TrainingArguments:
    keywords = {name: value for name, value in stored.items() if name in KEYWORDS}
    short_options = {name: value for name, value in stored.items() if name not in KEYWORDS}
    keywords["method_options"] = merged_options(short_options, stored.get("method_options"))
    return TrainingArguments(
        model=ModelArguments.from_stored(keywords),
        data=DataArguments.from_stored(keywords),
        recipe=RecipeArguments.from_stored(keywords),
        output=OutputArguments.from_stored(keywords),
        runtime=RuntimeArguments.from_stored(keywords),
    )


def _arguments_that_repeat(run: RunConfig, given: TrainingArguments) -> TrainingArguments:
    """Return the arguments that repeat a run, without those that belong to something that `given` replaces."""
    model = _model_that_repeats(run, given)

    data = _data_settings_of(run)
    if given.data.data is None:
        data = replace(data, data=run.data_source(), test_classes=run.test_classes, groups=run.groups)

    fitted = run.fitted_settings
    if fitted is None:  # an older run does not say, but a way that has shrunk takes every class
        fitted = ["way"] if run.settings["way"] == run.num_classes else []
    if given.recipe.recipe is not None:
        settings = {}
    elif given.data.data is not None:
        settings = {name: value for name, value in run.settings.items() if name not in (*DERIVED_SETTINGS, *fitted)}
    else:
        settings = run.settings
    recipe = replace(RecipeArguments.from_stored(settings), recipe=run.recipe, seed=run.seed)
    runtime = RuntimeArguments(precision=run.precision)
    return TrainingArguments(model=model, data=data, recipe=recipe, runtime=runtime, once_fitted=fitted)


def _model_that_repeats(run: RunConfig, given: TrainingArguments) -> ModelArguments:
    if given.model.method is None:
        if run.method.startswith("custom:"):
            class_name = run.method.removeprefix("custom:")
            raise InputError(f"That run has a method of its own. Name it: train FILE.py:{class_name} --config …")
        model = ModelArguments(method=stored_method(run.method, None, given.config), method_options=run.options)
    elif method_name(given.model.method) == run.method:
        model = ModelArguments(method_options=run.options)
    else:
        model = ModelArguments()

    if given.model.backbone is not None or given.model.init is not None:
        return model
    if run.backbone.startswith("custom:"):
        raise InputError(f"That run has a backbone of its own ({run.backbone}). In Python, pass it as backbone=.")
    if run.init:
        return replace(model, init=run.init)
    return replace(model, backbone=run.backbone, pretrained=run.pretrained)


def _data_settings_of(run: RunConfig) -> DataArguments:
    """Return how a run read its data, without saying which data that was."""
    reading = DataArguments.from_stored(run.reading or {})
    return replace(reading, metadata=run.metadata, image_size=run.image_size, skip_broken=run.skip_broken)


def with_resumed_run(given: TrainingArguments, checkpoint: Checkpoint) -> TrainingArguments:
    """Fill in what was left out from the run that is resumed."""
    run = checkpoint.config
    method = given.model.required_method()
    if method_name(method) != run.method:
        raise cannot_resume(checkpoint.folder, [f"method is {run.method}, not {method_name(method)}"])

    model = ModelArguments(pretrained=run.pretrained, init=run.init)
    if not isinstance(method, Method):  # an instance has its backbone and options already
        check_given("backbone", given.model.backbone, run.backbone, checkpoint.folder)
        model = replace(model, backbone=run.backbone, method_options=run.options)

    try:
        settings = asdict(Recipe(**run.settings))
    except TypeError as error:
        raise InputError(f"The settings in {checkpoint.folder / CONFIG} are damaged: {error}.") from error
    recipe = RecipeArguments(recipe=run.recipe, seed=run.seed, **settings)

    data = replace(_data_settings_of(run), test_classes=run.test_classes, groups=run.groups)
    if given.data.data is None:
        data = replace(data, data=run.data_source())
    runtime = RuntimeArguments(precision=run.precision)
    return given.or_else(TrainingArguments(model=model, data=data, recipe=recipe, runtime=runtime))


def cannot_resume(folder: Path, differences: list[str]) -> InputError:
    return InputError(
        f"{folder} cannot be resumed with other settings: its {'; its '.join(differences)}. "
        "What you leave out is taken from the run."
    )

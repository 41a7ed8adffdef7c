"""The plan of a training: its model, its data and its settings, and the config that records them."""

import json
import logging
import warnings
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import median_low
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fsl_fast._utils.devices import choose_precision
from fsl_fast._utils.errors import InputError, listed
from fsl_fast.datasets.deals import fitting_shape, usable_counts
from fsl_fast.datasets.episodes import fitting_way
from fsl_fast.datasets.images import Data, ImageSet
from fsl_fast.datasets.metadata import with_metadata
from fsl_fast.datasets.sources import load_data, stores_embeddings
from fsl_fast.datasets.splits import chosen_splits, record_splits
from fsl_fast.encoders.backbones import RANDOM, from_library
from fsl_fast.encoders.backbones.inputs import load_data_for
from fsl_fast.encoders.backbones.library import LibraryModel
from fsl_fast.encoders.backbones.plain import LinearMap
from fsl_fast.io.tensor_files import checksum
from fsl_fast.methods import method_class, method_name
from fsl_fast.methods.base import Method
from fsl_fast.methods.models import ModelConfig, build_model, load_weights
from fsl_fast.methods.run_config import ENVIRONMENT_KEYS, RunConfig
from fsl_fast.training.arguments import ModelArguments, TrainingArguments, cannot_resume
from fsl_fast.training.recipes import DEFAULT_RECIPE, Recipe, choose_recipe, default_settings
from fsl_fast.training.runs import Checkpoint, load_backbone, load_like_run
from fsl_kernels import dispatch

# These keys of a config follow from the others or from the data, so a difference is named by its cause.
DERIVED_KEYS = (
    "width",
    "metadata_columns",
    "num_classes",
    "image_size",
    "trained_on",
    "class_splits",
    "backbone_config",
    "data_checksum",
    "decoding",  # it shows in the data's checksum
    "init_classes",
    "fitted_settings",
)

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    """Everything that is decided before the first step."""

    model: Method
    data: Data  # the whole data set
    images: ImageSet  # those that are trained on, on the model's device
    recipe: Recipe
    config: RunConfig

    def log(self, folder: Path | None) -> None:
        data, config = self.data, self.config
        if data.is_path and config.class_splits:
            counts = " / ".join(str(len(names)) for names in config.class_splits.values())
            rule = "drawn by name; --test-classes chooses them" if data.splits_drawn else "as given"
            content = data.decoding or f"embeddings of {data.images.shape[0]} values"
            logger.info("%s: %s; %s classes to train, validate and test, %s", data.name, content, counts, rule)
        logger.info(
            "Training %(method)s on %(dataset)s (%(trained_on)s split, %(num_classes)d classes): "
            "%(episodes)d episodes, %(way)d-way %(shot)d-shot %(query)d-query",
            asdict(config) | asdict(self.recipe),
        )
        details = ""
        if config.processes > 1:
            details += f"; {config.processes} processes"
        if folder:
            details += f"; writing to {folder}"
        logger.info("Device %s, %s, %s backend%s", config.device, config.precision, config.backend, details)


@dataclass(frozen=True)
class _BackboneAndData:
    """A backbone and its data. The data decides the default backbone, and a backbone how the data is decoded."""

    backbone: str | nn.Module | None  # None for an instance of a method, which has one
    data: Data
    image_size: int | None
    finds_value_mapping: bool  # false if it continues a run that read its images without one
    is_from_run: bool  # its weights are those of `init` or of the checkpoint
    init_classes: list[str] | None  # those that the backbone was trained on before


def make_plan(
    arguments: TrainingArguments, checkpoint: Checkpoint | None, device: torch.device, processes: int
) -> Plan:
    """Load the data, choose the settings and build the model. `checkpoint` is of the run that is resumed, if any."""
    method = arguments.model.required_method()
    if method_class(method).zero_shot != (arguments.data.metadata is not None):
        raise InputError("zeroshot needs --metadata FILE, a vector for each class, and no other method takes it.")
    start = _load_backbone_and_data(arguments, checkpoint)
    data = start.data
    if arguments.data.metadata is not None:
        run_columns = checkpoint.config.metadata_columns if checkpoint else None
        data = with_metadata(data, Path(arguments.data.metadata).expanduser(), run_columns)
    test_classes = arguments.data.test_class_names()
    if test_classes is not None:
        data = _with_test_classes(data, test_classes)

    recipe_name = arguments.recipe.recipe or DEFAULT_RECIPE
    is_pretrained = isinstance(start.backbone, LibraryModel) and arguments.model.pretrained is not False
    is_linear = start.backbone == "linear" or isinstance(start.backbone, LinearMap)
    settings = arguments.recipe.settings()
    recipe = choose_recipe(recipe_name, method, data, pretrained=is_pretrained, linear=is_linear, **settings)
    images = data.split(recipe.train_on, rotations=recipe.rotations).to(device)

    seed = arguments.recipe.seed or 0
    if images.groups is not None:
        recipe = _suited_to_groups(
            recipe, images, seed, keeps_way=settings["way"] is not None, keeps_query=settings["query"] is not None
        )
    options = arguments.model.method_options
    model = build_model(method, images, backbone=start.backbone, seed=seed, way=recipe.way, options=options)
    model.backend = arguments.runtime.backend
    is_built_here = isinstance(start.backbone, LibraryModel) or start.backbone in RANDOM  # a user's own may be trained
    if recipe.freeze and is_built_here and not (is_pretrained or start.is_from_run):
        warnings.warn("The frozen encoder has random weights. Give --init or a pretrained --backbone.", stacklevel=3)

    model_config = ModelConfig.of(model, list(images.shape))
    config = RunConfig(
        method=method_name(method),
        options=model.options,
        backbone=model_config.backbone,
        width=model.info.width,
        num_classes=model.info.num_classes,
        dataset=data.name,
        dataset_identity=data.identity,
        fallback_reason=data.fallback_reason,
        image_shape=model_config.image_shape,
        image_size=start.image_size,
        trained_on=recipe.train_on,
        recipe=recipe_name,
        settings=asdict(recipe),
        seed=seed,
        device=str(device),
        backend=dispatch.resolve(arguments.runtime.backend, device),
        precision=choose_precision(arguments.runtime.precision, device),
        torch_version=str(torch.__version__),
        decoding=data.decoding.as_json() if data.decoding else None,
        class_splits=record_splits(data.images.names, data.class_splits) if data.class_splits else None,
        backbone_config=model_config.backbone_config,
        metadata=_absolute(arguments.data.metadata),
        metadata_width=model.info.metadata_width,
        metadata_columns=data.metadata_columns,
        init=_absolute(arguments.model.init),
        init_classes=start.init_classes,
        data_checksum=_data_checksum(data.images),
        processes=processes,
        skip_broken=arguments.data.skip_broken,
        reading=arguments.data.load_options().as_json() if start.finds_value_mapping else None,
        test_classes=test_classes,
        groups=arguments.data.groups if isinstance(arguments.data.groups, str) else None,
        fitted_settings=arguments.fitted_settings(),
    )
    return Plan(model, data, images, recipe, config)


def _suited_to_groups(recipe: Recipe, images: ImageSet, seed: int, *, keeps_way: bool, keeps_query: bool) -> Recipe:
    """Shrink a default query and way further, since the queries must be of other groups than the shots."""
    way, shot, query = recipe.way, recipe.shot, recipe.query
    counts = usable_counts(images, shot)
    if not keeps_query:
        query = max(1, min(query, median_low(counts) - shot))
    if not keeps_way:
        way = fitting_way(counts, way, shot + query)
    way, query = fitting_shape(images, way, shot, query, seed, keeps_way=keeps_way, keeps_query=keeps_query)
    return replace(recipe, way=way, query=query)


def _load_backbone_and_data(arguments: TrainingArguments, checkpoint: Checkpoint | None) -> _BackboneAndData:
    if checkpoint and _holds_the_encoder(checkpoint, arguments.model):  # so it needs neither its --init nor a download
        run = checkpoint.config
        backbone = ModelConfig.of_run(run).build_backbone(Path(), None)
        return _with_data_like_run(arguments, backbone, run, run.init_classes)
    if arguments.model.init is not None:
        backbone, run = load_backbone(Path(arguments.model.init).expanduser(), arguments.model.backbone)
        return _with_data_like_run(arguments, backbone, run, sorted(run.seen_classes()))
    return _new_backbone_and_data(arguments, checkpoint.config if checkpoint else None)


def _holds_the_encoder(checkpoint: Checkpoint, model: ModelArguments) -> bool:
    if checkpoint.file is None or isinstance(model.method, Method):
        return False
    return model.backbone == checkpoint.config.backbone and model.pretrained == checkpoint.config.pretrained


def _with_data_like_run(
    arguments: TrainingArguments, backbone: nn.Module, run: RunConfig, init_classes: list[str] | None
) -> _BackboneAndData:
    """Load the data in the way that the backbone of `run` has learnt to see it."""
    data = load_like_run(
        arguments.data.data,
        run,
        arguments.data.image_size,
        skip_broken=arguments.data.skip_broken,
        load_options=arguments.data.load_options(),
        groups=arguments.data.groups,
    )
    return _BackboneAndData(
        backbone=backbone,
        data=data,
        image_size=arguments.data.image_size,
        finds_value_mapping=run.reading is not None,
        is_from_run=True,
        init_classes=init_classes,
    )


def _new_backbone_and_data(arguments: TrainingArguments, resumed: RunConfig | None) -> _BackboneAndData:
    method = arguments.model.required_method()
    source = arguments.data.data
    backbone = arguments.model.backbone
    image_size = arguments.data.image_size
    if backbone is None and not isinstance(method, Method):
        defaults = default_settings(arguments.recipe.recipe or DEFAULT_RECIPE, method_class(method), source)
        backbone = defaults["backbone_on_embeddings" if stores_embeddings(source) else "backbone"]
        if image_size is None:
            image_size = defaults["image_size"]
    if backbone is not None:
        backbone = from_library(backbone, pretrained=arguments.model.pretrained is not False)
    finds_value_mapping = resumed is None or resumed.reading is not None
    options: dict[str, Any] = {
        "skip_broken": arguments.data.skip_broken,
        "load_options": arguments.data.load_options(),
        "finds_value_mapping": finds_value_mapping,
        "groups": arguments.data.groups,
    }
    repeated = arguments.repeated
    if resumed and resumed.decoding:  # it goes on with the crop that it began with, if any
        data = load_data(source, image_size, resumed.image_decoding(), **options)
    elif repeated and repeated.decoding and repeated.decoding["fit"] == "crop":  # a new run would see the whole photo
        data = load_data(source, image_size, repeated.image_decoding(), **options)
    else:
        data = load_data_for(backbone, source, image_size, **options)
    return _BackboneAndData(
        backbone=backbone,
        data=data,
        image_size=image_size,
        finds_value_mapping=finds_value_mapping,
        is_from_run=False,
        init_classes=None,
    )


def _with_test_classes(data: Data, test_classes: list[str]) -> Data:
    if not data.is_path:
        raise InputError(f"--test-classes is for a folder or a file of your own, and {data.name} is none.")
    splits_in_files = None if data.splits_drawn else data.class_splits
    class_splits = chosen_splits(data.images.names, test_classes, splits_in_files)
    return replace(data, class_splits=class_splits, splits_drawn=False)


def _absolute(path: str | Path | None) -> str | None:
    return None if path is None else str(Path(path).expanduser().resolve())


def _data_checksum(images: ImageSet) -> str:
    """Return a checksum of the content alone, so that it holds for a copy on another machine."""
    pixels = images.images if isinstance(images.images, Tensor) else images.images.stored
    assert isinstance(pixels, Tensor)  # a training decodes its images ahead
    total = checksum(torch.tensor(images.counts))
    for rows in pixels.split(4096):
        total = checksum(rows, total)
    if images.metadata is not None:
        total = checksum(images.metadata, total)
    if images.groups is not None:  # by their numbers, since their names may hold the folder's
        total = checksum(torch.from_numpy(np.unique(images.groups, return_inverse=True)[1]), total)
    return f"{total:08x}"


def resume_plan(plan: Plan, checkpoint: Checkpoint, *, is_instance: bool) -> Plan:
    """Check that the plan is that of the checkpoint's run, and load the saved weights into its model.

    `is_instance` says that the method was given as an instance, and not by its name or class.
    """
    run = checkpoint.config
    config = plan.config
    if is_instance:  # the oldest runs do not record all of an instance's options
        options = {name: value for name, value in plan.model.options.items() if name in run.options}
        config = replace(config, options=options)
    differences = _differences(run, config)
    if differences:
        raise cannot_resume(checkpoint.folder, differences)
    # The saved weights hold checksums of these values, so they must stay as they were written.
    config = replace(config, **{key: getattr(run, key) for key in run.checksums()})
    if checkpoint.file:
        load_weights(plan.model, checkpoint.tensors, checkpoint.folder)
    return replace(plan, config=config)


def _differences(run: RunConfig, asked: RunConfig) -> list[str]:
    """Describe how the training that is asked for differs from the run: in its settings, or else in its data."""
    stored_settings = _comparable_settings(run)
    asked_settings = _comparable_settings(asked)
    differences = [
        f"{key} is {stored_settings.get(key)}, not {asked_settings.get(key)}"
        for key in stored_settings | asked_settings
        if stored_settings.get(key) != asked_settings.get(key)
    ]
    if differences:
        return differences
    if run.data_checksum != asked.data_checksum:
        return [f"data is {run.dataset} as it was then, and {asked.dataset} now holds other images or groups"]
    if run.class_splits != asked.class_splits:
        moved = {name for _, name in _splits_and_classes(run) ^ _splits_and_classes(asked)}
        return [f"classes have been moved or renamed: {listed(sorted(moved))}"]
    return []


def _comparable_settings(config: RunConfig) -> dict[str, Any]:
    """Return the settings that must not change on resuming, under the names that a message gives them."""
    stored = json.loads(json.dumps(asdict(config)))  # as in the file, where a tuple is a list
    settings = {key: value for key, value in stored.items() if key not in (*ENVIRONMENT_KEYS, *DERIVED_KEYS)}
    settings |= asdict(Recipe(**settings.pop("settings")))
    settings |= {f"option {name}": value for name, value in settings.pop("options").items()}
    settings["pretrained"] = config.pretrained
    settings["init"] = Path(config.init).name if config.init else None
    return settings


def _splits_and_classes(config: RunConfig) -> set[tuple[str, str]]:
    return {(split, name) for split, names in (config.class_splits or {}).items() for name in names}

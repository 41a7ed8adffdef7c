"""From a request to a model, its data and its settings, and the config that records them."""

import logging
import warnings
from dataclasses import asdict, replace
from pathlib import Path

import torch
from torch import Tensor

from fsl_fast._utils.devices import choose_precision
from fsl_fast._utils.errors import InputError
from fsl_fast.datasets.images import Data, ImageSet
from fsl_fast.datasets.metadata import with_metadata
from fsl_fast.datasets.sources import load_data, stores_embeddings
from fsl_fast.datasets.splits import chosen_splits, record_splits
from fsl_fast.encoders.backbones import RANDOM, from_library
from fsl_fast.encoders.backbones.library import LibraryModel
from fsl_fast.io.decoding import warn_of_crop
from fsl_fast.io.load_options import LoadOptions
from fsl_fast.io.tensor_files import checksum
from fsl_fast.methods import method_class, method_name
from fsl_fast.methods.base import Method
from fsl_fast.methods.models import ModelConfig, build_model
from fsl_fast.methods.run_config import RunConfig
from fsl_fast.training.recipes import Recipe, choose_recipe, default_settings
from fsl_fast.training.request import Request
from fsl_fast.training.runs import load_backbone, load_like_run
from fsl_kernels import dispatch

logger = logging.getLogger(__name__)


def make_plan(
    request: Request, device: torch.device, backend: str, precision: str, processes: int
) -> tuple[Method, Data, ImageSet, RunConfig]:
    """The model, the data, those of its images that are trained on, and the config."""
    if method_class(request.method).takes_patches:
        raise InputError("patches has nothing to train. Give it as --method to predict, fit, eval or compare.")
    data, init_classes = _load_backbone_and_data(request)
    warn_of_crop(data.left_out, "pad them to squares first")
    if request.test_classes is not None:
        if not data.is_path:
            raise InputError(f"--test-classes is for a folder or a file of your own, and {data.name} is none.")
        own = None if data.splits_drawn else data.class_splits
        data = replace(
            data, class_splits=chosen_splits(data.images.names, request.test_classes, own), splits_drawn=False
        )
    method, backbone, recipe_name, seed = request.method, request.backbone, request.recipe or "fast", request.seed or 0
    is_pretrained = isinstance(backbone, LibraryModel) and request.pretrained is not False
    recipe = choose_recipe(recipe_name, method, data, pretrained=is_pretrained, **request.settings)
    images = data.split(recipe.train_on, rotations=recipe.rotations).to(device)
    model = build_model(method, images, backbone=backbone, seed=seed, way=recipe.way, options=request.options)
    model.backend = backend
    is_ours = isinstance(backbone, LibraryModel) or backbone in RANDOM  # a user's own may be trained
    if recipe.freeze and is_ours and not (is_pretrained or request.init or request.checkpointed):
        warnings.warn("The frozen encoder has random weights. Give --init or a pretrained --backbone.", stacklevel=3)
    blueprint = ModelConfig.of(model, list(images.shape))
    config = RunConfig(
        method=method_name(method),
        options=model.options,
        backbone=blueprint.backbone,
        width=model.info.width,
        num_classes=model.info.num_classes,
        dataset=data.name,
        dataset_identity=data.identity,
        fallback_reason=data.fallback_reason,
        image_shape=blueprint.image_shape,
        image_size=request.image_size,
        trained_on=recipe.train_on,
        recipe=recipe_name,
        settings=asdict(recipe),
        seed=seed,
        device=str(device),
        backend=dispatch.resolve(backend, device),
        precision=choose_precision(precision, device),
        torch_version=str(torch.__version__),
        decoding=data.decoding.as_json() if data.decoding else None,
        class_splits=record_splits(data.images.names, data.class_splits) if data.class_splits else None,
        backbone_config=blueprint.backbone_config,
        metadata=_absolute(request.metadata),
        metadata_width=model.info.metadata_width,
        init=_absolute(request.init),
        init_classes=init_classes,
        data_checksum=_data_checksum(data.images),
        processes=processes,
        skip_broken=request.skip_broken,
        reading=request.reading if request.finds_value_mapping else None,
        test_classes=request.test_classes,
    )
    return model, data, images, config


def log_plan(config: RunConfig, recipe: Recipe, data: Data, folder: Path | None) -> None:
    if data.is_path and config.class_splits:
        counts = " / ".join(str(len(names)) for names in config.class_splits.values())
        rule = "drawn by name; --test-classes chooses them" if data.splits_drawn else "as given"
        content = data.decoding or f"embeddings of {data.images.shape[0]} values"
        logger.info("%s: %s; %s classes to train, validate and test, %s", data.name, content, counts, rule)
    logger.info(
        "Training %(method)s on %(dataset)s (%(trained_on)s split, %(num_classes)d classes): "
        "%(episodes)d episodes, %(way)d-way %(shot)d-shot %(query)d-query",
        asdict(config) | asdict(recipe),
    )
    destination = f"; {config.processes} processes" * (config.processes > 1) + f"; writing to {folder}" * bool(folder)
    logger.info("Device %s, %s, %s backend%s", config.device, config.precision, config.backend, destination)


def _load_backbone_and_data(request: Request) -> tuple[Data, list[str] | None]:
    """Each has a say in the other. Sets the request's backbone; returns the data, and the classes seen before."""
    kind, init_classes, reading = method_class(request.method), None, LoadOptions.of(**request.reading)
    if kind.zero_shot != (request.metadata is not None):
        raise InputError("zeroshot needs --metadata FILE, a vector for each class, and no other method takes it.")
    if run := request.checkpointed:  # so it needs neither its --init nor a download
        request.backbone, init_classes = ModelConfig.of_run(run).build_backbone(Path(), None), run.init_classes
    elif request.init is not None:
        request.backbone, run = load_backbone(Path(request.init), request.backbone)
        init_classes = sorted(run.seen_classes())
    elif request.backbone is None and not isinstance(request.method, Method):
        defaults = default_settings(request.recipe or "fast", kind, request.data)
        request.backbone = defaults["backbone_on_embeddings" if stores_embeddings(request.data) else "backbone"]
        request.image_size = defaults["image_size"] if request.image_size is None else request.image_size
    if run:
        data = load_like_run(
            request.data, run, request.image_size, skip_broken=request.skip_broken, load_options=reading
        )
        request.finds_value_mapping = run.reading is not None
    else:
        if request.backbone is not None:
            request.backbone = from_library(request.backbone, pretrained=request.pretrained is not False)
        decoding = request.backbone.decoding if isinstance(request.backbone, LibraryModel) else None
        data = load_data(
            request.data,
            request.image_size,
            decoding,
            skip_broken=request.skip_broken,
            load_options=reading,
            finds_value_mapping=request.finds_value_mapping,
        )
    return data if request.metadata is None else with_metadata(data, Path(request.metadata)), init_classes


def _absolute(path: str | Path | None) -> str | None:
    return None if path is None else str(Path(path).resolve())


def _data_checksum(images: ImageSet) -> str:
    """Of the content, so that it holds for a copy on another machine."""
    total = checksum(torch.tensor(images.counts))
    pixels = images.images if isinstance(images.images, Tensor) else images.images.stored
    assert isinstance(pixels, Tensor)  # a training decodes its images ahead
    for rows in (*pixels.split(4096), *([] if images.metadata is None else [images.metadata])):
        total = checksum(rows, total)
    return f"{total:08x}"

"""From a request to a model, its data and its settings, and the config that records them."""

import logging
import warnings
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from torch import Tensor

from fsl_fast._utils.devices import choose_precision
from fsl_fast.datasets.images import Data, ImageSet
from fsl_fast.datasets.splits import record_splits
from fsl_fast.io.tensor_files import checksum
from fsl_fast.methods import method_name
from fsl_fast.methods.base import Method
from fsl_fast.models.blueprint import Blueprint
from fsl_fast.models.building import build_model
from fsl_fast.runs.config import RunConfig
from fsl_fast.training.parts import gather_parts
from fsl_fast.training.recipes import Recipe, choose_recipe
from fsl_fast.training.request import Request
from fsl_kernels import dispatch

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    model: Method
    data: Data
    images: ImageSet  # to train on
    recipe: Recipe
    config: RunConfig

    def announce(self, folder: Path | None) -> None:
        config, data = self.config, self.data
        if data.is_path and config.class_splits:
            counts = " / ".join(str(len(names)) for names in config.class_splits.values())
            rule = "drawn by name" if data.splits_drawn else "as given"
            content = data.decoding or f"embeddings of {data.images.shape[0]} values"
            logger.info("%s: %s; %s classes to train, validate and test, %s", data.name, content, counts, rule)
        logger.info(
            "Training %(method)s on %(dataset)s (%(trained_on)s split, %(num_classes)d classes): "
            "%(episodes)d episodes, %(way)d-way %(shot)d-shot %(query)d-query",
            asdict(config) | config.settings,
        )
        destination = f"; {config.processes} processes" * (config.processes > 1) + f"; writing to {folder}" * bool(
            folder
        )
        logger.info("Device %s, %s, %s backend%s", config.device, config.precision, config.backend, destination)


def make_plan(request: Request, device: torch.device, backend: str, processes: int) -> Plan:
    parts, name, seed = gather_parts(request), method_name(request.method), request.seed or 0
    data, recipe_name = parts.data, request.recipe or "fast"
    recipe = choose_recipe(recipe_name, request.method, data, pretrained=parts.is_pretrained, **request.settings)
    images = data.split(recipe.train_on, rotations=recipe.rotations).to(device)
    model = build_model(
        request.method, images, backbone=parts.backbone, seed=seed, way=recipe.way, options=request.options
    )
    model.backend = backend
    if recipe.freeze and parts.is_random:
        warnings.warn("The frozen encoder has random weights. Give --init or a pretrained --backbone.", stacklevel=3)
    blueprint = Blueprint.of(model, list(images.shape))
    config = RunConfig(
        method=name,
        options=model.options,
        backbone=blueprint.backbone,
        width=model.info.width,
        num_classes=model.info.num_classes,
        dataset=data.name,
        dataset_identity=data.identity,
        fallback_reason=data.fallback_reason,
        image_shape=blueprint.image_shape,
        image_size=parts.image_size,
        trained_on=recipe.train_on,
        recipe=recipe_name,
        settings=asdict(recipe),
        seed=seed,
        device=str(device),
        backend=dispatch.resolve(backend, device),
        precision=choose_precision(request.precision, device),
        torch_version=str(torch.__version__),
        decoding=asdict(data.decoding) if data.decoding else None,
        class_splits=record_splits(data.images.names, data.class_splits) if data.class_splits else None,
        backbone_config=blueprint.backbone_config,
        metadata=_absolute(request.metadata),
        metadata_width=model.info.metadata_width,
        init=_absolute(request.init),
        init_classes=parts.init_classes,
        data_checksum=_data_checksum(data.images),
        processes=processes,
        skip_broken=request.skip_broken,
    )
    return Plan(model, data, images, recipe, config)


def _absolute(path: str | Path | None) -> str | None:
    return None if path is None else str(Path(path).resolve())


def _data_checksum(images: ImageSet) -> str:
    """Of the content, so that it holds for a copy on another machine."""
    total = checksum(torch.tensor(images.counts))
    pixels = images.images if isinstance(images.images, Tensor) else images.images.stored
    for rows in (*pixels.split(4096), *([] if images.metadata is None else [images.metadata])):
        total = checksum(rows, total)
    return f"{total:08x}"

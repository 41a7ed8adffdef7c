"""The training loop that every method shares."""

import logging
import math
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fsl_fast.backbones import backbone_name
from fsl_fast.backbones.library import LibraryModel
from fsl_fast.data.episodes import EpisodeSampler
from fsl_fast.data.images import Data, ImageSet
from fsl_fast.data.sources import DataSource
from fsl_fast.data.splits import record_splits
from fsl_fast.errors import DivergedError
from fsl_fast.hardware import choose_device, choose_precision
from fsl_fast.methods import MethodSource, method_name
from fsl_fast.methods.base import Method
from fsl_fast.randomness import seeded_torch
from fsl_fast.scoring import embed_images, evaluation_sampler, score_images
from fsl_fast.training.freezing import freezing
from fsl_fast.training.graph import graphed
from fsl_fast.training.parts import gather_parts
from fsl_fast.training.recipes import Recipe, choose_recipe
from fsl_fast.training.runs import RunConfig, append_metrics, check_free, read_config, save_weights, writing_run
from fsl_fast.training.setup import build_model
from fsl_fast.training.step import Step
from fsl_kernels import backends

REPORT_EVERY = 25  # steps; only then does the host wait for the device
VALIDATE_EVERY = 1000  # steps, and after the last
VALIDATE_FROZEN_EVERY = 100  # a small head overfits sooner
VALIDATION_WAY, VALIDATION_EPISODES = 20, 500  # 5-way episodes are too easy to tell good models apart

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Progress:
    """One line of metrics.jsonl."""

    step: int
    episodes: int
    images: int
    seconds: float
    lr: float
    loss: float  # the mean since the last report
    accuracy: float  # on one episode of the training classes
    val_accuracy: float | None  # on one-shot episodes of the validation classes
    val_way: int | None
    val_shot: int | None = None


def train(
    method: MethodSource,
    data: DataSource | None = None,
    *,
    backbone: str | nn.Module | None = None,
    pretrained: bool = True,
    init: str | Path | None = None,
    freeze: bool | None = None,
    metadata: str | Path | None = None,
    recipe: str = "fast",
    way: int | None = None,
    shot: int | None = None,
    query: int | None = None,
    episodes: int | None = None,
    train_on: str | None = None,
    lr: float | None = None,
    optimizer: str | None = None,
    weight_decay: float | None = None,
    augment: bool | None = None,
    rotations: bool | None = None,
    image_size: int | None = None,
    out: str | Path | None = None,
    overwrite: bool = False,
    seed: int = 0,
    device: str | torch.device = "auto",
    backend: str = "auto",
    precision: str = "auto",
    cuda_graph: bool = True,
    progress: Callable[[Progress], None] | None = None,
    **options: Any,
) -> Method:
    """Train a method and return it in evaluation mode; with `out`, also write a run folder.

    Settings left at None come from the recipe. Further keywords, such as `metric`, are the method's options.
    """
    name, device = method_name(method), choose_device(device)
    backend_in_use = backends.resolve(backend, device)
    folder = None if out is None else Path(out)
    if folder:
        check_free(folder, overwrite=overwrite)
    with seeded_torch(seed, device):
        parts = gather_parts(method, data, backbone, image_size, pretrained=pretrained, init=init, metadata=metadata)
        whole = parts.data
        settings = choose_recipe(
            recipe,
            name,
            whole,
            pretrained=parts.is_pretrained,
            way=way,
            shot=shot,
            query=query,
            episodes=episodes,
            train_on=train_on,
            lr=lr,
            optimizer=optimizer,
            weight_decay=weight_decay,
            augment=augment,
            rotations=rotations,
            freeze=freeze,
        )
        images = whole.split(settings.train_on, rotations=settings.rotations).to(device)
        model = build_model(method, images, backbone=parts.backbone, seed=seed, way=settings.way, **options)
        model.backend = backend
        if settings.freeze and parts.is_random:
            warnings.warn(
                "The frozen encoder has random weights. Give --init or a pretrained --backbone.", stacklevel=2
            )
        library_model = model.backbone if isinstance(model.backbone, LibraryModel) else None
        config = RunConfig(
            method=name,
            options=model.options,
            backbone=backbone_name(model.backbone),
            width=model.info.width,
            num_classes=model.info.num_classes,
            dataset=whole.name,
            dataset_identity=whole.identity,
            fallback_reason=whole.fallback_reason,
            image_shape=list(images.shape),
            image_size=image_size,
            trained_on=settings.train_on,
            recipe=recipe,
            settings=asdict(settings),
            seed=seed,
            device=str(device),
            backend=backend_in_use,
            precision=choose_precision(precision, device),
            torch_version=str(torch.__version__),
            decoding=asdict(whole.decoding) if whole.decoding else None,
            class_splits=record_splits(whole.images.names, whole.class_splits) if whole.class_splits else None,
            backbone_config=library_model.config if library_model else None,
            metadata=None if metadata is None else str(Path(metadata).resolve()),
            metadata_width=model.info.metadata_width,
            init=None if init is None else str(init),
            init_classes=None if init is None else sorted(read_config(Path(init)).seen_classes()),
        )
        with ExitStack() as run:
            with freezing(model, settings) as as_inputs:
                step = Step(model, as_inputs(images), settings, seed=seed, precision=precision)
                validation = _validation(model, whole, settings, as_inputs, device)
                if folder:
                    run.enter_context(writing_run(folder, config, overwrite=overwrite))
                _announce(config, whole, folder)
                for report in _run_steps(step, validation, cuda_graph=cuda_graph):
                    if folder:
                        append_metrics(folder, asdict(report))
                    if progress:
                        progress(report)
            embed_images(model, next(iter(images.images.split(16))), "query")  # raises if the last step diverged
            if folder:
                save_weights(folder, model)
    model.zero_grad()
    model.run_config = config
    return model.eval()


def _validation(
    model: Method, data: Data, recipe: Recipe, as_inputs: Callable[[ImageSet], ImageSet], device: torch.device
) -> EpisodeSampler | None:
    if recipe.train_on != "train" or sum(data.images.counts[index] > 1 for index in data.classes_in("val")) < 2:
        return None
    images = as_inputs(data.split("val").to(device))
    return evaluation_sampler(images, default_way=min(VALIDATION_WAY, model.most_way or VALIDATION_WAY))


def _run_steps(step: Step, validation: EpisodeSampler | None, *, cuda_graph: bool) -> Iterator[Progress]:
    recipe = step.recipe
    started = time.perf_counter()
    advance = graphed(step) if cuda_graph else step
    for first in range(0, recipe.episodes, REPORT_EVERY):
        done = min(first + REPORT_EVERY, recipe.episodes)
        total = torch.zeros((), device=step.device)
        for _ in range(first, done):
            total += advance()
        loss = total.item() / (done - first)
        if not math.isfinite(loss):
            raise DivergedError(f"The loss became {loss} by step {done}. Try a lower --lr than {recipe.lr:g}.")
        val_accuracy = None
        if validation and (
            done % (VALIDATE_FROZEN_EVERY if recipe.freeze else VALIDATE_EVERY) == 0 or done == recipe.episodes
        ):
            val_accuracy = score_images(step.model, validation, VALIDATION_EPISODES).mean().item()
        yield Progress(
            step=done,
            episodes=recipe.episodes,
            images=done * recipe.images_a_step,
            seconds=time.perf_counter() - started,
            lr=step.lr.item(),
            loss=loss,
            accuracy=step.accuracy(),
            val_accuracy=val_accuracy,
            val_way=validation.way if validation else None,
            val_shot=validation.shot if validation else None,
        )


def _announce(config: RunConfig, data: Data, folder: Path | None) -> None:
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
    destination = f"; writing to {folder}" if folder else ""
    logger.info("Device %s, %s, %s backend%s", config.device, config.precision, config.backend, destination)

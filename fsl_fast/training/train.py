"""`train`: plans a training, and starts or resumes it."""

import logging
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fsl_fast._utils.devices import choose_device
from fsl_fast._utils.errors import InputError, check_count
from fsl_fast._utils.process_group import ProcessGroup
from fsl_fast._utils.randomness import seeded_torch
from fsl_fast.datasets.evaluation_sampler import EvaluationSampler
from fsl_fast.datasets.sources import DataSource
from fsl_fast.encoders.network import embed_images
from fsl_fast.methods import MethodSource, merged_options, method_class
from fsl_fast.methods.base import Method
from fsl_fast.models.blueprint import load_weights, stored_weights
from fsl_fast.runs.config import CONFIG, read_config
from fsl_fast.runs.reading import REPLACEMENT, Checkpoint, read_checkpoint
from fsl_fast.runs.writing import RunWriter, claiming
from fsl_fast.training.freezing import freezing
from fsl_fast.training.loop import Loop, Progress
from fsl_fast.training.plan import log_plan, make_plan
from fsl_fast.training.recipes import Recipe
from fsl_fast.training.request import Request, check_same_training
from fsl_fast.training.step import Step
from fsl_kernels import dispatch

VALIDATION_WAY = 20  # 5-way episodes are too easy to tell good models apart

logger = logging.getLogger(__name__)


def train(
    method: MethodSource,
    data: DataSource | None = None,
    *,
    backbone: str | nn.Module | None = None,
    pretrained: bool | None = None,
    init: str | Path | None = None,
    freeze: bool | None = None,
    metadata: str | Path | None = None,
    recipe: str | None = None,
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
    skip_broken: bool = False,
    out: str | Path | None = None,
    overwrite: bool = False,
    resume: bool = False,
    checkpoint_every: int | None = None,
    seed: int | None = None,
    device: str | torch.device = "auto",
    backend: str = "auto",
    precision: str = "auto",
    cuda_graph: bool = True,
    distributed: bool = False,
    stop: Callable[[], bool] | None = None,
    progress: Callable[[Progress], None] | None = None,
    method_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> Method:
    """Train a method and return it in evaluation mode; with `out`, also write a run folder.

    Settings left at None come from the recipe, or from the run that is resumed. Further keywords, such as `metric`,
    are short forms of `method_options`.
    """
    method_class(method)
    device, folder = choose_device(device), None if out is None else Path(out)
    dispatch.resolve(backend, device)
    if folder is None and (resume or checkpoint_every is not None):
        raise InputError("--resume and --checkpoint-every need the run's folder. Give it as --out.")
    if checkpoint_every is not None:
        check_count("checkpoint_every", checkpoint_every)
    given: dict[str, Any] = {"way": way, "shot": shot, "query": query, "episodes": episodes, "train_on": train_on}
    given |= {"lr": lr, "optimizer": optimizer, "weight_decay": weight_decay}
    given |= {"augment": augment, "rotations": rotations, "freeze": freeze}
    settings = {key: value for key, value in given.items() if value is not None}
    options = merged_options(options, method_options)
    request = Request(
        method, options, data, backbone, pretrained, init, metadata, image_size, skip_broken, recipe, settings, seed
    )
    group = ProcessGroup.of(distributed)
    with ExitStack() as stack:
        checkpoint = None
        if folder and group.is_main:  # the others may be on machines that do not see it
            stack.enter_context(claiming(folder, overwrite=overwrite, resume=resume))
            checkpoint = _latest_checkpoint(folder) if resume else None
        if checkpoint := group.gather(checkpoint)[0]:
            request.inherit(checkpoint)
            precision = checkpoint.config.precision if precision == "auto" else precision
        stack.enter_context(seeded_torch(request.seed or 0, device))
        model, dataset, images, config = make_plan(request, device, backend, precision, group.size)
        chosen = Recipe(**config.settings)
        if len(set(group.gather(config.data_checksum))) > 1:
            raise InputError(f"The processes see different images as {config.dataset}. Give each machine the same.")
        if checkpoint:
            run = checkpoint.config
            if isinstance(method, Method):  # the first release did not record all of an instance's options
                config = replace(config, options={key: x for key, x in model.options.items() if key in run.options})
            check_same_training(run, config, checkpoint.folder)
            config = replace(config, **{key: getattr(run, key) for key in run.checksums()})
            if checkpoint.file:
                load_weights(model, checkpoint.tensors, checkpoint.folder)
        model.run_config = config
        if checkpoint and (last := checkpoint.header.get("last_report")):
            logger.info("%s has finished already", folder)
            if progress:
                progress(Progress(**last | {"resumed_from": last["step"]}))
            return model.eval()

        group.broadcast_(model)
        weights = stored_weights(model)
        with freezing(model, chosen, group) as as_inputs:
            step = Step(model, as_inputs(images), chosen, seed=config.seed, group=group, precision=config.precision)
            validation = None
            if chosen.train_on == "train" and sum(dataset.images.counts[x] > 1 for x in dataset.classes_in("val")) > 1:
                default_way = min(VALIDATION_WAY, model.max_way or VALIDATION_WAY)
                validation = EvaluationSampler(as_inputs(dataset.split("val").to(device)), default_way=default_way)
            writer = RunWriter(folder, config, checkpoint) if folder and group.is_main else None
            loop = Loop(step, weights, validation, writer, checkpoint_every, progress, stop)
            log_plan(config, chosen, dataset, folder)
            if checkpoint and checkpoint.file:
                logger.info("Resuming from step %d", checkpoint.header["step"])
                loop.restore(checkpoint.tensors, checkpoint.header)
            report = loop.run(cuda_graph=cuda_graph and group.size == 1)
        group.broadcast_(model)  # for buffers of the user's own, which no step averages
        embed_images(model, next(iter(images.images.split(16))), "query")  # raises if the last step diverged
        if writer:
            writer.finish(stored_weights(model), asdict(report))
    model.zero_grad()
    return model.eval()


def _latest_checkpoint(out: Path) -> Checkpoint | None:
    """Of the training that was begun last."""
    folder = out / REPLACEMENT if (out / REPLACEMENT / CONFIG).exists() else out
    if not (folder / CONFIG).exists():
        logger.info("%s holds no run to resume, so one is started", out)
        return None
    config = read_config(folder)
    try:
        return read_checkpoint(folder, config)
    except InputError as error:
        raise InputError(f"{error} --overwrite starts the run again.") from error

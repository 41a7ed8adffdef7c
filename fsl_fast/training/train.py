"""`train`: plans a training, and starts or resumes it."""

import logging
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fsl_fast._utils.devices import choose_device
from fsl_fast._utils.errors import InputError, check_count
from fsl_fast._utils.process_group import ProcessGroup
from fsl_fast._utils.randomness import seeded_torch
from fsl_fast.datasets.episodes import EpisodeSampler
from fsl_fast.datasets.images import ImageSet
from fsl_fast.datasets.sources import DataSource
from fsl_fast.encoders.network import embed_images
from fsl_fast.inference.episodes import evaluation_sampler
from fsl_fast.methods import MethodSource, merged_options, method_class
from fsl_fast.methods.base import Method
from fsl_fast.models.blueprint import load_weights, stored_weights
from fsl_fast.runs.config import RunConfig, read_config
from fsl_fast.runs.reading import CHECKPOINT, WEIGHTS, read_weights
from fsl_fast.runs.writing import RunWriter, claiming, latest_run
from fsl_fast.training.freezing import freezing
from fsl_fast.training.loop import Loop, Progress
from fsl_fast.training.plan import Plan, make_plan
from fsl_fast.training.request import Request, check_same_training
from fsl_fast.training.step import Step
from fsl_kernels import dispatch

VALIDATION_WAY = 20  # 5-way episodes are too easy to tell good models apart

logger = logging.getLogger(__name__)


class Earlier(NamedTuple):
    """What a training that is resumed has left. Before its first checkpoint, that is no tensors."""

    place: Path
    config: RunConfig
    tensors: dict[str, Tensor]
    header: dict[str, Any]
    is_finished: bool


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
    settings = {"way": way, "shot": shot, "query": query, "episodes": episodes, "train_on": train_on, "lr": lr}
    given: dict[str, Any] = settings | {"optimizer": optimizer, "weight_decay": weight_decay, "augment": augment}
    given |= {"rotations": rotations, "freeze": freeze}
    given = {key: value for key, value in given.items() if value is not None}
    request = Request(
        method,
        merged_options(options, method_options),
        data,
        backbone,
        pretrained,
        init,
        metadata,
        image_size,
        skip_broken,
        recipe,
        given,
        seed,
        precision,
    )
    group = ProcessGroup.of(distributed)
    with ExitStack() as stack:
        earlier = None
        if folder and group.is_main:  # the others may be on machines that do not see it
            stack.enter_context(claiming(folder, overwrite=overwrite, resume=resume))
            earlier = _find_earlier(folder) if resume else None
        if earlier := group.gather(earlier)[0]:
            request = request.inheriting(earlier.config, earlier.place, has_weights=bool(earlier.tensors))
        stack.enter_context(seeded_torch(request.seed or 0, device))
        plan = make_plan(request, device, backend, group.size)
        model, config = plan.model, plan.config
        if len(set(group.gather(config.data_checksum))) > 1:
            raise InputError(f"The processes see different images as {config.dataset}. Give each machine the same.")
        if earlier:
            if isinstance(method, Method):  # the first release did not record all of an instance's options
                config = replace(
                    config, options={k: x for k, x in model.options.items() if k in earlier.config.options}
                )
            check_same_training(earlier.config, config, earlier.place)
            config = replace(config, **{key: getattr(earlier.config, key) for key in earlier.config.checksums()})
            if earlier.tensors:
                load_weights(model, earlier.tensors, earlier.place)
        model.run_config = config
        if earlier and earlier.is_finished:
            logger.info("%s has finished already", folder)
            if progress:
                last = earlier.header["last_report"]
                progress(Progress(**last | {"resumed_from": last["step"]}))
            return model.eval()

        group.broadcast_(model)
        weights = stored_weights(model)
        with freezing(model, plan.recipe, group) as as_inputs:
            inputs = as_inputs(plan.images)
            step = Step(model, inputs, plan.recipe, seed=config.seed, group=group, precision=config.precision)
            validation = _validation(plan, as_inputs, device)
            writer = _writer(folder, config, earlier) if folder and group.is_main else None
            loop = Loop(step, weights, validation, writer, checkpoint_every, progress, stop)
            plan.announce(folder)
            if earlier and earlier.tensors:
                logger.info("Resuming from step %d", earlier.header["step"])
                loop.restore(earlier.tensors, earlier.header)
            report = loop.run(cuda_graph=cuda_graph and group.size == 1)
        group.broadcast_(model)  # for buffers of the user's own, which no step averages
        embed_images(model, next(iter(plan.images.images.split(16))), "query")  # raises if the last step diverged
        if writer:
            writer.finish(stored_weights(model), asdict(report))
    model.zero_grad()
    return model.eval()


def _find_earlier(folder: Path) -> Earlier | None:
    place = latest_run(folder)
    if place is None:
        logger.info("%s holds no run to resume, so one is started", folder)
        return None
    config = read_config(place)
    path = next((place / name for name in (WEIGHTS, CHECKPOINT) if (place / name).exists()), None)
    try:
        tensors, header = read_weights(path, config) if path else ({}, {})
    except InputError as error:
        raise InputError(f"{error} --overwrite starts the run again.") from error
    return Earlier(place, config, tensors, header, is_finished=path == place / WEIGHTS)


def _writer(folder: Path, config: RunConfig, earlier: Earlier | None) -> RunWriter:
    if earlier is None:
        return RunWriter.start(folder, config)
    return RunWriter.resume(folder, earlier.place, config, earlier.header.get("step", 0))


def _validation(plan: Plan, as_inputs: Callable[[ImageSet], ImageSet], device: torch.device) -> EpisodeSampler | None:
    data = plan.data
    if plan.recipe.train_on != "train" or sum(data.images.counts[index] > 1 for index in data.classes_in("val")) < 2:
        return None
    images = as_inputs(data.split("val").to(device))
    return evaluation_sampler(images, default_way=min(VALIDATION_WAY, plan.model.max_way or VALIDATION_WAY))

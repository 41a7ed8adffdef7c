"""`train`, which plans a training and then starts or resumes it."""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fsl_fast._utils.devices import choose_device
from fsl_fast._utils.errors import InputError
from fsl_fast._utils.process_group import ProcessGroup
from fsl_fast._utils.randomness import seeded_torch
from fsl_fast.datasets.deals import usable_counts
from fsl_fast.datasets.evaluation_sampler import EvaluationSampler
from fsl_fast.datasets.images import ImageSet
from fsl_fast.datasets.sources import DataSource
from fsl_fast.encoders.network import embed_images
from fsl_fast.methods import MethodSource, check_takes_labels, merged_options
from fsl_fast.methods.base import Method
from fsl_fast.methods.models import stored_weights
from fsl_fast.training.arguments import (
    DataArguments,
    ModelArguments,
    OutputArguments,
    RecipeArguments,
    RuntimeArguments,
    TrainingArguments,
    with_config,
    with_resumed_run,
)
from fsl_fast.training.frozen_encoder import freezing
from fsl_fast.training.loop import Loop, Progress
from fsl_fast.training.plan import Plan, make_plan, resume_plan
from fsl_fast.training.run_writer import RunWriter, claiming
from fsl_fast.training.runs import CONFIG, REPLACEMENT, REPORTS, Checkpoint, read_checkpoint, read_config, read_metrics
from fsl_fast.training.step import Step
from fsl_fast.training.untrained import warn_if_below_untrained
from fsl_kernels import dispatch

VALIDATION_WAY = 20  # 5-way episodes are too easy to tell good models apart

logger = logging.getLogger(__name__)


def train(
    method: MethodSource | None = None,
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
    test_classes: str | Sequence[str] | None = None,
    groups: Any = None,
    value_range: Any = None,
    bands: Any = None,
    path_column: str | int | None = None,
    label_column: str | int | None = None,
    encoding: str | None = None,
    config: str | Path | None = None,
    tensorboard: bool | None = None,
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
    """Train a method on random episodes, and return it in evaluation mode.

    An argument that is left out is taken from `config`, then from the run that is resumed, and then from the recipe.

    Parameters
    ----------
    method : str, subclass of Method, or Method
        A name such as "proto", your own as "FILE.py:Class" or as a class, or an instance, which is trained further in
        place. It may be left out if `config` names one.
    data : str, Path or Dataset, default="omniglot"
        A data set's name, a folder, a zip, a file of embeddings, or a Dataset of (image, label) pairs.
    backbone : str or nn.Module, optional
        The encoder's network, such as "conv4", "resnet12" or "timm:NAME". A module of your own maps a batch of images
        to a batch of embeddings, and is trained in place. The recipe gives the default.
    pretrained : bool, default=True
        Whether a backbone from a library starts from its published weights.
    init : str or Path, optional
        A run folder whose encoder is the starting point.
    freeze : bool, optional
        Whether to train the head alone.
    metadata : str or Path, optional
        For "zeroshot", a CSV or .mat file with a vector for each class.
    recipe : {"fast", "best", "paper"}, default="fast"
        The set of defaults for `freeze` and for the settings from `way` to `rotations`.
    way : int, optional
        The number of classes in a training episode.
    shot : int, optional
        The number of support images of each class.
    query : int, optional
        The number of queries of each class.
    episodes : int, optional
        The number of optimiser steps. The schedule of the learning rate scales to it.
    train_on : {"train", "trainval", "all"}, optional
        The split to train on. Only "train" leaves classes for validation.
    lr : float, optional
        The peak learning rate.
    optimizer : {"adamw", "adam", "sgd"}, optional
        The optimiser.
    weight_decay : float, optional
        The decay of weight matrices and filters.
    augment : bool, optional
        Whether to warp drawings, or crop, flip and recolour photos, at random.
    rotations : bool, optional
        Whether to add the quarter turns of each class as further classes.
    image_size : int, optional
        An image's side in pixels. The default suits the data and the backbone.
    skip_broken : bool, default=False
        Whether to leave out images that cannot be read, with a warning. Otherwise they are an error.
    test_classes : str or sequence of str, optional
        The classes of your own data to keep for the test, as a list or as "a,b,c".
    groups : sequence or str, optional
        The part, patient or slide that each image shows. No group is then in both the support set and the queries of an
        episode. Text names a table's column or, with round brackets, is a regular expression that finds the group in a
        file's name, such as "(.+)_". The run remembers text, and its tests then go by it.
    value_range : pair of float or str, optional
        The values that become black and white, in images of more than 8 bits a value.
    bands : sequence of int or str, optional
        Up to three of an image's bands or pages, counted from 1.
    path_column : str or int, optional
        The column of a table of labels that holds the paths, by its heading or its number.
    label_column : str or int, optional
        The column that holds the labels, likewise.
    encoding : str, optional
        The encoding of that table, such as "gbk".
    config : str or Path, optional
        A TOML, YAML or JSON file of these arguments, or a run folder to repeat.
    tensorboard : bool, default=False
        Whether to write the curves for TensorBoard too. It needs `out`.
    out : str or Path, optional
        The run folder. Without it, nothing is written until you call `save_run`.
    overwrite : bool, default=False
        Whether to replace a run that `out` already holds.
    resume : bool, default=False
        Whether to go on with the run in `out`. If there is none, one is started.
    checkpoint_every : int, optional
        The number of steps between checkpoints. By default one is saved every few seconds. It needs `out`.
    seed : int, default=0
        It decides the first weights, the episodes and every other random choice.
    device : str or torch.device, default="auto"
        "cpu", "cuda" or "cuda:N". "auto" takes a GPU if there is one.
    backend : str, default="auto"
        The implementation of the head's kernels. "auto" is "triton" on a GPU and "native" on a CPU.
    precision : {"auto", "float32", "bfloat16"}, default="auto"
        The precision of the encoder. "auto" is bfloat16 where the hardware has it.
    cuda_graph : bool, default=True
        Whether a GPU replays the step as one CUDA graph.
    distributed : bool, default=False
        Whether to share the job with the other processes of `torch.distributed`, which must be initialised.
    stop : callable, optional
        It is called after each step. If it returns true, a checkpoint is saved and `StoppedError` is raised.
    progress : callable, optional
        It is called with a `Progress` every 25 steps, and after the last.
    method_options : dict, optional
        The method's options, as JSON values. An option that has the name of one of the arguments above must go here.
    **options
        Short forms of `method_options`, such as `metric="cosine"`.

    Returns
    -------
    Method
        The trained model. Its `run_config` records how it was trained.

    Examples
    --------
    >>> from fsl_fast import train
    >>> model = train("proto", "glyphs", way=5, episodes=20, metric="cosine")
    >>> model.run_config.settings["way"]
    5
    """
    arguments = TrainingArguments(
        model=ModelArguments(
            method=method,
            method_options=merged_options(options, method_options),
            backbone=backbone,
            pretrained=pretrained,
            init=init,
        ),
        data=DataArguments(
            data=data,
            metadata=metadata,
            image_size=image_size,
            skip_broken=skip_broken,
            test_classes=test_classes,
            groups=groups,
            value_range=value_range,
            bands=bands,
            path_column=path_column,
            label_column=label_column,
            encoding=encoding,
        ),
        recipe=RecipeArguments(
            recipe=recipe,
            seed=seed,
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
        ),
        output=OutputArguments(
            out=out, overwrite=overwrite, resume=resume, checkpoint_every=checkpoint_every, tensorboard=tensorboard
        ),
        runtime=RuntimeArguments(
            device=device,
            backend=backend,
            precision=precision,
            cuda_graph=cuda_graph,
            distributed=distributed,
            stop=stop,
            progress=progress,
        ),
        config=config,
    )
    arguments.check_types()
    return _train(with_config(arguments))


def _train(arguments: TrainingArguments) -> Method:
    # Bad arguments are refused before a folder is made or any data is read.
    check_takes_labels(arguments.model.required_method())
    device = choose_device(arguments.runtime.device)
    dispatch.resolve(arguments.runtime.backend, device)
    arguments.output.check()
    arguments = replace(arguments, data=arguments.data.parsed())

    group = ProcessGroup.of(arguments.runtime.distributed)
    with ExitStack() as stack:
        checkpoint = _claim_folder(arguments.output, group, stack)
        if checkpoint:
            arguments = with_resumed_run(arguments, checkpoint)
        plan = _agreed_plan(arguments, checkpoint, device, group)
        plan.model.run_config = plan.config
        if checkpoint and checkpoint.is_finished:
            _report_finished_run(arguments, checkpoint)
            vars(plan.model)[REPORTS] = read_metrics(checkpoint.folder)
        else:
            _run_plan(plan, arguments, checkpoint, device, group)
    return plan.model.eval()


def _claim_folder(output: OutputArguments, group: ProcessGroup, stack: ExitStack) -> Checkpoint | None:
    """Lock the run folder until `stack` closes, and give every process the checkpoint to resume from, if any."""
    checkpoint = None
    if output.folder and group.is_main:  # the others may be on machines that do not see it
        stack.enter_context(claiming(output.folder, overwrite=output.overwrite, resume=output.resume))
        if output.resume:
            checkpoint = _latest_checkpoint(output.folder)
    return group.gather(checkpoint)[0]


def _latest_checkpoint(out: Path) -> Checkpoint | None:
    """Return the state of the training that was begun last in this folder."""
    folder = out / REPLACEMENT if (out / REPLACEMENT / CONFIG).exists() else out
    if not (folder / CONFIG).exists():
        logger.info("%s holds no run to resume, so one is started", out)
        return None
    config = read_config(folder)
    try:
        return read_checkpoint(folder, config)
    except InputError as error:
        raise InputError(f"{error} --overwrite starts the run again.") from error


def _agreed_plan(
    arguments: TrainingArguments, checkpoint: Checkpoint | None, device: torch.device, group: ProcessGroup
) -> Plan:
    """Make the plan, and check it against those of the other processes and of the run that is resumed."""
    with seeded_torch(arguments.recipe.seed or 0, device):
        plan = make_plan(arguments, checkpoint, device, group.size)
    if len(set(group.gather(plan.config.data_checksum))) > 1:
        raise InputError(f"The processes see different images as {plan.config.dataset}. Give each machine the same.")
    if checkpoint:
        return resume_plan(plan, checkpoint, is_instance=isinstance(arguments.model.method, Method))
    return plan


def _report_finished_run(arguments: TrainingArguments, checkpoint: Checkpoint) -> None:
    logger.info("%s has finished already", arguments.output.folder)
    last_report = checkpoint.header.get("last_report")  # `save_run` may have had none
    if arguments.runtime.progress and last_report:
        report = Progress(**last_report)
        arguments.runtime.progress(replace(report, resumed_from=report.step))


def _run_plan(
    plan: Plan, arguments: TrainingArguments, checkpoint: Checkpoint | None, device: torch.device, group: ProcessGroup
) -> None:
    """Take all the steps that are left, and write the run."""
    model, config = plan.model, plan.config
    output, runtime = arguments.output, arguments.runtime
    group.broadcast_(model)
    first_weights = stored_weights(model)
    with ExitStack() as stack:
        with freezing(model, plan.recipe, group) as as_inputs:
            with seeded_torch(config.seed, device):
                inputs = as_inputs(plan.images)
                step = Step(model, inputs, plan.recipe, seed=config.seed, group=group, precision=config.precision)
                validation = _validation_sampler(plan, as_inputs, device)
                step.check_head()
            writer = None
            if output.folder and group.is_main:
                writer = RunWriter(output.folder, config, checkpoint, tensorboard=bool(output.tensorboard))
                stack.enter_context(closing(writer))
            loop = Loop(
                step=step,
                first_weights=first_weights,
                validation=validation,
                writer=writer,
                checkpoint_every=output.checkpoint_every,
                progress=runtime.progress,
                stop=runtime.stop,
            )
            plan.log(output.folder)
            if checkpoint and checkpoint.file:
                logger.info("Resuming from step %d", checkpoint.header["step"])
                loop.restore(checkpoint.tensors, checkpoint.header)
            last_report = loop.run(cuda_graph=runtime.cuda_graph and group.size == 1)

        group.broadcast_(model)  # for buffers of the user's own, which no step averages
        _check_last_step(plan, device)
        if writer:
            writer.finish(stored_weights(model), asdict(last_report))
        # The folder also has the reports from before a resumption.
        vars(model)[REPORTS] = read_metrics(writer.out) if writer else loop.reports
    model.zero_grad()
    if group.is_main:
        warn_if_below_untrained(last_report.val_accuracy, last_report.untrained_val_accuracy, plan.recipe.lr)


def _validation_sampler(
    plan: Plan, as_inputs: Callable[[ImageSet], ImageSet], device: torch.device
) -> EvaluationSampler | None:
    """Return a sampler of the validation classes, unless they are trained on or are too few for an episode."""
    data = plan.data
    if plan.recipe.train_on != "train" or not data.classes_in("val"):
        return None
    images = data.split("val")
    if sum(count > 1 for count in usable_counts(images, min(plan.recipe.shot, 1))) < 2:
        return None
    default_way = min(VALIDATION_WAY, plan.model.max_way or VALIDATION_WAY)
    return EvaluationSampler(as_inputs(images.to(device)), default_way=default_way)


def _check_last_step(plan: Plan, device: torch.device) -> None:
    """Embed a few images, which raises an error if the last update has made the model diverge."""
    with seeded_torch(plan.config.seed, device):
        embed_images(plan.model, next(iter(plan.images.images.split(16))), "query")

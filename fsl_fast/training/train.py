"""`train`: plans a training, and starts or resumes it."""

import inspect
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fsl_fast._utils.arguments import check_types
from fsl_fast._utils.devices import choose_device
from fsl_fast._utils.errors import InputError, check_count
from fsl_fast._utils.process_group import ProcessGroup
from fsl_fast._utils.randomness import seeded_torch
from fsl_fast.datasets.evaluation_sampler import EvaluationSampler
from fsl_fast.datasets.sources import DataSource
from fsl_fast.encoders.network import embed_images
from fsl_fast.io.load_options import KEYWORDS, LoadOptions
from fsl_fast.methods import MethodSource, merged_options, method_class, method_name, own_keywords, stored_method
from fsl_fast.methods.base import Method
from fsl_fast.methods.models import load_weights, stored_weights
from fsl_fast.methods.run_config import RunConfig
from fsl_fast.training.config_files import arguments_of_run, read_arguments
from fsl_fast.training.curves import check_tensorboard
from fsl_fast.training.freezing import freezing
from fsl_fast.training.loop import Loop, Progress
from fsl_fast.training.plan import log_plan, make_plan
from fsl_fast.training.recipes import Recipe
from fsl_fast.training.request import Request, check_same_training
from fsl_fast.training.run_writer import RunWriter, claiming
from fsl_fast.training.runs import CONFIG, REPLACEMENT, REPORTS, Checkpoint, read_checkpoint, read_config, read_metrics
from fsl_fast.training.step import Step
from fsl_kernels import dispatch

# `train`'s arguments: those of the request, those that replace the recipe's, and those on how it runs.
REQUESTED = ["data", "backbone", "pretrained", "init", "metadata", "image_size", "skip_broken", "recipe", "seed"]
SETTINGS = ["way", "shot", "query", "episodes", "train_on", "lr", "optimizer", "weight_decay", "augment", "rotations"]
SETTINGS += ["freeze"]
RUNNING = ["overwrite", "resume", "checkpoint_every", "tensorboard", "backend", "precision", "cuda_graph"]
RUNNING += ["distributed", "stop", "progress"]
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
    """Train a method and return it in evaluation mode; with `out`, also write a run folder.

    Settings left at None come from the `config` file, from the recipe, or from the run that is resumed. Further
    keywords, such as `metric`, are short forms of `method_options`.
    """
    given = _with_config({key: value for key, value in locals().items() if key != "options"}, options)
    method, folder = given["method"], None if given["out"] is None else Path(given["out"])
    device = choose_device(given["device"])
    dispatch.resolve(given["backend"], device)
    if folder is None and (given["resume"] or given["tensorboard"] or given["checkpoint_every"] is not None):
        raise InputError("--tensorboard, --resume and --checkpoint-every need the run's folder. Give it as --out.")
    if given["checkpoint_every"] is not None:
        check_count("checkpoint_every", given["checkpoint_every"])
    if given["tensorboard"]:
        check_tensorboard()
    tested = given["test_classes"]
    if not (tested is None or isinstance(tested, Iterable)):
        raise InputError(f"test_classes must be names, such as ['a', 'b'], not {tested!r}.")
    request = Request(
        method,
        given["method_options"],
        **{key: given[key] for key in REQUESTED},
        settings=given["settings"] | {key: given[key] for key in SETTINGS if given[key] is not None},
        reading=LoadOptions.of(*(given[key] for key in KEYWORDS)).as_json(),
        test_classes=None
        if tested is None
        else [str(x).strip() for x in (tested.split(",") if isinstance(tested, str) else tested)],
    )
    return _train(request, folder, device, **{key: given[key] for key in RUNNING})


def _with_config(given: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    """All of `train`'s arguments, and as `settings` those of a run that is repeated."""
    defaults = {key: x.default for key, x in inspect.signature(train).parameters.items() if key != "options"}
    options = options | own_keywords(given["method"], given, (*KEYWORDS, "config", "tensorboard", "test_classes"))
    check_types(train, given)
    typed = {
        key: x for key, x in given.items() if x is not defaults[key] and not (isinstance(x, str) and x == defaults[key])
    }
    stored: Any = read_arguments(Path(typed["config"]).expanduser(), defaults) if "config" in typed else {}
    settings = {}
    if isinstance(stored, dict) and stored.pop("seeds", None) is not None and "seed" not in typed:
        raise InputError(f"{typed['config']} has seeds, which is for the command. In Python, give each as seed=.")
    if isinstance(run := stored, RunConfig):
        is_same = "method" not in typed or method_name(typed["method"]) == run.method
        if "method" not in typed and run.method.startswith("custom:"):
            raise InputError(f"That run has a method of its own. Name it: train FILE.py:{run.method[7:]} --config …")
        typed["method"] = typed.get("method") or stored_method(run.method, None, typed["config"])
        stored, settings = arguments_of_run(run, typed) | ({} if is_same else {"method_options": {}}), run.settings
        if "data" in typed or "recipe" in typed:  # which these follow from
            settings = {} if "recipe" in typed else {key: x for key, x in settings.items() if key in SETTINGS}
    given = defaults | {key: x for key, x in stored.items() if key in defaults} | typed
    check_types(train, given)
    if given["method"] is None:
        raise InputError("Say which method to train, such as proto, or give a --config that does.")
    method_class(given["method"])
    in_file = merged_options({key: x for key, x in stored.items() if key not in defaults}, stored.get("method_options"))
    return given | {
        "method_options": in_file | merged_options(options, typed.get("method_options")),
        "settings": settings,
    }


def _train(
    request: Request,
    folder: Path | None,
    device: torch.device,
    *,
    overwrite: bool,
    resume: bool,
    checkpoint_every: int | None,
    tensorboard: bool | None,
    backend: str,
    precision: str,
    cuda_graph: bool,
    distributed: bool,
    stop: Callable[[], bool] | None,
    progress: Callable[[Progress], None] | None,
) -> Method:
    group = ProcessGroup.of(distributed)
    with ExitStack() as stack:
        checkpoint = None
        if folder and group.is_main:  # the others may be on machines that do not see it
            stack.enter_context(claiming(folder, overwrite=overwrite, resume=resume))
            checkpoint = _latest_checkpoint(folder) if resume else None
        if checkpoint := group.gather(checkpoint)[0]:
            request.inherit(checkpoint)
            precision = checkpoint.config.precision if precision == "auto" else precision
        seeded = partial(seeded_torch, request.seed or 0, device)
        with seeded():
            model, dataset, images, config = make_plan(request, device, backend, precision, group.size)
        chosen = Recipe(**config.settings)
        if len(set(group.gather(config.data_checksum))) > 1:
            raise InputError(f"The processes see different images as {config.dataset}. Give each machine the same.")
        if checkpoint:
            run = checkpoint.config
            if isinstance(request.method, Method):  # the first release did not record all of an instance's options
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
            with seeded():
                step = Step(model, as_inputs(images), chosen, seed=config.seed, group=group, precision=config.precision)
                validation = None
                if (
                    chosen.train_on == "train"
                    and sum(dataset.images.counts[x] > 1 for x in dataset.classes_in("val")) > 1
                ):
                    default_way = min(VALIDATION_WAY, model.max_way or VALIDATION_WAY)
                    validation = EvaluationSampler(as_inputs(dataset.split("val").to(device)), default_way=default_way)
                step.check_head()
            writer = None
            if folder and group.is_main:
                writer = stack.enter_context(
                    closing(RunWriter(folder, config, checkpoint, tensorboard=bool(tensorboard)))
                )
            loop = Loop(step, weights, validation, writer, checkpoint_every, progress, stop)
            log_plan(config, chosen, dataset, folder)
            if checkpoint and checkpoint.file:
                logger.info("Resuming from step %d", checkpoint.header["step"])
                loop.restore(checkpoint.tensors, checkpoint.header)
            report = loop.run(cuda_graph=cuda_graph and group.size == 1)
        group.broadcast_(model)  # for buffers of the user's own, which no step averages
        with seeded():
            embed_images(model, next(iter(images.images.split(16))), "query")  # raises if the last step diverged
        if writer:
            writer.finish(stored_weights(model), asdict(report))
        vars(model)[REPORTS] = read_metrics(folder) if folder and writer else loop.reports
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

"""`fslfast train`."""

import json
import shlex
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from fsl_cli import options, torchrun
from fsl_cli.console import notice, say
from fsl_cli.process import tune_process
from fsl_cli.progress import train_with_progress

BACKBONE_HELP = "conv4, conv4-maps, resnet9, resnet12, pixels, linear, torchvision:NAME, timm:NAME or hf:REPO."


def _setting(text: str) -> Any:
    return Option(help=text, show_default=False, rich_help_panel="Settings that replace the recipe's")


@dataclass
class Training(options.Group):
    data: Annotated[str | None, Option(help=options.DATA_HELP, show_default="omniglot; glyphs if it cannot be had")] = (
        None
    )
    backbone: Annotated[str | None, Option(help=BACKBONE_HELP, show_default="conv4")] = None
    pretrained: Annotated[
        bool | None, Option(help="Start a library's model from its published weights.", show_default="on")
    ] = None
    init: Annotated[Path | None, Option(metavar="RUN", help="Start from this run's encoder.")] = None
    metadata: Annotated[Path | None, Option(help="zeroshot: a vector for each class, as CSV or .mat.")] = None
    image_size: Annotated[int | None, Option(help="An image's side in pixels.", show_default="suits the data")] = None
    recipe: Annotated[str | None, Option(help=options.RECIPE_HELP, show_default="fast")] = None
    out: Annotated[Path | None, Option(help="The run folder.", show_default="a new runs/METHOD-N")] = None
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a run that --out already holds.")] = False
    resume: Annotated[bool, Option("--resume", help="Go on with the run in --out, with its settings.")] = False
    checkpoint_every: Annotated[
        int | None, Option(metavar="STEPS", help="Between checkpoints.", show_default="every few seconds")
    ] = None

    way: Annotated[int | None, _setting("Classes in a training episode.")] = None
    shot: Annotated[int | None, _setting("Support images a class.")] = None
    query: Annotated[int | None, _setting("Queries a class.")] = None
    episodes: Annotated[int | None, _setting("Optimiser steps; the schedule scales to them.")] = None
    train_on: Annotated[str | None, _setting("train, trainval or all. Only train leaves classes to validate.")] = None
    lr: Annotated[float | None, _setting("The peak learning rate.")] = None
    optimizer: Annotated[str | None, _setting("adamw, adam or sgd.")] = None
    weight_decay: Annotated[float | None, _setting("On weight matrices and filters.")] = None
    augment: Annotated[bool | None, _setting("Warp, or crop and flip, the images at random.")] = None
    rotations: Annotated[bool | None, _setting("Add quarter turns as further classes.")] = None
    freeze: Annotated[bool | None, _setting("Train the head alone.")] = None


def train(
    method: Annotated[
        str, Argument(metavar="METHOD", help="Such as proto, matching, nca or siamese. A wrong name lists them all.")
    ],
    training: Training,
    method_options: options.TrainedOptions,
    runtime: options.TrainingRuntime,
    as_json: options.Json = False,
) -> None:
    """Train a method, test it on classes that it has not seen, and keep it in a run folder."""
    import fsl_fast
    from fsl_fast._utils.errors import InputError
    from fsl_fast.methods import method_name
    from fsl_fast.runs.writing import new_run_folder

    tune_process()
    runtime.device, is_distributed = torchrun.own_device(runtime.device), torchrun.is_distributed()
    if training.resume and not training.out:
        raise InputError("--resume needs the run's folder. Give it as --out.")
    is_named = training.out or not torchrun.is_main()  # only the main process writes
    runs = Path("runs")
    with nullcontext(training.out or runs) if is_named else new_run_folder(runs, method_name(method)) as folder:
        settings = training.given() | method_options.given() | runtime.given() | {"out": folder}
        how_to_go_on = f"Go on with: fslfast train {method} --out {shlex.quote(str(folder))} --resume"
        model, last = train_with_progress(method, how_to_go_on=how_to_go_on, distributed=is_distributed, **settings)
    config, test = model.run_config, None
    assert config is not None
    try:
        if config.trained_on != "all":
            test = fsl_fast.evaluate(model, backend=runtime.backend.value, distributed=is_distributed)
    except InputError as error:  # the run is whole all the same
        notice(f"Warning: the run cannot be tested on its own data. {error}", "yellow")

    if as_json:
        result = {
            "run": str(folder),
            "method": config.method,
            "dataset": config.dataset,
            "fallback_reason": config.fallback_reason,
            "episodes": last.step,
            "images": last.images,
            "seconds": last.seconds,
            "resumed_from": last.resumed_from,
            "loss": last.loss,
            "val_accuracy": last.val_accuracy,
            "test": test and test.as_json(),
        }
        print(json.dumps(result))
        return
    say(f"Trained on {last.images:,} {config.dataset} images in {last.seconds:.0f} s, and saved to {folder}")
    if config.fallback_reason:
        print("Omniglot could not be had, so the generated glyphs stood in for it.")
    say(*str(test or "No class is left to test on.").splitlines())
    if test is None:
        flags = "--data OTHER_CLASSES --split all"
    else:
        way = min(20, model.max_way or 20) if test.rotations else test.way
        flags = f"--way {way}" + (" --shot 5" if test.shot and test.query >= 5 else " --episodes 10000")
    say(f"Next: fslfast eval {shlex.quote(str(folder))} {flags}")

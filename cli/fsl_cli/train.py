"""`fslfast train`."""

import json
import re
import shlex
import statistics
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from fsl_cli import options, torchrun
from fsl_cli.console import notice, say
from fsl_cli.process import tune_process
from fsl_cli.progress import train_with_progress

METHOD_HELP = "Such as proto, matching or nca; or your own, as FILE.py:Class. A wrong name lists them all."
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

    test_classes: Annotated[
        str | None, Option(metavar="A,B,C", help="The classes of your folder to keep for the test.")
    ] = None
    config: Annotated[
        Path | None, Option(metavar="FILE", help="Flags in TOML, YAML or JSON; or a run, to repeat it.")
    ] = None
    tensorboard: Annotated[bool | None, Option("--tensorboard", help="Write the curves for TensorBoard too.")] = None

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
    method: Annotated[str | None, Argument(metavar="METHOD", help=METHOD_HELP, show_default=False)] = None,
    *,
    training: Training,
    seeds: Annotated[str | None, Option(metavar="0,1,2", help="A run for each, and their mean and spread.")] = None,
    method_options: options.TrainedOptions,
    runtime: options.TrainingRuntime,
    as_json: options.Json = False,
) -> None:
    """Train a method, test it on classes that it has not seen, and keep it in a run folder."""
    tune_process()
    from fsl_fast._utils.errors import InputError
    from fsl_fast.methods import method_name
    from fsl_fast.methods.run_config import RunConfig
    from fsl_fast.training.config_files import read_arguments
    from fsl_fast.training.run_writer import new_run_folder
    from fsl_fast.training.runs import is_run

    runtime.device = torchrun.own_device(runtime.device)
    stored = read_arguments(training.config, ("method", "out", "seeds")) if training.config else {}
    stored = {"name": stored.method} if isinstance(stored, RunConfig) else stored
    training.out = training.out or (Path(str(stored["out"])) if stored.get("out") else None)
    if seeds is None and runtime.seed is None and stored.get("seeds") is not None:
        seeds = str(stored["seeds"]).strip("[]")
    if training.resume and not training.out:
        raise InputError("--resume needs the run's folder. Give it as --out.")
    named = method or stored.get("method")
    if not (name := method_name(named) if named else stored.get("name")):
        raise InputError("Say which method to train, such as: fslfast train proto")
    if seeds is not None and (runtime.seed is not None or not re.fullmatch(r" *-?\d+( *, *-?\d+)* *", seeds)):
        raise InputError("--seeds takes whole numbers, such as 0,1,2, in place of --seed.")
    if seeds and training.out and is_run(training.out):
        raise InputError(f"{training.out} holds a single run. Choose another --out for --seeds.")
    is_named, runs = training.out or not torchrun.is_main(), Path("runs")  # only the main process writes
    with (
        nullcontext(training.out or runs) if is_named else new_run_folder(runs, re.sub(r".*[:/\\]", "", name)) as folder
    ):
        settings, out = training.given() | method_options.given() | runtime.given(), shlex.quote(str(folder))
        naming = f" --method {shlex.quote(str(named))}" * name.startswith("custom:")
        if not seeds:
            how_to_go_on = f"Go on with: fslfast train {shlex.quote(named or name)} --out {out} --resume"
            result, flags = _train_one(method, settings | {"out": folder}, how_to_go_on, is_quiet=as_json)
            say(json.dumps(result) if as_json else f"Next: fslfast eval {out}{naming} {flags}")
            return
        # A seed that has not begun has no run from which to take the flags.
        how_to_go_on = f"Go on with the same command, and --out {out} --resume"
        each = [{"out": folder / f"seed-{x}", "seed": x} for x in dict.fromkeys(map(int, seeds.split(",")))]
        results = [_train_one(method, settings | own, how_to_go_on, is_quiet=as_json)[0] for own in each]
    accuracies = [result["test"]["accuracy"] for result in results if result["test"]]
    mean, spread = (
        statistics.mean(accuracies) if accuracies else None,
        statistics.stdev(accuracies) if len(accuracies) > 1 else None,
    )
    if as_json:
        print(json.dumps({"run": str(folder), "accuracy": mean, "seed_std": spread, "runs": results}))
    elif spread is not None:
        say("", f"Mean of {len(results)} seeds: {mean:.2%}, with a standard deviation of {spread:.2%}")
        say(f"Next: fslfast compare {out}{naming}")


def _train_one(
    method: str | None, settings: dict[str, Any], how_to_go_on: str, *, is_quiet: bool
) -> tuple[dict[str, Any], str]:
    """The result, and flags with which to test it further."""
    import fsl_fast
    from fsl_fast._utils.errors import InputError

    folder, is_distributed = settings["out"], torchrun.is_distributed()
    model, last = train_with_progress(method, how_to_go_on=how_to_go_on, distributed=is_distributed, **settings)
    config, test, flags = model.run_config, None, "--data OTHER_CLASSES"
    assert config is not None
    try:
        if config.trained_on != "all":
            test = fsl_fast.evaluate(model, backend=settings["backend"], distributed=is_distributed)
    except InputError as error:  # the run is whole all the same
        notice(f"Warning: the run cannot be tested on its own data. {error}", "yellow")
    if test is not None:
        way = min(20, model.max_way or 20) if test.rotations else test.way
        flags = f"--way {way}" + (" --shot 5" if test.shot and test.query >= 5 else " --episodes 10000")
    if not is_quiet:
        say(f"Trained on {last.images:,} {config.dataset} images in {last.seconds:.0f} s, and saved to {folder}")
        if config.fallback_reason:
            print("Omniglot could not be had, so the generated glyphs stood in for it.")
        say(*str(test or "No class is left to test on.").splitlines())
    result = {
        "run": str(folder),
        "method": config.method,
        "dataset": config.dataset,
        "fallback_reason": config.fallback_reason,
        "seed": config.seed,
        "episodes": last.step,
        "images": last.images,
        "seconds": last.seconds,
        "resumed_from": last.resumed_from,
        "loss": last.loss,
        "val_accuracy": last.val_accuracy,
        "test": test and test.as_json(),
    }
    return result, flags

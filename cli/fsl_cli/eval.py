"""`fslfast eval`: on random episodes, or with --test on the user's own classes."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

from fsl_cli import options, torchrun
from fsl_cli.classifiers import obtain_classifier
from fsl_cli.console import notice, print_table, say
from fsl_cli.process import tune_process
from fsl_cli.progress import work_display

MAX_MISTAKES = 10


def _episodes(*flags: str, text: str, default: str | bool = False, **more: Any) -> Any:
    return Option(*flags, help=text, show_default=default, rich_help_panel="On random episodes", **more)


@dataclass
class Episodes(options.Group):
    data: Annotated[str | None, _episodes(text=options.DATA_HELP, default="the run's")] = None
    split: Annotated[str | None, _episodes(text="test, val, train, trainval or all.", default="test")] = None
    way: Annotated[str | None, _episodes(text="Classes in an episode, or a range such as 5-20.", default="5")] = None
    shot: Annotated[str | None, _episodes(text="Support images a class, or a range such as 1-10.", default="1")] = None
    query: Annotated[int | None, _episodes(text="Queries a class.", default="15, or as many as there are")] = None
    imbalance: Annotated[
        float | None, _episodes(text="Draw the queries' class sizes from Dirichlet(A), such as 2.", metavar="A")
    ] = None
    episodes: Annotated[int | None, _episodes(text="How many to score.", default="1,000; fewer if slow")] = None
    rotations: Annotated[bool | None, _episodes(text="Add quarter turns as classes.", default="on for Omniglot")] = None
    fit_scale: Annotated[
        bool | None, _episodes(text="Fit the probabilities' scale as predict does.", default="on with no run")
    ] = None
    open_set: Annotated[
        bool | None, _episodes("--open-set", text="Measure the AUROC against as many unknown classes.")
    ] = None


def evaluate(
    run: Annotated[Path | None, Argument(metavar="[RUN]", help="A folder that 'fslfast train' wrote.")] = None,
    test: Annotated[
        list[Path] | None, Option(metavar="DIR", help="Labelled photos of your own classes, in place of episodes.")
    ] = None,
    *,
    support: options.Support = None,
    classes: options.Classes,
    report: options.Report = None,
    overwrite: options.Overwrite = False,
    protocol: Episodes,
    save_episodes: Annotated[
        Path | None, _episodes(text="Write each episode's accuracy, for paired comparisons.", metavar="FILE.csv")
    ] = None,
    model_options: options.TunedModelOptions,
    runtime: options.EncoderRuntime,
    as_json: options.Json = False,
) -> None:
    """Measure accuracy and calibration: on random episodes, or with --support and --test on your own classes."""
    of_episodes = protocol.given() | {"save_episodes": save_episodes}
    of_a_test = classes.given() | {"metadata": None, "support": support, "pad": model_options.pad}
    if stray := [name for name, value in (of_episodes if test else of_a_test).items() if value is not None]:
        cause = "is for random episodes, and not for --test." if test else "needs --test DIR."
        raise BadParameter(cause, param_hint=f"--{stray[0].replace('_', '-')}")
    if run and model_options.model:
        raise BadParameter("is another way to give RUN. Give one.", param_hint="--model")
    import fsl_fast
    from fsl_fast._utils.files import check_destination, write_atomically
    from fsl_fast.evaluation.report import page
    from fsl_fast.io.tables import table_bytes

    tune_process()
    check_destination(report, "--report", page.SUFFIXES, overwrite=overwrite)
    check_destination(save_episodes, "--save-episodes", overwrite=overwrite)
    model_options.model = run or model_options.model
    if test:
        torchrun.refuse_if_distributed("eval --test")
        with work_display() as display:
            classifier = obtain_classifier(support, classes, model_options, runtime, display)
            measured = classifier.evaluate(test, report=report)
        _print_test(measured, as_json)
    else:
        settings = model_options.given() | protocol.given() | classes.given()
        runtime.device, is_distributed = torchrun.own_device(runtime.device), torchrun.is_distributed()
        settings["model"] = model_options.model and fsl_fast.load_run(
            model_options.model, method=_own(model_options), device=runtime.device
        )
        result = fsl_fast.evaluate(**settings, **runtime.given(), report=report, distributed=is_distributed)
        say(*([json.dumps(result.as_json())] if as_json else str(result).splitlines()))
        if save_episodes and torchrun.is_main():
            write_atomically(save_episodes, table_bytes([("episode", "accuracy"), *enumerate(result.accuracies)]))
    if report:
        notice(f"Wrote {report}")


def _own(model_options: options.ModelOptions) -> str | None:
    """--method, if it names the run's own method and not another head."""
    from fsl_fast.methods import method_name
    from fsl_fast.training.runs import is_of_method

    run, method = model_options.model, model_options.method
    return method if run and method and is_of_method(run, method_name(method)) else None


def _print_test(result: dict[str, Any], as_json: bool) -> None:
    from fsl_fast.evaluation.report.text import describe_inspection, describe_test

    if as_json:
        print(json.dumps(result))
        return
    if "turned_away" in result:
        shares = {label: "no verdict, " if x is None else f"{x:.1%} " for label, x in result["turned_away"].items()}
        rows = [[label, f"{shares[label]}of {count:,}"] for label, count in result["counts"].items()]
        print_table(["class", "turned away"], rows, right=1)
        say("", *describe_inspection(result))
        return
    taken_for: dict[str, list[str]] = {label: [] for label in result["recall"]}
    for mistake in result["confusions"]:
        taken_for[mistake["label"]].append("{taken_for} ({count})".format(**mistake))
    rows = [
        [label, f"{recall:.1%} of {result['counts'][label]:,}", ", ".join(taken_for[label][:MAX_MISTAKES])]
        for label, recall in sorted(result["recall"].items(), key=lambda item: item[1])
    ]
    print_table(["class", "recall", "taken for"], rows, right=1)
    say("", *describe_test(result))

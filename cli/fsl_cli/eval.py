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
    test_masks: Annotated[
        list[Path] | None, Option(metavar="DIR|FILE", help="The marks of the test photos.", show_default="--masks")
    ] = None,
    good_class: Annotated[
        list[str] | None, Option(metavar="NAME", help="For an inspector, the test's class of good parts; repeatable.")
    ] = None,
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
    if test:
        _refuse(protocol.given() | {"save_episodes": save_episodes}, "is for random episodes, and not for --test.")
    else:
        of_a_test = classes.given() | {"metadata": None, "groups": None, "support": support, "test_masks": test_masks}
        of_a_test |= {"pad": model_options.pad, "crop": model_options.crop, "good_class": good_class}
        _refuse(of_a_test, "needs --test DIR.")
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
            classifier = obtain_classifier(support, classes, model_options, runtime, display, has_test=True)
            if test_masks:
                classifier.task_.check_use("test masks")
            elif "test masks" not in classifier.task_.refusals:
                test_masks = classes.masks
            measured = classifier.evaluate(
                test, test_masks or None, groups=classes.groups, report=report, good_class=good_class or ()
            )
        if as_json:
            print(json.dumps(measured))
        else:
            table = classifier.task_.test_table(measured)
            print_table(table.header, table.rows, right=table.number_column)
            say("", *classifier.task_.describe_test(measured))
    else:
        runtime.device = torchrun.own_device(runtime.device)
        settings = model_options.given() | protocol.given() | classes.given() | runtime.given()
        if model_options.model:
            own_method = _method_of_run(model_options.model, model_options.method)
            settings["model"] = fsl_fast.load_run(model_options.model, method=own_method, device=runtime.device)
        result = fsl_fast.evaluate(**settings, report=report, distributed=torchrun.is_distributed())
        say(*([json.dumps(result.as_json())] if as_json else str(result).splitlines()))
        if save_episodes and torchrun.is_main():
            write_atomically(save_episodes, table_bytes([("episode", "accuracy"), *enumerate(result.accuracies)]))
    if report:
        notice(f"Wrote {report}")


def _refuse(flags: dict[str, Any], cause: str) -> None:
    """Refuse the first of these flags that was given."""
    for name, value in flags.items():
        if value is not None:
            raise BadParameter(cause, param_hint=f"--{name.replace('_', '-')}")


def _method_of_run(run: Path, method: str | None) -> str | None:
    """Return --method if it names the method that trained the run, which may be needed to load it."""
    from fsl_fast.methods import method_name
    from fsl_fast.training.runs import is_of_method

    return method if method and is_of_method(run, method_name(method)) else None

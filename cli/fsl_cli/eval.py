"""`fslfast eval`: on random episodes, or with --test on the user's own classes."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, BadParameter, Option

from fsl_cli import options, torchrun
from fsl_cli.classifiers import obtain_classifier
from fsl_cli.console import notice, print_table, say
from fsl_cli.options import Backend, BackendName, Device, Json, Seed
from fsl_cli.process import tune_process
from fsl_cli.progress import work_display

if TYPE_CHECKING:
    from fsl_fast.evaluation.test_set import Assessment

MAX_MISTAKES = 10


def _episodes(*flags: str, text: str, default: str | bool = False, **more: Any) -> Any:
    return Option(*flags, help=text, show_default=default, rich_help_panel="On random episodes", **more)


def evaluate(
    run: Annotated[Path | None, Argument(metavar="[RUN]", help="A folder that 'fslfast train' wrote.")] = None,
    test: Annotated[
        list[Path] | None, Option(metavar="DIR", help="Labelled photos of your own classes, in place of episodes.")
    ] = None,
    support: options.Support = None,
    classifier: options.SavedClassifier = None,
    metadata: options.Metadata = None,
    unknown: options.Unknown = None,
    calibrate: options.Calibrate = None,
    report: options.Report = None,
    overwrite: options.Overwrite = False,
    data: Annotated[str | None, _episodes(text=options.DATA_HELP, default="the run's")] = None,
    split: Annotated[str | None, _episodes(text="test, val, train, trainval or all.", default="test")] = None,
    way: Annotated[int | None, _episodes(text="Classes in an episode.", default="5")] = None,
    shot: Annotated[int | None, _episodes(text="Support images a class.", default="1")] = None,
    query: Annotated[int | None, _episodes(text="Queries a class.", default="15, or as many as there are")] = None,
    episodes: Annotated[int | None, _episodes(text="How many to score.", default="1,000; 200 if fine-tuned")] = None,
    rotations: Annotated[
        bool | None, _episodes(text="Add quarter turns as classes.", default="on for Omniglot")
    ] = None,
    fit_scale: Annotated[
        bool | None, _episodes(text="Fit the probabilities' scale as predict does.", default="on with no run")
    ] = None,
    open_set: Annotated[
        bool | None, _episodes("--open-set", text="Measure the AUROC against as many unknown classes.")
    ] = None,
    save_episodes: Annotated[
        Path | None, _episodes(text="Write each episode's accuracy, for paired comparisons.", metavar="FILE.csv")
    ] = None,
    model: options.Model = None,
    backbone: options.Encoder = None,
    image_size: options.EncoderSize = None,
    pad: options.Pad = False,
    skip_broken: options.SkipBroken = False,
    method: options.HeadName = None,
    metric: options.Metric = None,
    prototypes: options.Prototypes = None,
    k: options.Neighbours = None,
    head: options.Head = None,
    finetune: options.Finetune = False,
    finetune_steps: options.FinetuneSteps = None,
    finetune_lr: options.FinetuneLr = None,
    seed: Seed = 0,
    device: Device = "auto",
    backend: Backend = BackendName.auto,
    as_json: Json = False,
) -> None:
    """Measure accuracy and calibration: on random episodes, or with --support and --test on your own classes."""
    shape = options.given(data=data, split=split, way=way, shot=shot, query=query, episodes=episodes)
    shape |= options.given(rotations=rotations, fit_scale=fit_scale, open_set=open_set)
    own = options.given(support=support, classifier=classifier, calibrate=calibrate, unknown=unknown, pad=pad or None)
    if stray := shape | options.given(save_episodes=save_episodes) if test else own:
        flag = f"--{next(iter(stray)).replace('_', '-')}"
        raise BadParameter(
            "is for random episodes, and not for --test." if test else "needs --test DIR.", param_hint=flag
        )
    if run and model:
        raise BadParameter("is another way to give RUN. Give one.", param_hint="--model")
    import fsl_fast
    from fsl_fast._utils.files import check_destination, write_atomically
    from fsl_fast.io.tables import table_bytes
    from fsl_fast.report import page

    tune_process()
    check_destination(report, "--report", page.SUFFIXES, overwrite=overwrite)
    check_destination(save_episodes, "--save-episodes", overwrite=overwrite)
    run, head_options = run or model, options.given(metric=metric, prototypes=prototypes, k=k, head=head)
    if test:
        from fsl_fast.classifier.examples import read_labelled
        from fsl_fast.classifier.pages import assessment_page
        from fsl_fast.classifier.tuning import Tuning
        from fsl_fast.encoders.encoder import Choices
        from fsl_fast.evaluation.test_set import assess

        torchrun.refuse_if_distributed("eval --test")
        tuning = Tuning.asked(finetune, finetune_steps, finetune_lr)
        with work_display() as display:
            choices = Choices(
                run, backbone, method, head_options, image_size, pad, skip_broken, seed, device, backend.value, display
            )
            fitted = obtain_classifier(
                choices,
                support=support,
                classifier=classifier,
                metadata=metadata,
                calibrate=calibrate,
                unknown=unknown,
                tuning=tuning,
            )
            assessment = assess(fitted, fitted.embed(read_labelled(test, fitted.support.classes)))
        _print_assessment(assessment, as_json)
        if report:
            assessment_page(fitted, assessment).write(report)
    else:
        device = torchrun.own_device(device)
        result = fsl_fast.evaluate(
            fsl_fast.load_run(run, device=device) if run else None,
            backbone=backbone,
            image_size=image_size,
            metadata=metadata,
            method=method,
            finetune=finetune,
            finetune_steps=finetune_steps,
            finetune_lr=finetune_lr,
            report=report,
            skip_broken=skip_broken,
            seed=seed,
            device=device,
            backend=backend.value,
            distributed=torchrun.is_distributed(),
            **shape,
            **head_options,
        )
        say(*([json.dumps(result.as_json())] if as_json else str(result).splitlines()))
        if save_episodes and torchrun.is_main():
            write_atomically(save_episodes, table_bytes([("episode", "accuracy"), *enumerate(result.accuracies)]))
    if report:
        notice(f"Wrote {report}")


def _print_assessment(assessment: "Assessment", as_json: bool) -> None:
    if as_json:
        print(json.dumps(assessment.result))
        return
    confusion = assessment.confusion
    totals, recalls = confusion.totals, sorted(confusion.recall.items(), key=lambda item: item[1])
    taken_for: dict[str, list[str]] = {label: [] for label in totals}
    for mistake in confusion.mistakes:
        taken_for[mistake["label"]].append("{taken_for} ({count})".format(**mistake))
    rows = [
        [label, f"{recall:.1%} of {totals[label]:,}", ", ".join(taken_for[label][:MAX_MISTAKES])]
        for label, recall in recalls
    ]
    print_table(["class", "recall", "taken for"], rows, right=1)
    say("", *assessment.sentences())

"""`fslfast fit`."""

import json
import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fsl_cli import options
from fsl_cli.classifiers import obtain_classifier
from fsl_cli.console import say
from fsl_cli.process import tune_process
from fsl_cli.progress import work_display


def fit(
    out: Annotated[Path, Option(metavar="FILE", help="The classifier's file.")],
    support: Annotated[list[Path] | None, Argument(metavar="DIR...", help=options.SUPPORT_HELP)] = None,
    *,
    classes: options.Classes,
    overwrite: options.Overwrite = False,
    model_options: options.TunedModelOptions,
    runtime: options.EncoderRuntime,
    as_json: options.Json = False,
) -> None:
    """Save a classifier in one file, for 'predict --classifier'."""
    tune_process()
    from fsl_fast._utils.files import check_destination
    from fsl_fast.classifier.advice import describe_advice

    check_destination(out, "--out", overwrite=overwrite)
    with work_display() as display:
        classifier = obtain_classifier(support, classes, model_options, runtime, display)
        classifier.save(out)
        advice = classifier.advice() if support or classes.classifier or classes.good else None
    summary = classifier.summary()
    if as_json:
        print(json.dumps({"classifier": str(out), **summary, "support": advice}))
        return
    if advice:
        say(*describe_advice(classifier.task_, advice))
    task = classifier.task_
    say(*task.describe(summary), f"Saved {task.describe_classifier(summary['classes'])} to {out}")
    say(f"Next: fslfast predict NEW_PHOTOS --classifier {shlex.quote(str(out))}")

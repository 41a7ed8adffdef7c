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
    runtime: options.Runtime,
    as_json: options.Json = False,
) -> None:
    """Save a classifier in one file, for 'predict --classifier'."""
    from fsl_fast._utils.files import check_destination
    from fsl_fast.report.text import describe_advice

    tune_process()
    check_destination(out, "--out", overwrite=overwrite)
    with work_display() as display:
        classifier = obtain_classifier(support, classes, model_options, runtime, display)
    classifier.save(out)
    advice = None if classes.metadata else classifier.advice()
    if as_json:
        print(json.dumps({"classifier": str(out), **classifier.summary(), "support": advice}))
        return
    say(*(describe_advice(advice) if advice else []))
    say(f"Saved {len(classifier.classes_):,} classes to {out}")
    say(f"Next: fslfast predict NEW_PHOTOS --classifier {shlex.quote(str(out))}")

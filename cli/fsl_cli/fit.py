"""`fslfast fit`."""

import json
import shlex
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fsl_cli import options
from fsl_cli.classifiers import obtain_classifier
from fsl_cli.console import say
from fsl_cli.options import Backend, BackendName, Device, Json, Seed
from fsl_cli.process import tune_process
from fsl_cli.progress import work_display


def fit(
    out: Annotated[Path, Option(metavar="FILE", help="The classifier's file.")],
    support: Annotated[list[Path] | None, Argument(metavar="DIR...", help=options.SUPPORT_HELP)] = None,
    classifier: Annotated[Path | None, Option(metavar="FILE", help="Add DIR to this saved classifier.")] = None,
    metadata: options.Metadata = None,
    unknown: options.Unknown = None,
    calibrate: options.Calibrate = None,
    overwrite: options.Overwrite = False,
    model: options.Model = None,
    backbone: options.Encoder = None,
    image_size: options.EncoderSize = None,
    pad: options.Pad = False,
    skip_broken: options.SkipBroken = False,
    method: options.HeadName = None,
    metric: options.Metric = None,
    prototypes: options.Prototypes = None,
    k: options.Neighbours = None,
    finetune: options.Finetune = False,
    finetune_steps: options.FinetuneSteps = None,
    finetune_lr: options.FinetuneLr = None,
    seed: Seed = 0,
    device: Device = "auto",
    backend: Backend = BackendName.auto,
    as_json: Json = False,
) -> None:
    """Save a classifier in one file, for 'predict --classifier'."""
    from fsl_fast._utils.files import check_destination
    from fsl_fast.classifier.advice import advise
    from fsl_fast.classifier.saving import save_classifier
    from fsl_fast.classifier.tuning import Tuning
    from fsl_fast.encoders.encoder import Choices

    tune_process()
    check_destination(out, "--out", overwrite=overwrite)
    head, tuning = (
        options.given(metric=metric, prototypes=prototypes, k=k),
        Tuning.asked(finetune, finetune_steps, finetune_lr),
    )
    with work_display() as display:
        choices = Choices(
            model, backbone, method, head, image_size, pad, skip_broken, seed, device, backend.value, display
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
    save_classifier(fitted, out)
    advice = None if metadata else advise(fitted)
    if as_json:
        print(json.dumps({"classifier": str(out), **fitted.summary(), "support": advice and asdict(advice)}))
        return
    say(*(advice.sentences() if advice else []))
    say(f"Saved {len(fitted.support.classes):,} classes to {out}")
    say(f"Next: fslfast predict NEW_PHOTOS --classifier {shlex.quote(str(out))}")

"""`fslfast predict`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from fsl_cli import options
from fsl_cli.classifiers import obtain_classifier
from fsl_cli.console import notice, print_table, say
from fsl_cli.options import Backend, BackendName, Device, Json, Seed
from fsl_cli.process import tune_process
from fsl_cli.progress import work_display

if TYPE_CHECKING:
    from fsl_fast.classifier.predictions import Predictions


def predict(
    images: Annotated[list[Path], Argument(help="Image files, folders, zips, CSV lists or stored embeddings.")],
    support: options.Support = None,
    classifier: options.SavedClassifier = None,
    metadata: options.Metadata = None,
    out: Annotated[Path | None, Option(metavar="FILE", help="Write the answers as .csv or .json.")] = None,
    top: Annotated[int, Option(min=1, help="How many classes to give for each image.")] = 3,
    min_confidence: Annotated[
        float | None, Option(min=0, max=1, metavar="P", help="Leave less sure photos for review.")
    ] = None,
    unknown: options.Unknown = None,
    calibrate: options.Calibrate = None,
    parent: Annotated[bool, Option("--parent", help="With nested class folders, answer with the parent.")] = False,
    sort_into: Annotated[
        Path | None, Option(metavar="DIR", help="Copy each photo into a folder for its label, or into _review.")
    ] = None,
    report: options.Report = None,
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
    seed: Seed = 0,
    device: Device = "auto",
    backend: Backend = BackendName.auto,
    as_json: Json = False,
) -> None:
    """Label new photos from a few examples of each class, with no training."""
    from fsl_fast._utils.files import check_destination, check_writable
    from fsl_fast.classifier import predictions
    from fsl_fast.classifier.advice import advise
    from fsl_fast.classifier.examples import read_unlabelled
    from fsl_fast.classifier.pages import prediction_page
    from fsl_fast.encoders.encoder import Choices
    from fsl_fast.report import page

    tune_process()
    check_destination(out, "--out", predictions.SUFFIXES, overwrite=overwrite)
    check_destination(report, "--report", page.SUFFIXES, overwrite=overwrite)
    if sort_into:
        check_writable(sort_into)
    queries, head = read_unlabelled(images), options.given(metric=metric, prototypes=prototypes, k=k)
    with work_display() as display:
        choices = Choices(
            model, backbone, method, head, image_size, pad, skip_broken, seed, device, backend.value, display
        )
        fitted = obtain_classifier(
            choices, support=support, classifier=classifier, metadata=metadata, calibrate=calibrate, unknown=unknown
        )
        advice = advise(fitted) if support else None
        for sentence in advice.sentences() if advice else []:
            notice(sentence)
        answers = predictions.predict(
            fitted, fitted.embed(queries), top=top, min_confidence=min_confidence, parent=parent
        )

    if out:
        answers.write(out)
    counts = answers.sort_into(sort_into) if sort_into else None
    if report:
        prediction_page(fitted, answers).write(report)
        notice(f"Wrote {report}")
    if counts:
        already = f" {counts['already']:,} were there already." if counts["already"] else ""
        notice(
            f"Copied into {sort_into}: {counts['sorted']:,} by label, and {counts['review']:,} into _review.{already}"
        )
    if as_json:
        result = {
            "predictions": list(answers),
            **fitted.summary(),
            "support": advice and asdict(advice),
            "copied": counts,
        }
        print(json.dumps(result))
    elif out:
        unknowns, unsure = int(answers.is_unknown.sum()), int((answers.is_unsure & ~answers.is_unknown).sum())
        say(f"Wrote {len(answers.queries):,} predictions to {out}: {unknowns:,} unknown, {unsure:,} for review")
    else:
        _print(answers)


def _print(answers: "Predictions") -> None:
    rows = []
    for answer in answers:
        is_unknown = answer["label"] is None
        label = "(unknown)" if is_unknown else answer["label"] + " (review)" * (answer["status"] == "review")
        others = ", ".join("{label} {probability:.1%}".format(**entry) for entry in answer["top"][not is_unknown :])
        rows.append([answer["path"], label, "" if is_unknown else f"{answer['probability']:.1%}", others])
    print_table(["path", "label", "probability", "runners-up"], rows, right=2)

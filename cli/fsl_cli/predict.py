"""`fslfast predict`."""

import json
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from fsl_cli import options
from fsl_cli.classifiers import obtain_classifier
from fsl_cli.console import notice, print_table, say
from fsl_cli.process import tune_process
from fsl_cli.progress import work_display

if TYPE_CHECKING:
    from fsl_fast.classifier.predictions import Predictions


def predict(
    images: Annotated[list[Path], Argument(help="Image files, folders, zips, CSV lists or stored embeddings.")],
    *,
    support: options.Support = None,
    classes: options.Classes,
    out: Annotated[Path | None, Option(metavar="FILE", help="Write the answers as .csv or .json.")] = None,
    top: Annotated[int, Option(min=1, help="How many classes to give for each image.")] = 3,
    min_confidence: Annotated[
        float | None, Option(min=0, max=1, metavar="P", help="Leave less sure photos for review.")
    ] = None,
    parent: Annotated[bool, Option("--parent", help="With nested class folders, answer with the parent.")] = False,
    sort_into: Annotated[
        Path | None, Option(metavar="DIR", help="Copy each photo into a folder for its label, or into _review.")
    ] = None,
    maps: Annotated[
        Path | None, Option(metavar="DIR", help="Write each photo with its heat map. The head is then patches.")
    ] = None,
    report: options.Report = None,
    overwrite: options.Overwrite = False,
    model_options: options.ModelOptions,
    runtime: options.EncoderRuntime,
    as_json: options.Json = False,
) -> None:
    """Label new photos from a few examples of each class, with no training."""
    tune_process()
    from fsl_fast._utils.errors import InputError
    from fsl_fast._utils.files import check_destination, check_writable
    from fsl_fast.classifier import predictions
    from fsl_fast.classifier.examples import read_examples
    from fsl_fast.evaluation.report import page
    from fsl_fast.evaluation.report.text import TRANSDUCTIVE, describe_advice, describe_threshold

    check_destination(out, "--out", predictions.SUFFIXES, overwrite=overwrite)
    check_destination(report, "--report", page.SUFFIXES, overwrite=overwrite)
    if sort_into:
        check_writable(sort_into)
    if maps:
        check_writable(maps)
        if inside := [
            path
            for path in (*images, *(support or ()), *(classes.good or ()))
            if maps.resolve().is_relative_to(path.resolve())
        ]:
            raise InputError(
                f"Heat maps in {inside[0]} would be taken for photos next time. Give --maps another folder."
            )
        if not overwrite and any(maps.rglob("*_map.png")):
            raise InputError(f"{maps} holds heat maps. Give --maps another name, or pass --overwrite.")
        model_options.method = model_options.method or (None if classes.classifier else "patches")
        if not classes.classifier and model_options.method != "patches":
            raise InputError(predictions.NO_MAPS)
    queries = read_examples(images, labelled=False, load_options=runtime.load_options())
    with work_display() as display:
        classifier = obtain_classifier(support, classes, model_options, runtime, display)
        advice, summary = classifier.advice() if support or classes.good else None, classifier.summary()
        if maps and summary["method"] != "patches":
            raise InputError(predictions.NO_MAPS)
        for sentence in (describe_advice(advice) if advice else []) + describe_threshold(summary):
            notice(sentence)
        answers = classifier.classify(queries, top=top, min_confidence=min_confidence, parent=parent)
        if out:
            answers.save(out)
        if maps:
            answers.save_maps(maps)
            notice(f"Wrote {len(answers):,} heat maps to {maps}")
        counts = answers.sort_into(sort_into) if sort_into else None
    if summary["transductive"]:
        notice(TRANSDUCTIVE)
    if report:
        answers.report(report)
        notice(f"Wrote {report}")
    if counts:
        already = f" {counts['already']:,} were there already." if counts["already"] else ""
        notice(
            f"Copied into {sort_into}: {counts['sorted']:,} by label, and {counts['review']:,} into _review.{already}"
        )
    if as_json:
        print(json.dumps({"predictions": list(answers), **summary, "support": advice, "copied": counts}))
    elif out:
        status = Counter(answer["status"] for answer in answers)
        kind = "anomalous" if "anomaly_threshold" in summary else "unknown"
        unsure = f"{status[kind]:,} {kind}, {status['review']:,} for review"
        say(f"Wrote {len(answers):,} predictions to {out}: {unsure}")
    elif len(summary["classes"]) == 1:
        _print_scores(answers, "anomaly_score" if "anomaly_threshold" in summary else "score")
    else:
        _print(answers)


def _print_scores(answers: "Predictions", key: str) -> None:
    """The only class has a probability of 1, whatever the photo."""
    missing = "(unknown)" if key == "score" else "(no verdict)"
    print_table(["path", "label", key], [[x["path"], x["label"] or missing, f"{x[key]:.3f}"] for x in answers], right=2)


def _print(answers: "Predictions") -> None:
    rows = []
    for answer in answers:
        is_unknown = answer["label"] is None
        label = "(unknown)" if is_unknown else answer["label"] + " (review)" * (answer["status"] == "review")
        others = ", ".join("{label} {probability:.1%}".format(**entry) for entry in answer["top"][not is_unknown :])
        rows.append([answer["path"], label, "" if is_unknown else f"{answer['probability']:.1%}", others])
    print_table(["path", "label", "probability", "runners-up"], rows, right=2)

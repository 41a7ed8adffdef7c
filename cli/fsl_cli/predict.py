"""`fslfast predict`."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fsl_cli import options
from fsl_cli.classifiers import obtain_classifier
from fsl_cli.console import notice, print_table, say
from fsl_cli.process import tune_process
from fsl_cli.progress import work_display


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
        Path | None,
        Option(metavar="DIR", help="Write each photo with its heat map, or its mask and outlines, and a COCO file."),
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
    from fsl_fast.classifier.advice import describe_advice
    from fsl_fast.classifier.examples import read_unlabelled
    from fsl_fast.classifier.tasks.base import TRANSDUCTIVE
    from fsl_fast.evaluation.report import page

    # All that can be refused is checked before the long work.
    check_destination(out, "--out", predictions.SUFFIXES, overwrite=overwrite)
    check_destination(report, "--report", page.SUFFIXES, overwrite=overwrite)
    if sort_into:
        check_writable(sort_into)
    if maps:
        _check_maps_folder(maps, [*images, *(support or ()), *(classes.good or ()), *(classes.masks or ())], overwrite)
        if not (classes.classifier or classes.masks):
            model_options.method = _method_with_maps(model_options.method)
    queries = read_unlabelled(images, runtime.load_options())

    with work_display() as display:
        classifier = obtain_classifier(support, classes, model_options, runtime, display)
        task = classifier.task_
        if maps and not classifier.has_heat_maps_:
            raise InputError(predictions.NO_MAPS)
        tables = list(task.table_paths(out).values()) if out else []
        for path in tables:  # only the task knows whether there is a second
            check_destination(path, "--out", overwrite=overwrite)
        advice = classifier.advice() if support or classes.good else None
        summary = classifier.summary()
        for sentence in (describe_advice(task, advice) if advice else []) + task.describe(summary):
            notice(sentence)
        answers = classifier.classify(queries, top=top, min_confidence=min_confidence, parent=parent)
        if out:
            answers.save(out)
        if maps:
            answers.save_maps(maps)
            notice(f"Wrote {len(answers):,} {task.pictures} to {maps}")
        copied = answers.sort_into(sort_into) if sort_into else None

    if summary["transductive"]:
        notice(TRANSDUCTIVE)
    if report:
        answers.report(report)
        notice(f"Wrote {report}")
    if copied:
        already = f" {copied['already']:,} were there already." if copied["already"] else ""
        notice(
            f"Copied into {sort_into}: {copied['sorted']:,} by label, and {copied['review']:,} into _review.{already}"
        )
    if as_json:
        print(json.dumps({"predictions": answers.as_json(), **summary, "support": advice, "copied": copied}))
    elif out:
        say(f"Wrote {len(answers):,} predictions to {' and '.join(map(str, tables))}: {answers.describe()}")
    else:
        table = answers.table()
        print_table(table.header, table.rows, right=table.number_column)


def _check_maps_folder(folder: Path, inputs: list[Path], overwrite: bool) -> None:
    from fsl_fast._utils.errors import InputError
    from fsl_fast._utils.files import check_writable
    from fsl_fast.classifier.region_files import COCO, MASKS

    check_writable(folder)
    for path in inputs:
        if folder.resolve().is_relative_to(path.resolve()):
            raise InputError(f"Heat maps in {path} would be taken for photos next time. Give --maps another folder.")
    if not overwrite and (any(folder.rglob("*_map.png")) or (folder / MASKS).exists() or (folder / COCO).exists()):
        raise InputError(f"{folder} holds heat maps or masks. Give --maps another name, or pass --overwrite.")


def _method_with_maps(asked: str | None) -> str:
    """Return the method that was asked for, or else the default among those that give heat maps."""
    from fsl_fast._utils.errors import InputError
    from fsl_fast.classifier.predictions import NO_MAPS
    from fsl_fast.methods import method_class

    if asked is None:
        return "patches"
    if not method_class(asked).takes_patches:
        raise InputError(NO_MAPS)
    return asked

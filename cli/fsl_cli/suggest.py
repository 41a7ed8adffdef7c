"""`fslfast suggest`."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fsl_cli import options
from fsl_cli.classifiers import obtain_classifier
from fsl_cli.console import notice, print_table, say
from fsl_cli.process import tune_process
from fsl_cli.progress import work_display


def suggest(
    photos: Annotated[list[Path], Argument(help="Folders, zips, CSV lists or stored embeddings.")],
    count: Annotated[int, Option("--count", "-n", min=1, max=1000, help="How many to pick.")] = 20,
    *,
    support: options.Support = None,
    multi_label: options.MultiLabel = None,
    classifier_file: Annotated[
        Path | None, Option("--classifier", metavar="FILE", help="What 'fslfast fit' saved, in place of --support.")
    ] = None,
    out: Annotated[Path | None, Option(metavar="FILE.csv", help="Write them with an empty label to fill in.")] = None,
    overwrite: options.Overwrite = False,
    model_options: options.ModelOptions,
    runtime: options.EncoderRuntime,
    as_json: options.Json = False,
) -> None:
    """Pick the photos that are most worth labelling next."""
    tune_process()
    from fsl_fast._utils.files import check_destination, write_atomically
    from fsl_fast.classifier.base import BaseFewShotClassifier
    from fsl_fast.classifier.examples import read_unlabelled
    from fsl_fast.io.listings import path_from
    from fsl_fast.io.tables import table_bytes

    check_destination(out, "--out", (".csv",), overwrite=overwrite)
    collection = read_unlabelled(photos, runtime.load_options())
    with work_display() as display:
        if classifier_file:
            classes = options.Classes(classifier=classifier_file, multi_label=multi_label)
            picks = obtain_classifier(support, classes, model_options, runtime, display).suggest(collection, count)
        else:
            classifier = BaseFewShotClassifier(**model_options.given(), **runtime.given(), progress=display)
            classifier.multi_label = multi_label
            picks = classifier.suggest(collection, count, support=support or None)
    if len(picks) < count:
        notice(f"Only {len(picks):,} photos can be read and have no label yet.")
    if out:
        rows = [[path_from(out.parent, pick["path"]), "", pick["label"], pick["reason"]] for pick in picks]
        write_atomically(out, table_bytes([["path", "label", "guess", "reason"], *rows]))
    if as_json:
        print(json.dumps({"suggestions": picks}))
    elif out:
        say(f"Wrote {len(picks):,} photos to {out}. Fill in its labels, and give it as --support.")
    elif not any(pick["label"] for pick in picks):
        say(*(pick["path"] for pick in picks))
    else:
        rows = [[pick["path"], pick["label"], f"{pick['probability']:.1%}", pick["reason"]] for pick in picks]
        print_table(["path", "guess", "probability", "reason"], rows, right=2)

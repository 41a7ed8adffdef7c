"""`fslfast reproduce`."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from fsl_cli import options
from fsl_cli.console import notice, say
from fsl_cli.process import tune_process
from fsl_cli.progress import training_display
from fsl_cli.signals import stopping_gently


def reproduce(
    table: Annotated[
        str, Argument(metavar="TABLE", help="matching, proto, ablations (or distance, way, shot), or all.")
    ] = "proto",
    data: Annotated[str, Option(help=options.DATA_HELP)] = "omniglot",
    quick: Annotated[bool, Option("--quick", help="Short trainings and fewer test episodes: minutes a table.")] = False,
    recipe: Annotated[str, Option(help="fast, or paper for the ProtoNet paper's settings.")] = "fast",
    finetune_episodes: Annotated[
        int | None, Option(min=1, help="Test episodes of a fine-tuned row.", show_default="200; 10 if quick")
    ] = None,
    out: Annotated[Path, Option(help="For the runs, tables and plots. Rows found there are not redone.")] = Path(
        "runs/reproduce"
    ),
    skip_broken: options.SkipBroken = False,
    *,
    computing: options.Computing,
    as_json: options.Json = False,
) -> None:
    """Train and test a published table, and print the results beside the paper's."""
    from fsl_fast.reproduction.runner import Runner, table_names

    tune_process()
    names = table_names(table)
    runner = Runner(
        data, out, recipe, quick, finetune_episodes, watching=_watching, skip_broken=skip_broken, **computing.given()
    )
    results = {}
    for name in names:
        results[name], text, stem = runner.table(name)
        if not as_json:
            say(*text.split("\n"))
        notice(f"Wrote {stem}.md, .json and .png")
    if as_json:
        print(json.dumps({"tables": results}))


@contextmanager
def _watching() -> Iterator[dict[str, Any]]:
    with stopping_gently("The same command goes on from it.") as stop, training_display() as display:
        yield {"progress": display, "stop": stop}

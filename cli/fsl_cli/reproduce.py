"""`fslfast reproduce`."""

import json
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fsl_cli import options
from fsl_cli.console import notice, say
from fsl_cli.process import tune_process
from fsl_cli.progress import train_with_progress


def reproduce(
    table: Annotated[
        str,
        Argument(metavar="TABLE", help="matching, proto, methods, best, ablations (or distance, way, shot), or all."),
    ] = "proto",
    data: Annotated[str, Option(help=options.DATA_HELP)] = "omniglot",
    quick: Annotated[bool, Option("--quick", help="Short trainings and fewer test episodes: minutes a table.")] = False,
    recipe: Annotated[str, Option(help=options.RECIPE_HELP)] = "fast",
    finetune_episodes: Annotated[
        int | None, Option(min=1, help="Test episodes of a fine-tuned row.", show_default="200; 10 if quick")
    ] = None,
    out: Annotated[Path, Option(help="For the runs, tables and plots. Rows found there are not redone.")] = Path(
        "runs/reproduce"
    ),
    *,
    runtime: options.Runtime,
    as_json: options.Json = False,
) -> None:
    """Train and test a published table, and print the results beside the paper's."""
    from fsl_fast.bench.reproduction.runner import Runner, table_names

    tune_process()
    names = table_names(table)
    trainer = partial(train_with_progress, how_to_go_on="The same command goes on from it.")
    runner = Runner(data, out, recipe, quick, finetune_episodes, trainer=trainer, **runtime.given())
    results = {}
    for name in names:
        result, text, stem = runner.table(name)
        results[name] = result
        if not as_json:
            say(*text.split("\n"))
        notice(f"Wrote {stem}.md, .json and .png")
    if as_json:
        print(json.dumps({"tables": results}))

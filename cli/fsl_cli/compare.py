"""`fslfast compare`."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from fsl_cli import options
from fsl_cli.console import notice, say
from fsl_cli.process import tune_process
from fsl_cli.progress import work_display


def _repeated(text: str, default: str | bool = False, **settings: Any) -> Any:
    return Option(help=text, show_default=default, rich_help_panel="What to compare; each may be repeated", **settings)


def compare(
    runs: Annotated[list[Path] | None, Argument(metavar="[RUN]...", help="Folders that 'fslfast train' wrote.")] = None,
    data: Annotated[list[str] | None, _repeated(options.DATA_HELP, "the runs'")] = None,
    backbone: Annotated[list[str] | None, _repeated("An encoder with no run.", "with no run, the default one")] = None,
    method: Annotated[
        list[str] | None,
        _repeated("Methods, such as proto,tim; one with options, such as 'knn k=5'; or all.", "a run's own; all"),
    ] = None,
    way: Annotated[list[str] | None, _repeated("Such as 5,20, or a range such as 5-20.", "5")] = None,
    shot: Annotated[list[str] | None, _repeated("Such as 1,5, or a range such as 1-10.", "1,5")] = None,
    imbalance: Annotated[list[float] | None, _repeated("Also test with Dirichlet(A) class sizes.", metavar="A")] = None,
    query: Annotated[int | None, Option(help="Queries a class.", show_default="15, or as many as there are")] = None,
    episodes: Annotated[
        int | None, Option(help="Episodes in each setting.", show_default="1,000; 100 with patches")
    ] = None,
    split: Annotated[str | None, Option(help="test, val, train, trainval or all.", show_default="test")] = None,
    image_size: Annotated[
        int | None, Option(help="An image's side in pixels, for each --backbone.", show_default="the encoder's")
    ] = None,
    out: Annotated[
        list[Path] | None,
        Option(metavar="FILE", help="Write the table (.md, .tex, .csv) or a plot (.png, .pdf, .svg)."),
    ] = None,
    overwrite: options.Overwrite = False,
    *,
    runtime: options.EncoderRuntime,
    as_json: options.Json = False,
) -> None:
    """Test runs, encoders and methods on the same episodes, and print one table."""
    import fsl_fast
    from fsl_fast._utils.files import check_destination
    from fsl_fast.evaluation.report.comparison import SUFFIXES

    tune_process()
    for path in out or []:
        check_destination(path, "--out", SUFFIXES, overwrite=overwrite)
    methods = [_parse_method(text) for text in _split(method)]
    with work_display() as display:
        result = fsl_fast.compare(
            runs,
            data,
            backbone=backbone,
            method=methods,
            way=_split(way),
            shot=_split(shot) or None,
            imbalance=imbalance,
            query=query,
            episodes=episodes,
            split=split,
            image_size=image_size,
            progress=display,
            **runtime.given(),
        )
    if as_json:
        say(json.dumps({"rows": result.rows}))
    else:
        say(*str(result).splitlines())
    for path in out or []:
        result.save(path)
        notice(f"Wrote {path}")


def _split(texts: list[str] | None) -> list[str]:
    """Return the values of a flag that may be repeated, and may list several with commas."""
    return [part.strip() for text in texts or [] for part in text.split(",")]


def _parse_method(text: str) -> tuple[str, dict[str, Any]]:
    """Return the name and the options of a method that is written as in "knn k=5"."""
    name, *pairs = text.split() or [""]
    return name, dict(map(options.key_and_value, pairs))

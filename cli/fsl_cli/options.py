"""The flags that every computing command takes."""

from enum import StrEnum
from typing import Annotated

import typer


class BackendName(StrEnum):
    auto = "auto"
    triton = "triton"
    blocked = "blocked"
    reference = "reference"


PANEL = "Computing and output"

Seed = Annotated[int, typer.Option(help="Decides every random choice.", rich_help_panel=PANEL)]
Device = Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.", rich_help_panel=PANEL)]
Backend = Annotated[
    BackendName, typer.Option(help="auto is triton on a GPU and blocked elsewhere.", rich_help_panel=PANEL)
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.", rich_help_panel=PANEL)]

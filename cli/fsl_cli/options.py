"""The flags that every computing command takes."""

from enum import StrEnum
from typing import Annotated, Any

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

DATA_HELP = "omniglot, glyphs, mini-imagenet, cifar-fs or cub; or a folder, a zip or a file of embeddings."
BACKBONE_HELP = "conv4, resnet12, pixels, linear, torchvision:NAME, timm:NAME or hf:REPO."


def _method_option(*flags: str, text: str) -> Any:
    return typer.Option(*flags, help=text, show_default=False, rich_help_panel="Options of a method")


Metric = Annotated[str | None, _method_option(text="sqeuclidean, cosine or dot; for proto, also mahalanobis.")]
Neighbours = Annotated[int | None, _method_option("--k", text="knn: how many rows vote. The default is 3.")]
Prototypes = Annotated[int | None, _method_option(text="proto: prototypes a class at test time, by k-means.")]
Head = Annotated[str | None, _method_option(text="baseline: cosine or softmax.")]
Fce = Annotated[bool | None, _method_option("--fce", text="proto, matching: Full Context Embeddings.")]
FceJoint = Annotated[bool | None, _method_option("--fce-joint", text="Their simpler form, with one BiLSTM.")]
FceSteps = Annotated[int | None, _method_option(text="The attention LSTM's steps, K. The default is 3.")]
SeparateEncoders = Annotated[
    bool | None, _method_option("--separate-encoders", text="proto, matching: one for support, one for queries.")
]


def given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}

"""The flags that every computing command takes."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer


class BackendName(StrEnum):
    auto = "auto"
    triton = "triton"
    native = "native"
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
Finetune = Annotated[bool, _method_option("--finetune", text="Adapt a copy of the encoder to the support set.")]
FinetuneSteps = Annotated[int | None, _method_option(text="Its steps: 40, or 10 for each random episode.")]
FinetuneLr = Annotated[float | None, _method_option(text="Its learning rate. The default suits the encoder.")]
HeadName = Annotated[
    str | None,
    _method_option("--method", text="The head: whitened, proto, matching, knn or baseline. A run has its own."),
]


def _encoder_option(*flags: str, text: str, **more: Any) -> Any:
    return typer.Option(*flags, help=text, rich_help_panel="The encoder, and how it reads images", **more)


Model = Annotated[Path | None, _encoder_option(text="A folder that 'fslfast train' wrote.", metavar="RUN")]
Encoder = Annotated[
    str | None,
    _encoder_option(text="pixels, torchvision:NAME, timm:NAME or hf:REPO.", show_default="hf:facebook/dinov2-small"),
]
EncoderSize = Annotated[int | None, _encoder_option(text="An image's side in pixels.", show_default="the encoder's")]
Pad = Annotated[bool, _encoder_option("--pad", text="Pad long images to a square, and do not crop them.")]
SkipBroken = Annotated[bool, typer.Option("--skip-broken", help="Go on without images that cannot be read.")]

SUPPORT_HELP = "A folder or a zip of class folders, a CSV of paths and labels, or stored embeddings. Several add up."
Support = Annotated[list[Path] | None, typer.Option(metavar="DIR", help=SUPPORT_HELP)]
SavedClassifier = Annotated[Path | None, typer.Option(metavar="FILE", help="What 'fslfast fit' saved.")]
Metadata = Annotated[Path | None, typer.Option(metavar="FILE", help="For a zeroshot run: a vector for each class.")]
Unknown = Annotated[
    float | None,
    typer.Option(
        metavar="SHARE",
        help="Answer 'unknown' far from every class, turning away at most this share of known photos, such as 0.05.",
    ),
]
Calibrate = Annotated[
    list[Path] | None,
    typer.Option(metavar="DIR", help="Fit scale and threshold on these labelled photos from real use."),
]
Report = Annotated[Path | None, typer.Option(metavar="FILE.html", help="Write a page to look at the result.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace output files that exist.")]


def given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}

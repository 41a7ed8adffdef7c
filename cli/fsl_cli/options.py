"""The flags that commands share, in groups."""

import ast
import inspect
import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, is_dataclass
from enum import StrEnum
from functools import partial, wraps
from pathlib import Path
from typing import Annotated, Any

from typer import BadParameter, Option

RECIPE_HELP = "fast; best, with a deeper network and larger images; or paper, the ProtoNet paper's settings."
DATA_HELP = "omniglot, glyphs, mini-imagenet, cifar-fs or cub; or a folder, a zip or a file of embeddings."
SUPPORT_HELP = "A folder or a zip of class folders, a CSV of paths and labels, or stored embeddings. Several add up."
NAMES_HELP = 'Such as "glass, metal", or a file of names. They need no examples, and add to any that there are.'
MASKS_HELP = (
    "What is marked in the support photos: a folder of mask images, or of YOLO or LabelMe files, or a COCO file. "
    "The answers are then regions."
)
GROUPS_HELP = (
    "Keep the photos of one part or patient together in every figure: a table's column, or a pattern of the file "
    "names with the group in brackets, such as '(.+)_'."
)
MULTI_LABEL_HELP = "Whether a photo may have several labels, or none: 'rust, miner' in a cell, or two rows."
PRECISION_HELP = "The encoder's: float32, bfloat16 or int8; auto is the fastest that keeps its accuracy."

_computing = partial(Option, rich_help_panel="Computing and output")
_method = partial(Option, show_default=False, rich_help_panel="The method and its options")
_files = partial(Option, show_default=False, rich_help_panel="Reading files; each is found if it is left out")
_encoder = partial(Option, rich_help_panel="The encoder, and how it reads images")


class BackendName(StrEnum):
    auto = "auto"
    triton = "triton"
    native = "native"
    blocked = "blocked"
    reference = "reference"


Json = Annotated[bool, _computing("--json", help="Print the result as one JSON object.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace output files that exist.")]
Report = Annotated[Path | None, Option(metavar="FILE.html", help="Write a page to look at the result.")]
Precision = Annotated[str | None, _computing(help=PRECISION_HELP, show_default="auto; float32 on random episodes")]
OwnMethod = Annotated[
    str | None, Option("--method", metavar="FILE.py:Class", help="Your own method, if the file was made with one.")
]
Groups = Annotated[str | None, Option(metavar="COLUMN|PATTERN", help=GROUPS_HELP)]
MultiLabel = Annotated[bool | None, Option(help=MULTI_LABEL_HELP, show_default="as the labels show")]
Support = Annotated[list[Path] | None, Option(metavar="DIR", help=SUPPORT_HELP)]


class Group:
    """A dataclass of flags, which a command takes as one parameter."""

    def given(self) -> dict[str, Any]:
        """Return the flags as keywords of the Python interface, without those that were left out."""
        keywords = {}
        for name, value in vars(self).items():
            if value is not None:
                keywords[name] = value.value if isinstance(value, StrEnum) else value
        return keywords


@dataclass
class Hardware(Group):
    device: Annotated[str, _computing(help="auto, cpu, cuda or cuda:N.")] = "auto"
    backend: Annotated[BackendName, _computing(help="auto is triton on a GPU and native on a CPU.")] = BackendName.auto


@dataclass
class Computing(Hardware):
    seed: Annotated[int | None, _computing(help="Decides every random choice.", show_default="0")] = None


@dataclass
class ImageValues(Group):
    value_range: Annotated[
        str | None, _files(metavar="LOW,HIGH", help="Black and white, in images of over 8 bits.")
    ] = None
    bands: Annotated[str | None, _files(metavar="R,G,B", help="Up to three of an image's bands or pages, from 1.")] = (
        None
    )


@dataclass
class Files(ImageValues):
    path_column: Annotated[str | None, _files(help="A table's column of paths, by heading or number.")] = None
    label_column: Annotated[str | None, _files(help="A table's column of labels, by heading or number.")] = None
    encoding: Annotated[str | None, _files(help="A table's text encoding, such as gbk.")] = None

    def load_options(self) -> Any:
        """Return the flags as `LoadOptions`, which is imported late so that --help does not wait for the library."""
        from fsl_fast.io.load_options import LoadOptions

        return LoadOptions.of(self.value_range, self.bands, self.path_column, self.label_column, self.encoding)


@dataclass
class Runtime(Computing, Files):
    skip_broken: Annotated[bool, Option("--skip-broken", help="Go on without images that cannot be read.")] = False


@dataclass
class EncoderRuntime(Runtime):
    precision: Precision = None


@dataclass
class TrainingRuntime(Runtime):
    precision: Annotated[str, _computing(help="float32 or bfloat16; auto is bfloat16 where the hardware has it.")] = (
        "auto"
    )
    cuda_graph: Annotated[bool, _computing(help="On a GPU, replay the step as one graph.")] = True


@dataclass
class Encoder(Group):
    model: Annotated[Path | None, _encoder(help="A folder that 'fslfast train' wrote.", metavar="RUN")] = None
    backbone: Annotated[
        str | None,
        _encoder(help="pixels, torchvision:NAME, timm:NAME or hf:REPO.", show_default="hf:facebook/dinov2-small"),
    ] = None
    image_size: Annotated[int | None, _encoder(help="An image's side in pixels.", show_default="the encoder's")] = None
    pad: Annotated[bool | None, _encoder("--pad", help="Pad long images to a square, and do not stretch them.")] = None
    crop: Annotated[
        bool | None, _encoder("--crop", help="Take only each image's middle, by the encoder's own crop.")
    ] = None


@dataclass
class MethodOptions(Group):
    option: Annotated[
        list[str] | None, _method(metavar="KEY=VALUE", help="Any option of the method. Those below are short forms.")
    ] = None
    metric: Annotated[str | None, _method(help="sqeuclidean, cosine or dot; proto and nca also take mahalanobis.")] = (
        None
    )
    prototypes: Annotated[int | None, _method(help="Several prototypes a class at test time, by k-means.")] = None
    k: Annotated[int | None, _method("--k", help="knn: how many rows vote. The default is 3.")] = None
    head: Annotated[str | None, _method(help="baseline: its last layer, cosine or softmax.")] = None

    def given(self) -> dict[str, Any]:
        """Return the flags as keywords, with the method's options gathered in `method_options`."""
        given = super().given()
        option_names = [name for name in given if name in TrainedOptions.__dataclass_fields__]
        options = {name: given.pop(name) for name in option_names}
        for text in options.pop("option", []):
            key, value = key_and_value(text)
            if options.setdefault(key, value) != value:
                raise BadParameter(f"{key} is given as {options[key]!r} and as {value!r}.", param_hint="--option")
        if options:
            given["method_options"] = options
        return given


@dataclass
class TrainedOptions(MethodOptions):
    fce: Annotated[bool | None, _method("--fce", help="Full Context Embeddings.")] = None
    fce_joint: Annotated[bool | None, _method("--fce-joint", help="Their simpler form, with one BiLSTM.")] = None
    fce_steps: Annotated[int | None, _method(help="The attention LSTM's steps, K. The default is 3.")] = None
    separate_encoders: Annotated[
        bool | None, _method("--separate-encoders", help="One for the support set, and one for queries.")
    ] = None


@dataclass
class ModelOptions(MethodOptions, Encoder):
    """The encoder and the method."""

    method: Annotated[
        str | None,
        _method(
            help="A name such as patches, or FILE.py:Class. The default is a run's own, lda or whitened for photos, "
            "and proto for episodes."
        ),
    ] = None


@dataclass
class TunedModelOptions(ModelOptions):
    finetune: Annotated[bool | None, _method("--finetune", help="Adapt a copy of the encoder to the support set.")] = (
        None
    )
    finetune_steps: Annotated[int | None, _method(help="Its steps: 40, or 10 for each random episode.")] = None
    finetune_lr: Annotated[float | None, _method(help="Its learning rate. The default suits the encoder.")] = None


@dataclass
class Classes(Group):
    classes: Annotated[str | None, Option(metavar="NAMES", help=NAMES_HELP)] = None
    good: Annotated[
        list[Path] | None, Option(metavar="DIR", help="Photos of good parts. A support set is then of bad ones.")
    ] = None
    ignore: Annotated[
        Path | None, Option(metavar="MASK", help="With --good, an image that is white where nothing is to count.")
    ] = None
    multi_label: MultiLabel = None
    masks: Annotated[list[Path] | None, Option(metavar="DIR|FILE", help=MASKS_HELP)] = None
    pixel_size: Annotated[
        str | None, Option(metavar="SIZE", help="The side of a pixel, such as 0.05mm, for areas in that unit.")
    ] = None
    groups: Groups = None
    trust_good: Annotated[
        bool | None, Option("--trust-good", help="Each good photo is of a different good part, so leave none out.")
    ] = None
    classifier: Annotated[
        Path | None, Option(metavar="FILE", help="What 'fslfast fit' saved. A support set adds to it.")
    ] = None
    metadata: Annotated[Path | None, Option(metavar="FILE", help="For a zeroshot run: a vector for each class.")] = None
    unknown: Annotated[
        float | None,
        Option(
            metavar="SHARE",
            help="Answer 'unknown' far from every class, but for at most this share of known photos, such as 0.05. "
            "With --good, the share of good photos to turn away.",
        ),
    ] = None
    pass_bad: Annotated[
        float | None, Option(metavar="SHARE", help="With --good and bad parts, the share of bad ones that may pass.")
    ] = None
    anomaly_threshold: Annotated[
        float | None, Option(metavar="SCORE", help="With --good, the anomaly score above which a part fails.")
    ] = None
    calibrate: Annotated[
        list[Path] | None, Option(metavar="DIR", help="Fit scale and threshold on these labelled photos from real use.")
    ] = None


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Spell out each `Group` of the command, since Typer takes only single flags, and gather it again at a call."""
    groups: dict[str, Any] = {}  # the class of each parameter that is a group
    flag_names: dict[str, list[str]] = {}  # the flags of each of those
    parameters: list[inspect.Parameter] = []
    for parameter in inspect.signature(command).parameters.values():
        if is_dataclass(parameter.annotation):
            groups[parameter.name] = parameter.annotation
            members = inspect.signature(groups[parameter.name]).parameters
            flag_names[parameter.name] = list(members)
            parameters += members.values()
        else:
            parameters.append(parameter)

    @wraps(command)
    def run(**flags: Any) -> None:
        gathered = {}
        for name, group in groups.items():
            values = {flag: flags.pop(flag) for flag in flag_names[name]}
            gathered[name] = group(**values)
        command(**flags, **gathered)

    keyword_only = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters]
    run.__signature__ = inspect.Signature(keyword_only)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def key_and_value(text: str) -> tuple[str, Any]:
    """Parse KEY=VALUE. The value is read as JSON or as Python writes it, and is otherwise text."""
    key, equals, value = (part.strip() for part in text.partition("="))
    if not (key and equals and value):
        raise BadParameter(f"{text!r} must be KEY=VALUE, such as k=5.", param_hint="--option")
    key = key.replace("-", "_")
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError):
            return key, parse(value)
    return key, value

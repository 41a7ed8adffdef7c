"""`fslfast embed`."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fsl_cli import options, torchrun
from fsl_cli.console import say
from fsl_cli.process import tune_process
from fsl_cli.progress import work_display


def embed(
    images: Annotated[Path, Argument(help="A folder, a zip or a CSV list. Class folders give labels.")],
    out: Annotated[Path, Option(metavar="FILE", help="A .safetensors or an .npz file.")],
    labels: Annotated[bool, Option(help="With --no-labels, every image is taken, whatever its folder.")] = True,
    layers: Annotated[bool, Option(help="With --no-layers, only the last layer: a ninth of the size.")] = True,
    dtype: Annotated[str, Option(help="float32, or float16 for half the size.")] = "float32",
    overwrite: options.Overwrite = False,
    *,
    encoder: options.Encoder,
    method: options.OwnMethod = None,
    runtime: options.EncoderRuntime,
    as_json: options.Json = False,
) -> None:
    """Write the embeddings of images, with their paths, their labels and the encoder that made them."""
    tune_process()
    from fsl_fast._utils.errors import listed
    from fsl_fast.classifier.base import BaseFewShotClassifier

    runtime.device = torchrun.own_device(runtime.device)
    is_distributed = torchrun.is_distributed()
    with work_display() as display:
        classifier = BaseFewShotClassifier(**encoder.given(), **runtime.given(), method=method, progress=display)
        result = classifier.save_embeddings(
            images, out, dtype=dtype, labels=labels, layers=layers, overwrite=overwrite, distributed=is_distributed
        )
    if as_json:
        say(json.dumps(result))
        return
    classes = f"in {result['classes']:,} classes" if result["classes"] else "with no labels"
    content = f"{result['rows']:,} embeddings of {result['width']:,} values, {classes}"
    say(f"Wrote {content}, to {listed(result['files'], 2)}")

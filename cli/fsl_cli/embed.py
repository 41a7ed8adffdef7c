"""`fslfast embed`."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fsl_cli import options, torchrun
from fsl_cli.console import say
from fsl_cli.options import Backend, BackendName, Device, Json, Seed
from fsl_cli.process import tune_process
from fsl_cli.progress import work_display


def embed(
    images: Annotated[Path, Argument(help="A folder, a zip or a CSV list. Class folders give labels.")],
    out: Annotated[Path, Option(metavar="FILE", help="A .safetensors or an .npz file.")],
    labels: Annotated[bool, Option(help="With --no-labels, every image is taken, whatever its folder.")] = True,
    dtype: Annotated[str, Option(help="float32, or float16 for half the size.")] = "float32",
    overwrite: options.Overwrite = False,
    model: options.Model = None,
    backbone: options.Encoder = None,
    image_size: options.EncoderSize = None,
    pad: options.Pad = False,
    skip_broken: options.SkipBroken = False,
    seed: Seed = 0,
    device: Device = "auto",
    backend: Backend = BackendName.auto,
    as_json: Json = False,
) -> None:
    """Write the embeddings of images, with their paths, their labels and the encoder that made them."""
    from fsl_fast._utils.errors import listed
    from fsl_fast._utils.process_group import ProcessGroup
    from fsl_fast.classifier.embedder import Embedder
    from fsl_fast.classifier.embedding_job import write_embedded
    from fsl_fast.classifier.examples import read_unlabelled, read_with_any_labels
    from fsl_fast.encoders.encoder import Choices

    tune_process()
    device = torchrun.own_device(device)
    (examples,) = read_with_any_labels(images) if labels else read_unlabelled([images])
    with work_display() as display:
        choices = Choices(model, backbone, None, {}, image_size, pad, skip_broken, seed, device, backend.value, display)
        group = ProcessGroup.of(torchrun.is_distributed())
        result = write_embedded(Embedder(choices), examples, out, dtype=dtype, overwrite=overwrite, group=group)
    if as_json:
        print(json.dumps(result))
        return
    classes = f"in {result['classes']:,} classes" if result["classes"] else "with no labels"
    say(
        f"Wrote {result['rows']:,} embeddings of {result['width']:,} values, {classes}, to {listed(result['files'], 2)}"
    )

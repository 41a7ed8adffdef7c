"""`fslfast export`."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fsl_cli import options
from fsl_cli.console import say


def export(
    classifier: Annotated[Path, Argument(metavar="FILE", help="What 'fslfast fit' saved.")],
    onnx: Annotated[Path, Option(metavar="OUT", help="The ONNX file.")],
    method: options.OwnMethod = None,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Write a classifier as one ONNX graph, and check that it answers as the classifier does."""
    from fsl_fast._utils.errors import listed
    from fsl_fast._utils.files import check_destination
    from fsl_fast.classifier.base import BaseFewShotClassifier

    check_destination(onnx, "--onnx", overwrite=overwrite)
    interface = BaseFewShotClassifier.load(classifier, method=method, device="cpu").export_onnx(onnx)
    if as_json:
        print(json.dumps({"onnx": str(onnx), **interface}))
        return
    shape = ", ".join(map(str, interface["shape"]))
    takes_photos = interface["decoding"] is not None
    say(
        f"Wrote {onnx}, in opset {interface['opset']}",
        f"Input:   {interface['input']}, {interface['dtype']} [{shape}]" + (", RGB" if takes_photos else ""),
        f"Outputs: {', '.join(interface['outputs'])}",
        f"Classes: {listed([*map(str, interface['classes'])])}",
    )
    count = sum(batch[0] for batch in interface["checked"])
    trials = f"{count} photos of {len(interface['checked'])} shapes" if takes_photos else f"{count} embeddings"
    difference, in_float32 = interface["difference"], interface["difference_in_float32"]
    say(f"Checked: on {trials}, the largest difference from predict is {difference:.2g}")
    if in_float32 != difference:
        say(f"         With --precision float32, in which a graph computes, it is {in_float32:.2g}")
    if interface["refitted"]:
        say("         The graph's examples and threshold were fitted again in float32")

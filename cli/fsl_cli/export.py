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
    """Write a classifier as one ONNX graph: all but the resize."""
    from fsl_fast._utils.errors import listed
    from fsl_fast._utils.files import check_destination
    from fsl_fast.classifier.base import BaseFewShotClassifier

    check_destination(onnx, "--onnx", overwrite=overwrite)
    interface = BaseFewShotClassifier.load(classifier, method=method, device="cpu").export_onnx(onnx)
    if as_json:
        print(json.dumps({"onnx": str(onnx), **interface}))
        return
    shape = ", ".join(map(str, interface["shape"]))
    value_range = ", from 0 to 1" if interface["decoding"] else ""
    say(f"Wrote {onnx}", f"Input:   {interface['input']}, float32 [{shape}]{value_range}")
    if interface["decoding"]:
        say(f"Resize:  {json.dumps(interface['decoding'])}")
    say(f"Outputs: {', '.join(interface['outputs'])}", f"Classes: {listed([*map(str, interface['classes'])])}")

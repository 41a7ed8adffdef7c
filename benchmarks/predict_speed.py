"""Times `fslfast predict` beside the bare encoder, and prints the result as JSON."""

import argparse
import io
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from pathlib import Path

import torch

from fsl_cli.main import main as fslfast
from fsl_cli.process import tune_process
from fsl_fast import FewShotClassifier
from fsl_fast._utils.devices import choose_device
from fsl_fast.bench.machine import describe_machine
from fsl_fast.classifier.examples import read_unlabelled
from fsl_fast.encoders.backbones import DEFAULT_ENCODER, from_library
from fsl_fast.encoders.network import batch_size


def seconds(call: Callable[[], object]) -> float:
    started = time.perf_counter()
    call()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a folder of queries, such as a thousand")
    parser.add_argument("support", type=Path)
    options = parser.parse_args()
    tune_process()
    device, files = choose_device(), read_unlabelled([options.photos])[0].files
    encoder = from_library(DEFAULT_ENCODER).to(device).eval()
    batch = torch.rand(batch_size(encoder.decoding.shape, device), *encoder.decoding.shape, device=device)

    @torch.no_grad()
    def bare(count: int) -> None:
        for start in range(0, count, len(batch)):
            encoder(batch[: count - start])

    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_CACHE_HOME"] = folder  # so that no photo is in the cache
        classifier = FewShotClassifier().fit(options.support)
        classifier.save(saved := Path(folder, "classifier"))

        def predict() -> None:
            with redirect_stdout(io.StringIO()), suppress(SystemExit):
                fslfast(
                    ["predict", str(options.photos), "--support", str(options.support), "--out", f"{folder}/out.csv"]
                )
            assert Path(folder, "out.csv").exists()

        # Half of the bare encoder's work comes before and half after, so that a drift in speed cancels.
        half = len(files) // 2
        before, whole, after = (
            seconds(lambda: bare(half)),
            seconds(predict),
            seconds(lambda: bare(len(files) - half)),
        )
        turned = [files[0].open().rotate(angle) for angle in range(1, 22)]
        one = statistics.median(seconds(lambda image=image: classifier.predict(image)) for image in turned)
        commands = []
        for number, image in enumerate(turned[:3]):
            image.rotate(90).save(photo := Path(folder, f"{number}.png"))
            command = [sys.executable, "-m", "fsl_cli", "predict", photo, "--classifier", saved]
            commands.append(seconds(lambda command=command: subprocess.run(command, check=True, capture_output=True)))
    result = {"photos": len(files), "size": files[0].open().size, "bare_seconds": before + after}
    result |= {"predict_seconds": whole, "share_of_bare_speed": (before + after) / whole}
    result |= {"one_photo_ms": 1000 * one, "one_photo_command_seconds": statistics.median(commands)}
    print(json.dumps(describe_machine(device) | result))


if __name__ == "__main__":
    main()

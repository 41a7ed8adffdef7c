"""Times `fslfast predict` beside transformers' bare float32 encoder, and prints the result as JSON."""

import argparse
import io
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from functools import partial
from pathlib import Path

import torch
import transformers

from fsl_cli.main import main as fslfast
from fsl_cli.process import tune_process
from fsl_fast import FewShotClassifier
from fsl_fast._utils.devices import choose_device
from fsl_fast.bench.machine import describe_machine
from fsl_fast.classifier.examples import read_unlabelled
from fsl_fast.encoders.backbones import DEFAULT_ENCODER
from fsl_fast.encoders.precision import fastest_precision

ROUNDS, BATCH, BARE_BATCHES = 3, 8, 6


def seconds(call: Callable[[], object]) -> float:
    started = time.perf_counter()
    call()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("support", type=Path)
    parser.add_argument(
        "photos", type=Path, nargs="+", help="folders of queries, such as one of small and one of large"
    )
    options = parser.parse_args()
    device, rates = choose_device(), defaultdict(list)
    network = transformers.AutoModel.from_pretrained(DEFAULT_ENCODER.removeprefix("hf:")).to(device)
    batch = torch.rand(BATCH, 3, 224, 224, device=device)

    def rate(name: str, count: int, call: Callable[[], object]) -> None:
        rates[name].append(count / seconds(call))

    def bare(call: Callable[[torch.Tensor], object], name: str) -> None:
        with torch.no_grad():
            rate(name, BATCH * BARE_BATCHES, lambda: [call(batch) for _ in range(BARE_BATCHES)])

    def predict(*arguments: object) -> None:
        out = Path(folder, "out.csv")
        with redirect_stdout(io.StringIO()), suppress(SystemExit):
            fslfast(["predict", *map(str, arguments), "--out", str(out)])
        out.unlink()

    def process(*arguments: object) -> None:
        subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)

    for _ in range(ROUNDS):
        bare(network, "bare encoder")
    tune_process()  # which cannot be undone, and so comes after those
    with tempfile.TemporaryDirectory() as folder:
        os.environ["FSLFAST_CACHE_LIMIT"] = "0"
        saved = Path(folder, "classifier")
        classifier = FewShotClassifier().fit(options.support)
        classifier.save(saved)
        encoder = classifier._extractor.encoder  # no public method takes a batch of pixels without decoding it
        assert encoder is not None
        for _ in range(ROUNDS):  # in turn, so that a drift in speed cancels
            bare(network, "bare encoder, with the command's malloc settings")
            bare(encoder.encode, "fslfast's encoder alone")
            for photos in options.photos:
                files = read_unlabelled([photos]).files
                for precision in ("float32", "auto"):
                    name = "predict, {} × {}, {}".format(*files[0].open().size, precision)
                    rate(name, len(files), partial(predict, photos, "--classifier", saved, "--precision", precision))
        one = read_unlabelled(options.photos[:1]).files[0].path
        commands = {
            "import torch": ["-c", "import torch"],
            "one photo": ["-m", "fsl_cli", "predict", one, "--classifier", saved],
        }
        times = [{name: seconds(partial(process, *command)) for name, command in commands.items()} for _ in range(7)]
    result = {
        "auto": fastest_precision(device),
        "photos_a_second": {name: statistics.median(x) for name, x in rates.items()},
    }
    result["seconds"] = {name: statistics.median(x[name] for x in times) for name in commands}
    print(json.dumps(describe_machine(device) | result))


if __name__ == "__main__":
    main()

"""Runs `fslfast predict` on stores of millions of rows, and prints its time, memory and error as JSON. Linux only."""

import argparse
import json
import math
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch.nn.functional import normalize

from fsl_fast import ops
from fsl_fast.bench.machine import describe_machine
from fsl_fast.store.embedding_files import read_embeddings, shard_path, write_embeddings
from fsl_fast.store.feature_set import FeatureSet, Label, Part
from fsl_fast.store.features import Features

WIDTH, CLASSES, QUERIES, SHARD = 128, 100, 100, 1_000_000
CENTRES = torch.randn(CLASSES, WIDTH, generator=torch.Generator().manual_seed(0))


def draw(count: int, seed: int) -> tuple[torch.Tensor, torch.Tensor]:
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(CLASSES, (count,), generator=generator)
    return (CENTRES[labels] + 3 * torch.randn(count, WIDTH, generator=generator)).half(), labels


def run(*arguments: object) -> tuple[float, int, bytes]:
    """Run a command, and return its seconds, its peak of RssAnon in bytes, and its stdout."""
    started, peak = time.perf_counter(), 0
    with tempfile.TemporaryFile() as out:
        process = subprocess.Popen([sys.executable, "-m", "fsl_cli", *map(str, arguments)], stdout=out)
        while process.poll() is None:
            with suppress(OSError, TypeError):  # it has just ended
                peak = max(
                    peak, int(re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1])
                )
            time.sleep(0.02)
        assert process.returncode == 0
        out.seek(0)
        return time.perf_counter() - started, 1024 * peak, out.read()


def probabilities_in(answer: dict, classes: Sequence[Label]) -> list[float]:
    """Return the probabilities of one of the command's answers, in the order of these classes."""
    by_label = {str(entry["label"]): entry["probability"] for entry in answer["top"]}
    return [by_label[str(label)] for label in classes]


def measure(rows: int, method: str, folder: Path) -> dict:
    store = folder / f"{rows}.safetensors"
    queries, _ = draw(QUERIES, 1)
    num_shards = math.ceil(rows / SHARD)
    shards = [shard_path(store, number, num_shards) for number in range(num_shards)]
    for number, shard in enumerate(shards):
        embeddings, labels = draw(min(SHARD, rows - number * SHARD), 2 + number)
        write_embeddings(shard, FeatureSet.of(Part.of(Features(embeddings)), labels.numpy()))
    np.save(folder / "queries.npy", queries.numpy())
    flags = ["--support", store, "--method", method, "--top", CLASSES, "--device", "cpu", "--json"]
    seconds, peak, out = run("predict", folder / "queries.npy", *flags)
    measured = {"rows": rows, "method": method, "seconds": seconds, "peak_bytes": peak}
    if method != "matching":
        return measured

    result = json.loads(out)
    support = read_embeddings(shards, labelled=True)
    whole = torch.cat([part.features.embedding for part in support.parts])
    log_probs = ops.matching_log_probs(normalize(queries.float()), whole, support.labels, CLASSES, scale=10.0)
    expected = (result["scale"] * log_probs).softmax(1)
    predicted = torch.tensor([probabilities_in(answer, support.classes) for answer in result["predictions"]])
    same = bool((predicted.argmax(1) == expected.argmax(1)).all())
    return measured | {"largest_difference": float((predicted - expected).abs().max()), "same_labels": same}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=int, nargs="*", default=[1_000_000, 10_000_000])
    parser.add_argument("--method", default="matching")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        # A store of a thousand rows gives what starting the command costs.
        rows = [measure(count, options.method, Path(folder)) for count in (1000, *options.rows)]
    print(json.dumps(describe_machine(torch.device("cpu")) | {"queries": QUERIES, "rows": rows}))


if __name__ == "__main__":
    main()

"""Runs `fslfast predict` on stores of millions of rows, and prints its time, memory and error as JSON. Linux only."""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch.nn.functional import normalize

from fsl_fast import ops
from fsl_fast.bench.machine import describe_machine
from fsl_fast.store.embedding_files import read_embeddings, shard_path, write_embeddings
from fsl_fast.store.embeddings import Embeddings, Part

WIDTH, CLASSES, QUERIES, SHARD = 128, 100, 100, 1_000_000
CENTRES = torch.randn(CLASSES, WIDTH, generator=torch.Generator().manual_seed(0))


def draw(count: int, seed: int) -> tuple[torch.Tensor, torch.Tensor]:
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(CLASSES, (count,), generator=generator)
    return (CENTRES[labels] + 3 * torch.randn(count, WIDTH, generator=generator)).half(), labels


def run(*arguments: object) -> tuple[float, int, bytes]:
    """Seconds, the peak of RssAnon in bytes, and stdout."""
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


def measure(rows: int, method: str, folder: Path) -> dict:
    store, queries = folder / f"{rows}.safetensors", draw(QUERIES, 1)[0]
    shards = [shard_path(store, number, -(-rows // SHARD)) for number in range(-(-rows // SHARD))]
    for number, shard in enumerate(shards):
        some, labels = draw(min(SHARD, rows - number * SHARD), 2 + number)
        write_embeddings(shard, Embeddings.of(Part.of(some), labels.numpy()))
    np.save(folder / "queries.npy", queries.numpy())
    flags = ["--support", store, "--method", method, "--top", CLASSES, "--device", "cpu", "--json"]
    seconds, peak, out = run("predict", folder / "queries.npy", *flags)
    measured = {"rows": rows, "method": method, "seconds": seconds, "peak_bytes": peak}
    if method != "matching":
        return measured

    result, support = json.loads(out), read_embeddings(shards, labelled=True)
    whole = torch.cat([part.rows for part in support.parts])
    log_probs = ops.matching_log_probs(normalize(queries.float()), whole, support.labels, CLASSES, scale=10.0)
    found = [{int(entry["label"]): entry["probability"] for entry in answer["top"]} for answer in result["predictions"]]
    found = torch.tensor([[own[label] for label in support.classes] for own in found])
    expected = (result["scale"] * log_probs).softmax(1)
    same = bool((found.argmax(1) == expected.argmax(1)).all())
    return measured | {"largest_difference": float((found - expected).abs().max()), "same_labels": same}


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

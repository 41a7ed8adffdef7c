"""One photo's patches against a bank of them: the time and the extra memory of fslfast, FAISS and eager PyTorch."""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from fsl_fast.bench.machine import describe_machine
from fsl_fast.methods.parts.patch_bank import PatchBank, whitened, whitening_of
from fsl_fast.store.features import Patches


def extra_memory(work: Callable[[], Tensor]) -> float:
    """Return the MB that the work takes, from Linux's peak of the resident size."""

    def status(key: str) -> int:
        return int(Path("/proc/self/status").read_text().partition(f"{key}:")[2].split()[0])

    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    work()
    return (status("VmHWM") - before) * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, default in (("--bank", 100_000), ("--patches", 1024), ("--width", 384), ("--rounds", 7)):
        parser.add_argument(flag, type=int, default=default)
    options = parser.parse_args()
    generator = torch.Generator().manual_seed(0)
    rows = torch.randn(options.bank, options.width, generator=generator).half()
    query = torch.randn(options.patches, options.width, generator=generator).half()
    photos = [Patches(patches, grid=(1, len(patches)), size=(1, 1)) for patches in rows.split(options.patches)]
    whitening = whitening_of(photos, torch.device("cpu"))
    bank = PatchBank(photos, [0] * len(photos), 1, whitening, "auto")
    theirs, points = whitened(rows, whitening), whitened(query, whitening)
    lengths = theirs.square().sum(1)

    def eager(block: int) -> Tensor:
        best = torch.full((len(points),), torch.inf)
        for own, part in zip(lengths.split(block), theirs.split(block), strict=True):
            torch.minimum(best, torch.addmm(own, points, part.T, alpha=-2).amin(1), out=best)
        return best + points.square().sum(1)

    sides = {"fslfast": lambda: bank.nearest(query[None]).distances[0, 0], "eager": lambda: eager(options.bank)}
    sides["eager, in blocks"] = lambda: eager(2048)
    with suppress(ImportError):
        import faiss

        index = faiss.IndexFlatL2(options.width)
        index.add(theirs.numpy())
        sides["FAISS"] = lambda: torch.from_numpy(index.search(points.numpy(), 1)[0][:, 0])
    memory = {name: extra_memory(work) for name, work in sides.items()}
    seconds: dict[str, list[float]] = {name: [] for name in sides}
    expected = torch.cdist(points[:64].double(), theirs.double()).amin(1).square().float()
    for _ in range(options.rounds):
        for name, work in sides.items():
            started = time.perf_counter()
            found = work()
            seconds[name].append(time.perf_counter() - started)
            torch.testing.assert_close(found[:64], expected, rtol=1e-4, atol=1e-5)
    results = {name: {"ms": 1000 * statistics.median(seconds[name]), "extra_mb": memory[name]} for name in sides}
    print(json.dumps(describe_machine(torch.device("cpu")) | vars(options) | {"results": results}))


if __name__ == "__main__":
    main()

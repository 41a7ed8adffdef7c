"""Measures the performance tables, writes their data to benchmarks/results/, and prints them as Markdown."""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from report import markdown

from fsl_fast._utils.devices import choose_device
from fsl_fast._utils.errors import InputError
from fsl_fast._utils.files import write_atomically
from fsl_fast.bench.cases import GROUPS
from fsl_fast.bench.machine import describe_machine

HERE = Path(__file__).resolve().parent
USUAL_PARTS = (*GROUPS, "train", "eval")
PARTS = (*USUAL_PARTS, "float32", "accuracy")


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"{', '.join(PARTS)} (default: all but accuracy)")
    parser.add_argument("--device", default="auto")
    parser.add_argument(
        "--slow-peers",
        choices=["none", "targets", "all"],
        default="targets",
        help="the cases that torch.compile and KeOps join (default: those with a speed target)",
    )
    parser.add_argument("--out", type=Path, help="the folder for the data (default: results/DEVICE)")
    parser.add_argument("--stored", action="store_true", help="measure nothing; print the data that the folder holds")
    parser.add_argument("--rehearse", action="store_true", help="tiny sizes, to try the script; needs --out")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"unknown part {unknown.pop()!r}; choose from {', '.join(PARTS)}")
    if options.rehearse and not options.out:
        parser.error("a rehearsal's figures mean nothing, so give it a folder of its own with --out")
    return options


def measure(part: str, path: Path, options: argparse.Namespace) -> bool:
    """In a process of its own, so that no part inherits another's heap or settings. A failure keeps the old data."""
    started = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        fresh = Path(folder, path.name)
        flags = ["--device", options.device, "--slow-peers", options.slow_peers, *["--rehearse"] * options.rehearse]
        passed = subprocess.run([sys.executable, HERE / "parts.py", part, fresh, *flags], stdout=2).returncode == 0
        if passed:
            write_atomically(path, fresh.read_bytes())
    print(f"{part}: {'done' if passed else 'FAILED'} in {time.perf_counter() - started:.0f} s", file=sys.stderr)
    return passed


def main() -> None:
    options = parse()
    device = choose_device(options.device)
    name = re.sub(r"\W+", "-", describe_machine(device)["device"].lower()).strip("-")
    folder = options.out or HERE / "results" / name
    if options.stored:
        parts = options.parts or [part for part in PARTS if (folder / f"{part}.json").exists()] or USUAL_PARTS
    else:
        parts = options.parts or [*USUAL_PARTS, *["float32"] * (device.type == "cuda")]
    missing = []
    for part in parts:
        path = folder / f"{part}.json"
        if path.exists() if options.stored else measure(part, path, options):
            print(markdown(json.loads(path.read_text())), flush=True)
        else:
            missing.append(part)
    if missing:
        sys.exit(f"Error: no results in {folder} for: {', '.join(missing)}")


if __name__ == "__main__":
    try:
        main()
    except InputError as error:
        sys.exit(f"Error: {error}")

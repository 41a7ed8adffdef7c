"""Times candidate tiles on this GPU, and prints the best as rows for `fsl_kernels.fused.tiles.TABLE`.

`gpu_check.py --sweep-tiles` runs it. A tile is timed only if it fits and gives the right results.
"""

import os
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any
from unittest.mock import patch

import torch

from fsl_fast._utils.devices import choose_device
from fsl_fast.bench.cases import Case, default_dtype
from fsl_fast.bench.contenders import Contender, fslfast
from fsl_fast.bench.inputs import Inputs, Operation
from fsl_fast.bench.operations import Row, run_case
from fsl_kernels import dispatch

Shape = tuple[int, int, int, int, int]  # the fields of a `Tile`

EPISODE = [(16, 32, 4, 2, 2), (16, 64, 4, 2, 2), (32, 32, 4, 2, 2), (32, 64, 8, 2, 2), (64, 32, 4, 2, 2)]
FEW = [(16, rows, warps, 3, fill) for rows, warps in ((32, 4), (64, 4), (128, 4), (128, 8)) for fill in (4, 8)]
LARGE = [
    (*shape, stages, 2)
    for shape in ((32, 64, 4), (64, 32, 4), (64, 64, 4), (64, 128, 8), (128, 32, 8), (128, 64, 8), (128, 128, 8))
    for stages in (2, 3)
]
CANDIDATES: dict[str, list[Shape]] = {"episode": EPISODE, "few": FEW, "large": LARGE}

_episode, _large = Case("matching_loss", 500), Case("matching_loss", 65_536, 1024, dim=128, way=100)
_prepared = replace(_large, op="matching_log_probs", prepared=True)
# (kernel, size class): a case whose time that kernel decides
SUBJECTS = {
    ("loss", "episode"): _episode,
    ("masked", "episode"): replace(_episode, op="matching_log_probs"),
    ("gradient", "episode"): replace(_episode, gradients=("query", "support")),
    ("loss", "large"): _large,
    ("columns", "large"): _prepared,
    ("gradient", "large"): replace(_large, gradients=("query", "support")),
    ("nearest", "large"): replace(_prepared, op="nearest"),
    ("columns", "few"): replace(_prepared, support_size=1_000_000, query_size=1),
    ("nearest", "few"): replace(_prepared, op="nearest", support_size=1_000_000, query_size=1),
}


def sweep(kernel: str, case: Case, shapes: list[Shape], device: torch.device) -> list[Row]:
    """The table's own tile, named "current", and each candidate."""
    from fsl_kernels.fused import tiles

    dispatch.resolve("triton", device)  # or the check of a GPU's first use would judge a candidate, and remember it
    from_table: Callable[..., Any] = tiles.choose

    def build(inputs: Inputs, tile: tiles.Tile | None) -> Operation:
        operation = fslfast(inputs, "triton")

        def choose(name: str, problem: Any) -> tiles.Tile:
            return tile if tile and name == kernel else from_table(name, problem)

        def with_tile(query: torch.Tensor, support: torch.Tensor) -> Any:
            tiles.choose = choose  # left in place, for the backward pass that follows
            return operation(query, support)

        return with_tile

    named = {"current": None} | {f"Tile{shape}": tiles.Tile(*shape) for shape in shapes}
    entrants = [Contender(name, "fslfast", partial(build, tile=tile), 0) for name, tile in named.items()]
    with patch.object(tiles, "choose", from_table):
        return run_case(case, entrants, device, seconds=0.05 if device.type == "cuda" else 1e-6)


def table_row(key: tuple[str, ...], rows: list[Row]) -> str:
    graphed = any(row.graphed for row in rows)  # without a graph, an episode's time is that of its launches
    times = {row.impl: row.timing.seconds for row in rows if row.timing and row.graphed == graphed}
    current, quoted = times.pop("current", None), ", ".join(f'"{part}"' for part in key)
    if not times:
        return f"    # ({quoted}): no candidate ran"
    best = min(times, key=times.__getitem__)
    gain = f"{current / times[best]:.2f}× the speed of the table's tile" if current else "the table's tile failed"
    return f"    ({quoted}, {best}),  # {gain}"


def main() -> int:
    device = choose_device()
    rehearse = device.type != "cuda"
    if rehearse:
        print("# PyTorch sees no CUDA GPU. This is a rehearsal in the interpreter, and its rows mean nothing.")
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    from fsl_kernels.fused import tiles

    wrong = False
    precisions = {"float32": "float32"} if rehearse else {"half": default_dtype(device), "float32": "float32"}
    for precision, dtype in precisions.items():
        for (kernel, size), case in SUBJECTS.items():
            case, shapes = replace(case, dtype=dtype), CANDIDATES[size]
            if rehearse:
                case, shapes = replace(case, support_size=20, query_size=2, dim=8, way=4), shapes[:1]
            rows = sweep(kernel, case, shapes, device)
            print(table_row((kernel, tiles.architecture(device), precision, size), rows), flush=True)
            for row in rows:
                if row.note:
                    print(f"{kernel}, {precision}, {size}, {row.impl}: {row.status} ({row.note})", file=sys.stderr)
            wrong |= any(row.status == "mismatch" for row in rows)
            wrong |= not any(row.timing for row in rows)
    return int(wrong)

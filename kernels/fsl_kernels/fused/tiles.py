"""The tile table. It is static, because tuning at run time stalls on each new size and breaks CUDA graph capture."""

from functools import cache, lru_cache
from typing import NamedTuple

import torch

from fsl_kernels.fused import gpu
from fsl_kernels.fused.gpu import cdiv, next_power_of_2
from fsl_kernels.problem import Problem

NARROW = 128  # up to this width a tile holds whole rows
WIDE_STEP = 64
FLOAT32_STEP = 32  # each operand is held as two TF32 halves, so longer steps spill registers
EPISODE_SCORES = 1 << 18
FEW_QUERIES = 16
WORKSPACE = 1 << 23  # float32 values in a launch's temporary results: 32 MB, which fits an H100's L2 cache


class Tile(NamedTuple):
    queries: int  # in the gradient kernel: the rows that a program owns
    rows: int  # in the gradient kernel: the rows of the other side, which it walks
    warps: int
    stages: int
    fill: int = 2  # the support axis is split until there are this many programs to a multiprocessor


ANY = None

# (kernel, architecture, precision, size class, tile): the first row that matches is taken.
# `benchmarks/gpu_check.py --sweep-tiles` measures candidates on a GPU, and prints rows in this form.
TABLE: list[tuple[str | None, str | None, str | None, str | None, Tile]] = [
    (ANY, "turing", ANY, ANY, Tile(16, 32, 4, 1)),
    ("nearest", ANY, "half", "few", Tile(16, 128, 8, 2, fill=4)),
    ("nearest", ANY, ANY, ANY, Tile(16, 32, 4, 2, fill=4)),
    ("gradient", "hopper", "half", "large", Tile(64, 32, 8, 1)),
    ("gradient", ANY, "half", ANY, Tile(32, 32, 8, 2)),
    ("gradient", ANY, ANY, ANY, Tile(16, 32, 8, 1)),
    (ANY, ANY, "half", "few", Tile(16, 64, 4, 3, fill=4)),
    (ANY, ANY, ANY, "few", Tile(16, 32, 4, 2, fill=4)),
    ("loss", "hopper", "half", "large", Tile(128, 128, 8, 3)),
    (ANY, "hopper", "half", "large", Tile(128, 64, 8, 3)),
    (ANY, "hopper", "float32", "large", Tile(64, 64, 8, 2)),
    (ANY, ANY, "half", "large", Tile(64, 64, 8, 3)),
    (ANY, ANY, "half", ANY, Tile(32, 32, 4, 3)),
    (ANY, ANY, ANY, ANY, Tile(32, 32, 4, 2)),
]


def choose(kernel: str, problem: Problem) -> Tile:
    precision = "float32" if dot_dtype(problem) == torch.float32 else "half"
    return _look_up(kernel, architecture(problem.query.device), precision, size_class(problem))


@cache
def _look_up(*key: str) -> Tile:
    return next(tile for *row, tile in TABLE if all(want in (ANY, have) for want, have in zip(row, key, strict=True)))


def architecture(device: torch.device) -> str:
    """By shared memory: 64 KB on Turing, 227 KB on Hopper, and at least 99 KB on every other GPU since Ampere."""
    capability = gpu.describe(device).capability
    return "turing" if capability < 80 else "hopper" if capability == 90 else "ampere"


def size_class(problem: Problem) -> str:
    _, queries, rows, _ = problem.sizes
    return "few" if queries <= FEW_QUERIES else "episode" if queries * rows <= EPISODE_SCORES else "large"


def dot_dtype(problem: Problem) -> torch.dtype:
    return problem.query.dtype if problem.query.dtype == problem.support.dtype else torch.float32


def strip(width: int, max_width: int = WIDE_STEP) -> int:
    """How many of a row's values a program takes at once."""
    return min(max(next_power_of_2(width), 16), max_width)


def dot_step(problem: Problem) -> int:
    """The same in every kernel, so that the backward pass adds up each score as the forward pass did."""
    width = problem.query.shape[2]
    if dot_dtype(problem) == torch.float32:
        return strip(width, FLOAT32_STEP)
    return strip(width, NARROW if width <= NARROW else WIDE_STEP)


def split(steps: int, programs: int, tile: Tile, device: torch.device, min_steps: int = 1) -> tuple[int, int]:
    """Cuts a loop of `steps` until `programs` of them fill the GPU. Returns the parts, and the steps in each."""
    return _split(steps, programs, tile.fill, gpu.describe(device).multiprocessors, min_steps)


@lru_cache(maxsize=1024)
def _split(steps: int, programs: int, fill: int, multiprocessors: int, min_steps: int) -> tuple[int, int]:
    min_splits = fill * multiprocessors // programs
    counts = range(min_splits, min_splits + 3) if min_splits else [1]
    lengths = [max(cdiv(steps, count), min_steps) for count in counts]
    # Programs run in waves, and a last wave that is almost empty takes as long as a full one.
    steps_each = min(lengths, key=lambda each: cdiv(programs * cdiv(steps, each), multiprocessors) * each)
    return cdiv(steps, steps_each), steps_each

"""What `fslfast bench --tune` tries: the cases whose time each kernel decides, and the tiles near the table's."""

from dataclasses import replace
from typing import NamedTuple

import torch

from fsl_fast.bench.cases import Case, default_dtype
from fsl_kernels import size_classes
from fsl_kernels.fused import tiles
from fsl_kernels.fused.shapes import Shape
from fsl_kernels.size_classes import SizeClass
from fsl_kernels.tunings import Tile, Use

BOTH = ("query", "support")


class OneNeighbour(Case):
    """`nearest` as patch matching calls it."""

    @property
    def neighbours(self) -> int:
        return 1


class Group(NamedTuple):
    """One size class: each kernel with its case, and the cases on which `blocked` is set against Triton."""

    kernels: list[tuple[str, Case]]
    rivalry: list[Case]

    @property
    def size_class(self) -> SizeClass:
        case = self.rivalry[0]
        dtype = getattr(torch, case.dtype)
        return size_classes.class_of(dtype, dtype, case.queries, case.support_size, case.dim)


def groups(device: torch.device) -> list[Group]:
    """The size classes in which tiles matter most come first."""
    pairs = zip(_groups_in(default_dtype(device)), _groups_in("float32"), strict=True)
    return [group for pair in pairs for group in pair]


def _groups_in(dtype: str) -> list[Group]:
    def with_backward(case: Case) -> Case:
        return replace(case, gradients=("query",) if case.prepared else BOTH)

    def log_probs(case: Case, prepared: bool = True) -> Case:
        return replace(case, op="matching_log_probs", prepared=prepared)

    def nearest(case: Case) -> Case:
        return replace(case, op="nearest")

    def rivalry(case: Case) -> list[Case]:
        return [case, with_backward(case), nearest(case)]

    large = Case("matching_loss", 65_536, 1024, way=100, dtype=dtype)
    wide, episode = replace(large, dim=512), Case("matching_loss", 500, dtype=dtype)
    batch, few = replace(episode, support_size=100, episodes=1000), replace(large, support_size=500_000, query_size=1)
    of_large = [
        ("cosine_loss", large),
        ("quick_loss", replace(large, op="nca_loss", support_size=8192)),
        ("gradient", with_backward(large)),
        ("columns", log_probs(large)),
        ("class_gradient", with_backward(log_probs(large))),
        ("nearest", nearest(large)),
    ]
    of_wide = [
        ("loss", wide),
        ("gradient", with_backward(wide)),
        ("columns", log_probs(wide)),
        ("nearest_one", OneNeighbour("nearest", 65_536, 1024, dim=384, dtype=dtype)),
    ]
    of_episodes = [
        ("loss", episode),
        ("gradient", with_backward(episode)),
        ("masked", log_probs(episode, prepared=False)),
        ("loss", batch),
        ("gradient", with_backward(batch)),
    ]
    of_few = [("columns", log_probs(replace(few, dim=128))), ("nearest", nearest(few))]
    subjects = ((of_large, large), (of_wide, wide), (of_episodes, episode), (of_few, few))
    return [Group(kernels, rivalry(case)) for kernels, case in subjects]


def use_of(kernel: str, case: Case, device: torch.device) -> Use:
    dtype = getattr(torch, case.dtype)
    sizes = (case.episodes, case.queries, case.dim), (case.episodes, case.support_size, case.dim)
    shape = Shape(device, *sizes, dtype, dtype, torch.int64, 1, metric="cosine" if case.is_cosine else "sqeuclidean")
    return tiles.use_of(kernel, shape)


def candidates(tile: Tile) -> list[Tile]:
    """The table's tile, then those that differ from it in one respect."""
    near = [
        tile._replace(rows=2 * tile.rows),
        tile._replace(rows=tile.rows // 2),
        tile._replace(queries=tile.queries // 2, warps=4)
        if tile.warps == 8
        else tile._replace(queries=2 * tile.queries, warps=8),
        tile._replace(stages=tile.stages + 1),
        tile._replace(fill=2 * tile.fill),
        tile._replace(fill=tile.fill // 2),
    ]
    return [tile, *filter(Tile.is_valid, near)]

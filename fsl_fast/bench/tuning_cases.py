"""What `fslfast bench --tune` tries: the cases whose time each kernel decides, and the tiles near the table's."""

from dataclasses import replace
from typing import NamedTuple, TypeAlias

import torch

from fsl_fast.bench.cases import Case, default_dtype
from fsl_kernels import size_classes
from fsl_kernels.fused import tiles
from fsl_kernels.fused.shapes import Shape
from fsl_kernels.size_classes import SizeClass
from fsl_kernels.tunings import Tile, Use


class OneNeighbour(Case):
    """`nearest` as patch matching calls it."""

    @property
    def neighbours(self) -> int:
        return 1


class TileContest(NamedTuple):
    """A kernel's tiles are timed on a case whose time that kernel decides."""

    kernel: str
    case: Case

    def subject(self, device: torch.device) -> Use:
        """Return the use of the kernel whose tile this contest decides."""
        case = self.case
        dtype = getattr(torch, case.dtype)
        query_shape = (case.episodes, case.queries, case.dim)
        support_shape = (case.episodes, case.support_size, case.dim)
        metric = "cosine" if case.is_cosine else "sqeuclidean"
        shape = Shape(device, query_shape, support_shape, dtype, dtype, torch.int64, 1, metric=metric)
        return tiles.use_of(self.kernel, shape)


class BackendContest(NamedTuple):
    """`blocked` is set against Triton on some cases of one size class."""

    cases: tuple[Case, ...]

    def subject(self, device: torch.device) -> SizeClass:
        """Return the size class whose backend this contest decides."""
        case = self.cases[0]
        dtype = getattr(torch, case.dtype)
        return size_classes.class_of(dtype, dtype, case.queries, case.support_size, case.dim)


Contest: TypeAlias = TileContest | BackendContest


def contests(device: torch.device) -> list[Contest]:
    """Return all the contests, in the order in which they are held.

    The size classes in which tiles matter most come first. In each, the tiles come before the backend.
    """
    pairs = zip(_contests_by_class(default_dtype(device)), _contests_by_class("float32"), strict=True)
    return [contest for in_half, in_float32 in pairs for contest in (*in_half, *in_float32)]


def _contests_by_class(dtype: str) -> list[list[Contest]]:
    def with_backward(case: Case) -> Case:
        return replace(case, gradients=("query",) if case.prepared else ("query", "support"))

    def log_probs(case: Case, prepared: bool = True) -> Case:
        return replace(case, op="matching_log_probs", prepared=prepared)

    def nearest(case: Case) -> Case:
        return replace(case, op="nearest")

    def of_class(case: Case, kernels: list[tuple[str, Case]]) -> list[Contest]:
        tile_contests = [TileContest(kernel, timed_case) for kernel, timed_case in kernels]
        return [*tile_contests, BackendContest((case, with_backward(case), nearest(case)))]

    large = Case("matching_loss", 65_536, 1024, way=100, dtype=dtype)
    wide = replace(large, dim=512)
    episode = Case("matching_loss", 500, dtype=dtype)
    batch = replace(episode, support_size=100, episodes=1000)
    few = replace(large, support_size=500_000, query_size=1)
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
    return [
        of_class(large, of_large),
        of_class(wide, of_wide),
        of_class(episode, of_episodes),
        of_class(few, of_few),
        of_class(replace(episode, dim=1600), []),
        of_class(replace(few, support_size=65_536, dim=512), []),
    ]


def candidates(tile: Tile) -> list[Tile]:
    """Return the table's tile, and then those that differ from it in one respect."""
    if tile.warps == 8:
        other_height = tile._replace(queries=tile.queries // 2, warps=4)
    else:
        other_height = tile._replace(queries=2 * tile.queries, warps=8)
    near = [
        tile._replace(rows=2 * tile.rows),
        tile._replace(rows=tile.rows // 2),
        other_height,
        tile._replace(stages=tile.stages + 1),
        tile._replace(fill=2 * tile.fill),
        tile._replace(fill=tile.fill // 2),
    ]
    return [tile, *filter(Tile.is_valid, near)]

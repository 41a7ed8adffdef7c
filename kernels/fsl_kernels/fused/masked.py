"""Each class's log-sum-exp with the rows in any order. For episodes, where a sort would cost more than the work."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fsl_kernels.fused import scoring, tiles
from fsl_kernels.fused.gpu import next_power_of_2
from fsl_kernels.fused.numerics import INF, LOWEST, nan_where, unravel
from fsl_kernels.fused.scoring import Side, Terms, Walk, hold_queries, load_scale, score_tile
from fsl_kernels.problem import Problem

MAX_CLASSES = 64


@triton.jit(do_not_specialize=["queries", "rows", "classes", "splits", "span"])
def _masked_lse_kernel(
    query: tl.tensor,
    support: tl.tensor,
    centre: tl.tensor,
    query_terms: tl.tensor,
    support_terms: tl.tensor,
    learned_scale: tl.tensor,
    fixed_scale: tl.tensor,
    labels: tl.tensor,
    parts: tl.tensor,  # [E, Q, classes, splits]
    queries: tl.tensor,
    rows: tl.tensor,
    classes: tl.tensor,
    splits: tl.tensor,
    span: tl.tensor,
    METRIC: tl.constexpr,
    DIM: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
    QUERIES: tl.constexpr,
    ROWS: tl.constexpr,
    CLASSES: tl.constexpr,
) -> None:
    episode, split, tile = unravel(tl.program_id(0), tl.cdiv(queries, QUERIES), splits)
    i = tile * QUERIES + tl.arange(0, QUERIES)
    c = tl.arange(0, CLASSES)
    query_side = Side(query, query_terms, episode * queries + i, i < queries, centre, episode)
    held = hold_queries(query_side, DIM, STEP)
    scale = load_scale(learned_scale, fixed_scale)
    SUM_PRECISION: tl.constexpr = "ieee" if PRECISION == "ieee" else "tf32x3"

    maximum, total = tl.full((QUERIES, CLASSES), LOWEST, tl.float32), tl.zeros((QUERIES, CLASSES), tl.float32)
    for start in range(split * span, tl.minimum(split * span + span, rows), ROWS):
        j = start + tl.arange(0, ROWS)
        side = Side(support, support_terms, episode * rows + j, j < rows, centre, episode)
        scores = score_tile(query_side, held, side, tile, start, METRIC, DIM, STEP, PRECISION, True)
        label = tl.load(labels + episode * rows + j, mask=j < rows, other=-1)
        scores = nan_where(tl.where((label >= 0)[None, :], scale * scores, -INF), (label >= classes)[None, :])
        label = tl.minimum(tl.maximum(label, -1), classes - 1).to(tl.int32)

        # Each score is shifted by the maximum of its own class, so that a distant class keeps its digits.
        tile_max, shifts = tl.full((QUERIES, CLASSES), LOWEST, tl.float32), tl.zeros((QUERIES, ROWS), tl.float32)
        for present in range(tl.min(tl.where(label >= 0, label, classes)), tl.max(label) + 1):
            member = (label == present)[None, :]
            class_max = tl.maximum(tl.max(tl.where(member, scores, -INF), 1), LOWEST)[:, None]
            shifts = tl.where(member, class_max, shifts)
            tile_max = tl.where((c == present)[None, :], class_max, tile_max)
        one_hot = (label[:, None] == c[None, :]).to(tl.float32)
        tile_total = tl.dot(tl.exp(scores - shifts), one_hot, input_precision=SUM_PRECISION)

        new_max = tl.maximum(maximum, tile_max)
        total = total * tl.exp(maximum - new_max) + tile_total * tl.exp(tile_max - new_max)
        maximum = new_max

    slots = parts + ((episode * queries + i)[:, None] * classes + c[None, :]) * splits + split
    tl.store(slots, maximum + tl.log(total), mask=(i < queries)[:, None] & (c < classes)[None, :])


def suits(problem: Problem) -> bool:
    _, queries, rows, _ = problem.sizes
    is_small = problem.num_classes <= MAX_CLASSES and queries * rows <= tiles.EPISODE_SCORES
    return scoring.fuses_norms(problem) and is_small


def class_parts(problem: Problem, terms: Terms) -> Tensor:
    """`[E, Q, classes, splits]`. It fills in `terms`."""
    walk, classes = Walk(problem, tiles.choose("masked", problem)), problem.num_classes
    parts = problem.query.new_empty(*problem.query.shape[:2], classes, walk.splits, dtype=torch.float32)
    walk.launch(
        _masked_lse_kernel,
        terms,
        **scoring.scale_operands(problem),
        labels=problem.labels,
        parts=parts,
        classes=classes,
        CLASSES=max(next_power_of_2(classes), 16),
    )
    return parts

"""The matching, prototype and NCA losses: two running log-sum-exps a query, of its target's rows and of the rest."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fsl_kernels.fused import gpu, scoring, tiles
from fsl_kernels.fused.gpu import cdiv
from fsl_kernels.fused.numerics import INF, LOWEST, exp, merged, nan_where, unravel
from fsl_kernels.fused.scoring import Side, Terms, Walk, hold_queries, load_scale, score_tile
from fsl_kernels.problem import Problem

BLOCK_QUERIES = 512
BLOCK_SPLITS = 8


@triton.jit(do_not_specialize=["queries", "rows", "splits", "span"])
def _target_lse_kernel(
    query: tl.tensor,
    support: tl.tensor,
    centre: tl.tensor,
    query_terms: tl.tensor,
    support_terms: tl.tensor,
    learned_scale: tl.tensor,
    fixed_scale: tl.tensor,
    labels: tl.tensor,
    targets: tl.tensor,
    parts: tl.tensor,  # [E, Q, 2, splits]
    queries: tl.tensor,
    rows: tl.tensor,
    splits: tl.tensor,
    span: tl.tensor,
    METRIC: tl.constexpr,
    DIM: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
    FUSE_NORMS: tl.constexpr,
    QUERIES: tl.constexpr,
    ROWS: tl.constexpr,
    LEAVE_OUT_SELF: tl.constexpr,
) -> None:
    episode, split, tile = unravel(tl.program_id(0), tl.cdiv(queries, QUERIES), splits)
    i = tile * QUERIES + tl.arange(0, QUERIES)
    query_rows = episode * queries + i
    query_side = Side(query, query_terms, query_rows, i < queries, centre, episode)
    held = hold_queries(query_side, DIM, STEP)
    target_class = tl.load(targets + query_rows, mask=i < queries, other=-1)
    scale = load_scale(learned_scale, fixed_scale)

    target_max, target_total = tl.full((QUERIES,), LOWEST, tl.float32), tl.zeros((QUERIES,), tl.float32)
    rest_max, rest_total = tl.full((QUERIES,), LOWEST, tl.float32), tl.zeros((QUERIES,), tl.float32)
    for start in range(split * span, tl.minimum(split * span + span, rows), ROWS):
        j = start + tl.arange(0, ROWS)
        side = Side(support, support_terms, episode * rows + j, j < rows, centre, episode)
        scores = score_tile(query_side, held, side, tile, start, METRIC, DIM, STEP, PRECISION, FUSE_NORMS)
        classes = tl.load(labels + episode * rows + j, mask=j < rows, other=-1)
        valid = (classes >= 0)[None, :]
        if LEAVE_OUT_SELF:
            valid = valid & (i[:, None] != j[None, :])
        scores = tl.where(valid, scale * scores, -INF)
        is_target = classes[None, :] == target_class[:, None]

        # Each score is shifted by the maximum of its own group: one exp serves both, and a far target keeps its digits.
        new_target_max = tl.maximum(target_max, tl.max(tl.where(is_target, scores, -INF), 1))
        new_rest_max = tl.maximum(rest_max, tl.max(tl.where(is_target, -INF, scores), 1))
        weights = exp(scores - tl.where(is_target, new_target_max[:, None], new_rest_max[:, None]))
        target_total = target_total * tl.exp(target_max - new_target_max) + tl.sum(tl.where(is_target, weights, 0.0), 1)
        rest_total = rest_total * tl.exp(rest_max - new_rest_max) + tl.sum(tl.where(is_target, 0.0, weights), 1)
        target_max, rest_max = new_target_max, new_rest_max

    slots = parts + query_rows * 2 * splits + split
    tl.store(slots, target_max + tl.log(target_total), mask=i < queries)
    tl.store(slots + splits, rest_max + tl.log(rest_total), mask=i < queries)


@triton.jit(do_not_specialize=["queries", "splits", "classes"])
def _loss_kernel(
    parts: tl.tensor,
    targets: tl.tensor,
    lse: tl.tensor,
    losses: tl.tensor,  # one a query, or with a reduction one a program
    divisors: tl.tensor,  # one a program
    queries: tl.tensor,  # of all episodes
    splits: tl.tensor,
    classes: tl.tensor,
    REDUCTION: tl.constexpr,
    SKIP_MISSING: tl.constexpr,
    QUERIES: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    program = tl.program_id(0)
    i = program.to(tl.int64) * QUERIES + tl.arange(0, QUERIES)
    target = merged(parts + i * 2 * splits, i < queries, splits, SPLITS)
    rest = merged(parts + i * 2 * splits + splits, i < queries, splits, SPLITS)
    tl.store(lse + 2 * i, target, mask=i < queries)
    tl.store(lse + 2 * i + 1, rest, mask=i < queries)

    target_class = tl.load(targets + i, mask=i < queries, other=-1)
    counted = target_class >= 0
    if SKIP_MISSING:
        counted = counted & (target != -INF)
    odds = tl.where((target == -INF) & (rest == -INF), INF, rest - target)
    loss = tl.where(odds > 0, odds, 0.0) + tl.log(1 + tl.exp(-tl.abs(odds)))
    loss = nan_where(tl.where(counted, loss, 0.0), (classes > 0) & (target_class >= classes))

    count = tl.sum(counted.to(tl.float32))
    is_alone = tl.num_programs(0) == 1  # otherwise the launcher adds the programs up, and divides
    if REDUCTION == "mean":
        tl.store(losses + program, tl.sum(loss) / tl.where(is_alone, tl.maximum(count, 1.0), 1.0))
        tl.store(divisors + program, tl.where(is_alone, tl.maximum(count, 1.0), count))
    else:
        tl.store(divisors + program, 1.0)
        if REDUCTION == "sum":
            tl.store(losses + program, tl.sum(loss))
        else:
            tl.store(losses + i, loss, mask=i < queries)


def loss(problem: Problem, terms: Terms, fuse_norms: bool, reduction: str) -> tuple[Tensor, Tensor, Tensor]:
    """The loss, the log-sum-exps and the divisor."""
    walk = Walk(problem, tiles.choose("loss", problem))
    parts = problem.query.new_empty(*problem.query.shape[:2], 2, walk.splits, dtype=torch.float32)
    walk.launch(
        _target_lse_kernel,
        terms,
        **scoring.scale_operands(problem),
        labels=problem.labels,
        targets=problem.targets,
        parts=parts,
        FUSE_NORMS=fuse_norms,
        LEAVE_OUT_SELF=problem.leave_out_self,
    )
    return _reduce(problem, parts, reduction)


def _reduce(problem: Problem, parts: Tensor, reduction: str) -> tuple[Tensor, Tensor, Tensor]:
    episodes, queries, _, splits = parts.shape
    # Few queries have many splits each, and the tile is better spent on those.
    query_tile = tiles.FEW_QUERIES if episodes * queries <= tiles.FEW_QUERIES else BLOCK_QUERIES
    programs = cdiv(episodes * queries, query_tile)
    each_program = () if programs == 1 else (programs,)
    lse, divisor = parts.new_empty(episodes, queries, 2), parts.new_empty(each_program)
    result = parts.new_empty((episodes, queries) if reduction == "none" else each_program)
    gpu.launch(
        _loss_kernel,
        programs,
        parts.device,
        parts=parts,
        targets=problem.targets,
        lse=lse,
        losses=result,
        divisors=divisor,
        queries=episodes * queries,
        splits=splits,
        classes=problem.num_classes,
        REDUCTION=reduction,
        SKIP_MISSING=problem.leave_out_self,
        QUERIES=query_tile,
        SPLITS=BLOCK_SPLITS * BLOCK_QUERIES // query_tile,
        num_warps=8,
    )
    if programs > 1:
        divisor = divisor.sum().clamp_(min=1) if reduction == "mean" else divisor[0]
        result = result if reduction == "none" else result.sum() / divisor
    return result, lse, divisor

"""A loss's last step: from each query's two log-sum-exps to its loss, and to their sum or mean."""

from typing import NamedTuple

import triton
import triton.language as tl

from fsl_kernels.fused import terms
from fsl_kernels.fused.gpu import cdiv
from fsl_kernels.fused.numerics import INF, LN_2, merged, nan_where
from fsl_kernels.fused.plans import Buffer, Plan
from fsl_kernels.fused.shapes import Shape
from fsl_kernels.fused.terms import Planes, store_term
from fsl_kernels.size_classes import FEW_QUERIES

BLOCK_QUERIES = 512
BLOCK_SPLITS = 8
BLOCK_SUMS = tl.constexpr(1024)


class LossBuffers(NamedTuple):
    losses: Buffer
    divisor: Buffer
    query_terms: Buffer


@triton.jit
def _store_total(
    loss: tl.tensor, divisor: tl.tensor, total: tl.tensor, count: tl.tensor, REDUCTION: tl.constexpr
) -> None:
    if REDUCTION == "parts":
        tl.store(loss + tl.program_id(0), total)
        tl.store(divisor + tl.program_id(0), count)
    else:
        count = tl.maximum(count, 1.0) if REDUCTION == "mean" else 1.0
        tl.store(loss, total / count)
        tl.store(divisor, count)


@triton.jit
def store_losses(
    planes: Planes,
    i: tl.tensor,  # within the episode
    slots: tl.tensor,  # within the batch
    valid: tl.tensor,
    target_classes: tl.tensor,
    norm: tl.tensor,
    target: tl.tensor,
    rest: tl.tensor,
    losses: tl.tensor,
    divisor: tl.tensor,
    classes: tl.tensor,
    SKIP_MISSING: tl.constexpr,
    REDUCTION: tl.constexpr,
) -> None:
    """Store each query's loss, `softplus(rest − target)`, or their total. A target with no rows gives no gradient."""
    counted = valid & (target_classes != terms.NO_CLASS)
    has_gradient = counted & (target != -INF)
    store_term(planes, terms.FIRST_LSE, i, tl.where(has_gradient, target, INF), valid)
    store_term(planes, terms.SECOND_LSE, i, tl.where(has_gradient & (rest != -INF), rest, INF), valid)
    store_term(planes, terms.WEIGHT, i, tl.where(has_gradient, norm / (1 + tl.exp2(target - rest)), 0.0), valid)

    if SKIP_MISSING:
        counted = has_gradient
    odds = tl.where((target == -INF) & (rest == -INF), INF, rest - target)
    loss = tl.where(odds > 0, odds, 0.0) * LN_2 + tl.log(1 + tl.exp2(-tl.abs(odds)))
    loss = nan_where(tl.where(counted, loss, 0.0), valid & (classes > 0) & (target_classes > classes))
    if REDUCTION == "none":
        tl.store(losses + slots, loss, mask=valid)
    else:
        _store_total(losses, divisor, tl.sum(loss), tl.sum(counted.to(tl.float32)), REDUCTION)


@triton.jit(do_not_specialize=["episodes", "queries", "classes", "splits"])
def _loss_kernel(
    parts: tl.tensor,
    query_terms: tl.tensor,
    losses: tl.tensor,
    divisor: tl.tensor,
    episodes: tl.tensor,
    queries: tl.tensor,
    classes: tl.tensor,
    splits: tl.tensor,
    SKIP_MISSING: tl.constexpr,
    REDUCTION: tl.constexpr,  # or "parts", for a sum and a count from each program
    QUERIES: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    slots = tl.program_id(0).to(tl.int64) * QUERIES + tl.arange(0, QUERIES)
    valid, i = slots // queries < episodes, slots % queries
    planes = terms.planes_of(query_terms, tl.where(valid, slots // queries, 0), queries, terms.QUERY_PLANES)
    target = merged(parts + slots * 2 * splits, valid, splits, SPLITS)
    rest = merged(parts + (slots * 2 + 1) * splits, valid, splits, SPLITS)
    targets, norm = terms.load_classes(planes, terms.TARGET, i), terms.load_term(planes, terms.NORM, i)
    store_losses(
        planes, i, slots, valid, targets, norm, target, rest, losses, divisor, classes, SKIP_MISSING, REDUCTION
    )


@triton.jit
def sum_all(values: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Return the sum of `count` values, added in a fixed order."""
    sums = tl.zeros((BLOCK_SUMS,), tl.float32)
    for start in range(0, count, BLOCK_SUMS):
        k = start + tl.arange(0, BLOCK_SUMS)
        sums += tl.load(values + k, mask=k < count, other=0.0)
    return tl.sum(sums)


@triton.jit(do_not_specialize=["count"])
def _total_kernel(
    sums: tl.tensor, counts: tl.tensor, loss: tl.tensor, divisor: tl.tensor, count: tl.tensor, REDUCTION: tl.constexpr
) -> None:
    _store_total(loss, divisor, sum_all(sums, count), sum_all(counts, count), REDUCTION)


def plan_reduction(plan: Plan, shape: Shape, parts: Buffer, splits: int, out: LossBuffers) -> None:
    """Merge `parts`, `[E, Q, 2, splits]`, into the loss."""
    count = shape.episodes * shape.queries
    # Few queries have many splits each, and the tile is better spent on those.
    block = FEW_QUERIES if count <= FEW_QUERIES else BLOCK_QUERIES
    programs = cdiv(count, block)
    is_last = programs == 1 or shape.reduction == "none"
    losses, divisor = (out.losses, out.divisor) if is_last else (plan.scratch(programs), plan.scratch(programs))
    plan.launch(
        _loss_kernel,
        programs,
        parts=parts,
        query_terms=out.query_terms,
        losses=losses,
        divisor=divisor,
        episodes=shape.episodes,
        queries=shape.queries,
        classes=shape.classes,
        splits=splits,
        SKIP_MISSING=shape.leave_out_self,
        REDUCTION=shape.reduction if is_last else "parts",
        QUERIES=block,
        SPLITS=BLOCK_SPLITS * BLOCK_QUERIES // block,
        num_warps=8,
    )
    if not is_last:
        totals = {"loss": out.losses, "divisor": out.divisor, "REDUCTION": shape.reduction}
        plan.launch(_total_kernel, 1, sums=losses, counts=divisor, count=programs, **totals)

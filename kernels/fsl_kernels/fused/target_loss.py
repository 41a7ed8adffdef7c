"""The matching, prototype and NCA losses: two running log-sum-exps a query, of its target's rows and of the rest.

The exact walk shifts each of the two by a maximum of its own, so that a far target keeps its digits. A large problem
first takes a quick walk, with one shift for both. The exact walk then follows only for tiles with a far target.
"""

from typing import Any

import triton
import triton.language as tl

from fsl_kernels.fused import terms, tiles
from fsl_kernels.fused.episode import Episode, load_scale
from fsl_kernels.fused.loss_reduction import LossBuffers, plan_reduction, store_losses
from fsl_kernels.fused.numerics import INF, LOWEST, SAFE_BITS, merged, unravel
from fsl_kernels.fused.operands import Operands, Walk
from fsl_kernels.fused.plans import Plan
from fsl_kernels.fused.scoring import COUNTS, Queries, hold_queries, score_tile, without_self
from fsl_kernels.fused.shapes import Shape

MERGE_STEP = tl.constexpr(16)


@triton.jit
def _exact_walk(
    episode: Episode,
    queries: Queries,
    first: tl.tensor,
    end: tl.tensor,
    METRIC: tl.constexpr,
    DIM: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    LEAVE_OUT_SELF: tl.constexpr,
) -> tl.tuple:
    """Return the log-sum-exps of each query's target and of the rest, each shifted by its own maximum."""
    target_max, target_total = tl.full(queries.norm.shape, LOWEST, tl.float32), tl.zeros_like(queries.norm)
    rest_max, rest_total = target_max, target_total
    for step in range(first, end):
        j = step * ROWS + tl.arange(0, ROWS)
        scores, classes = score_tile(episode, queries, j, METRIC, DIM, STEP, PRECISION)
        if LEAVE_OUT_SELF:
            scores = without_self(scores, queries.indices, j)
        is_target = classes[None, :] == queries.targets[:, None]
        new_target_max = tl.maximum(target_max, tl.max(tl.where(is_target, scores, -INF), 1))
        new_rest_max = tl.maximum(rest_max, tl.max(tl.where(is_target, -INF, scores), 1))
        weights = tl.exp2(scores - tl.where(is_target, new_target_max[:, None], new_rest_max[:, None]))
        target_total = target_total * tl.exp2(target_max - new_target_max) + tl.sum(
            tl.where(is_target, weights, 0.0), 1
        )
        rest_total = rest_total * tl.exp2(rest_max - new_rest_max) + tl.sum(tl.where(is_target, 0.0, weights), 1)
        target_max, rest_max = new_target_max, new_rest_max
    return target_max + tl.log2(target_total), rest_max + tl.log2(rest_total)


@triton.jit
def _quick_walk(
    episode: Episode,
    queries: Queries,
    first: tl.tensor,
    end: tl.tensor,
    METRIC: tl.constexpr,
    DIM: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    LEAVE_OUT_SELF: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tuple:
    """Return the same with one shift for both. Cosines need none beyond their bias, so their sums are elementwise."""
    maximum, target_total = tl.full(queries.norm.shape, LOWEST, tl.float32), tl.zeros_like(queries.norm)
    rest_total = target_total
    target_sums = tl.zeros((queries.norm.shape[0], ROWS), tl.float32)
    rest_sums = target_sums
    for step in tl.range(first, end, num_stages=STAGES):  # said here, it also fetches the terms ahead
        j = step * ROWS + tl.arange(0, ROWS)
        scores, classes = score_tile(episode, queries, j, METRIC, DIM, STEP, PRECISION)
        if LEAVE_OUT_SELF:
            scores = without_self(scores, queries.indices, j)
        is_target = classes[None, :] == queries.targets[:, None]
        if METRIC == "cosine":
            weights = tl.exp2(scores)
            target_sums = tl.where(is_target, target_sums + weights, target_sums)
            rest_sums = tl.where(is_target, rest_sums, rest_sums + weights)
        else:
            new_max = tl.maximum(maximum, tl.max(scores, 1))
            weights, ratio = tl.exp2(scores - new_max[:, None]), tl.exp2(maximum - new_max)
            target_total = target_total * ratio + tl.sum(tl.where(is_target, weights, 0.0), 1)
            rest_total = rest_total * ratio + tl.sum(tl.where(is_target, 0.0, weights), 1)
            maximum = new_max
    if METRIC == "cosine":
        maximum, target_total, rest_total = tl.zeros_like(maximum), tl.sum(target_sums, 1), tl.sum(rest_sums, 1)
    return maximum + tl.log2(target_total), maximum + tl.log2(rest_total)


@triton.jit
def _has_far_target(
    episode: Episode, queries: Queries, target: tl.tensor, rest: tl.tensor, METRIC: tl.constexpr
) -> tl.tensor:
    """Return whether the quick walk may have lost digits. A rest that underflows beside the target does not count."""
    if METRIC == "cosine":
        lowest = tl.where(terms.cosine_offset(episode) > 0, -SAFE_BITS, -INF)  # with no offset, nothing underflows
        is_far = (target < lowest) | (tl.maximum(target, rest) == INF)
    else:
        # Beside a NaN, a target that has underflowed would pass for a missing one, which NCA does not count.
        is_far = (target < rest - SAFE_BITS) | (rest != rest)
    return tl.max((is_far & (queries.targets != terms.NO_CLASS)).to(tl.int32)) > 0


@triton.jit(do_not_specialize=[*COUNTS, "quick_splits"])
def _target_lse_kernel(
    query: tl.tensor,
    support: tl.tensor,
    labels: tl.tensor,
    targets: tl.tensor,
    shift: tl.tensor,
    centre: tl.tensor,
    ready: tl.tensor,
    query_terms: tl.tensor,
    row_terms: tl.tensor,
    learned_scale: tl.tensor,
    fixed_scale: tl.tensor,
    queries: tl.tensor,
    rows: tl.tensor,
    classes: tl.tensor,
    label_stride: tl.tensor,
    target_stride: tl.tensor,
    splits: tl.tensor,
    span: tl.tensor,
    quick_parts: tl.tensor,
    quick_splits: tl.tensor,  # what a quick walk has found, if there was one
    parts: tl.tensor,  # [E, Q, 2, splits]; None if the one program is to finish the loss
    losses: tl.tensor,
    divisor: tl.tensor,
    METRIC: tl.constexpr,
    DIM: tl.constexpr,
    DTYPE: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
    FINDS_CENTRE: tl.constexpr,
    QUERIES: tl.constexpr,
    ROWS: tl.constexpr,
    LEAVE_OUT_SELF: tl.constexpr,
    REDUCTION: tl.constexpr,
    QUICK_STAGES: tl.constexpr,  # 0 for the exact walk
) -> None:
    index, split, tile = unravel(tl.program_id(0), tl.cdiv(queries, QUERIES), splits)
    episode = Episode(
        index,
        query,
        support,
        labels,
        targets,
        shift,
        centre,
        ready,
        query_terms,
        row_terms,
        load_scale(learned_scale, fixed_scale),
        queries,
        rows,
        classes,
        label_stride,
        target_stride,
    )
    held = hold_queries(episode, tile, split == 0, METRIC, DIM, STEP, DTYPE, QUERIES, FINDS_CENTRE)
    first, end = split * span, tl.minimum(split * span + span, tl.cdiv(rows, ROWS))
    pairs, valid = (index * queries + held.indices) * 2, held.indices < queries

    if QUICK_STAGES > 0:
        target, rest = _quick_walk(
            episode, held, first, end, METRIC, DIM, STEP, PRECISION, ROWS, LEAVE_OUT_SELF, QUICK_STAGES
        )
    elif quick_parts is None:
        target, rest = _exact_walk(episode, held, first, end, METRIC, DIM, STEP, PRECISION, ROWS, LEAVE_OUT_SELF)
    else:
        target = merged(quick_parts + pairs * quick_splits, valid, quick_splits, MERGE_STEP)
        rest = merged(quick_parts + (pairs + 1) * quick_splits, valid, quick_splits, MERGE_STEP)
        if _has_far_target(episode, held, target, rest, METRIC):
            target, rest = _exact_walk(episode, held, first, end, METRIC, DIM, STEP, PRECISION, ROWS, LEAVE_OUT_SELF)
        else:
            target, rest = tl.where(split == 0, target, -INF), tl.where(split == 0, rest, -INF)

    if parts is None:
        planes = terms.planes_of(query_terms, index, queries, terms.QUERY_PLANES)
        store_losses(
            planes,
            held.indices,
            held.indices,
            valid,
            held.targets,
            held.norm,
            target,
            rest,
            losses,
            divisor,
            classes,
            LEAVE_OUT_SELF,
            REDUCTION,
        )
    else:
        tl.store(parts + pairs * splits + split, target, mask=valid)
        tl.store(parts + (pairs + 1) * splits + split, rest, mask=valid)


def plan_loss(plan: Plan, shape: Shape, operands: Operands, out: LossBuffers) -> None:
    pairs = 2 * shape.episodes * shape.queries
    arguments: dict[str, Any] = {
        "quick_parts": None,
        "quick_splits": 0,
        "losses": None,
        "divisor": None,
        "LEAVE_OUT_SELF": shape.leave_out_self,
        "REDUCTION": None,
        "QUICK_STAGES": 0,
    }
    if shape.size_class == "large" and shape.is_narrow:  # wide rows wait for the tensor cores, whichever the walk
        quick = Walk(shape, tiles.choose("cosine_loss" if shape.metric == "cosine" else "quick_loss", shape))
        parts = plan.scratch(pairs * quick.splits)
        quick.launch(plan, _target_lse_kernel, operands, parts=parts, **arguments | {"QUICK_STAGES": quick.tile.stages})
        arguments |= {"quick_parts": parts, "quick_splits": quick.splits}
        operands = operands._replace(ready=None, query_terms=None)  # they are stored already
    elif shape.rows_are_classes and shape.is_small:
        whole = Walk(shape, tiles.choose("whole_loss", shape))
        if whole.programs == 1:  # the means have taken one launch, and this spares a third
            arguments |= {"losses": out.losses, "divisor": out.divisor, "REDUCTION": shape.reduction}
            whole.launch(plan, _target_lse_kernel, operands, parts=None, **arguments)
            return
    walk = Walk(shape, tiles.choose("loss", shape))
    parts = plan.scratch(pairs * walk.splits)
    walk.launch(plan, _target_lse_kernel, operands, parts=parts, **arguments)
    plan_reduction(plan, shape, parts, walk.splits, out)

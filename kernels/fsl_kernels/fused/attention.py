"""Attention's forward pass: a running softmax over the rows, times their values.

The kernel walks one split of the support set for one strip of the values. A second launch merges the splits.
"""

import triton
import triton.language as tl

from fsl_kernels.fused import terms, tiles
from fsl_kernels.fused.episode import Episode, load_rows, load_scale
from fsl_kernels.fused.gpu import cdiv
from fsl_kernels.fused.gradient_sums import splits_at_once
from fsl_kernels.fused.numerics import INF, LOWEST, in_two_bfloat16s, multiply, only_if, rounded, unravel
from fsl_kernels.fused.operands import Operands, Walk
from fsl_kernels.fused.plans import Buffer, Plan
from fsl_kernels.fused.scoring import COUNTS, Queries, hold_queries, score_tile
from fsl_kernels.fused.shapes import Shape

MERGE_TILE = 4096  # values that a program holds at once


@triton.jit
def _tile_sums(shares: tl.tensor, values: tl.tensor, PRECISION: tl.constexpr) -> tl.tuple:
    """Return each query's sum of its shares of the softmax, and of those shares times the values.

    They start from zero in each tile, since the tensor cores cut their running sums off and do not round them.
    """
    sums = tl.zeros((shares.shape[0], values.shape[1]), tl.float32)
    if values.dtype == tl.bfloat16:
        high, low = in_two_bfloat16s(shares)  # one would not do, since the result is float32
        sums = multiply(high, values, multiply(low, values, sums, PRECISION), PRECISION)
        ones = rounded(tl.full((shares.shape[1], 16), 1.0, tl.float32), tl.bfloat16)
        totals = multiply(low, ones, tl.zeros((shares.shape[0], 16), tl.float32), PRECISION)
        total = tl.max(multiply(high, ones, totals, PRECISION), 1)  # the tensor cores add them up for free
    else:
        total, sums = tl.sum(shares, 1), multiply(shares, values, sums, PRECISION)
    return total, sums


@triton.jit(do_not_specialize=COUNTS)
def _attention_kernel(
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
    values: tl.tensor,
    sum_parts: tl.tensor,  # [E, Q, splits, VALUES]: the sums of exp2(score − maximum) · value
    softmax_parts: tl.tensor,  # [E, Q, 2, splits]: the maximum, and the sum of exp2(score − maximum)
    METRIC: tl.constexpr,
    DIM: tl.constexpr,
    DTYPE: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
    FINDS_CENTRE: tl.constexpr,
    QUERIES: tl.constexpr,
    ROWS: tl.constexpr,
    VALUES: tl.constexpr,
    VALUE_STEP: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    STRIPS: tl.constexpr = (VALUES + VALUE_STEP - 1) // VALUE_STEP
    index, split, tile = unravel(tl.program_id(0) // STRIPS, tl.cdiv(queries, QUERIES), splits)
    strip = tl.program_id(0) % STRIPS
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
    found = hold_queries(episode, tile, (split == 0) & (strip == 0), METRIC, DIM, STEP, DTYPE, QUERIES, FINDS_CENTRE)
    is_first = (tile == 0) & (strip == 0)  # only one of the programs that see a row may store its terms
    held = Queries(found.indices, found.held, found.centre, found.targets, found.norm, found.factor, is_first)
    c = strip * VALUE_STEP + tl.arange(0, VALUE_STEP)

    maximum, total = tl.full((QUERIES,), LOWEST, tl.float32), tl.zeros((QUERIES,), tl.float32)
    sums = tl.zeros((QUERIES, VALUE_STEP), tl.float32)
    for step in tl.range(split * span, tl.minimum(split * span + span, tl.cdiv(rows, ROWS)), num_stages=STAGES):
        j = step * ROWS + tl.arange(0, ROWS)
        scores, _ = score_tile(episode, held, j, METRIC, DIM, STEP, PRECISION)
        new_max = tl.maximum(maximum, tl.max(scores, 1))
        shares, ratio = tl.exp2(scores - new_max[:, None]), tl.exp2(maximum - new_max)
        tile_total, tile_sums = _tile_sums(shares, load_rows(values, index * rows + j, j < rows, c, VALUES), PRECISION)
        maximum, total, sums = new_max, total * ratio + tile_total, sums * ratio[:, None] + tile_sums

    i, valid = index * queries + held.indices, held.indices < queries
    slots = sum_parts + (i * splits + split)[:, None] * VALUES + c[None, :]
    tl.store(slots, sums, mask=valid[:, None] & (c < VALUES)[None, :])
    tl.store(softmax_parts + 2 * i * splits + split, maximum, mask=only_if(strip == 0, valid))
    tl.store(softmax_parts + (2 * i + 1) * splits + split, total, mask=only_if(strip == 0, valid))


@triton.jit(do_not_specialize=["queries", "splits"])
def _attention_merge_kernel(
    sum_parts: tl.tensor,
    softmax_parts: tl.tensor,
    result: tl.tensor,
    kept_result: tl.tensor,  # a copy for the backward pass, since the caller may change the result; or None
    query_terms: tl.tensor,
    queries: tl.tensor,
    splits: tl.tensor,
    VALUES: tl.constexpr,
    VALUE_STEP: tl.constexpr,
    QUERIES: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    STRIPS: tl.constexpr = (VALUES + VALUE_STEP - 1) // VALUE_STEP
    episode, tile, strip = unravel(tl.program_id(0), STRIPS, tl.cdiv(queries, QUERIES))
    local, c = tile * QUERIES + tl.arange(0, QUERIES), strip * VALUE_STEP + tl.arange(0, VALUE_STEP)
    i, valid = (episode * queries + local)[:, None], local < queries

    maximum, total = tl.full((QUERIES,), LOWEST, tl.float32), tl.zeros((QUERIES,), tl.float32)
    sums = tl.zeros((QUERIES, VALUE_STEP), tl.float32)
    for start in range(0, splits, SPLITS):
        k = (start + tl.arange(0, SPLITS))[None, :]
        is_part = valid[:, None] & (k < splits)
        maxima = tl.load(softmax_parts + 2 * i * splits + k, mask=is_part, other=-INF)
        totals = tl.load(softmax_parts + (2 * i + 1) * splits + k, mask=is_part, other=0.0)
        slots = sum_parts + (i * splits + k)[:, :, None] * VALUES + c[None, None, :]
        parts = tl.load(slots, mask=is_part[:, :, None] & (c < VALUES)[None, None, :], other=0.0)
        new_max = tl.maximum(maximum, tl.max(maxima, 1))
        factors, ratio = tl.exp2(maxima - new_max[:, None]), tl.exp2(maximum - new_max)
        maximum, total = new_max, total * ratio + tl.sum(totals * factors, 1)
        sums = sums * ratio[:, None] + tl.sum(parts * factors[:, :, None], 1)

    means, mask = tl.div_rn(sums, total[:, None]), valid[:, None] & (c < VALUES)[None, :]
    tl.store(result + i * VALUES + c[None, :], means, mask=mask)
    if kept_result is not None:
        tl.store(kept_result + i * VALUES + c[None, :], means, mask=mask)
        planes = terms.planes_of(query_terms, episode, queries, terms.QUERY_PLANES)
        is_owner = only_if(strip == 0, valid)
        terms.store_term(planes, terms.FIRST_LSE, local, maximum, is_owner)
        terms.store_term(planes, terms.SECOND_LSE, local, 1 / total, is_owner)
        terms.store_term(planes, terms.WEIGHT, local, terms.load_term(planes, terms.NORM, local) / total, is_owner)


def plan_attention(plan: Plan, shape: Shape, operands: Operands, result: Buffer, kept_result: Buffer | None) -> None:
    strips = cdiv(shape.classes, shape.value_step)
    walk = Walk(shape, tiles.choose(tiles.attention_name(shape), shape), strips=strips)
    parts = shape.episodes * shape.queries * walk.splits
    shared = {
        "sum_parts": plan.scratch(parts * shape.classes),
        "softmax_parts": plan.scratch(2 * parts),
        "VALUES": shape.classes,
        "VALUE_STEP": shape.value_step,
    }
    walk.launch(plan, _attention_kernel, operands, values=operands.labels, STAGES=walk.tile.stages, **shared)
    splits = min(splits_at_once(walk.splits), MERGE_TILE // shape.value_step)
    queries = min(MERGE_TILE // (splits * shape.value_step), terms.PAD.value)
    plan.launch(
        _attention_merge_kernel,
        shape.episodes * cdiv(shape.queries, queries) * strips,
        **shared,
        result=result,
        kept_result=kept_result,
        query_terms=operands.query_terms,
        queries=shape.queries,
        splits=walk.splits,
        QUERIES=queries,
        SPLITS=splits,
        num_warps=8,
    )

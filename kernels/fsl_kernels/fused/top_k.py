"""Each query's k best rows.

A score and its row's index are packed into one 64-bit key that orders as (score, −index). No two keys are equal, so
ties go to the lower index however the rows are split, and a pass can go on below the last key of the one before.
"""

from math import inf

import torch
import triton
import triton.language as tl
from torch import Tensor

from fsl_kernels.fused import scoring, tiles
from fsl_kernels.fused.gpu import next_power_of_2
from fsl_kernels.fused.numerics import unravel
from fsl_kernels.fused.scoring import Side, Terms, Walk, dot_tile, hold_queries, unscaled_scores
from fsl_kernels.problem import Problem

MAX_K_PER_PASS = 64
MIN_STEPS = 4
SIGN, LOW_HALF = 0x7FFFFFFF, 0xFFFFFFFF
NO_KEY = tl.constexpr(-(2**63) + 1)  # this and the next few lie below the key of any score


@triton.jit
def _keys(scores: tl.tensor, indices: tl.tensor) -> tl.tensor:
    bits = tl.where(scores == 0, 0, scores.to(tl.int32, bitcast=True))  # -0.0 ties with 0.0
    ordered = tl.where(scores != scores, 0x7FC00000, tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits))  # NaN comes first
    return (ordered.to(tl.int64) << 32) | (0x7FFFFFFF - indices).to(tl.int64)[None, :]


@triton.jit(do_not_specialize=["queries", "rows", "k", "splits", "span"])
def _top_k_kernel(
    query: tl.tensor,
    support: tl.tensor,
    centre: tl.tensor,
    query_terms: tl.tensor,
    support_terms: tl.tensor,
    labels: tl.tensor,  # None, as is `order`, unless the support set was prepared
    order: tl.tensor,
    upper_bounds: tl.tensor,  # [E, Q]; None in the first pass
    out: tl.tensor,  # [E, Q, splits, k], in no order
    queries: tl.tensor,
    rows: tl.tensor,
    k: tl.tensor,
    splits: tl.tensor,
    span: tl.tensor,
    METRIC: tl.constexpr,
    DIM: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
    FUSE_NORMS: tl.constexpr,
    QUERIES: tl.constexpr,
    ROWS: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    episode, split, tile = unravel(tl.program_id(0), tl.cdiv(queries, QUERIES), splits)
    i, slot = tile * QUERIES + tl.arange(0, QUERIES), tl.arange(0, SLOTS)
    query_rows = episode * queries + i
    query_side = Side(query, query_terms, query_rows, i < queries, centre, episode)
    held = hold_queries(query_side, DIM, STEP)
    in_use = (i < queries)[:, None] & (slot < k)[None, :]
    best = tl.where(in_use, NO_KEY + slot.to(tl.int64)[None, :], -NO_KEY)  # a slot not in use is never the worst

    for start in range(split * span, tl.minimum(split * span + span, rows), ROWS):
        j = start + tl.arange(0, ROWS)
        side = Side(support, support_terms, episode * rows + j, j < rows, centre, episode)
        dots, query_term, support_term = dot_tile(query_side, held, side, METRIC, DIM, STEP, PRECISION, FUSE_NORMS)
        indices, valid = j, j < rows
        if order is not None:
            indices = tl.load(order + episode * rows + j, mask=valid, other=0).to(tl.int32)
            valid = tl.load(labels + episode * rows + j, mask=valid, other=-1) >= 0
        keys = tl.where(valid[None, :], _keys(unscaled_scores(dots, query_term, support_term, METRIC), indices), NO_KEY)
        if upper_bounds is not None:
            keys = tl.where(keys < tl.load(upper_bounds + query_rows, mask=i < queries, other=0)[:, None], keys, NO_KEY)

        # The tile's best replaces the worst so far, until it no longer beats it: soon, most tiles end here at once.
        top, worst = tl.max(keys, 1)[:, None], tl.min(best, 1)[:, None]
        while tl.max((top > worst).to(tl.int32)) > 0:
            best = tl.where((best == worst) & (top > worst), top, best)
            keys = tl.where(keys == top, NO_KEY, keys)
            top, worst = tl.max(keys, 1)[:, None], tl.min(best, 1)[:, None]

    tl.store(out + (query_rows[:, None] * splits + split) * k + slot[None, :], best, mask=in_use)


def nearest(problem: Problem, order: Tensor | None, k: int) -> tuple[Tensor, Tensor]:
    problem = scoring.contiguous(problem)
    fuse_norms = scoring.fuses_norms(problem)
    terms = Terms() if fuse_norms else scoring.make_terms(problem, compute_now=True)
    walk = Walk(problem, tiles.choose("nearest", problem), MIN_STEPS)
    found: list[Tensor] = []
    for done in range(0, k, MAX_K_PER_PASS):
        count = min(k - done, MAX_K_PER_PASS)
        out = problem.labels.new_empty(*problem.query.shape[:2], walk.splits * count)
        walk.launch(
            _top_k_kernel,
            terms,
            labels=None if order is None else problem.labels,
            order=order,
            upper_bounds=found[-1][..., -1].contiguous() if found else None,
            out=out,
            k=count,
            FUSE_NORMS=fuse_norms,
            SLOTS=max(next_power_of_2(count), 16),
        )
        found.append(out.topk(count).values)
    keys = found[0] if len(found) == 1 else torch.cat(found, -1)

    ordered, missing = (keys >> 32).int(), keys <= NO_KEY.value + MAX_K_PER_PASS
    scores = ordered.where(ordered >= 0, ordered ^ SIGN).view(torch.float32)
    return scores.masked_fill_(missing, -inf), (SIGN - (keys & LOW_HALF)).masked_fill_(missing, -1)

"""Each query's k best rows.

A score and its row's index are packed into one 64-bit key that orders as (score, −index). No two keys are equal, so
ties go to the lower index however the rows are split, and a pass can go on below the last key of the one before. Scores
are compared in 32 bits first, and only a tile's best get keys.
"""

import torch
import triton
import triton.language as tl

from fsl_kernels.fused import plans, terms, tiles
from fsl_kernels.fused.episode import Episode, load_rows, load_scale, load_vector
from fsl_kernels.fused.forward import given_operands
from fsl_kernels.fused.gpu import cdiv
from fsl_kernels.fused.numerics import INF, nan_where, unravel
from fsl_kernels.fused.operands import Walk, kept_buffers, kept_floats, with_kept
from fsl_kernels.fused.plans import Plan
from fsl_kernels.fused.preparation import plan_preparation
from fsl_kernels.fused.scoring import COUNTS, Queries, Rows, dot_tile, dots_and_terms, hold_queries, row_planes
from fsl_kernels.fused.shapes import Shape

MAX_K_PER_PASS = 32
MIN_STEPS = 4
MERGE_TILE = tl.constexpr(2048)  # keys that a program holds at once
NO_ROW = tl.constexpr(0x7FFFFFFF)
SIGN = tl.constexpr(-(2**31))
NO_RANK = tl.constexpr(-0x7FFFFFFF)  # below the rank of any score
NO_KEY = tl.constexpr(-(2**63) + 1)  # this and the next few lie below the key of any score


@triton.jit
def _ranks(scores: tl.tensor) -> tl.tensor:
    """Return integers that order as the scores do, with NaN first."""
    bits = scores.to(tl.int32, bitcast=True)
    return tl.where(scores != scores, 0x7FC00000, tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits))  # -0.0 ties with 0.0


@triton.jit
def _scores(ranks: tl.tensor) -> tl.tensor:
    return tl.where(ranks < 0, -ranks | SIGN, ranks).to(tl.float32, bitcast=True)


@triton.jit
def _keys(ranks: tl.tensor, indices: tl.tensor) -> tl.tensor:
    keys = (ranks.to(tl.int64) << 32) | (indices ^ NO_ROW).to(tl.int64)
    return tl.where((ranks == NO_RANK) | (indices == NO_ROW), NO_KEY, keys)


@triton.jit
def _larger(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    return tl.maximum(first, second, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _top_of_tile(scores: tl.tensor, indices: tl.tensor) -> tl.tuple:
    """Return each query's best score, and the lowest index that has it."""
    top = tl.reduce(scores, 1, _larger)
    # One comparison finds both: NaN is not at or below infinity, and only the top is not at or below the next float.
    below = tl.where(top != top, INF, _scores(_ranks(top) - 1))
    return top, tl.min(tl.where(scores <= below[:, None], NO_ROW, indices[None, :]), 1)


@triton.jit
def _insert_best(best: tl.tensor, ranks: tl.tensor, indices: tl.tensor) -> tl.tensor:
    """Let the tile's best replace the worst so far, until it no longer beats it. Soon most tiles end at once."""
    top, worst = tl.max(ranks, 1), tl.min(best, 1)
    while tl.max(((top != NO_RANK) & (top >= (worst >> 32))).to(tl.int32)) > 0:
        index = tl.min(tl.where(ranks == top[:, None], indices[None, :], NO_ROW), 1)
        key = _keys(top, index)
        best = tl.where((best == worst[:, None]) & (key > worst)[:, None], key[:, None], best)
        ranks = tl.where((indices[None, :] == index[:, None]) | (key <= worst)[:, None], NO_RANK, ranks)
        top, worst = tl.max(ranks, 1), tl.min(best, 1)
    return best


@triton.jit
def _tile_scores(
    episode: Episode,
    queries: Queries,
    order: tl.tensor,
    j: tl.tensor,
    METRIC: tl.constexpr,
    DIM: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
    IS_WHOLE: tl.constexpr,  # whether the tile is known to have no padding
) -> tl.tuple:
    """Return scores that still lack the queries' norms, and the rows' indices as the caller knows them."""
    if IS_WHOLE and episode.labels is None:
        dots = dot_tile(episode, queries, j, tl.full(j.shape, True, tl.int1), DIM, STEP, PRECISION)
        rows = Rows(None, terms.load_term(row_planes(episode), terms.TERM, j), tl.zeros(j.shape, tl.float32))
    else:
        dots, rows = dots_and_terms(episode, queries, j, METRIC, DIM, STEP, PRECISION, False)
    if METRIC == "cosine":
        scores = tl.fma(dots, rows.term[None, :], rows.bias[None, :])
    else:
        scores = dots - (rows.term - rows.bias)[None, :]
    if order is not None:
        indices = tl.load(order + episode.index * episode.rows + j, mask=j < episode.rows, other=0).to(tl.int32)
        indices = tl.where(rows.classes == terms.NO_CLASS, NO_ROW, indices)
    else:
        indices = tl.where(j < episode.rows, j, NO_ROW)
    return scores, indices


@triton.jit
def _best_key(
    episode: Episode,
    queries: Queries,
    order: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    METRIC: tl.constexpr,
    DIM: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    IS_WHOLE: tl.constexpr,
) -> tl.tensor:
    """Return each query's best key, by a running maximum. This is the walk for k = 1."""
    best = tl.full(queries.norm.shape, NO_KEY, tl.int64)
    for step in range(first, end):
        j = step * ROWS + tl.arange(0, ROWS)
        scores, indices = _tile_scores(episode, queries, order, j, METRIC, DIM, STEP, PRECISION, IS_WHOLE)
        if IS_WHOLE:  # places within the tile are the same at every step
            top, place = _top_of_tile(scores, tl.arange(0, ROWS))
            row = step * ROWS + place
        else:  # a bias of -inf is not enough, since an infinite query makes NaN of the padding's zeros
            top, row = _top_of_tile(tl.where(indices[None, :] == NO_ROW, -INF, scores), indices)
        best = tl.maximum(best, _keys(_ranks(top * queries.norm), row))
    return best


@triton.jit(do_not_specialize=[*COUNTS, "k"])
def _top_k_kernel(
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
    k: tl.tensor,
    order: tl.tensor,  # None unless the support set was prepared
    bounds: tl.tensor,  # [E, Q]: the last keys of the pass before; None in the first
    out: tl.tensor,  # [E, Q, splits, k], in no order
    METRIC: tl.constexpr,
    DIM: tl.constexpr,
    DTYPE: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
    FINDS_CENTRE: tl.constexpr,
    QUERIES: tl.constexpr,
    ROWS: tl.constexpr,
    SLOTS: tl.constexpr,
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
    query_rows, valid = index * queries + held.indices, held.indices < queries
    first, end = split * span, tl.minimum(split * span + span, tl.cdiv(rows, ROWS))
    if SLOTS == 1:
        best = tl.full((QUERIES,), NO_KEY, tl.int64)
        if order is None:  # only the last tile has padding
            whole = tl.minimum(end, rows // ROWS)
            best = _best_key(episode, held, order, first, whole, METRIC, DIM, STEP, PRECISION, ROWS, True)
            first = whole
        rest = _best_key(episode, held, order, first, end, METRIC, DIM, STEP, PRECISION, ROWS, False)
        best = tl.maximum(best, rest)
        tl.store(out + query_rows * splits + split, best, mask=valid)
    else:
        slot = tl.arange(0, SLOTS)
        in_use = valid[:, None] & (slot < k)[None, :]
        best = tl.where(in_use, slot.to(tl.int64)[None, :] + NO_KEY, -NO_KEY)  # a slot not in use is never the worst
        for step in range(first, end):
            scores, indices = _tile_scores(
                episode, held, order, step * ROWS + tl.arange(0, ROWS), METRIC, DIM, STEP, PRECISION, False
            )
            is_row = indices < rows
            ranks = tl.where(is_row[None, :], _ranks(scores * held.norm[:, None]), NO_RANK)
            if bounds is not None:
                bound = tl.load(bounds + query_rows, mask=valid, other=0)[:, None]
                ranks = tl.where(_keys(ranks, indices[None, :]) < bound, ranks, NO_RANK)
            best = _insert_best(best, ranks, indices)
        tl.store(out + (query_rows[:, None] * splits + split) * k + slot[None, :], best, mask=in_use)


@triton.jit
def _squared_lengths(
    query: tl.tensor, centre: tl.tensor, episode: tl.tensor, i: tl.tensor, valid: tl.tensor, DIM: tl.constexpr
) -> tl.tensor:
    """Return `|q − centre|²`, which the keys of squared distances leave out."""
    STEP: tl.constexpr = MERGE_TILE // i.shape[0]
    squares = tl.zeros((i.shape[0], STEP), tl.float32)
    for start in range(0, DIM, STEP):
        dims = start + tl.arange(0, STEP)
        moved = load_rows(query, i, valid, dims, DIM).to(tl.float32) - load_vector(centre, episode, dims, DIM)[None, :]
        squares += moved * moved
    return tl.sum(squares, 1)


@triton.jit(do_not_specialize=["queries", "candidates", "first", "count", "k"])
def _best_first_kernel(
    query: tl.tensor,  # None unless the scores are squared distances, or padding may leave places empty
    centre: tl.tensor,
    keys: tl.tensor,  # [E, Q, candidates]
    bounds: tl.tensor,
    scores: tl.tensor,
    indices: tl.tensor,
    queries: tl.tensor,
    candidates: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    k: tl.tensor,
    METRIC: tl.constexpr,
    DIM: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Fill `count` of each query's k places from `first` on, with its best keys in order."""
    episode, _, tile = unravel(tl.program_id(0), tl.cdiv(queries, QUERIES), 1)
    local = tile * QUERIES + tl.arange(0, QUERIES)
    i, valid = episode * queries + local, local < queries
    if query is not None:
        squares = _squared_lengths(query, centre, episode, i, valid, DIM)
    last = tl.full((QUERIES,), -NO_KEY, tl.int64)
    for place in range(first, first + count):
        best = tl.full((QUERIES,), NO_KEY, tl.int64)
        for start in range(0, candidates, KEYS):
            c = (start + tl.arange(0, KEYS))[None, :]
            found = tl.load(keys + i[:, None] * candidates + c, mask=valid[:, None] & (c < candidates), other=NO_KEY)
            best = tl.maximum(best, tl.max(tl.where(found < last[:, None], found, NO_KEY), 1))
        last, rank = best, (best >> 32).to(tl.int32)
        is_missing, score = rank < NO_RANK, _scores(rank)
        if METRIC == "sqeuclidean":
            score = tl.minimum(score - squares, 0.0, propagate_nan=tl.PropagateNan.ALL)
        score = tl.where(is_missing, -INF, score)
        if query is not None:
            score = nan_where(score, squares != squares)  # a NaN in the query shows in the empty places too
        tl.store(scores + i * k + place, score, mask=valid)
        tl.store(indices + i * k + place, tl.where(is_missing, -1, (best & NO_ROW) ^ NO_ROW), mask=valid)
    tl.store(bounds + i, last, mask=valid)


@plans.cached
def nearest_plan(fields: tuple, k: int, is_sorted: bool) -> Plan:
    """Plan the search. Its run takes what a forward one does, and then where the rows stood if they were sorted."""
    shape = Shape(*fields)._replace(classes=0)
    plan, queries = Plan(shape.device), shape.episodes * shape.queries
    operands, order = given_operands(plan, shape), plan.given(torch.int64 if is_sorted else None)
    scores = plan.output(*shape.query_size[:-1], k)
    indices = plan.output(*shape.query_size[:-1], k, dtype=torch.int64)
    if not shape.is_small:
        floats = kept_floats(shape, with_ready=not shape.is_narrow)
        operands = with_kept(operands, kept_buffers(shape, plan.scratch(floats), with_ready=not shape.is_narrow))
        plan_preparation(plan, shape, operands, of_rows=not shape.is_prepared, scaled=False)

    walk = Walk(shape, tiles.choose("nearest_one" if k == 1 else "nearest", shape), MIN_STEPS)
    per_pass = min(k, MAX_K_PER_PASS)
    keys, bounds = plan.scratch(queries * walk.splits * per_pass, torch.int64), plan.scratch(queries, torch.int64)
    slots = min(size for size in (1, 8, MAX_K_PER_PASS) if size >= per_pass)  # few sizes keep the compilations few
    for first in range(0, k, per_pass):
        count = min(k - first, per_pass)
        walk.launch(
            plan, _top_k_kernel, operands, k=count, order=order, bounds=bounds if first else None, out=keys, SLOTS=slots
        )
        key_tile = 64 if walk.splits * count <= 256 else MERGE_TILE.value
        query_tile = MERGE_TILE.value // key_tile
        plan.launch(
            _best_first_kernel,
            shape.episodes * cdiv(shape.queries, query_tile),
            query=operands.query if shape.metric == "sqeuclidean" or is_sorted else None,
            centre=operands.centre,
            keys=keys,
            bounds=bounds,
            scores=scores,
            indices=indices,
            queries=shape.queries,
            candidates=walk.splits * count,
            first=first,
            count=count,
            k=k,
            METRIC=shape.metric,
            DIM=shape.width,
            QUERIES=query_tile,
            KEYS=key_tile,
            num_warps=8,
        )
    return plan

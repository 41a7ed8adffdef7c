"""Each class's log-sum-exp over a large support set.

Each column of a tile holds rows of one class, and the loop takes the next row of every column. The running
log-sum-exp is then elementwise: no reduction across a tile, no one-hot product and no atomics.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fsl_kernels.fused import gpu, scoring, tiles
from fsl_kernels.fused.columns import column_length
from fsl_kernels.fused.gpu import cdiv
from fsl_kernels.fused.numerics import INF, LOWEST, exp, unravel
from fsl_kernels.fused.scoring import Side, Terms, hold_queries, load_scale, score_tile
from fsl_kernels.problem import Problem

MIN_STEPS = 4


@triton.jit(do_not_specialize=["queries", "rows", "columns", "splits", "span"])
def _column_lse_kernel(
    query: tl.tensor,
    support: tl.tensor,
    centre: tl.tensor,
    query_terms: tl.tensor,
    support_terms: tl.tensor,
    learned_scale: tl.tensor,
    fixed_scale: tl.tensor,
    table: tl.tensor,
    order: tl.tensor,  # None if the rows themselves are sorted
    parts: tl.tensor,  # [E, Q, columns, splits]
    queries: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    splits: tl.tensor,
    span: tl.tensor,
    METRIC: tl.constexpr,
    DIM: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
    QUERIES: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    episode, column_split, tile = unravel(tl.program_id(0), tl.cdiv(queries, QUERIES), tl.cdiv(columns, ROWS) * splits)
    split = column_split % splits
    i = tile * QUERIES + tl.arange(0, QUERIES)
    column = column_split // splits * ROWS + tl.arange(0, ROWS)
    query_side = Side(query, query_terms, episode * queries + i, i < queries, centre, episode)
    held = hold_queries(query_side, DIM, STEP)
    entries = table + episode * 3 * columns + column
    first = tl.load(entries, mask=column < columns, other=0)
    step = tl.load(entries + columns, mask=column < columns, other=0)
    length = tl.load(entries + 2 * columns, mask=column < columns, other=0)
    scale = load_scale(learned_scale, fixed_scale)

    maximum, total = tl.full((QUERIES, ROWS), LOWEST, tl.float32), tl.zeros((QUERIES, ROWS), tl.float32)
    for member in range(split * span, tl.minimum(split * span + span, tl.max(length))):
        valid = member < length
        indices = episode * rows + (first + member * step)
        if order is not None:
            indices = episode * rows + tl.load(order + indices, mask=valid, other=0)
        side = Side(support, support_terms, indices, valid, centre, episode)
        scores = score_tile(query_side, held, side, tile, member, METRIC, DIM, STEP, PRECISION, False)
        scores = tl.where(valid[None, :], scale * scores, -INF)
        # Either the score or the maximum is the new maximum, so one exp does for both.
        ratio = exp(-tl.abs(scores - maximum))
        total = tl.where(scores > maximum, total * ratio + 1, total + ratio)
        maximum = tl.maximum(maximum, scores)

    slots = parts + ((episode * queries + i)[:, None] * columns + column[None, :]) * splits + split
    tl.store(slots, maximum + tl.log(total), mask=(i < queries)[:, None] & (column < columns)[None, :])


def column_parts(problem: Problem, terms: Terms, table: Tensor, order: Tensor | None) -> Tensor:
    """`[E, Q, columns, splits]`."""
    episodes, queries, rows, _ = problem.sizes
    device, tile, columns = problem.query.device, tiles.choose("columns", problem), table.shape[2]
    programs = episodes * cdiv(queries, tile.queries) * cdiv(columns, tile.rows)
    splits, steps = tiles.split(column_length(rows), programs, tile, device, MIN_STEPS)
    parts = problem.query.new_empty(episodes, queries, columns, splits, dtype=torch.float32)
    gpu.launch(
        _column_lse_kernel,
        programs * splits,
        device,
        **scoring.operands(problem, terms, tile),
        **scoring.scale_operands(problem),
        table=table,
        order=order,
        parts=parts,
        columns=columns,
        splits=splits,
        span=steps,
    )
    return parts

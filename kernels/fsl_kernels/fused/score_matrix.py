"""The one kernel that writes scores out: where they are the result, and a bounded chunk for a wide backward pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fsl_kernels.fused import gpu, scoring, tiles
from fsl_kernels.fused.gpu import cdiv
from fsl_kernels.fused.numerics import INF, unravel
from fsl_kernels.fused.scoring import Side, Terms, dot_tile, load_scale, score_tile
from fsl_kernels.problem import Problem


@triton.jit(do_not_specialize=["queries", "rows"])
def _score_matrix_kernel(
    query: tl.tensor,
    support: tl.tensor,
    centre: tl.tensor,
    query_terms: tl.tensor,
    support_terms: tl.tensor,
    learned_scale: tl.tensor,
    fixed_scale: tl.tensor,
    labels: tl.tensor,  # None asks for the bare dot products
    out: tl.tensor,  # [E, Q, S]
    queries: tl.tensor,
    rows: tl.tensor,
    METRIC: tl.constexpr,
    DIM: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
    FUSE_NORMS: tl.constexpr,
    QUERIES: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    episode, row_tile, tile = unravel(tl.program_id(0), tl.cdiv(queries, QUERIES), tl.cdiv(rows, ROWS))
    i = tile * QUERIES + tl.arange(0, QUERIES)
    j = row_tile * ROWS + tl.arange(0, ROWS)
    query_side = Side(query, query_terms, episode * queries + i, i < queries, centre, episode)
    side = Side(support, support_terms, episode * rows + j, j < rows, centre, episode)
    if labels is None:
        values, _, _ = dot_tile(query_side, None, side, METRIC, DIM, STEP, PRECISION, False)
    else:
        values = score_tile(query_side, None, side, tile, row_tile, METRIC, DIM, STEP, PRECISION, FUSE_NORMS)
        valid = tl.load(labels + episode * rows + j, mask=j < rows, other=-1) >= 0
        values = tl.where(valid[None, :], load_scale(learned_scale, fixed_scale) * values, -INF)
    slots = out + (episode * queries + i)[:, None] * rows + j[None, :]
    tl.store(slots, values, mask=(i < queries)[:, None] & (j < rows)[None, :])


def dot_products(problem: Problem) -> Tensor:
    return scores(problem._replace(learned_scale=None, metric="dot"), Terms(), None, False)


def scores(problem: Problem, terms: Terms, labels: Tensor | None, fuse_norms: bool) -> Tensor:
    episodes, queries, rows, _ = problem.sizes
    tile = tiles.choose("scores", problem)
    out = problem.query.new_empty(episodes, queries, rows, dtype=torch.float32)
    gpu.launch(
        _score_matrix_kernel,
        episodes * cdiv(queries, tile.queries) * cdiv(rows, tile.rows),
        out.device,
        **scoring.operands(problem, terms, tile),
        **scoring.scale_operands(problem),
        labels=labels,
        out=out,
        FUSE_NORMS=fuse_norms,
    )
    return out

"""Writes out a bounded chunk of dot products, for the backward pass over wide rows."""

import triton
import triton.language as tl

from fsl_kernels.fused import terms, tiles
from fsl_kernels.fused.episode import Episode
from fsl_kernels.fused.gpu import cdiv
from fsl_kernels.fused.numerics import unravel
from fsl_kernels.fused.operands import Operands
from fsl_kernels.fused.plans import Buffer, Plan
from fsl_kernels.fused.scoring import row_planes, wide_dots
from fsl_kernels.fused.shapes import Shape


@triton.jit(do_not_specialize=["queries", "rows", "first_block", "chunk_rows"])
def _dots_kernel(
    query: tl.tensor,  # the ready queries
    support: tl.tensor,
    centre: tl.tensor,
    row_terms: tl.tensor,
    out: tl.tensor,  # [E, Q, stride]
    stride: tl.tensor,
    first_block: tl.tensor,
    chunk_rows: tl.tensor,
    queries: tl.tensor,
    rows: tl.tensor,
    DIM: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
    QUERIES: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    index, row_tile, tile = unravel(tl.program_id(0), tl.cdiv(queries, QUERIES), tl.cdiv(chunk_rows, ROWS))
    episode = Episode(
        index, None, support, None, None, None, centre, query, None, row_terms, None, queries, rows, None, None, None
    )
    i, column = tile * QUERIES + tl.arange(0, QUERIES), row_tile * ROWS + tl.arange(0, ROWS)
    j = first_block * terms.PAD + column
    valid = terms.load_classes(row_planes(episode), terms.CLASS, j) != terms.NO_CLASS
    dots = wide_dots(episode, i, j, valid, DIM, STEP, PRECISION)
    slots = out + (index * queries + i)[:, None] * stride + column[None, :]
    tl.store(slots, dots, mask=(i < queries)[:, None] & (column < stride)[None, :])


def stride_of(rows: int) -> int:
    """Return the distance between queries' dot products: a multiple of 16, so that they are loaded as vectors."""
    return cdiv(rows, 16) * 16


def plan_dots(plan: Plan, shape: Shape, operands: Operands, rows: slice, out: Buffer) -> None:
    tile, count = tiles.choose("dots", shape), rows.stop - rows.start
    plan.launch(
        _dots_kernel,
        shape.episodes * cdiv(shape.queries, tile.queries) * cdiv(count, tile.rows),
        query=operands.ready,
        support=operands.support,
        centre=operands.centre,
        row_terms=operands.row_terms,
        out=out,
        stride=stride_of(count),
        first_block=rows.start // terms.PAD.value,
        chunk_rows=count,
        queries=shape.queries,
        rows=shape.rows,
        DIM=shape.width,
        STEP=shape.step,
        PRECISION=shape.dot_precision,
        QUERIES=tile.queries,
        ROWS=tile.rows,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )

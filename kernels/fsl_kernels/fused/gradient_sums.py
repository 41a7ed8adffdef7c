"""The backward pass's last launch: adds up the splits' gradients, and spreads each prototype's over its rows."""

from typing import NamedTuple

import triton
import triton.language as tl

from fsl_kernels.fused.episode import load_labels
from fsl_kernels.fused.gpu import cdiv
from fsl_kernels.fused.loss_reduction import sum_all
from fsl_kernels.fused.numerics import rounded, unravel
from fsl_kernels.fused.plans import Buffer, Plan
from fsl_kernels.fused.shapes import Shape, strip

TILE = 4096  # values that a program holds at once


class Sum(NamedTuple):
    """A gradient in float32 parts, and where their sum belongs."""

    parts: Buffer | None = None
    splits: int = 0  # the number of parts
    out: Buffer | None = None


@triton.jit
def _sum_splits(
    parts: tl.tensor,
    episode: tl.tensor,
    splits: tl.tensor,
    count: tl.tensor,
    indices: tl.tensor,
    valid: tl.tensor,
    dims: tl.tensor,
    DIM: tl.constexpr,
    SPLITS: tl.constexpr,
) -> tl.tensor:
    """Return these rows of `parts`, which is `[E, splits, count, DIM]`, added over the splits in a fixed order."""
    sums = tl.zeros((SPLITS, indices.shape[0], dims.shape[0]), tl.float32)
    for start in range(0, splits, SPLITS):
        k = (start + tl.arange(0, SPLITS))[:, None, None]
        slots = parts + ((episode * splits + k) * count + indices[None, :, None]) * DIM + dims[None, None, :]
        sums += tl.load(slots, mask=(k < splits) & valid[None, :, None] & (dims < DIM)[None, None, :], other=0.0)
    return tl.sum(sums, 0)


@triton.jit
def _store_rows(
    out: tl.tensor,
    episode: tl.tensor,
    count: tl.tensor,
    indices: tl.tensor,
    dims: tl.tensor,
    values: tl.tensor,
    DIM: tl.constexpr,
) -> None:
    slots = out + (episode * count + indices)[:, None] * DIM + dims[None, :]
    tl.store(slots, rounded(values, out.dtype.element_ty), mask=(indices < count)[:, None] & (dims < DIM)[None, :])


@triton.jit(
    do_not_specialize=[
        *["query_splits", "support_splits", "scale_count", "queries", "rows", "classes", "label_stride"],
        *["query_tiles", "row_tiles"],
    ]
)
def _gradient_sums_kernel(
    query_parts: tl.tensor,
    query_splits: tl.tensor,
    query_out: tl.tensor,  # None where there are parts if the queries are the support rows, and add to theirs
    support_parts: tl.tensor,
    support_splits: tl.tensor,
    support_out: tl.tensor,
    scale_parts: tl.tensor,
    scale_count: tl.tensor,
    scale_out: tl.tensor,
    labels: tl.tensor,
    counts: tl.tensor,  # None unless the support's parts are those of the class means
    queries: tl.tensor,
    rows: tl.tensor,
    classes: tl.tensor,
    label_stride: tl.tensor,
    query_tiles: tl.tensor,
    row_tiles: tl.tensor,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    QUERY_SPLITS: tl.constexpr,
    QUERIES: tl.constexpr,
    ROW_SPLITS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    if scale_out is not None:  # noqa: SIM102 (decided when it is compiled; the next test, when it runs)
        if tl.program_id(0) == 0:
            tl.store(scale_out, sum_all(scale_parts, scale_count))
    episode, tile, own_strip = unravel(
        tl.program_id(0), (DIM + WIDTH - 1) // WIDTH, tl.maximum(query_tiles + row_tiles, 1)
    )
    dims = own_strip * WIDTH + tl.arange(0, WIDTH)
    if query_out is not None:  # noqa: SIM102
        if tile < query_tiles:
            i = tile * QUERIES + tl.arange(0, QUERIES)
            of_queries = _sum_splits(
                query_parts, episode, query_splits, queries, i, i < queries, dims, DIM, QUERY_SPLITS
            )
            _store_rows(query_out, episode, queries, i, dims, of_queries, DIM)
    if support_out is not None:  # noqa: SIM102
        if tile >= query_tiles:
            j = (tile - query_tiles) * ROWS + tl.arange(0, ROWS)
            if labels is None:
                total = _sum_splits(support_parts, episode, support_splits, rows, j, j < rows, dims, DIM, ROW_SPLITS)
            else:
                label = load_labels(labels + episode * label_stride, j, rows)
                valid = (label >= 0) & (label < classes)
                total = _sum_splits(
                    support_parts, episode, support_splits, classes, label, valid, dims, DIM, ROW_SPLITS
                )
                total /= tl.load(counts + episode * classes + label, mask=valid, other=1).to(tl.float32)[:, None]
            if query_parts is not None and query_out is None:
                total += _sum_splits(query_parts, episode, query_splits, rows, j, j < rows, dims, DIM, ROW_SPLITS)
            _store_rows(support_out, episode, rows, j, dims, total, DIM)


def plan_sums(
    plan: Plan, shape: Shape, query: Sum, support: Sum, scale: Sum, labels: Buffer | None, counts: Buffer | None
) -> None:
    if query.out is None and support.out is None and scale.out is None:
        return
    width = strip(shape.width)
    query_splits, row_splits = splits_at_once(query.splits), splits_at_once(support.splits)
    query_tile, row_tile = TILE // width // query_splits, TILE // width // row_splits
    query_tiles = 0 if query.out is None else cdiv(shape.queries, query_tile)
    row_tiles = 0 if support.out is None else cdiv(shape.rows, row_tile)
    plan.launch(
        _gradient_sums_kernel,
        max(shape.episodes * (query_tiles + row_tiles) * cdiv(shape.width, width), 1),
        query_parts=query.parts,
        query_splits=query.splits,
        query_out=query.out,
        support_parts=support.parts,
        support_splits=support.splits,
        support_out=support.out,
        scale_parts=scale.parts,
        scale_count=scale.splits,
        scale_out=scale.out,
        labels=labels,
        counts=counts,
        queries=shape.queries,
        rows=shape.rows,
        classes=shape.classes,
        label_stride=shape.label_stride,
        query_tiles=query_tiles,
        row_tiles=row_tiles,
        DIM=shape.width,
        WIDTH=width,
        QUERY_SPLITS=query_splits,
        QUERIES=query_tile,
        ROW_SPLITS=row_splits,
        ROWS=row_tile,
        num_warps=8,
    )


def splits_at_once(splits: int) -> int:
    """Return how many splits a step loads side by side, since it waits for memory. Few choices mean few builds."""
    if splits <= 2:
        return 1
    return 8 if splits <= 64 else 64

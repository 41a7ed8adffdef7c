"""The log-probabilities' last step, and its gradient: merge each class's parts in a fixed order, and normalise."""

import triton
import triton.language as tl
from torch import Tensor

from fsl_kernels.fused import gpu
from fsl_kernels.fused.columns import Columns
from fsl_kernels.fused.gpu import cdiv, next_power_of_2
from fsl_kernels.fused.numerics import INF, LOWEST, accumulate, merged, nan_where, unravel

TILE = 2048  # values that a program holds at once
MAX_CLASSES = 128
FEW_STEPS = 8  # a class that needs no more beside the others is not worth merging on its own


@triton.jit
def _merge_side_by_side(
    parts: tl.tensor, valid: tl.tensor, firsts: tl.tensor, counts: tl.tensor, PARTS: tl.constexpr
) -> tl.tensor:
    """`[queries, classes]`. Each step takes `PARTS` parts of every class."""
    maximum = tl.full((valid.shape[0], counts.shape[0]), LOWEST, tl.float32)
    total = tl.zeros_like(maximum)
    class_parts = parts[:, None, None] + firsts[None, :, None]
    for start in range(0, tl.max(counts), PARTS):
        k = (start + tl.arange(0, PARTS))[None, None, :]
        values = tl.load(class_parts + k, mask=valid[:, None, None] & (k < counts[None, :, None]), other=-INF)
        maximum, total = accumulate(maximum, total, values, 2)
    return maximum + tl.log(total)


@triton.jit
def _merge_one_by_one(
    class_lse: tl.tensor, parts: tl.tensor, valid: tl.tensor, firsts: tl.tensor, counts: tl.tensor, PARTS: tl.constexpr
) -> tl.tensor:
    """Replaces in `class_lse` each class whose count is not zero. Each step takes a whole tile of one class's parts."""
    CLASSES: tl.constexpr = counts.shape[0]
    count = tl.max(counts)
    while count > 0:
        largest = tl.arange(0, CLASSES) == tl.argmax(counts, 0)
        lse = merged(parts + tl.sum(tl.where(largest, firsts, 0)), valid, count, CLASSES * PARTS)
        class_lse = tl.where(largest[None, :], lse[:, None], class_lse)
        counts = tl.where(largest, 0, counts)
        count = tl.max(counts)
    return class_lse


@triton.jit(do_not_specialize=["queries", "classes", "columns", "splits", "max_parts"])
def _normalise_kernel(
    parts: tl.tensor,  # [E, Q, columns, splits]
    first_of_class: tl.tensor,  # None if each class is one column
    largest_label: tl.tensor,
    lse: tl.tensor,
    log_probs: tl.tensor,
    queries: tl.tensor,
    classes: tl.tensor,
    columns: tl.tensor,
    splits: tl.tensor,
    max_parts: tl.tensor,  # a class with more is merged on its own
    QUERIES: tl.constexpr,
    CLASSES: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    episode, _, tile = unravel(tl.program_id(0), tl.cdiv(queries, QUERIES), 1)
    i = tile * QUERIES + tl.arange(0, QUERIES)
    query_rows = (episode * queries + i)[:, None]
    query_parts = parts + (episode * queries + i) * columns * splits

    maximum, total = tl.full((QUERIES,), LOWEST, tl.float32), tl.zeros((QUERIES,), tl.float32)
    for start in range(0, classes, CLASSES):
        c = start + tl.arange(0, CLASSES)
        if first_of_class is None:
            first, last = c, tl.where(c < classes, c + 1, c)
        else:
            first = tl.load(first_of_class + episode * (classes + 1) + c, mask=c < classes, other=0)
            last = tl.load(first_of_class + episode * (classes + 1) + c + 1, mask=c < classes, other=0)
        firsts, counts = first * splits, (last - first) * splits
        if first_of_class is None:
            class_lse = _merge_side_by_side(query_parts, i < queries, firsts, counts, PARTS)
        else:
            # Side by side, a class far larger than the others would have one narrow lane, and keep them all waiting.
            large = tl.where(counts > max_parts, counts, 0)
            class_lse = _merge_side_by_side(query_parts, i < queries, firsts, counts - large, PARTS)
            class_lse = _merge_one_by_one(class_lse, query_parts, i < queries, firsts, large, PARTS)
        if largest_label is not None:
            class_lse = nan_where(class_lse, tl.load(largest_label + episode) >= classes)
        slots = lse + query_rows * classes + c[None, :]
        tl.store(slots, class_lse, mask=(i < queries)[:, None] & (c < classes)[None, :])
        maximum, total = accumulate(maximum, total, class_lse, 1)

    tl.debug_barrier()  # below, a thread may load what another has stored
    log_total = tl.log(tl.where(total == 0, 1.0, total))  # with no support at all, every class stays -inf
    for start in range(0, classes, CLASSES):
        c = start + tl.arange(0, CLASSES)
        slots, mask = query_rows * classes + c[None, :], (i < queries)[:, None] & (c < classes)[None, :]
        shifted = tl.load(lse + slots, mask=mask, other=0.0) - maximum[:, None]
        tl.store(log_probs + slots, shifted - log_total[:, None], mask=mask)


@triton.jit
def _load_classes(lse: tl.tensor, upstream: tl.tensor, slots: tl.tensor, mask: tl.tensor) -> tl.tuple:
    """An empty class passes on none of its upstream gradient."""
    class_lse = tl.load(lse + slots, mask=mask, other=-INF)
    return class_lse, tl.where(class_lse == -INF, 0.0, tl.load(upstream + slots, mask=mask, other=0.0))


@triton.jit(do_not_specialize=["queries", "classes"])
def _normalise_gradient_kernel(
    lse: tl.tensor,
    upstream: tl.tensor,
    lse_gradient: tl.tensor,
    maxima: tl.tensor,
    queries: tl.tensor,  # of all episodes
    classes: tl.tensor,
    QUERIES: tl.constexpr,
    CLASSES: tl.constexpr,
) -> None:
    i = tl.program_id(0).to(tl.int64) * QUERIES + tl.arange(0, QUERIES)
    maximum, total = tl.full((QUERIES,), LOWEST, tl.float32), tl.zeros((QUERIES,), tl.float32)
    upstream_sum = tl.zeros((QUERIES,), tl.float32)
    for start in range(0, classes, CLASSES):
        c = (start + tl.arange(0, CLASSES))[None, :]
        slots, mask = i[:, None] * classes + c, (i < queries)[:, None] & (c < classes)
        class_lse, gradient = _load_classes(lse, upstream, slots, mask)
        maximum, total = accumulate(maximum, total, class_lse, 1)
        upstream_sum += tl.sum(gradient, 1)

    tl.store(maxima + i, tl.where(total == 0, 0.0, maximum), mask=i < queries)
    factor = upstream_sum / tl.where(total == 0, 1.0, total)
    for start in range(0, classes, CLASSES):
        c = (start + tl.arange(0, CLASSES))[None, :]
        slots, mask = i[:, None] * classes + c, (i < queries)[:, None] & (c < classes)
        class_lse, gradient = _load_classes(lse, upstream, slots, mask)
        tl.store(lse_gradient + slots, gradient - tl.exp(class_lse - maximum[:, None]) * factor[:, None], mask=mask)


def normalise(parts: Tensor, columns: Columns | None, lse: Tensor, log_probs: Tensor) -> None:
    """Fills `lse` and `log_probs`, both `[E, Q, classes]`."""
    episodes, queries, column_count, splits = parts.shape
    classes = lse.shape[2]
    # Few classes of a large support set have many parts each, and the tile is better spent on those.
    class_tile = _class_tile(classes, min_size=32 if columns is None else 1)
    mean_parts = cdiv(column_count * splits, classes)
    part_tile = min(next_power_of_2(mean_parts), TILE // class_tile)
    query_tile = min(TILE // (class_tile * part_tile), 16)
    gpu.launch(
        _normalise_kernel,
        episodes * cdiv(queries, query_tile),
        parts.device,
        parts=parts,
        first_of_class=None if columns is None else columns.first_of_class,
        largest_label=None if columns is None else columns.largest_label,
        lse=lse,
        log_probs=log_probs,
        queries=queries,
        classes=classes,
        columns=column_count,
        splits=splits,
        max_parts=max(2 * mean_parts, FEW_STEPS * part_tile),
        QUERIES=query_tile,
        CLASSES=class_tile,
        PARTS=part_tile,
        num_warps=4 if columns is None else 8,  # tiles of many classes with one column each spill with four
    )


def normalise_gradient(lse: Tensor, upstream: Tensor) -> tuple[Tensor, Tensor]:
    """The gradient of the log-sum-exps, and each query's greatest one."""
    episodes, queries, classes = lse.shape
    lse_gradient, maxima = lse.new_empty(lse.shape), lse.new_empty(episodes, queries)
    class_tile = _class_tile(classes)
    query_tile = TILE // 2 // class_tile
    gpu.launch(
        _normalise_gradient_kernel,
        cdiv(episodes * queries, query_tile),
        lse.device,
        lse=lse,
        upstream=upstream,
        lse_gradient=lse_gradient,
        maxima=maxima,
        queries=episodes * queries,
        classes=classes,
        QUERIES=query_tile,
        CLASSES=class_tile,
    )
    return lse_gradient, maxima


def _class_tile(classes: int, min_size: int = 32) -> int:
    return min(max(next_power_of_2(classes), min_size), MAX_CLASSES)

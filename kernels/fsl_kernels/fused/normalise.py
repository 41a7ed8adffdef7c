"""The log-probabilities' last step: merge each class's parts in a fixed order, and normalise."""

from typing import NamedTuple

import triton
import triton.language as tl

from fsl_kernels.fused import terms
from fsl_kernels.fused.gpu import cdiv, next_power_of_2
from fsl_kernels.fused.numerics import INF, LN_2, LOWEST, accumulate, merged, nan_where, unravel
from fsl_kernels.fused.plans import Buffer, Plan
from fsl_kernels.fused.shapes import Shape

TILE = 2048  # values that a program holds at once
MAX_CLASSES = 128
FEW_STEPS = 8  # a class that needs no more beside the others is not worth merging on its own


class LogProbBuffers(NamedTuple):
    log_probs: Buffer
    lse: Buffer  # [E, Q, classes]
    query_terms: Buffer


class Parts(NamedTuple):
    """Log-sum-exps `[E, Q, columns, splits]` that are still to be merged."""

    values: Buffer
    columns: int
    splits: int
    first_of_class: Buffer | None = None  # None if each class is one column
    largest_label: Buffer | None = None


@triton.jit
def _merge_side_by_side(
    parts: tl.tensor, valid: tl.tensor, firsts: tl.tensor, counts: tl.tensor, PARTS: tl.constexpr
) -> tl.tensor:
    """Return the log-sum-exps `[queries, classes]`. Each step takes `PARTS` parts of every class."""
    maximum = tl.full((valid.shape[0], counts.shape[0]), LOWEST, tl.float32)
    total = tl.zeros_like(maximum)
    class_parts = parts[:, None, None] + firsts[None, :, None]
    for start in range(0, tl.max(counts), PARTS):
        k = (start + tl.arange(0, PARTS))[None, None, :]
        values = tl.load(class_parts + k, mask=valid[:, None, None] & (k < counts[None, :, None]), other=-INF)
        maximum, total = accumulate(maximum, total, values, 2)
    return maximum + tl.log2(total)


@triton.jit
def _merge_one_by_one(
    class_lse: tl.tensor, parts: tl.tensor, valid: tl.tensor, firsts: tl.tensor, counts: tl.tensor, PARTS: tl.constexpr
) -> tl.tensor:
    """Replace in `class_lse` each class whose count is not zero. Each step takes a whole tile of one class's parts."""
    CLASSES: tl.constexpr = counts.shape[0]
    count = tl.max(counts)
    while count > 0:
        largest = tl.arange(0, CLASSES) == tl.argmax(counts, 0)
        lse = merged(parts + tl.sum(tl.where(largest, firsts, 0)), valid, count, CLASSES * PARTS)
        class_lse = tl.where(largest[None, :], lse[:, None], class_lse)
        counts = tl.where(largest, 0, counts)
        count = tl.max(counts)
    return class_lse


@triton.jit
def keep_totals(
    planes: terms.Planes, i: tl.tensor, valid: tl.tensor, maximum: tl.tensor, total: tl.tensor
) -> tl.tensor:
    """Store the queries' log-sum-exps over all classes for the backward pass, and return the logarithm of `total`."""
    log_total = tl.log2(tl.where(total == 0, 1.0, total))  # with no support at all, every class stays -inf
    terms.store_term(planes, terms.FIRST_LSE, i, tl.where(total == 0, 0.0, maximum), valid)
    terms.store_term(planes, terms.SECOND_LSE, i, log_total, valid)
    return log_total


@triton.jit(
    do_not_specialize=["queries", "classes", "columns", "splits", "max_parts", "first_episode", "first_query", "count"]
)
def _normalise_kernel(
    parts: tl.tensor,  # of this launch's chunk: `count` queries of each episode, from the first episode and query on
    first_of_class: tl.tensor,
    largest_label: tl.tensor,
    lse: tl.tensor,
    log_probs: tl.tensor,
    query_terms: tl.tensor,
    queries: tl.tensor,
    classes: tl.tensor,
    columns: tl.tensor,
    splits: tl.tensor,
    max_parts: tl.tensor,  # a class with more is merged on its own
    first_episode: tl.tensor,
    first_query: tl.tensor,
    count: tl.tensor,
    QUERIES: tl.constexpr,
    CLASSES: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    local_episode, _, tile = unravel(tl.program_id(0), tl.cdiv(count, QUERIES), 1)
    local = tile * QUERIES + tl.arange(0, QUERIES)
    episode, i, valid = first_episode + local_episode, first_query + local, local < count
    query_rows = (episode * queries + i)[:, None]
    query_parts = parts + (local_episode * count + local) * columns * splits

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
            class_lse = _merge_side_by_side(query_parts, valid, firsts, counts, PARTS)
        else:
            # Side by side, a class far larger than the others would have one narrow lane, and keep them all waiting.
            large = tl.where(counts > max_parts, counts, 0)
            class_lse = _merge_side_by_side(query_parts, valid, firsts, counts - large, PARTS)
            class_lse = _merge_one_by_one(class_lse, query_parts, valid, firsts, large, PARTS)
        if largest_label is not None:
            class_lse = nan_where(class_lse, tl.load(largest_label + episode) >= classes)
        tl.store(lse + query_rows * classes + c[None, :], class_lse, mask=valid[:, None] & (c < classes)[None, :])
        maximum, total = accumulate(maximum, total, class_lse, 1)

    tl.debug_barrier()  # below, a thread may load what another has stored
    log_total = keep_totals(
        terms.planes_of(query_terms, episode, queries, terms.QUERY_PLANES), i, valid, maximum, total
    )
    for start in range(0, classes, CLASSES):
        c = start + tl.arange(0, CLASSES)
        slots, mask = query_rows * classes + c[None, :], valid[:, None] & (c < classes)[None, :]
        shifted = tl.load(lse + slots, mask=mask, other=0.0) - maximum[:, None]
        tl.store(log_probs + slots, (shifted - log_total[:, None]) * LN_2, mask=mask)


def plan_normalise(
    plan: Plan, shape: Shape, parts: Parts, out: LogProbBuffers, chunk: tuple[slice, slice] | None = None
) -> None:
    """Fill the log-sum-exps and the log-probabilities, of all queries or of a chunk of episodes and queries."""
    episodes, queries = chunk or (slice(0, shape.episodes), slice(0, shape.queries))
    is_grouped, count = parts.first_of_class is not None, queries.stop - queries.start
    # Few classes of a large support set have many parts each, and the tile is better spent on those.
    class_tile = min(max(next_power_of_2(shape.classes), 1 if is_grouped else 32), MAX_CLASSES)
    mean_parts = cdiv(parts.columns * parts.splits, shape.classes)
    part_tile = min(next_power_of_2(mean_parts), TILE // class_tile)
    query_tile = min(TILE // (class_tile * part_tile), 16)
    plan.launch(
        _normalise_kernel,
        (episodes.stop - episodes.start) * cdiv(count, query_tile),
        parts=parts.values,
        first_of_class=parts.first_of_class,
        largest_label=parts.largest_label,
        **out._asdict(),
        queries=shape.queries,
        classes=shape.classes,
        columns=parts.columns,
        splits=parts.splits,
        max_parts=max(2 * mean_parts, FEW_STEPS * part_tile),
        first_episode=episodes.start,
        first_query=queries.start,
        count=count,
        QUERIES=query_tile,
        CLASSES=class_tile,
        PARTS=part_tile,
        num_warps=8,  # with four, tiles of many classes spill
    )

"""The gradient with respect to each class's log-sum-exp, from that with respect to the log-probabilities.

A small problem's programs work it out for each score. A large one gets a table by class, in which a tile's entries for
one support row lie side by side.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fsl_kernels.fused import terms
from fsl_kernels.fused.gpu import cdiv, next_power_of_2
from fsl_kernels.fused.numerics import INF, unravel
from fsl_kernels.fused.plans import Buffer, Plan
from fsl_kernels.fused.shapes import Shape
from fsl_kernels.fused.terms import Planes, load_term

MAX_SMALL_CLASSES = 64
QUERIES = tl.constexpr(16)  # the table's rows are padded to a multiple of this
TABLE_CLASSES = tl.constexpr(64)


class BackwardInputs(NamedTuple):
    """Inside a kernel: what the forward pass kept and the caller handed back. Those not in use are None."""

    lse: tl.tensor  # [E, Q, classes]
    upstream: tl.tensor
    table: tl.tensor  # [E, classes, 2, padded Q]; for attention, the queries' means
    divisor: tl.tensor  # of a loss that was reduced
    row_values: tl.tensor  # attention's, as is the next. Triton's tuples have `values` of their own
    result: tl.tensor


@triton.jit
def _load_classes(given: BackwardInputs, slots: tl.tensor, mask: tl.tensor) -> tl.tuple:
    """Load log-sum-exps and their upstream gradients. An empty class passes none of its gradient on."""
    lse = tl.load(given.lse + slots, mask=mask, other=-INF)
    return lse, tl.where(lse == -INF, 0.0, tl.load(given.upstream + slots, mask=mask, other=0.0))


@triton.jit
def upstream_sums(
    given: BackwardInputs,
    episode: tl.tensor,
    i: tl.tensor,
    queries: tl.tensor,
    classes: tl.tensor,
    first: tl.tensor,
    CLASSES: tl.constexpr,
) -> tl.tensor:
    """Return each query's upstream gradient, added over a tile of classes."""
    c = (first + tl.arange(0, CLASSES))[None, :]
    _, upstream = _load_classes(
        given, (episode * queries + i)[:, None] * classes + c, (i < queries)[:, None] & (c < classes)
    )
    return tl.sum(upstream, 1)


@triton.jit
def computed_entries(
    given: BackwardInputs,
    planes: Planes,
    episode: tl.tensor,
    i: tl.tensor,
    c: tl.tensor,
    sums: tl.tensor,
    queries: tl.tensor,
    classes: tl.tensor,
) -> tl.tuple:
    """Return the log-sum-exps and their gradients, for `i` and `c` that broadcast. Unused ones are `+inf` and 0."""
    lse, upstream = _load_classes(
        given, (episode * queries + i) * classes + c, (i < queries) & (c >= 0) & (c < classes)
    )
    log_prob = lse - load_term(planes, terms.FIRST_LSE, i) - load_term(planes, terms.SECOND_LSE, i)
    is_empty = lse == -INF
    return tl.where(is_empty, INF, lse), tl.where(is_empty, 0.0, upstream - tl.exp2(log_prob) * sums)


@triton.jit
def table_entries(
    given: BackwardInputs, episode: tl.tensor, i: tl.tensor, c: tl.tensor, queries: tl.tensor, classes: tl.tensor
) -> tl.tuple:
    """Load what `computed_entries` gives from the table, as `[classes, queries]`. Unused ones have a gradient of 0."""
    length = tl.cdiv(queries, QUERIES) * QUERIES
    slots = (given.table + (episode * classes + c) * 2 * length)[:, None] + i[None, :]
    mask = ((c >= 0) & (c < classes))[:, None] & (i < length)[None, :]
    return tl.load(slots, mask=mask, other=0.0), tl.load(slots + length, mask=mask, other=0.0)


@triton.jit(do_not_specialize=["queries", "classes"])
def _class_table_kernel(
    lse: tl.tensor,
    upstream: tl.tensor,
    query_terms: tl.tensor,
    table: tl.tensor,
    queries: tl.tensor,
    classes: tl.tensor,
) -> None:
    episode, _, tile = unravel(tl.program_id(0), tl.cdiv(queries, QUERIES), 1)
    given, i = BackwardInputs(lse, upstream, table, None, None, None), tile * QUERIES + tl.arange(0, QUERIES)
    planes = terms.planes_of(query_terms, episode, queries, terms.QUERY_PLANES)
    sums = tl.zeros((QUERIES,), tl.float32)
    for start in range(0, classes, TABLE_CLASSES):
        sums += upstream_sums(given, episode, i, queries, classes, start, TABLE_CLASSES)
    length = tl.cdiv(queries, QUERIES) * QUERIES
    for start in range(0, classes, TABLE_CLASSES):
        c = (start + tl.arange(0, TABLE_CLASSES))[None, :]
        class_lse, gradient = computed_entries(given, planes, episode, i[:, None], c, sums[:, None], queries, classes)
        slots = table + (episode * classes + c) * 2 * length + i[:, None]
        tl.store(slots, class_lse, mask=c < classes)
        tl.store(slots + length, gradient, mask=c < classes)


def uses_table(shape: Shape) -> bool:
    return shape.size_class == "large" or shape.classes > MAX_SMALL_CLASSES


def class_tile(shape: Shape) -> int:
    """Return how many classes the gradient kernel adds over for itself, or 0 if it has no need to."""
    if shape.is_loss or shape.is_attention or uses_table(shape):
        return 0
    return max(next_power_of_2(shape.classes), 32)


def plan_table(plan: Plan, shape: Shape, lse: Buffer, upstream: Buffer | None, query_terms: Buffer) -> Buffer:
    tile_count = cdiv(shape.queries, QUERIES.value)
    table = plan.scratch(shape.episodes * shape.classes * 2 * tile_count * QUERIES.value)
    plan.launch(
        _class_table_kernel,
        shape.episodes * tile_count,
        lse=lse,
        upstream=upstream,
        query_terms=query_terms,
        table=table,
        queries=shape.queries,
        classes=shape.classes,
    )
    return table

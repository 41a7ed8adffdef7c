"""The gradient with respect to a row's share of a query's attention: `upstream · value − upstream · result`.

A small problem's programs work out the second product, the query's mean, for themselves. A large one gets a table.
"""

import triton
import triton.language as tl

from fsl_kernels.fused import terms
from fsl_kernels.fused.class_gradients import BackwardInputs
from fsl_kernels.fused.episode import Episode, load_rows
from fsl_kernels.fused.numerics import in_two_bfloat16s, multiply, rounded, unravel
from fsl_kernels.fused.plans import Buffer, Plan
from fsl_kernels.fused.shapes import Shape

QUERIES = tl.constexpr(32)  # that a program of the table takes
SHORT_STEP = 16


@triton.jit
def _loop_end(count: tl.tensor, VALUES: tl.constexpr, VALUE_STEP: tl.constexpr) -> tl.tensor:
    """Return `VALUES`, but hide several steps from ptxas, which would unroll them until it ran out of registers."""
    return VALUES if VALUES <= VALUE_STEP else tl.maximum(-count, VALUES)


@triton.jit
def _add_products(
    upstream: tl.tensor, values: tl.tensor, total: tl.tensor, QUERY_AXIS: tl.constexpr, PRECISION: tl.constexpr
) -> tl.tensor:
    """Add `upstream · value` to a tile, with the same rounding whichever of its axes holds the queries."""
    if values.dtype == tl.bfloat16:
        high, low = in_two_bfloat16s(upstream)
        if QUERY_AXIS == 0:
            total = multiply(high, tl.trans(values), multiply(low, tl.trans(values), total, PRECISION), PRECISION)
        else:
            total = multiply(values, tl.trans(high), multiply(values, tl.trans(low), total, PRECISION), PRECISION)
    elif QUERY_AXIS == 0:
        total = multiply(upstream, tl.trans(values), total, PRECISION)
    else:  # with its operands swapped, a product of three TF32 passes would round otherwise
        total = tl.trans(multiply(upstream, tl.trans(values), tl.trans(total), PRECISION))
    return total


@triton.jit
def _means(
    given: BackwardInputs,
    episode: tl.tensor,
    i: tl.tensor,
    queries: tl.tensor,
    VALUES: tl.constexpr,
    VALUE_STEP: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """Return `upstream · result`, by the same product as `upstream · value`.

    Where one row has all of a query's attention, the two then cancel exactly, as they do in PyTorch's softmax.
    """
    query_rows, valid = episode * queries + i, i < queries
    products, rest = tl.zeros((i.shape[0], i.shape[0]), tl.float32), tl.zeros(i.shape, tl.float32)
    for start in range(0, _loop_end(queries, VALUES, VALUE_STEP), VALUE_STEP):
        c = start + tl.arange(0, VALUE_STEP)
        upstream = load_rows(given.upstream, query_rows, valid, c, VALUES)
        result = load_rows(given.result, query_rows, valid, c, VALUES)
        if given.row_values.dtype.element_ty == tl.bfloat16:
            as_values = rounded(result, tl.bfloat16)
            rest += tl.sum(upstream * (result - as_values.to(tl.float32)), 1)
        else:
            as_values = result
        products = _add_products(upstream, as_values, products, 0, PRECISION)
    return tl.sum(tl.where(i[:, None] == i[None, :], products, 0.0), 1) + rest


@triton.jit
def share_gradients(
    episode: Episode,
    given: BackwardInputs,
    i: tl.tensor,
    j: tl.tensor,
    QUERY_AXIS: tl.constexpr,
    VALUES: tl.constexpr,
    VALUE_STEP: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """Return `upstream · (value − result)` for a tile of queries `i` and support rows `j`."""
    if given.table is None:
        means = _means(given, episode.index, i, episode.queries, VALUES, VALUE_STEP, PRECISION)
    else:
        means = tl.load(given.table + episode.index * terms.padded(episode.queries) + i)
    if QUERY_AXIS == 0:
        products = tl.zeros((i.shape[0], j.shape[0]), tl.float32)
    else:
        products = tl.zeros((j.shape[0], i.shape[0]), tl.float32)
    for start in range(0, _loop_end(episode.queries, VALUES, VALUE_STEP), VALUE_STEP):
        c = start + tl.arange(0, VALUE_STEP)
        upstream = load_rows(given.upstream, episode.index * episode.queries + i, i < episode.queries, c, VALUES)
        values = load_rows(given.row_values, episode.index * episode.rows + j, j < episode.rows, c, VALUES)
        products = _add_products(upstream, values, products, QUERY_AXIS, PRECISION)
    return products - tl.expand_dims(means, 1 - QUERY_AXIS)


@triton.jit(do_not_specialize=["queries"])
def _means_table_kernel(
    upstream: tl.tensor,
    values: tl.tensor,
    result: tl.tensor,
    table: tl.tensor,  # [E, Q], padded as the queries' terms are
    queries: tl.tensor,
    VALUES: tl.constexpr,
    VALUE_STEP: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    length = terms.padded(queries)
    episode, _, tile = unravel(tl.program_id(0), length // QUERIES, 1)
    given, i = BackwardInputs(None, upstream, None, None, values, result), tile * QUERIES + tl.arange(0, QUERIES)
    tl.store(table + episode * length + i, _means(given, episode, i, queries, VALUES, VALUE_STEP, PRECISION))


def product_step(shape: Shape) -> int:
    """Return how many of a row's values a product takes at once. Only a large problem's tiles have room for all."""
    if shape.size_class == "large" and shape.classes <= shape.value_step:
        return shape.value_step
    return SHORT_STEP


def plan_means_table(
    plan: Plan, shape: Shape, upstream: Buffer | None, values: Buffer | None, result: Buffer
) -> Buffer:
    count = shape.episodes * terms.plane_length(shape.queries)
    table = plan.scratch(count)
    plan.launch(
        _means_table_kernel,
        count // QUERIES.value,
        upstream=upstream,
        values=values,
        result=result,
        table=table,
        queries=shape.queries,
        VALUES=shape.classes,
        VALUE_STEP=product_step(shape),
        PRECISION=shape.dot_precision,
    )
    return table

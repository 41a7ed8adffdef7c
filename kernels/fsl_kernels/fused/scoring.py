"""Inside a kernel: scores a tile of queries against a tile of support rows.

A program readies narrow queries itself, and holds them through its walk. In a small problem it finds the centre and the
support rows' terms too, and is then given their labels. The first program to see a row keeps its terms for the backward
pass. Whatever a program does not find for itself has been stored by `preparation`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fsl_kernels.fused import terms
from fsl_kernels.fused.centres import find_median
from fsl_kernels.fused.episode import Episode, load_ready, load_support, load_vector
from fsl_kernels.fused.numerics import INF, multiply, only_if
from fsl_kernels.fused.terms import NO_CLASS, Planes, load_classes, load_term, planes_of

# The run-time integers of every scoring kernel. Triton would else compile again for 1 and for multiples of 16.
COUNTS = ["queries", "rows", "classes", "label_stride", "target_stride", "splits", "span"]


class Queries(NamedTuple):
    indices: tl.tensor
    held: tl.tensor  # the ready rows; zeros if they are wide
    centre: tl.tensor  # likewise
    targets: tl.tensor
    norm: tl.tensor
    factor: tl.tensor
    is_first: tl.tensor  # whether this is its episode's first tile


class Rows(NamedTuple):
    classes: tl.tensor
    term: tl.tensor
    bias: tl.tensor


@triton.jit
def hold_queries(
    episode: Episode,
    tile: tl.tensor,
    is_owner: tl.tensor,  # whether this is the first of the programs that take this tile
    METRIC: tl.constexpr,
    DIM: tl.constexpr,
    STEP: tl.constexpr,
    DTYPE: tl.constexpr,
    QUERIES: tl.constexpr,
    FINDS_CENTRE: tl.constexpr,
) -> Queries:
    """Load a tile of queries before the walk over the support rows."""
    i, dims, leads = tile * QUERIES + tl.arange(0, QUERIES), tl.arange(0, STEP), is_owner & (tile == 0)
    if FINDS_CENTRE:
        centre = find_median(
            episode.support, episode.labels, episode.index, episode.rows, episode.label_stride, dims, DIM
        )
        tl.store(episode.centre + episode.index * DIM + dims, centre, mask=only_if(leads, dims < DIM))
    else:
        centre = load_vector(episode.centre, episode.index, dims, DIM)
    if episode.labels is not None and episode.row_terms is not None:
        terms.pad_row_terms(episode, leads)

    if episode.query is None:
        planes = planes_of(episode.query_terms, episode.index, episode.queries, terms.QUERY_PLANES)
        targets, norm = load_classes(planes, terms.TARGET, i), load_term(planes, terms.NORM, i)
        held = tl.zeros((QUERIES, STEP), DTYPE)
    else:
        targets = terms.query_classes(episode, i)
        rows = terms.load_queries(episode, i, targets, dims, DIM)
        plain, raised, lowered = terms.squares_of(rows)
        inverse = terms.inverse_length(plain, raised, lowered)
        norm, power = terms.keep_query_terms(episode, i, targets, inverse, is_owner, METRIC, DTYPE)
        held = terms.keep_ready(episode, i, dims, rows, power, centre, is_owner, METRIC, DIM, DTYPE)
        if episode.query_terms is not None:
            terms.pad_query_terms(episode, leads)
    return Queries(i, held, centre, targets, norm, norm * episode.scale, tile == 0)


@triton.jit
def row_planes(episode: Episode) -> Planes:
    return planes_of(episode.row_terms, episode.index, episode.rows, terms.ROW_PLANES)


@triton.jit
def load_row_terms(episode: Episode, j: tl.tensor) -> Rows:
    planes = row_planes(episode)
    return Rows(
        load_classes(planes, terms.CLASS, j), load_term(planes, terms.TERM, j), load_term(planes, terms.BIAS, j)
    )


@triton.jit
def _held_dots(queries: Queries, rows: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    return multiply(
        queries.held, tl.trans(rows), tl.zeros((queries.held.shape[0], rows.shape[0]), tl.float32), PRECISION
    )


@triton.jit
def wide_dots(
    episode: Episode,
    i: tl.tensor,
    j: tl.tensor,
    valid: tl.tensor,
    DIM: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """Return the dot products of ready queries with support rows, taking a step of their values at a time."""
    dots = tl.zeros((i.shape[0], j.shape[0]), tl.float32)
    # The bound is DIM, but hidden from ptxas, which would unroll the loop until it ran out of registers.
    for start in range(0, tl.maximum(-episode.rows, DIM), STEP):
        dims = start + tl.arange(0, STEP)
        rows = load_support(episode, j, valid, dims, load_vector(episode.centre, episode.index, dims, DIM), DIM)
        dots = multiply(load_ready(episode, i, dims, DIM), tl.trans(rows), dots, PRECISION)
    return dots


@triton.jit
def dot_tile(
    episode: Episode,
    queries: Queries,
    j: tl.tensor,
    valid: tl.tensor,
    DIM: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """Return the dot products `[queries, rows]`."""
    if DIM <= STEP:
        dots = _held_dots(queries, load_support(episode, j, valid, tl.arange(0, STEP), queries.centre, DIM), PRECISION)
    else:
        dots = wide_dots(episode, queries.indices, j, valid, DIM, STEP, PRECISION)
    return dots


@triton.jit
def dots_and_terms(
    episode: Episode,
    queries: Queries,
    j: tl.tensor,
    METRIC: tl.constexpr,
    DIM: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
    SCALED: tl.constexpr,
) -> tl.tuple:
    """Return the dot products with these support rows, and the rows' terms. Padding is never loaded."""
    if episode.labels is None:
        found = load_row_terms(episode, j)
        dots = dot_tile(episode, queries, j, found.classes != NO_CLASS, DIM, STEP, PRECISION)
    else:
        classes = terms.row_classes(episode, j)
        rows = load_support(episode, j, classes != NO_CLASS, tl.arange(0, STEP), queries.centre, DIM)
        dots = _held_dots(queries, rows, PRECISION)
        if METRIC == "cosine":
            plain, raised, lowered = terms.squares_of(rows)
            term = terms.inverse_length(plain, raised, lowered)
        elif METRIC == "sqeuclidean":
            term = terms.distance_term(episode, rows, queries.centre)
        else:
            term = tl.zeros(j.shape, tl.float32)
        found = Rows(classes, term, terms.keep_row_terms(episode, j, classes, term, queries.is_first, METRIC, SCALED))
    return dots, found


@triton.jit
def scaled_scores(
    dots: tl.tensor,
    factor: tl.tensor,
    term: tl.tensor,
    bias: tl.tensor,
    scale: tl.tensor,
    METRIC: tl.constexpr,
    SCALED: tl.constexpr,
) -> tl.tensor:
    """Return scores in bits, from terms that broadcast against the dot products. `SCALED` is as in `keep_row_terms`.

    The multiply-add is spelled out, so that the backward pass arrives at the very same scores.
    """
    if METRIC == "cosine":
        dots *= term
    else:
        factor = 2 * scale if METRIC == "sqeuclidean" else scale
    if METRIC == "sqeuclidean" and not SCALED:
        bias = tl.fma(term, -factor, bias)
    return tl.fma(dots, factor, bias)


@triton.jit
def without_self(scores: tl.tensor, i: tl.tensor, j: tl.tensor) -> tl.tensor:
    """Leave each row's score against itself out of a tile `[i, j]`."""
    return tl.where(i[:, None] == j[None, :], -INF, scores)


@triton.jit
def score_tile(
    episode: Episode,
    queries: Queries,
    j: tl.tensor,
    METRIC: tl.constexpr,
    DIM: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tuple:
    """Return the scores `[queries, rows]` in bits, which are `-inf` for padding, and the rows' classes."""
    dots, rows = dots_and_terms(episode, queries, j, METRIC, DIM, STEP, PRECISION, True)
    factor = queries.factor[:, None]
    return scaled_scores(
        dots, factor, rows.term[None, :], rows.bias[None, :], episode.scale, METRIC, True
    ), rows.classes

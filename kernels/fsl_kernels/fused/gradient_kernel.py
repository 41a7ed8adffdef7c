"""The backward kernel of every operation.

A row's gradient is the other side's rows, summed by the scores' weights. One program owns each tile of the result, so
there are no atomics, and results repeat bit for bit. The first programs of a launch take the queries, the next the
support rows, and the last attention's values. Narrow rows are scored again here; wide rows have had their dot products
stored.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fsl_kernels.fused import terms
from fsl_kernels.fused.class_gradients import BackwardInputs
from fsl_kernels.fused.episode import Episode, load_ready, load_rows, load_scale, load_support, load_vector
from fsl_kernels.fused.numerics import INF, INTERPRETED, LN_2, multiply, rounded, unravel
from fsl_kernels.fused.score_weights import (
    common_weight,
    first_unit,
    query_weights,
    round_weights,
    share_of,
    weights_of,
)
from fsl_kernels.fused.scoring import Rows, load_row_terms, scaled_scores, without_self
from fsl_kernels.fused.terms import NO_CLASS, Planes, load_term

LARGE_LSE = tl.constexpr(46.0)  # more than the logarithm of any number of rows, so the scale cannot be zero there
PIECE = tl.constexpr(32)  # a wide strip is finished this many values at a time, or that would spill registers


class Chunk(NamedTuple):
    """The support rows that a launch covers."""

    first: tl.tensor
    count: tl.tensor
    dots: tl.tensor  # [E, Q, stride]; None to compute them again
    stride: tl.tensor


class Assignment(NamedTuple):
    """A program's part of one side's gradient."""

    tile: tl.tensor
    dims: tl.tensor
    first_dim: tl.tensor
    first_step: tl.tensor
    end_step: tl.tensor
    out: tl.tensor  # [E, splits, rows of this side, DIM]
    part: tl.tensor  # its episode and split, as one index


@triton.jit
def _stored_dots(episode: Episode, chunk: Chunk, i: tl.tensor, j: tl.tensor) -> tl.tensor:
    slots = chunk.dots + (episode.index * episode.queries + i) * chunk.stride + (j - chunk.first)
    return tl.load(slots, mask=(i < episode.queries) & (j - chunk.first < chunk.stride), other=0.0)


@triton.jit
def _baseline(episode: Episode, given: BackwardInputs, planes: Planes, i: tl.tensor, METRIC: tl.constexpr) -> tl.tensor:
    """Return a typical score of each query before it is scaled, or 0 where its scores are small.

    A query's weights sum to zero, so taking this off its scores leaves the scale's gradient as it is, and keeps large
    scores from magnifying the weights' rounding errors.
    """
    lse, factor = load_term(planes, terms.FIRST_LSE, i), load_term(planes, terms.FACTOR, i)
    if given.lse is None and given.row_values is None:  # a loss
        rest = load_term(planes, terms.SECOND_LSE, i)
        lse = tl.where(rest < INF, tl.maximum(lse, rest), lse)
        if METRIC == "cosine":
            lse += terms.cosine_offset(episode)
    return tl.where((tl.abs(lse) > LARGE_LSE) & (lse < INF) & (factor != 0), lse / factor, 0.0)


@triton.jit
def _shorten(rows: tl.tensor, inverse: tl.tensor, DTYPE: tl.constexpr) -> tl.tuple:
    """Scale very long rows down by a power of two, since a small weight over their length would vanish.

    Returns the rows, the powers, and the inverses of the new lengths.
    """
    power = tl.full(inverse.shape, 1.0, tl.float32)
    if DTYPE != tl.float16:
        is_long = inverse < 2.0**-32
        power, inverse = tl.where(is_long, 2.0**-64, power), tl.where(is_long, inverse * 2.0**64, inverse)
        if INTERPRETED:  # it has no arithmetic in bfloat16
            rows = rounded(rows.to(tl.float32) * power[:, None], DTYPE)
        else:
            rows = rows.to(DTYPE) * power.to(DTYPE)[:, None]
    return rows, power, inverse


@triton.jit
def _piece_of(work: Assignment, total: tl.tensor, piece: tl.tensor, PIECES: tl.constexpr) -> tl.tuple:
    """Return one of several equal runs of a strip's values, and their dimensions."""
    WIDTH: tl.constexpr = total.shape[1] // PIECES
    if PIECES > 1:
        is_chosen = (tl.arange(0, PIECES) == piece)[None, :, None]
        total = tl.sum(tl.where(is_chosen, tl.reshape(total, (total.shape[0], PIECES, WIDTH)), 0.0), 1)
    return total, work.first_dim + piece * WIDTH + tl.arange(0, WIDTH)


@triton.jit
def _store_gradient(
    work: Assignment,
    own: tl.tensor,
    count: tl.tensor,
    dims: tl.tensor,
    gradient: tl.tensor,
    adds: tl.tensor,
    DIM: tl.constexpr,
) -> None:
    slots = work.out + (work.part * count + own)[:, None] * DIM + dims[None, :]
    mask = (own < count)[:, None] & (dims < DIM)[None, :]
    if adds is not None:
        gradient += tl.load(slots, mask=(mask & adds) != 0, other=0.0).to(tl.float32)
    tl.store(slots, rounded(gradient, work.out.dtype.element_ty), mask=mask)


@triton.jit
def _query_gradient(
    episode: Episode,
    given: BackwardInputs,
    chunk: Chunk,
    work: Assignment,
    METRIC: tl.constexpr,
    DIM: tl.constexpr,
    DTYPE: tl.constexpr,
    PRECISION: tl.constexpr,
    OWN: tl.constexpr,
    OTHERS: tl.constexpr,
    CLASSES: tl.constexpr,
    VALUES: tl.constexpr,
    VALUE_STEP: tl.constexpr,
    STAGES: tl.constexpr,
    SCALED: tl.constexpr,
    LEAVE_OUT_SELF: tl.constexpr,
    NEEDS_SCALE: tl.constexpr,
) -> tl.tensor:
    """Store the gradient of a tile of queries, and return their part of the scale's."""
    i, dims = work.tile * OWN + tl.arange(0, OWN), work.dims
    planes = terms.planes_of(episode.query_terms, episode.index, episode.queries, terms.QUERY_PLANES)
    centre, factor = load_vector(episode.centre, episode.index, dims, DIM), load_term(planes, terms.FACTOR, i)
    held, baseline = load_ready(episode, i, dims, DIM), _baseline(episode, given, planes, i, METRIC)

    total, unit = tl.zeros(held.shape, tl.float32), first_unit(OWN, DTYPE)
    along = tl.zeros((OWN,), tl.float32)  # how much of the row itself is to be taken off its gradient
    scale_total = tl.zeros((OWN,), tl.float32)
    # Fetched ahead, the table's entries would be copied one by one, since this side needs them transposed.
    HAS_CLASS_TABLE: tl.constexpr = given.table is not None and given.lse is not None
    for step in tl.range(work.first_step, work.end_step, num_stages=1 if HAS_CLASS_TABLE else STAGES):
        j = chunk.first + step * OTHERS + tl.arange(0, OTHERS)
        found = load_row_terms(episode, j)
        rows = load_support(episode, j, found.classes != NO_CLASS, dims, centre, DIM)
        if chunk.dots is None:
            dots = multiply(held, tl.trans(rows), tl.zeros((OWN, OTHERS), tl.float32), PRECISION)
        else:
            dots = _stored_dots(episode, chunk, i[:, None], j[None, :])
        term = found.term[None, :]
        scores = scaled_scores(dots, factor[:, None], term, found.bias[None, :], episode.scale, METRIC, SCALED)
        if LEAVE_OUT_SELF:
            scores = without_self(scores, i, j)
        weights = weights_of(
            episode, given, planes, scores, i, j, found.classes, 0, CLASSES, VALUES, VALUE_STEP, PRECISION
        )
        if NEEDS_SCALE:
            unscaled = dots * term if METRIC == "cosine" else dots - term
            scale_total += tl.sum(weights * (unscaled - baseline[:, None]), 1)
        if work.out is not None:
            if METRIC == "cosine":
                rows, power, inverse = _shorten(rows, found.term, DTYPE)
                weights, dots = weights * inverse[None, :], dots * power[None, :]
            narrow, ratio, unit = round_weights(weights, unit, DTYPE)
            total = multiply(narrow, rows, total * ratio[:, None], PRECISION)
            if METRIC == "cosine" and chunk.dots is not None:
                along = along * ratio + tl.sum(narrow.to(tl.float32) * dots, 1)

    own_weights = query_weights(episode, given, planes, i) * common_weight(given)
    of_scale = tl.sum(tl.where(own_weights == 0, 0.0, scale_total * own_weights))
    if work.out is not None:
        PIECES: tl.constexpr = 1 if chunk.dots is None else (dims.shape[0] + PIECE - 1) // PIECE
        for piece in range(PIECES):
            gradient, own_dims = _piece_of(work, total, piece, PIECES)
            if METRIC == "cosine":  # a change of length changes nothing
                ready, norm = load_ready(episode, i, own_dims, DIM).to(tl.float32), load_term(planes, terms.NORM, i)
                if chunk.dots is None:
                    along = tl.sum(gradient * ready, 1)
                gradient -= (along * norm * norm)[:, None] * ready
            gradient *= (unit * own_weights * episode.scale * LN_2)[:, None]
            gradient *= load_term(planes, terms.POWER, i)[:, None]
            gradient = tl.where((own_weights == 0)[:, None], 0.0, gradient)
            if chunk.dots is None:
                _store_gradient(work, i, episode.queries, own_dims, gradient, None, DIM)
            else:
                _store_gradient(work, i, episode.queries, own_dims, gradient, chunk.first > 0, DIM)
    return of_scale


@triton.jit
def _score_rows(
    episode: Episode,
    chunk: Chunk,
    planes: Planes,
    held: tl.tensor,
    found: Rows,
    ready: tl.tensor,
    i: tl.tensor,
    j: tl.tensor,
    METRIC: tl.constexpr,
    DTYPE: tl.constexpr,
    PRECISION: tl.constexpr,
    SCALED: tl.constexpr,
) -> tl.tuple:
    """Return the dot products and the scores `[rows, queries]` of the support rows that a program holds."""
    if chunk.dots is not None:
        dots = _stored_dots(episode, chunk, i[None, :], j[:, None])
    elif DTYPE == tl.float32:  # with its operands swapped, a product of three TF32 passes would round otherwise
        dots = tl.trans(multiply(ready, tl.trans(held), tl.zeros((i.shape[0], j.shape[0]), tl.float32), PRECISION))
    else:
        dots = multiply(held, tl.trans(ready), tl.zeros((j.shape[0], i.shape[0]), tl.float32), PRECISION)
    factor = load_term(planes, terms.FACTOR, i)[None, :]
    return dots, scaled_scores(dots, factor, found.term[:, None], found.bias[:, None], episode.scale, METRIC, SCALED)


@triton.jit
def _support_gradient(
    episode: Episode,
    given: BackwardInputs,
    chunk: Chunk,
    work: Assignment,
    METRIC: tl.constexpr,
    DIM: tl.constexpr,
    DTYPE: tl.constexpr,
    PRECISION: tl.constexpr,
    OWN: tl.constexpr,
    OTHERS: tl.constexpr,
    CLASSES: tl.constexpr,
    VALUES: tl.constexpr,
    VALUE_STEP: tl.constexpr,
    STAGES: tl.constexpr,
    SCALED: tl.constexpr,
    LEAVE_OUT_SELF: tl.constexpr,
) -> None:
    """Store the gradient of a tile of support rows. Its scores are `[rows, queries]`."""
    j, dims = chunk.first + work.tile * OWN + tl.arange(0, OWN), work.dims
    planes = terms.planes_of(episode.query_terms, episode.index, episode.queries, terms.QUERY_PLANES)
    centre, found = load_vector(episode.centre, episode.index, dims, DIM), load_row_terms(episode, j)
    valid, term = found.classes != NO_CLASS, found.term[:, None]
    held = load_support(episode, j, valid, dims, centre, DIM)

    total, unit = tl.zeros(held.shape, tl.float32), first_unit(OWN, DTYPE)
    along, sums = tl.zeros((OWN,), tl.float32), tl.zeros((OWN, 16), tl.float32)
    for step in tl.range(work.first_step, work.end_step, num_stages=STAGES):
        i = step * OTHERS + tl.arange(0, OTHERS)
        ready = load_ready(episode, i, dims, DIM)
        dots, scores = _score_rows(episode, chunk, planes, held, found, ready, i, j, METRIC, DTYPE, PRECISION, SCALED)
        if LEAVE_OUT_SELF:
            scores = without_self(scores, j, i)
        weights = weights_of(
            episode, given, planes, scores, i, j, found.classes, 1, CLASSES, VALUES, VALUE_STEP, PRECISION
        )
        weights *= query_weights(episode, given, planes, i)[None, :]
        narrow, ratio, unit = round_weights(weights, unit, DTYPE)
        total = multiply(narrow, ready, total * ratio[:, None], PRECISION)
        if METRIC == "sqeuclidean" and DTYPE != tl.float32:  # the tensor cores add the rounded weights up for free
            sums = multiply(
                narrow, rounded(tl.full((OTHERS, 16), 1.0, tl.float32), DTYPE), sums * ratio[:, None], PRECISION
            )
        elif METRIC == "sqeuclidean":
            along += tl.sum(narrow, 1)
        elif METRIC == "cosine" and chunk.dots is not None:
            along = along * ratio + tl.sum(narrow.to(tl.float32) * (dots * term), 1)

    if METRIC == "sqeuclidean" and DTYPE != tl.float32:
        along = tl.sum(sums, 1) / 16
    PIECES: tl.constexpr = 1 if chunk.dots is None else (dims.shape[0] + PIECE - 1) // PIECE
    for piece in range(PIECES):
        gradient, own_dims = _piece_of(work, total, piece, PIECES)
        own_centre = load_vector(episode.centre, episode.index, own_dims, DIM)
        rows = load_support(episode, j, valid, own_dims, own_centre, DIM).to(tl.float32)
        if METRIC == "cosine":
            rows *= term
            if chunk.dots is None:
                along = tl.sum(gradient * rows, 1)
        elif episode.centre is not None:  # noqa: SIM102 (the second test must not be compiled without a centre)
            if episode.centre.dtype.element_ty != tl.float32:  # the queries were not centred
                rows += own_centre[None, :]
        if METRIC != "dot":
            gradient -= along[:, None] * rows
        gradient *= (unit * common_weight(given) * episode.scale * LN_2)[:, None]
        if METRIC == "cosine":
            gradient *= term
        _store_gradient(work, j, episode.rows, own_dims, tl.where(valid[:, None], gradient, 0.0), None, DIM)


@triton.jit
def _values_gradient(
    episode: Episode,
    given: BackwardInputs,
    chunk: Chunk,
    work: Assignment,
    METRIC: tl.constexpr,
    DIM: tl.constexpr,
    DTYPE: tl.constexpr,
    PRECISION: tl.constexpr,
    WIDTH: tl.constexpr,
    OWN: tl.constexpr,
    OTHERS: tl.constexpr,
    VALUES: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Store the gradient of a tile of attention's values: the upstream gradients, summed by the queries' softmax."""
    j, dims = chunk.first + work.tile * OWN + tl.arange(0, OWN), tl.arange(0, WIDTH)
    planes = terms.planes_of(episode.query_terms, episode.index, episode.queries, terms.QUERY_PLANES)
    centre, found = load_vector(episode.centre, episode.index, dims, DIM), load_row_terms(episode, j)
    held = load_support(episode, j, found.classes != NO_CLASS, dims, centre, DIM)

    total = tl.zeros((OWN, work.dims.shape[0]), tl.float32)
    for step in tl.range(work.first_step, work.end_step, num_stages=STAGES):
        i = step * OTHERS + tl.arange(0, OTHERS)
        ready = load_ready(episode, i, dims, DIM)
        _, scores = _score_rows(episode, chunk, planes, held, found, ready, i, j, METRIC, DTYPE, PRECISION, True)
        shares = share_of(scores, load_term(planes, terms.FIRST_LSE, i)[None, :])
        upstream = load_rows(
            given.upstream, episode.index * episode.queries + i, i < episode.queries, work.dims, VALUES
        )
        upstream *= load_term(planes, terms.SECOND_LSE, i)[:, None]
        if given.row_values.dtype.element_ty == tl.bfloat16:  # as the gradient itself is
            shares, upstream = rounded(shares, tl.bfloat16), rounded(upstream, tl.bfloat16)
        total = multiply(shares, upstream, total, PRECISION)
    _store_gradient(work, j, episode.rows, work.dims, total, None, VALUES)


COUNTS = ["queries", "rows", "classes", "first_block", "chunk_rows", "query_programs", "support_programs"]
SIDES = ["query_splits", "query_span", "support_splits", "support_span", "values_splits", "values_span"]


@triton.jit(do_not_specialize=[*COUNTS, *SIDES])
def gradient_kernel(
    query: tl.tensor,  # the ready queries
    support: tl.tensor,
    centre: tl.tensor,
    query_terms: tl.tensor,
    row_terms: tl.tensor,
    learned_scale: tl.tensor,
    fixed_scale: tl.tensor,
    lse: tl.tensor,
    upstream: tl.tensor,
    table: tl.tensor,
    divisor: tl.tensor,
    values: tl.tensor,
    result: tl.tensor,
    stored_dots: tl.tensor,
    dots_stride: tl.tensor,
    first_block: tl.tensor,
    chunk_rows: tl.tensor,
    query_out: tl.tensor,
    support_out: tl.tensor,
    values_out: tl.tensor,
    scale_out: tl.tensor,  # None where they are not needed
    queries: tl.tensor,
    rows: tl.tensor,
    classes: tl.tensor,
    query_programs: tl.tensor,
    query_splits: tl.tensor,
    query_span: tl.tensor,
    support_programs: tl.tensor,
    support_splits: tl.tensor,
    support_span: tl.tensor,
    values_splits: tl.tensor,
    values_span: tl.tensor,
    METRIC: tl.constexpr,
    DIM: tl.constexpr,
    DTYPE: tl.constexpr,
    PRECISION: tl.constexpr,
    WIDTH: tl.constexpr,
    QUERIES: tl.constexpr,
    ROWS: tl.constexpr,  # the rows that a program owns, and those of the other side in a step
    CLASSES: tl.constexpr,
    VALUES: tl.constexpr,
    VALUE_STEP: tl.constexpr,  # the values that a product takes at once
    VALUE_WIDTH: tl.constexpr,  # those whose gradient a program owns
    STAGES: tl.constexpr,
    SCALED: tl.constexpr,
    LEAVE_OUT_SELF: tl.constexpr,
) -> None:
    STRIPS: tl.constexpr = (DIM + WIDTH - 1) // WIDTH
    program, strip = tl.program_id(0) // STRIPS, tl.program_id(0) % STRIPS
    dims, scale = strip * WIDTH + tl.arange(0, WIDTH), load_scale(learned_scale, fixed_scale)
    given = BackwardInputs(lse, upstream, table, divisor, values, result)
    chunk = Chunk(first_block * terms.PAD, chunk_rows, stored_dots, dots_stride)
    row_tiles, query_steps = tl.cdiv(chunk_rows, QUERIES), tl.cdiv(queries, ROWS)
    if query_out is not None or scale_out is not None:  # noqa: SIM102 (decided when it is compiled, unlike the next)
        if program < query_programs:
            index, split, tile = unravel(program, tl.cdiv(queries, QUERIES), query_splits)
            episode = Episode(
                index,
                None,
                support,
                None,
                None,
                None,
                centre,
                query,
                query_terms,
                row_terms,
                scale,
                queries,
                rows,
                classes,
                None,
                None,
            )
            end = tl.minimum(split * query_span + query_span, tl.cdiv(chunk_rows, ROWS))
            work = Assignment(
                tile, dims, strip * WIDTH, split * query_span, end, query_out, index * query_splits + split
            )
            of_scale = _query_gradient(
                episode,
                given,
                chunk,
                work,
                METRIC,
                DIM,
                DTYPE,
                PRECISION,
                QUERIES,
                ROWS,
                CLASSES,
                VALUES,
                VALUE_STEP,
                STAGES,
                SCALED,
                LEAVE_OUT_SELF,
                scale_out is not None,
            )
            if scale_out is not None:
                of_scale += tl.load(scale_out + program, mask=(strip == 0) & (first_block > 0), other=0.0)
                tl.store(scale_out + program, of_scale, mask=strip == 0)
    if support_out is not None:  # noqa: SIM102
        if (program >= query_programs) & (program < query_programs + support_programs):
            index, split, tile = unravel(program - query_programs, row_tiles, support_splits)
            episode = Episode(
                index,
                None,
                support,
                None,
                None,
                None,
                centre,
                query,
                query_terms,
                row_terms,
                scale,
                queries,
                rows,
                classes,
                None,
                None,
            )
            end = tl.minimum(split * support_span + support_span, query_steps)
            work = Assignment(
                tile, dims, strip * WIDTH, split * support_span, end, support_out, index * support_splits + split
            )
            _support_gradient(
                episode,
                given,
                chunk,
                work,
                METRIC,
                DIM,
                DTYPE,
                PRECISION,
                QUERIES,
                ROWS,
                CLASSES,
                VALUES,
                VALUE_STEP,
                STAGES,
                SCALED,
                LEAVE_OUT_SELF,
            )
    if values_out is not None:  # noqa: SIM102
        if program >= query_programs + support_programs:
            VALUE_STRIPS: tl.constexpr = (VALUES + VALUE_WIDTH - 1) // VALUE_WIDTH
            number = tl.program_id(0) - (query_programs + support_programs) * STRIPS
            index, split, tile = unravel(number // VALUE_STRIPS, row_tiles, values_splits)
            episode = Episode(
                index,
                None,
                support,
                None,
                None,
                None,
                centre,
                query,
                query_terms,
                row_terms,
                scale,
                queries,
                rows,
                classes,
                None,
                None,
            )
            first, end = number % VALUE_STRIPS * VALUE_WIDTH, tl.minimum(split * values_span + values_span, query_steps)
            own = first + tl.arange(0, VALUE_WIDTH)
            of_values = Assignment(
                tile, own, first, split * values_span, end, values_out, index * values_splits + split
            )
            _values_gradient(
                episode,
                given,
                chunk,
                of_values,
                METRIC,
                DIM,
                DTYPE,
                PRECISION,
                WIDTH,
                QUERIES,
                ROWS,
                VALUES,
                STAGES,
            )

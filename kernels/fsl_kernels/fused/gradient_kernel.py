"""The backward kernel of every operation.

A score's weight is `exp(score − lse) · ∂lse`, with the log-sum-exp of its own class. A row's gradient is the other
side's rows, summed by those weights. One program owns each tile of the result, so there are no atomics, and results
repeat bit for bit. The first programs of a launch take the queries, and the others the support rows.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fsl_kernels.fused.numerics import INF, exp, multiply, rounded, unravel
from fsl_kernels.fused.scoring import Side, dot_tile, load_rows, load_scale, load_terms, unscaled_scores
from fsl_kernels.problem import part_of

LARGE_LSE = tl.constexpr(32.0)  # more than the logarithm of any number of rows, so the scale cannot be zero there


class Upstream(NamedTuple):
    """What the kernel is given by the forward pass and by the caller."""

    lse: Tensor
    gradient: Tensor
    stride: int  # of `gradient`, from one query to the next: 0 for a reduced loss
    maxima: Tensor | None
    divisor: Tensor | None
    query_terms: Tensor | None

    def of_episodes(self, some: slice) -> "Upstream":
        return self._replace(
            lse=self.lse[some],
            gradient=self.gradient[some] if self.stride else self.gradient,
            maxima=part_of(self.maxima, some),
            query_terms=part_of(self.query_terms, some),
        )


class Inputs(NamedTuple):  # the arguments of `gradient_kernel` that both sides read
    query: tl.tensor
    support: tl.tensor
    centre: tl.tensor
    support_terms: tl.tensor
    labels: tl.tensor
    targets: tl.tensor
    stored_dots: tl.tensor
    scale: tl.tensor
    queries: tl.tensor
    rows: tl.tensor
    width: tl.tensor
    first_row: tl.tensor


@triton.jit
def _class_gradients(
    saved: Upstream, query_rows: tl.tensor, label: tl.tensor, valid: tl.tensor, query_valid: tl.tensor
) -> tl.tuple:
    """For log-probabilities: each score's log-sum-exp and its gradient, and each query's greatest log-sum-exp."""
    slots = query_rows[:, None] * saved.stride + label[None, :]
    lse = tl.load(saved.lse + slots, mask=valid, other=0.0)
    gradient = tl.load(saved.gradient + slots, mask=valid, other=0.0)
    return lse, gradient, tl.load(saved.maxima + query_rows, mask=query_valid, other=0.0)


@triton.jit
def _target_gradients(saved: Upstream, query_rows: tl.tensor, is_target: tl.tensor, query_valid: tl.tensor) -> tl.tuple:
    """The same for a loss, which is `softplus(rest − target)`. A query whose target has no rows gets no gradient."""
    target = tl.load(saved.lse + 2 * query_rows, mask=query_valid, other=-INF)
    rest = tl.load(saved.lse + 2 * query_rows + 1, mask=query_valid, other=-INF)
    upstream = tl.load(saved.gradient + query_rows * saved.stride, mask=query_valid, other=0.0) / tl.load(saved.divisor)
    rest_gradient = tl.where(target == -INF, 0.0, upstream / (1 + tl.exp(target - rest)))[:, None]
    maximum = tl.where(target == -INF, 0.0, tl.maximum(target, rest))
    lse = tl.where(is_target, target[:, None], rest[:, None])
    return lse, tl.where(is_target, -rest_gradient, rest_gradient), maximum


@triton.jit
def _add_weighted(
    total: tl.tensor, weights: tl.tensor, others: tl.tensor, dtype: tl.constexpr, PRECISION: tl.constexpr
) -> tl.tuple:
    """`total + weights @ others` with the weights rounded to `dtype`; and those weights, in float32."""
    if dtype == tl.float16:  # small weights would underflow, so each row is brought up to 1 first
        largest = tl.maximum(tl.max(tl.abs(weights), 1), 1e-30)[:, None]
        narrow = rounded(weights * (1 / largest), dtype)
        total += largest * multiply(narrow, others, tl.zeros_like(total), PRECISION)
        weights = largest * narrow.to(tl.float32)
    else:
        narrow = rounded(weights, dtype)
        total = multiply(narrow, others, total, PRECISION)
        weights = narrow.to(tl.float32)
    return total, weights


@triton.jit
def _side_gradient(
    program: tl.tensor,
    inputs: Inputs,
    saved: Upstream,
    out: tl.tensor,  # [E, splits, rows of this side, DIM]
    scale_out: tl.tensor,  # one value a program
    splits: tl.tensor,
    span: tl.tensor,
    OF_QUERY: tl.constexpr,
    METRIC: tl.constexpr,
    DIM: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
    OWN: tl.constexpr,
    OTHERS: tl.constexpr,
    WIDTH: tl.constexpr,
    LEAVE_OUT_SELF: tl.constexpr,
) -> None:
    query, support, queries, rows, scale = inputs.query, inputs.support, inputs.queries, inputs.rows, inputs.scale
    own_count, other_count = (queries, rows) if OF_QUERY else (rows, queries)
    STRIPS: tl.constexpr = (DIM + WIDTH - 1) // WIDTH
    DOT_DTYPE: tl.constexpr = query.dtype.element_ty if query.dtype == support.dtype else tl.float32
    episode, split, tile = unravel(program // STRIPS, tl.cdiv(own_count, OWN), splits)
    dims = program % STRIPS * WIDTH + tl.arange(0, WIDTH)
    own = tile * OWN + tl.arange(0, OWN)

    total = tl.zeros((OWN, WIDTH), tl.float32)
    along = tl.zeros((OWN,), tl.float32)  # how much of the row itself is to be taken off its gradient
    scale_total = tl.zeros((OWN,), tl.float32)
    for start in range(split * span, tl.minimum(split * span + span, other_count), OTHERS):
        other = start + tl.arange(0, OTHERS)
        i, j = (own, other) if OF_QUERY else (other, own)
        query_rows, support_rows = episode * queries + i, episode * rows + j
        label = tl.load(inputs.labels + support_rows, mask=j < rows, other=-1)
        if inputs.targets is None:
            query_valid, support_valid = i < queries, (label >= 0) & (label < saved.stride)
        else:
            target_class = tl.load(inputs.targets + query_rows, mask=i < queries, other=-1)
            query_valid, support_valid = target_class >= 0, label >= 0
        query_side = Side(query, saved.query_terms, query_rows, query_valid, inputs.centre, episode)
        side = Side(support, inputs.support_terms, support_rows, support_valid, inputs.centre, episode)
        valid = query_valid[:, None] & support_valid[None, :]
        if LEAVE_OUT_SELF:
            valid = valid & (i[:, None] != inputs.first_row + j[None, :])

        if inputs.stored_dots is None:
            dots, query_term, support_term = dot_tile(
                query_side, None, side, METRIC, DIM, STEP, PRECISION, False, inputs.width
            )
        else:
            dots = tl.load(inputs.stored_dots + query_rows[:, None] * rows + j[None, :], mask=valid, other=0.0)
            query_term, support_term = load_terms(query_side), load_terms(side)
        scores = unscaled_scores(dots, query_term, support_term, METRIC)

        if inputs.targets is None:
            lse, lse_gradient, maximum = _class_gradients(saved, query_rows, label, valid, query_valid)
        else:
            is_target = label[None, :] == target_class[:, None]
            lse, lse_gradient, maximum = _target_gradients(saved, query_rows, is_target, query_valid)
        # The mask comes first, as in the forward pass, so that the product is rounded as it was there.
        excess = tl.where(valid, scale * scores, -INF) - lse
        # No score exceeds its log-sum-exp, but rounding may say otherwise where scores are huge.
        weights = tl.where(valid, exp(tl.where(excess > 0, 0.0, excess)) * lse_gradient, 0.0)

        if scale_out is not None:
            # A query's weights sum to zero, so a baseline changes nothing, and keeps large scores from magnifying
            # the weights' rounding errors.
            baseline = tl.where(tl.abs(maximum) > LARGE_LSE, maximum / scale, 0.0)
            scale_total += tl.sum(weights * (scores - baseline[:, None]), 1)

        weights *= 2 * scale if METRIC == "sqeuclidean" else scale
        if METRIC == "cosine":
            weights = weights * query_term[:, None] * support_term[None, :]
        if OF_QUERY:
            others = load_rows(side, dims, DIM, True)
        else:
            others = load_rows(query_side, dims, DIM, False)
            weights, dots = tl.trans(weights), tl.trans(dots)
        # From the rounded weights, so that the two parts of the gradient cancel where they should.
        total, weights = _add_weighted(total, weights, others, DOT_DTYPE, PRECISION)
        along += tl.sum(weights * dots if METRIC == "cosine" else weights, 1)

    own_rows = episode * own_count + own
    own_valid = own < own_count
    if OF_QUERY:
        if inputs.targets is not None:
            own_valid = tl.load(inputs.targets + own_rows, mask=own_valid, other=-1) >= 0
        own_side = Side(query, saved.query_terms, own_rows, own_valid, inputs.centre, episode)
    else:
        own_valid = tl.load(inputs.labels + own_rows, mask=own_valid, other=-1) >= 0
        own_side = Side(support, inputs.support_terms, own_rows, own_valid, inputs.centre, episode)
    if METRIC == "cosine":
        inverse_norm = load_terms(own_side)
        along = along * inverse_norm * inverse_norm
    if METRIC == "cosine" or (METRIC == "sqeuclidean" and not OF_QUERY):
        total -= along[:, None] * load_rows(own_side, dims, DIM, False).to(tl.float32)

    slots = out + ((episode * splits + split) * own_count + own)[:, None] * DIM + dims[None, :]
    total = tl.where(own_valid[:, None], total, 0.0)
    tl.store(slots, rounded(total, out.dtype.element_ty), mask=(own < own_count)[:, None] & (dims < DIM)[None, :])
    if scale_out is not None:
        tl.store(scale_out + program // STRIPS, tl.sum(scale_total), mask=program % STRIPS == 0)


@triton.jit(
    do_not_specialize=[
        "queries",
        "rows",
        "width",
        "first_row",
        "upstream_stride",
        "query_programs",
        "query_splits",
        "query_span",
        "support_splits",
        "support_span",
    ]
)
def gradient_kernel(
    query: tl.tensor,
    support: tl.tensor,
    centre: tl.tensor,
    query_terms: tl.tensor,
    support_terms: tl.tensor,
    learned_scale: tl.tensor,
    fixed_scale: tl.tensor,
    labels: tl.tensor,
    targets: tl.tensor,  # None for log-probabilities
    stored_dots: tl.tensor,  # None to compute them again
    lse: tl.tensor,
    upstream: tl.tensor,  # the gradient of the loss, or of the log-sum-exps
    maxima: tl.tensor,  # for log-probabilities
    divisor: tl.tensor,  # for a loss
    query_out: tl.tensor,  # None if not needed, as are the next two
    support_out: tl.tensor,
    scale_out: tl.tensor,
    queries: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,  # equals DIM: see `dot_tile`
    first_row: tl.tensor,  # where `support` starts, if it is a chunk of an episode
    upstream_stride: tl.tensor,  # from one query to the next
    query_programs: tl.tensor,
    query_splits: tl.tensor,
    query_span: tl.tensor,
    support_splits: tl.tensor,
    support_span: tl.tensor,
    METRIC: tl.constexpr,
    DIM: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
    QUERIES: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    LEAVE_OUT_SELF: tl.constexpr,
) -> None:
    scale = load_scale(learned_scale, fixed_scale)
    inputs = Inputs(
        query, support, centre, support_terms, labels, targets, stored_dots, scale, queries, rows, width, first_row
    )
    saved = Upstream(lse, upstream, upstream_stride, maxima, divisor, query_terms)
    program = tl.program_id(0)
    # fmt: off
    if query_out is not None:  # noqa: SIM102 (decided when it is compiled; the next test, when it runs)
        if program < query_programs:
            _side_gradient(program, inputs, saved, query_out, scale_out, query_splits, query_span,
                           True, METRIC, DIM, STEP, PRECISION, QUERIES, ROWS, WIDTH, LEAVE_OUT_SELF)
    if support_out is not None:  # noqa: SIM102
        if program >= query_programs:
            _side_gradient(program - query_programs, inputs, saved, support_out, None, support_splits, support_span,
                           False, METRIC, DIM, STEP, PRECISION, QUERIES, ROWS, WIDTH, LEAVE_OUT_SELF)
    # fmt: on

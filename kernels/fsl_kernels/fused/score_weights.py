"""Inside the backward kernel: each score's weight.

A score's weight is `exp(score − lse) · ∂lse`, with the log-sum-exp of its own class. In attention it is
`softmax(score) · upstream · (value − result)`.
"""

import triton
import triton.language as tl

from fsl_kernels.fused import terms
from fsl_kernels.fused.class_gradients import BackwardInputs, computed_entries, table_entries, upstream_sums
from fsl_kernels.fused.episode import Episode
from fsl_kernels.fused.numerics import rounded
from fsl_kernels.fused.share_gradients import share_gradients
from fsl_kernels.fused.terms import Planes, load_classes, load_term

SMALLEST_UNIT = tl.constexpr(1e-37)


@triton.jit
def share_of(scores: tl.tensor, lse: tl.tensor) -> tl.tensor:
    """Return each score's share of the softmax. It is at most 1, even where rounding puts a score above its `lse`."""
    return tl.exp2(tl.minimum(scores - lse, 0.0, propagate_nan=tl.PropagateNan.ALL))


@triton.jit
def weights_of(
    episode: Episode,
    given: BackwardInputs,
    planes: Planes,
    scores: tl.tensor,
    i: tl.tensor,
    j: tl.tensor,
    row_classes: tl.tensor,
    QUERY_AXIS: tl.constexpr,
    CLASSES: tl.constexpr,
    VALUES: tl.constexpr,
    VALUE_STEP: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """Return the weights of a tile of scores, without the factor for each query that `query_weights` gives."""
    ROW_AXIS: tl.constexpr = 1 - QUERY_AXIS
    index, queries, classes = episode.index, episode.queries, episode.classes
    if given.row_values is not None:
        shares = share_of(scores, tl.expand_dims(load_term(planes, terms.FIRST_LSE, i), ROW_AXIS))
        weights = shares * share_gradients(episode, given, i, j, QUERY_AXIS, VALUES, VALUE_STEP, PRECISION)
    elif given.lse is None:  # a loss, whose two log-sum-exps have gradients of opposite signs
        targets = tl.expand_dims(load_classes(planes, terms.TARGET, i), ROW_AXIS)
        is_target = tl.expand_dims(row_classes, QUERY_AXIS) == targets
        target = tl.expand_dims(load_term(planes, terms.FIRST_LSE, i), ROW_AXIS)
        rest = tl.expand_dims(load_term(planes, terms.SECOND_LSE, i), ROW_AXIS)
        shares = share_of(scores, tl.where(is_target, target, rest))
        weights = tl.where(is_target, shares * -1.0, shares)
    elif given.table is None:
        each_query, each_class = tl.expand_dims(i, ROW_AXIS), tl.expand_dims(row_classes - 1, QUERY_AXIS)
        sums = tl.expand_dims(upstream_sums(given, index, i, queries, classes, 0, CLASSES), ROW_AXIS)
        lse, gradient = computed_entries(given, planes, index, each_query, each_class, sums, queries, classes)
        weights = share_of(scores, lse) * gradient
    else:
        lse, gradient = table_entries(given, index, i, row_classes - 1, queries, classes)
        if QUERY_AXIS == 0:
            lse, gradient = tl.trans(lse), tl.trans(gradient)
        weights = share_of(scores, lse) * gradient
    return weights


@triton.jit
def query_weights(episode: Episode, given: BackwardInputs, planes: Planes, i: tl.tensor) -> tl.tensor:
    """Return the factor that all of a query's weights share."""
    weights = load_term(planes, terms.WEIGHT if given.lse is None else terms.NORM, i)
    if given.lse is None and given.row_values is None and given.divisor is None:  # a loss that was not reduced
        weights *= tl.load(given.upstream + episode.index * episode.queries + i, mask=weights != 0, other=0.0)
    return weights


@triton.jit
def common_weight(given: BackwardInputs) -> tl.tensor:
    """Return the factor that all weights share."""
    weight = tl.full((), 1.0, tl.float32)
    if given.divisor is not None:
        weight = tl.load(given.upstream) / tl.load(given.divisor)
    return weight


@triton.jit
def first_unit(count: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    return tl.full((count,), SMALLEST_UNIT if DTYPE == tl.float16 else 1.0, tl.float32)


@triton.jit
def round_weights(weights: tl.tensor, unit: tl.tensor, DTYPE: tl.constexpr) -> tl.tuple:
    """Round the weights for the product, and return them, the factor for all sums so far, and the new unit.

    In float16 small weights would underflow, so each row counts in a unit that brings its largest so far up to 2¹⁴.
    """
    ratio = tl.full(unit.shape, 1.0, tl.float32)
    if DTYPE == tl.float16:
        new_unit = tl.maximum(unit, tl.max(tl.abs(weights), 1) * 2.0**-14)
        inverse = 1 / new_unit
        ratio, unit, weights = tl.where(new_unit == unit, 1.0, unit * inverse), new_unit, weights * inverse[:, None]
    return rounded(weights, DTYPE), ratio, unit

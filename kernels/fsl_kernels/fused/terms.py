"""Every metric is a dot product with a few terms for each row. This finds those terms, and readies the queries.

    cosine       dot · (1 / |s|) · (1 / |q|)
    sqeuclidean  2 · (dot − term(s)), which is 2 (q − c)·(s − c) − |s − c|² about the centre c

With a float32 centre both sides are centred. In half precision, rounding `q − c` would lose digits, so the query stays
as it is and the term takes over `c·(s − c)`; `s − c` is exact by the choice of centre. For the cosine, each query is
scaled by a power of two to a length near 1, so that no product overflows or vanishes. A query that has been centred
or scaled, and rounded to the product's dtype, is called ready.

An episode's terms lie in planes of one float32 a row. The planes are padded to whole tiles, and padding has a bias of
`-inf`, so that the inner loops need no masks.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fsl_kernels.fused.episode import Episode, load_labels, load_rows, load_vector
from fsl_kernels.fused.numerics import INF, SAFE_BITS, nan_where, only_if, rounded, split_power

PAD = tl.constexpr(128)  # no tile is longer

# The planes of the support rows.
TERM = tl.constexpr(0)
BIAS = tl.constexpr(1)  # added to each scaled score
CLASS = tl.constexpr(2)  # the bits of an int32, as is TARGET
ROW_PLANES = tl.constexpr(3)

# The planes of the queries.
TARGET = tl.constexpr(0)
NORM = tl.constexpr(1)  # 1 / |ready query|, or 2 for squared distances, or 1
FACTOR = tl.constexpr(2)  # that, times the scale
POWER = tl.constexpr(3)  # the power of two by which the query was scaled
FIRST_LSE = tl.constexpr(4)  # of the target; for log-probabilities, that of the likeliest class
SECOND_LSE = tl.constexpr(5)  # of the rest; for log-probabilities, that of all classes less the first
WEIGHT = tl.constexpr(6)  # the norm, times the gradient of a loss with respect to the rest's log-sum-exp
QUERY_PLANES = tl.constexpr(7)
# Attention keeps its largest score as FIRST_LSE, one over its sum of exp2(score − that) as SECOND_LSE, and that times
# the norm as WEIGHT.

# Classes are 32 bits wide, which halves the work of comparing them. They count from 1.
NO_CLASS = tl.constexpr(0)  # padding, or a target that is ignored
HUGE_LABEL = tl.constexpr(1 << 30)
SEARCH_STEP = tl.constexpr(16)


class Planes(NamedTuple):
    start: tl.tensor
    stride: tl.tensor


def plane_length(count: int) -> int:
    """Return a plane's length. It always has one place of padding, for lanes that have no row to point at."""
    return (count // PAD.value + 1) * PAD.value


@triton.jit
def padded(count: tl.tensor) -> tl.tensor:
    """Return `plane_length(count)` inside a kernel."""
    return (count // PAD + 1) * PAD


@triton.jit
def planes_of(terms: tl.tensor, episode: tl.tensor, count: tl.tensor, PLANES: tl.constexpr) -> Planes:
    stride = padded(count).to(tl.int64)
    return Planes(terms + episode * PLANES * stride, stride)


@triton.jit
def load_term(planes: Planes, PLANE: tl.constexpr, indices: tl.tensor) -> tl.tensor:
    return tl.load(planes.start + planes.stride * PLANE + indices)


@triton.jit
def load_classes(planes: Planes, PLANE: tl.constexpr, indices: tl.tensor) -> tl.tensor:
    return load_term(planes, PLANE, indices).to(tl.int32, bitcast=True)


@triton.jit
def store_term(planes: Planes, PLANE: tl.constexpr, indices: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    tl.store(planes.start + planes.stride * PLANE + indices, values.to(tl.float32, bitcast=True), mask=mask)


@triton.jit
def pad_row_terms(episode: Episode, is_owner: tl.tensor) -> None:
    planes, j = planes_of(episode.row_terms, episode.index, episode.rows, ROW_PLANES), episode.rows + tl.arange(0, PAD)
    for plane in tl.static_range(ROW_PLANES):
        values = tl.full((PAD,), -INF if plane == BIAS else 0.0, tl.float32)
        store_term(planes, plane, j, values, only_if(is_owner, j < planes.stride))


@triton.jit
def pad_query_terms(episode: Episode, is_owner: tl.tensor) -> None:
    planes = planes_of(episode.query_terms, episode.index, episode.queries, QUERY_PLANES)
    i = episode.queries + tl.arange(0, PAD)
    for plane in tl.static_range(QUERY_PLANES):
        store_term(planes, plane, i, tl.zeros((PAD,), tl.float32), only_if(is_owner, i < planes.stride))


@triton.jit
def _as_classes(episode: Episode, labels: tl.tensor) -> tl.tensor:
    """Number labels so that a row and a query get the same class only if the label is the target."""
    if episode.targets is None:
        labels = tl.minimum(labels, episode.classes)
    elif tl.max(labels) >= HUGE_LABEL:  # these are named after the first query whose target they are
        targets = episode.targets + episode.index * episode.target_stride
        first = tl.zeros(labels.shape, tl.int32) + episode.queries
        for start in range(0, episode.queries, SEARCH_STEP):
            i = start + tl.arange(0, SEARCH_STEP)
            is_equal = labels[:, None] == load_labels(targets, i, episode.queries)[None, :]
            first = tl.minimum(first, tl.min(tl.where(is_equal, i[None, :], episode.queries), 1))
        labels = tl.where(labels >= HUGE_LABEL, first.to(tl.int64) + HUGE_LABEL, labels)
    return (tl.maximum(labels, -1) + 1).to(tl.int32)


@triton.jit
def row_classes(episode: Episode, j: tl.tensor) -> tl.tensor:
    return _as_classes(episode, load_labels(episode.labels + episode.index * episode.label_stride, j, episode.rows))


@triton.jit
def query_classes(episode: Episode, i: tl.tensor) -> tl.tensor:
    """Return the targets' classes. Without targets, every query gets class 1."""
    classes = (i < episode.queries).to(tl.int32)
    if episode.targets is not None:
        targets = load_labels(episode.targets + episode.index * episode.target_stride, i, episode.queries)
        classes = _as_classes(episode, targets)
    return classes


@triton.jit
def _sum_products(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    # A bare product would be fused into the sum, and leave a row's threads with results that differ in the last bit.
    return tl.sum(tl.fma(left, right, tl.zeros_like(left)), 1)


@triton.jit
def squares_of(rows: tl.tensor) -> tl.tuple:
    """Return the sums of squares at three magnitudes, of which one fits float32 for a row of any length."""
    rows = rows.to(tl.float32)
    raised, lowered = rows * 2.0**90, rows * 2.0**-80
    return _sum_products(rows, rows), _sum_products(raised, raised), _sum_products(lowered, lowered)


@triton.jit
def inverse_length(plain: tl.tensor, raised: tl.tensor, lowered: tl.tensor) -> tl.tensor:
    """Return 1 / length from the sums of `squares_of`. A zero vector gets 0, and one that is not finite gets NaN."""
    is_short, is_long = plain < 2.0**-80, plain > 2.0**100
    squares = tl.where(is_short, raised, tl.where(is_long, lowered, plain))
    inverse = 1 / tl.sqrt_rn(squares) * tl.where(is_short, 2.0**90, tl.where(is_long, 2.0**-80, 1.0))
    return nan_where(tl.where(inverse == INF, 0.0, inverse), squares == INF)


@triton.jit
def distance_term(episode: Episode, rows: tl.tensor, centre: tl.tensor) -> tl.tensor:
    """Return one step's part of the term for squared distances, from rows that are centred."""
    rows = rows.to(tl.float32)
    other = 0.5 * rows
    if episode.centre is not None:  # noqa: SIM102 (the second test must not be compiled without a centre)
        if episode.centre.dtype.element_ty != tl.float32:
            other += centre[None, :]
    return _sum_products(rows, other)


@triton.jit
def cosine_offset(episode: Episode) -> tl.tensor:
    """Return what a loss takes off every scaled cosine, so that none is too large for `exp2`."""
    return tl.maximum(tl.abs(episode.scale) - SAFE_BITS, 0.0)


@triton.jit
def keep_row_terms(
    episode: Episode,
    j: tl.tensor,
    classes: tl.tensor,
    term: tl.tensor,
    is_owner: tl.tensor,
    METRIC: tl.constexpr,
    SCALED: tl.constexpr,
) -> tl.tensor:
    """Store the rows' terms, and return their biases. Unless `SCALED`, those hold nothing that depends on the scale."""
    bias = tl.zeros_like(term)
    if SCALED and METRIC == "sqeuclidean":
        bias = term * (-2 * episode.scale)
    if METRIC == "cosine" and episode.targets is not None:
        bias -= cosine_offset(episode)
    bias = tl.where(classes == NO_CLASS, -INF, bias)
    if episode.row_terms is not None:
        planes = planes_of(episode.row_terms, episode.index, episode.rows, ROW_PLANES)
        mask = only_if(is_owner, j < episode.rows)
        store_term(planes, TERM, j, tl.where(classes == NO_CLASS, 0.0, term), mask)
        store_term(planes, BIAS, j, bias, mask)
        store_term(planes, CLASS, j, classes, mask)
    return bias


@triton.jit
def load_queries(episode: Episode, i: tl.tensor, classes: tl.tensor, dims: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    """Load the caller's queries in float32, with zeros for those that are ignored."""
    return load_rows(episode.query, episode.index * episode.queries + i, classes != NO_CLASS, dims, DIM).to(tl.float32)


@triton.jit
def keep_query_terms(
    episode: Episode,
    i: tl.tensor,
    classes: tl.tensor,
    inverse: tl.tensor,  # of the queries' lengths, for the cosine
    is_owner: tl.tensor,
    METRIC: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tuple:
    """Store the queries' terms, and return their norms and powers."""
    norm = tl.full(i.shape, 2.0 if METRIC == "sqeuclidean" else 1.0, tl.float32)
    power = tl.full(i.shape, 1.0, tl.float32)
    if METRIC == "cosine":
        norm, power = split_power(inverse, DTYPE)
    if episode.query_terms is not None:
        planes = planes_of(episode.query_terms, episode.index, episode.queries, QUERY_PLANES)
        mask = only_if(is_owner, i < episode.queries)
        store_term(planes, TARGET, i, classes, mask)
        store_term(planes, NORM, i, norm, mask)
        store_term(planes, FACTOR, i, norm * episode.scale, mask)
        store_term(planes, POWER, i, power, mask)
    return norm, power


@triton.jit
def keep_ready(
    episode: Episode,
    i: tl.tensor,
    dims: tl.tensor,
    rows: tl.tensor,
    power: tl.tensor,
    centre: tl.tensor,
    is_owner: tl.tensor,
    METRIC: tl.constexpr,
    DIM: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """Store and return queries as the product takes them: scaled or centred, in its dtype."""
    if METRIC == "cosine":
        rows *= power[:, None]
    if episode.shift is not None:
        rows -= load_vector(episode.shift, episode.index, dims, DIM)[None, :]
    if episode.centre is not None:  # noqa: SIM102
        if episode.centre.dtype.element_ty == tl.float32:
            rows -= centre[None, :]
    rows = rounded(rows, DTYPE)
    if episode.ready is not None:
        slots = episode.ready + (episode.index * episode.queries + i)[:, None] * DIM + dims[None, :]
        tl.store(slots, rows, mask=only_if(is_owner, i < episode.queries)[:, None] & (dims < DIM)[None, :])
    return rows

"""One launch that stores the terms which the scoring kernels do not find for themselves."""

import triton
import triton.language as tl

from fsl_kernels.fused import terms
from fsl_kernels.fused.episode import Episode, load_scale, load_support, load_vector
from fsl_kernels.fused.gpu import cdiv
from fsl_kernels.fused.numerics import unravel
from fsl_kernels.fused.operands import Operands, episode_arguments
from fsl_kernels.fused.plans import Plan
from fsl_kernels.fused.scoring import COUNTS
from fsl_kernels.fused.shapes import Shape, strip

TILE = 4096  # values that a program holds at once
MAX_STEP = 512


@triton.jit
def _prepare_rows(
    episode: Episode, j: tl.tensor, METRIC: tl.constexpr, DIM: tl.constexpr, STEP: tl.constexpr, SCALED: tl.constexpr
) -> None:
    classes = terms.row_classes(episode, j)
    term = tl.zeros(j.shape, tl.float32)
    raised, lowered = term, term
    for start in range(0, DIM, STEP):
        dims = start + tl.arange(0, STEP)
        centre = load_vector(episode.centre, episode.index, dims, DIM)
        if METRIC == "cosine":
            sums = terms.squares_of(load_support(episode, j, classes != terms.NO_CLASS, dims, centre, DIM))
            term, raised, lowered = term + sums[0], raised + sums[1], lowered + sums[2]
        elif METRIC == "sqeuclidean":
            rows = load_support(episode, j, classes != terms.NO_CLASS, dims, centre, DIM)
            term += terms.distance_term(episode, rows, centre)
    if METRIC == "cosine":
        term = terms.inverse_length(term, raised, lowered)
    terms.keep_row_terms(episode, j, classes, term, True, METRIC, SCALED)


@triton.jit
def _prepare_queries(
    episode: Episode, i: tl.tensor, METRIC: tl.constexpr, DIM: tl.constexpr, STEP: tl.constexpr, DTYPE: tl.constexpr
) -> None:
    targets = terms.query_classes(episode, i)
    plain = tl.zeros(i.shape, tl.float32)
    raised, lowered = plain, plain
    if METRIC == "cosine":
        for start in range(0, DIM, STEP):
            sums = terms.squares_of(terms.load_queries(episode, i, targets, start + tl.arange(0, STEP), DIM))
            plain, raised, lowered = plain + sums[0], raised + sums[1], lowered + sums[2]
    inverse = terms.inverse_length(plain, raised, lowered)
    _, power = terms.keep_query_terms(episode, i, targets, inverse, True, METRIC, DTYPE)
    for start in range(0, DIM, STEP):
        dims = start + tl.arange(0, STEP)
        rows = terms.load_queries(episode, i, targets, dims, DIM)
        centre = load_vector(episode.centre, episode.index, dims, DIM)
        terms.keep_ready(episode, i, dims, rows, power, centre, True, METRIC, DIM, DTYPE)


@triton.jit(do_not_specialize=[*COUNTS, "row_tiles", "query_tiles"])
def _preparation_kernel(
    query: tl.tensor,
    support: tl.tensor,
    labels: tl.tensor,
    targets: tl.tensor,
    shift: tl.tensor,
    centre: tl.tensor,
    ready: tl.tensor,
    query_terms: tl.tensor,
    row_terms: tl.tensor,
    learned_scale: tl.tensor,
    fixed_scale: tl.tensor,
    queries: tl.tensor,
    rows: tl.tensor,
    classes: tl.tensor,
    label_stride: tl.tensor,
    target_stride: tl.tensor,
    row_tiles: tl.tensor,
    query_tiles: tl.tensor,
    METRIC: tl.constexpr,
    DIM: tl.constexpr,
    DTYPE: tl.constexpr,
    STEP: tl.constexpr,
    BLOCK: tl.constexpr,
    SCALED: tl.constexpr,
) -> None:
    index, _, tile = unravel(tl.program_id(0), row_tiles + query_tiles, 1)
    episode = Episode(
        index,
        query,
        support,
        labels,
        targets,
        shift,
        centre,
        ready,
        query_terms,
        row_terms,
        load_scale(learned_scale, fixed_scale),
        queries,
        rows,
        classes,
        label_stride,
        target_stride,
    )
    if labels is not None:  # noqa: SIM102 (decided when it is compiled; the next test, when it runs)
        if tile < row_tiles:
            terms.pad_row_terms(episode, tile == 0)
            _prepare_rows(episode, tile * BLOCK + tl.arange(0, BLOCK), METRIC, DIM, STEP, SCALED)
    if query is not None:  # noqa: SIM102
        if tile >= row_tiles:
            terms.pad_query_terms(episode, tile == row_tiles)
            _prepare_queries(episode, (tile - row_tiles) * BLOCK + tl.arange(0, BLOCK), METRIC, DIM, STEP, DTYPE)


def plan_preparation(plan: Plan, shape: Shape, operands: Operands, *, of_rows: bool, scaled: bool = True) -> None:
    """Ready the queries if they are wide, and with `of_rows` store the support rows' terms."""
    of_queries = operands.query is not None and not shape.is_narrow
    if not (of_rows or of_queries):
        return
    step = strip(shape.width, MAX_STEP)
    block = min(TILE // step, terms.PAD.value)
    row_tiles = cdiv(shape.rows, block) if of_rows else 0
    query_tiles = cdiv(shape.queries, block) if of_queries else 0
    operands = operands._replace(
        query=operands.query if of_queries else None,
        support=operands.support if of_rows else None,
        labels=operands.labels if of_rows else None,
    )
    plan.launch(
        _preparation_kernel,
        shape.episodes * (row_tiles + query_tiles),
        **episode_arguments(shape, operands),
        row_tiles=row_tiles,
        query_tiles=query_tiles,
        STEP=step,
        BLOCK=block,
        SCALED=scaled,
    )

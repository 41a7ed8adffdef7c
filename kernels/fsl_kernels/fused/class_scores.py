"""Log-probabilities over prototypes, where a class's log-sum-exp is its one row's score."""

import triton
import triton.language as tl

from fsl_kernels.fused import terms, tiles
from fsl_kernels.fused.episode import Episode, load_scale
from fsl_kernels.fused.normalise import LogProbBuffers, Parts, keep_totals, plan_normalise
from fsl_kernels.fused.numerics import LN_2, LOWEST, accumulate, unravel
from fsl_kernels.fused.operands import Operands, Walk
from fsl_kernels.fused.plans import Plan
from fsl_kernels.fused.scoring import COUNTS, hold_queries, score_tile
from fsl_kernels.fused.shapes import Shape


@triton.jit(do_not_specialize=COUNTS)
def _class_scores_kernel(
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
    splits: tl.tensor,
    span: tl.tensor,
    lse: tl.tensor,
    log_probs: tl.tensor,  # None unless one tile holds all the classes
    METRIC: tl.constexpr,
    DIM: tl.constexpr,
    DTYPE: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
    FINDS_CENTRE: tl.constexpr,
    QUERIES: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    index, split, tile = unravel(tl.program_id(0), tl.cdiv(queries, QUERIES), splits)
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
    held = hold_queries(episode, tile, split == 0, METRIC, DIM, STEP, DTYPE, QUERIES, FINDS_CENTRE)
    i = held.indices
    for step in range(split * span, tl.minimum(split * span + span, tl.cdiv(rows, ROWS))):
        j = step * ROWS + tl.arange(0, ROWS)
        scores, _ = score_tile(episode, held, j, METRIC, DIM, STEP, PRECISION)
        slots, mask = (index * queries + i)[:, None] * rows + j[None, :], (i < queries)[:, None] & (j < rows)[None, :]
        tl.store(lse + slots, scores, mask=mask)
        if log_probs is not None:
            maximum, total = accumulate(tl.full((QUERIES,), LOWEST, tl.float32), tl.zeros_like(held.norm), scores, 1)
            planes = terms.planes_of(query_terms, index, queries, terms.QUERY_PLANES)
            log_total = keep_totals(planes, i, i < queries, maximum, total)
            tl.store(log_probs + slots, (scores - maximum[:, None] - log_total[:, None]) * LN_2, mask=mask)


def plan_log_probs(plan: Plan, shape: Shape, operands: Operands, out: LogProbBuffers) -> None:
    walk = Walk(shape, tiles.choose("class_scores", shape))
    is_whole = shape.rows <= walk.tile.rows
    scores = out.lse if is_whole else plan.scratch(shape.episodes * shape.queries * shape.classes)
    walk.launch(plan, _class_scores_kernel, operands, lse=scores, log_probs=out.log_probs if is_whole else None)
    if not is_whole:
        plan_normalise(plan, shape, Parts(scores, shape.classes, 1), out)

"""Each class's log-sum-exp over a large or a prepared support set.

Each column of a tile holds rows of one class, and the loop takes the next row of every column. The running
log-sum-exp is then elementwise: no reduction across a tile, no one-hot product and no atomics.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fsl_kernels.fused import grouping, terms, tiles
from fsl_kernels.fused.episode import Episode, load_scale
from fsl_kernels.fused.gpu import cdiv
from fsl_kernels.fused.normalise import LogProbBuffers, Parts, plan_normalise
from fsl_kernels.fused.numerics import LOWEST, SAFE_BITS, unravel
from fsl_kernels.fused.operands import Operands, scoring_arguments
from fsl_kernels.fused.plans import Buffer, Plan
from fsl_kernels.fused.scoring import COUNTS, Queries, dot_tile, hold_queries, row_planes, scaled_scores, without_self
from fsl_kernels.fused.shapes import Shape
from fsl_kernels.problem import chunks

MIN_STEPS = 4


class Lanes(NamedTuple):
    """Inside the kernel: a tile's part of the table."""

    first: tl.tensor
    step: tl.tensor
    length: tl.tensor
    order: tl.tensor


@triton.jit
def _column_lse(
    episode: Episode,
    queries: Queries,
    lanes: Lanes,
    first_member: tl.tensor,
    end: tl.tensor,
    METRIC: tl.constexpr,
    DIM: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
    STAGES: tl.constexpr,
    LEAVE_OUT_SELF: tl.constexpr,
    IS_BOUNDED: tl.constexpr,
) -> tl.tensor:
    planes = row_planes(episode)
    total = tl.zeros((queries.indices.shape[0], lanes.first.shape[0]), tl.float32)
    maximum = total if IS_BOUNDED else total + LOWEST
    for member in tl.range(first_member, end, num_stages=STAGES):
        valid = member < lanes.length
        j = lanes.first + member * lanes.step
        if lanes.order is not None:
            j = tl.load(lanes.order + episode.index * episode.rows + j, mask=valid, other=0).to(tl.int32)
        j = tl.where(valid, j, episode.rows)
        term, bias = terms.load_term(planes, terms.TERM, j), terms.load_term(planes, terms.BIAS, j)
        dots = dot_tile(episode, queries, j, valid, DIM, STEP, PRECISION)
        factor = queries.factor[:, None]
        scores = scaled_scores(
            dots, factor, term[None, :], bias[None, :], episode.scale, METRIC, lanes.order is not None
        )
        if LEAVE_OUT_SELF:
            scores = without_self(scores, queries.indices, j)
        if IS_BOUNDED:
            total += tl.exp2(scores)
        else:
            # Either the score or the maximum is the new maximum, so one exp does for both.
            ratio = tl.exp2(-tl.abs(scores - maximum))
            total = tl.where(scores > maximum, total * ratio + 1, total + ratio)
            maximum = tl.maximum(maximum, scores)
    return maximum + tl.log2(total)


@triton.jit(do_not_specialize=[*COUNTS, "columns", "first_episode", "first_tile", "tile_count"])
def _column_lse_kernel(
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
    table: tl.tensor,
    order: tl.tensor,
    columns: tl.tensor,
    first_episode: tl.tensor,
    first_tile: tl.tensor,
    tile_count: tl.tensor,  # this launch's chunk of the queries
    parts: tl.tensor,  # [its episodes, its queries, columns, splits]
    METRIC: tl.constexpr,
    DIM: tl.constexpr,
    DTYPE: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
    FINDS_CENTRE: tl.constexpr,
    QUERIES: tl.constexpr,
    ROWS: tl.constexpr,
    STAGES: tl.constexpr,
    LEAVE_OUT_SELF: tl.constexpr,
) -> None:
    local_index, column_split, local_tile = unravel(tl.program_id(0), tile_count, tl.cdiv(columns, ROWS) * splits)
    index, tile, split = first_episode + local_index, first_tile + local_tile, column_split % splits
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
    held = hold_queries(episode, tile, column_split == 0, METRIC, DIM, STEP, DTYPE, QUERIES, FINDS_CENTRE)
    column = column_split // splits * ROWS + tl.arange(0, ROWS)
    entries = table + index * 3 * columns + column
    first = tl.load(entries, mask=column < columns, other=0)
    step = tl.load(entries + columns, mask=column < columns, other=0)
    length = tl.load(entries + 2 * columns, mask=column < columns, other=0)
    lanes, start, end = Lanes(first, step, length, order), split * span, tl.minimum(split * span + span, tl.max(length))

    if METRIC != "cosine":
        lse = _column_lse(episode, held, lanes, start, end, METRIC, DIM, STEP, PRECISION, STAGES, LEAVE_OUT_SELF, False)
    elif tl.abs(episode.scale) <= SAFE_BITS:  # such scores need no maximum taken off
        lse = _column_lse(episode, held, lanes, start, end, METRIC, DIM, STEP, PRECISION, STAGES, LEAVE_OUT_SELF, True)
    else:
        lse = _column_lse(episode, held, lanes, start, end, METRIC, DIM, STEP, PRECISION, STAGES, LEAVE_OUT_SELF, False)

    local_queries = local_index * queries + held.indices - first_tile * QUERIES
    slots = parts + (local_queries[:, None] * columns + column[None, :]) * splits + split
    tl.store(slots, lse, mask=(held.indices < queries)[:, None] & (column < columns)[None, :])


def plan_log_probs(
    plan: Plan, shape: Shape, operands: Operands, groups: grouping.Groups, order: Buffer | None, out: LogProbBuffers
) -> None:
    """Plan the log-probabilities. `order` says where the sorted rows lie, and is None if they are sorted already.

    The queries are taken in chunks, so that their columns' results stay within the workspace.
    """
    tile, columns = tiles.choose("columns", shape), grouping.column_count(shape.rows, shape.classes)
    max_queries = max(tiles.WORKSPACE // columns // tile.queries, 1) * tile.queries
    all_chunks = list(chunks(shape.episodes, shape.queries, max_queries))

    def programs_of(episodes: slice, queries: slice) -> int:
        return _length(episodes) * cdiv(_length(queries), tile.queries) * cdiv(columns, tile.rows)

    largest = all_chunks[0]
    splits, steps = tiles.split(
        grouping.column_length(shape.rows), programs_of(*largest), tile, shape.device, MIN_STEPS
    )
    parts = plan.scratch(_length(largest[0]) * _length(largest[1]) * columns * splits)
    for episodes, queries in all_chunks:
        plan.launch(
            _column_lse_kernel,
            programs_of(episodes, queries) * splits,
            **scoring_arguments(shape, operands, tile, finds_row_terms=False),
            splits=splits,
            span=steps,
            table=groups.table,
            order=order,
            columns=columns,
            first_episode=episodes.start,
            first_tile=queries.start // tile.queries,
            tile_count=cdiv(_length(queries), tile.queries),
            parts=parts,
            STAGES=tile.stages,
            LEAVE_OUT_SELF=shape.leave_out_self,
        )
        found = Parts(parts, columns, splits, groups.first_of_class, groups.largest_label)
        plan_normalise(plan, shape, found, out, (episodes, queries))


def _length(span: slice) -> int:
    return span.stop - span.start

"""Each class's log-sum-exp with the rows in any order, for problems where a sort would cost more than the work."""

import triton
import triton.language as tl

from fsl_kernels.fused import tiles
from fsl_kernels.fused.episode import Episode, load_scale
from fsl_kernels.fused.gpu import next_power_of_2
from fsl_kernels.fused.normalise import LogProbBuffers, Parts, plan_normalise
from fsl_kernels.fused.numerics import INF, LOWEST, nan_where, unravel
from fsl_kernels.fused.operands import Operands, Walk
from fsl_kernels.fused.plans import Plan
from fsl_kernels.fused.scoring import COUNTS, hold_queries, score_tile, without_self
from fsl_kernels.fused.shapes import Shape
from fsl_kernels.size_classes import FEW_QUERIES

MAX_CLASSES = 128
MAX_WORK = 1 << 29  # scores × classes: an H100 needs about as long for this as the host does to launch a sort


@triton.jit(do_not_specialize=COUNTS)
def _masked_lse_kernel(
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
    parts: tl.tensor,  # [E, Q, classes, splits]
    METRIC: tl.constexpr,
    DIM: tl.constexpr,
    DTYPE: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
    FINDS_CENTRE: tl.constexpr,
    QUERIES: tl.constexpr,
    ROWS: tl.constexpr,
    CLASSES: tl.constexpr,
    LEAVE_OUT_SELF: tl.constexpr,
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
    c = tl.arange(0, CLASSES)
    SUM_PRECISION: tl.constexpr = "ieee" if PRECISION == "ieee" else "tf32x3"

    maximum, total = tl.full((QUERIES, CLASSES), LOWEST, tl.float32), tl.zeros((QUERIES, CLASSES), tl.float32)
    for step in range(split * span, tl.minimum(split * span + span, tl.cdiv(rows, ROWS))):
        j = step * ROWS + tl.arange(0, ROWS)
        scores, row_classes = score_tile(episode, held, j, METRIC, DIM, STEP, PRECISION)
        if LEAVE_OUT_SELF:
            scores = without_self(scores, held.indices, j)
        scores = nan_where(scores, (row_classes > classes)[None, :])
        label = tl.minimum(row_classes, classes) - 1

        # Each score is shifted by the maximum of its own class, so that a distant class keeps its digits.
        tile_max, shifts = tl.full((QUERIES, CLASSES), LOWEST, tl.float32), tl.zeros((QUERIES, ROWS), tl.float32)
        for present in range(tl.min(tl.where(label >= 0, label, classes)), tl.max(label) + 1):
            member = (label == present)[None, :]
            class_max = tl.maximum(tl.max(tl.where(member, scores, -INF), 1), LOWEST)[:, None]
            shifts = tl.where(member, class_max, shifts)
            tile_max = tl.where((c == present)[None, :], class_max, tile_max)
        one_hot = (label[:, None] == c[None, :]).to(tl.float32)
        tile_total = tl.dot(tl.exp2(scores - shifts), one_hot, input_precision=SUM_PRECISION)

        new_max = tl.maximum(maximum, tile_max)
        total = total * tl.exp2(maximum - new_max) + tile_total * tl.exp2(tile_max - new_max)
        maximum = new_max

    i = held.indices
    slots = parts + ((index * queries + i)[:, None] * classes + c[None, :]) * splits + split
    tl.store(slots, maximum + tl.log2(total), mask=(i < queries)[:, None] & (c < classes)[None, :])


def suits(shape: Shape) -> bool:
    scores = shape.episodes * max(shape.queries, FEW_QUERIES) * shape.rows
    return not shape.is_prepared and shape.classes <= MAX_CLASSES and scores * shape.classes <= MAX_WORK


def plan_log_probs(plan: Plan, shape: Shape, operands: Operands, out: LogProbBuffers) -> None:
    walk = Walk(shape, tiles.choose("masked", shape))
    parts = plan.scratch(shape.episodes * shape.queries * shape.classes * walk.splits)
    class_tile = max(next_power_of_2(shape.classes), 16)
    walk.launch(
        plan, _masked_lse_kernel, operands, parts=parts, CLASSES=class_tile, LEAVE_OUT_SELF=shape.leave_out_self
    )
    plan_normalise(plan, shape, Parts(parts, shape.classes, walk.splits), out)

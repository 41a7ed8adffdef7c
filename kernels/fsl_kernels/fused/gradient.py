"""Plans the backward pass.

Narrow rows fit a tile whole, and their scores are computed again inside the kernel. Wide rows take several programs
each, which would all compute the same scores; so their dot products are written out first, a bounded chunk at a time.
"""

from math import prod
from typing import Any, NamedTuple

import torch

from fsl_kernels.fused import class_gradients, plans, stored_dots, tiles
from fsl_kernels.fused.forward import given_operands
from fsl_kernels.fused.gpu import cdiv
from fsl_kernels.fused.gradient_kernel import gradient_kernel
from fsl_kernels.fused.gradient_sums import Sum, plan_sums
from fsl_kernels.fused.operands import TRITON_DTYPES, Operands, kept_buffers, with_kept
from fsl_kernels.fused.plans import Buffer, Plan
from fsl_kernels.fused.shapes import Shape, strip
from fsl_kernels.fused.share_gradients import plan_means_table, product_step
from fsl_kernels.fused.terms import PAD
from fsl_kernels.problem import Needs, slices
from fsl_kernels.size_classes import NARROW

MIN_STEPS = 4  # a shorter loop is not worth the memory for its part
MIN_VALUES_STEPS = 8  # the values' parts take a launch of their own to add up
WIDEST_STRIP = 256


class Side(NamedTuple):
    """The programs for one side, not counting its strips, and where they store."""

    out: Buffer | None = None
    splits: int = 1
    span: int = 1
    sum: Sum = Sum()


@plans.cached
def backward_plan(fields: tuple, needed: tuple[bool, ...], is_one_tensor: bool) -> Plan:
    """Plan the backward pass. Its run takes what the forward one did, then what that kept, and the upstream gradient.

    It returns the needed gradients. With `is_one_tensor` the queries are the support rows, and have no gradient apart.
    """
    shape, needs = Shape(*fields), Needs(*needed)
    scored, plan = shape.of_prototypes(), Plan(shape.device)
    given = given_operands(plan, shape)
    whole, upstream = plan.given(torch.float32), plan.given(torch.float32)
    assert whole is not None
    kept = kept_buffers(shape, whole)
    of_query = of_support = of_scale = of_values = None
    if needs.query and not is_one_tensor:
        of_query = plan.output(*shape.query_size, dtype=shape.query_dtype)
    if needs.support:
        of_support = plan.output(*shape.support_size, dtype=shape.support_dtype)
    if needs.scale:
        of_scale = plan.output()
    values_size = (*shape.support_size[:-1], shape.classes)
    if needs.values:
        of_values = plan.output(*values_size, dtype=shape.label_dtype)

    tile = tiles.choose(_kernel_name(shape), scored)
    chunk = _chunk_rows(scored)
    query = support = values = Side()
    scale = Sum()
    if needs.query or needs.scale:
        splits, span = _split(scored, tile, scored.queries, chunk)
        query = Side(of_query, splits, span)
        if needs.query and (splits > 1 or chunk < scored.rows or is_one_tensor):
            query = _in_parts(plan, query, scored.queries * scored.episodes * scored.width)
    if needs.scale:
        programs = scored.episodes * cdiv(scored.queries, tile.queries) * query.splits
        scale = Sum(plan.scratch(programs), programs, of_scale)
    if needs.support:
        support = Side(of_support, 1, cdiv(scored.queries, tile.rows))
        if chunk == scored.rows:  # the parts of all chunks together would not be bounded
            support = Side(of_support, *_split(scored, tile, scored.rows, scored.queries))
        if support.splits > 1 or shape.prototypes or is_one_tensor:
            support = _in_parts(plan, support, scored.rows * scored.episodes * scored.width)
    if needs.values:
        values = Side(of_values, 1, cdiv(shape.queries, tile.rows))
        if chunk == shape.rows:
            programs = _values_programs(shape, tile, shape.rows)
            values = Side(of_values, *tiles.split(values.span, programs, tile, shape.device, MIN_VALUES_STEPS))
        if values.splits > 1:
            values = _in_parts(plan, values, prod(values_size))

    handed_back = {"lse": kept.get("lse"), "upstream": upstream, "table": None, "divisor": None}
    handed_back |= {"values": given.labels if shape.is_attention else None, "result": kept.get("result")}
    if shape.is_loss and shape.reduction != "none":
        handed_back["divisor"] = kept["divisor"]
    if "lse" in kept and class_gradients.uses_table(scored):
        handed_back["table"] = class_gradients.plan_table(plan, scored, kept["lse"], upstream, kept["query_terms"])
    if shape.is_attention and shape.size_class == "large":
        handed_back["table"] = plan_means_table(plan, shape, upstream, given.labels, kept["result"])
    _plan_chunks(plan, scored, with_kept(given, kept), tile, query, support, values, scale, handed_back)
    labels = given.labels if shape.prototypes else None
    plan_sums(plan, shape, query.sum, support.sum, scale, labels, kept.get("counts"))
    if values.splits > 1:  # they are added up as support rows of their own width would be
        of_rows = shape._replace(query_size=values_size, support_size=values_size)
        plan_sums(plan, of_rows, Sum(), values.sum, Sum(), None, None)
    return plan


def _kernel_name(shape: Shape) -> str:
    """Return what the tile table calls this use of the kernel."""
    if shape.is_attention:
        return f"{tiles.attention_name(shape)}_gradient"
    return "gradient" if shape.is_loss else "class_gradient"


def _values_programs(shape: Shape, tile: tiles.Tile, rows: int) -> int:
    """Return how many programs the values of this many rows take in each split."""
    return shape.episodes * cdiv(rows, tile.queries) * cdiv(shape.classes, shape.value_step)


def _plan_chunks(
    plan: Plan,
    shape: Shape,
    operands: Operands,
    tile: tiles.Tile,
    query: Side,
    support: Side,
    values: Side,
    scale: Sum,
    handed_back: dict[str, Any],
) -> None:
    """Plan a launch for each chunk of rows. It stores their gradient, and adds to the queries' and the scale's."""
    chunk, width, dots = _chunk_rows(shape), _strip(shape), None
    if not shape.is_narrow:
        dots = plan.scratch(shape.episodes * shape.queries * stored_dots.stride_of(chunk))
    query_programs = 0
    if query.out is not None or scale.parts is not None:
        query_programs = shape.episodes * cdiv(shape.queries, tile.queries) * query.splits
    for rows in slices(shape.rows, chunk):
        count = rows.stop - rows.start
        support_programs = 0 if support.out is None else shape.episodes * cdiv(count, tile.queries) * support.splits
        values_programs = 0 if values.out is None else _values_programs(shape, tile, count) * values.splits
        if dots is not None:
            stored_dots.plan_dots(plan, shape, operands, rows, dots)
        plan.launch(
            gradient_kernel,
            (query_programs + support_programs) * cdiv(shape.width, width) + values_programs,
            query=operands.ready,
            support=operands.support,
            centre=operands.centre,
            query_terms=operands.query_terms,
            row_terms=operands.row_terms,
            learned_scale=operands.learned_scale,
            fixed_scale=operands.fixed_scale,
            **handed_back,
            stored_dots=dots,
            dots_stride=0 if dots is None else stored_dots.stride_of(count),
            first_block=rows.start // PAD.value,
            chunk_rows=count,
            query_out=query.out,
            support_out=support.out,
            values_out=values.out,
            scale_out=scale.parts,
            queries=shape.queries,
            rows=shape.rows,
            classes=shape.classes,
            query_programs=query_programs,
            query_splits=query.splits,
            query_span=query.span,
            support_programs=support_programs,
            support_splits=support.splits,
            support_span=support.span,
            values_splits=values.splits,
            values_span=values.span,
            METRIC=shape.metric,
            DIM=shape.width,
            DTYPE=TRITON_DTYPES[shape.dot_dtype],
            PRECISION=shape.dot_precision,
            WIDTH=width,
            QUERIES=tile.queries,
            ROWS=tile.rows,
            CLASSES=class_gradients.class_tile(shape),
            VALUES=shape.classes if shape.is_attention else 0,
            VALUE_STEP=product_step(shape) if shape.is_attention else 0,
            VALUE_WIDTH=shape.value_step if shape.is_attention else 0,
            STAGES=tile.stages,
            SCALED=not shape.is_prepared,
            LEAVE_OUT_SELF=shape.leave_out_self,
            num_warps=tile.warps,
            num_stages=tile.stages,
        )


def _strip(shape: Shape) -> int:
    """Return the width of a strip: all that registers allow, since each strip computes the scores' weights again."""
    if shape.is_narrow:
        return shape.step
    is_roomy = tiles.architecture(shape.device) == "hopper" and shape.dot_dtype != torch.float32
    if is_roomy and shape.size_class == "large" and not shape.has_learned_scale:
        return strip(shape.width, WIDEST_STRIP)
    return strip(shape.width, NARROW)


def _chunk_rows(shape: Shape) -> int:
    """Return the rows in a chunk. Each rewrites the queries' gradient, so its dot products are never far fewer."""
    if shape.is_narrow:
        return shape.rows
    rows = max(tiles.WORKSPACE // (shape.episodes * shape.queries), shape.width // 2)
    return min(cdiv(rows, PAD.value) * PAD.value, shape.rows)


def _split(shape: Shape, tile: tiles.Tile, own: int, others: int) -> tuple[int, int]:
    """Return one side's splits and the steps in each. If its programs are too few, each takes a part of the other."""
    programs = shape.episodes * cdiv(own, tile.queries) * cdiv(shape.width, _strip(shape))
    return tiles.split(cdiv(others, tile.rows), programs, tile, shape.device, MIN_STEPS)


def _in_parts(plan: Plan, side: Side, values: int) -> Side:
    parts = plan.scratch(side.splits * values)
    return side._replace(out=parts, sum=Sum(parts, side.splits, side.out))

"""Plans the forward pass: the class means, the centre and the rows' terms where they are needed, then the scores."""

from math import prod

import torch

from fsl_kernels.fused import class_scores, columns, grouping, masked, plans
from fsl_kernels.fused.attention import plan_attention
from fsl_kernels.fused.centres import plan_centre
from fsl_kernels.fused.loss_reduction import LossBuffers
from fsl_kernels.fused.means import MeanBuffers, plan_means
from fsl_kernels.fused.normalise import LogProbBuffers
from fsl_kernels.fused.operands import Operands, kept_buffers, kept_floats, with_kept
from fsl_kernels.fused.plans import Buffer, Plan
from fsl_kernels.fused.preparation import plan_preparation
from fsl_kernels.fused.shapes import Shape
from fsl_kernels.fused.target_loss import plan_loss


class ForwardPlan(Plan):
    uses_columns = False  # it is then also given a prepared set's groups, or else the sorted labels and their order


def given_operands(plan: Plan, shape: Shape) -> Operands:
    """Declare a run's first arguments: query, support, labels, targets, centre, prepared terms and scale."""
    operands = Operands(
        query=plan.given(shape.query_dtype),
        support=plan.given(shape.support_dtype),
        labels=plan.given(shape.label_dtype),
        targets=plan.given(shape.target_dtype),
        centre=plan.given(shape.given_centre),
        row_terms=plan.given(torch.float32 if shape.is_prepared else None),
    )
    if shape.has_learned_scale:
        return operands._replace(learned_scale=plan.given(torch.float32))
    return operands._replace(fixed_scale=plan.given_number())


@plans.cached
def forward_plan(fields: tuple, saves: bool) -> ForwardPlan:
    """Plan the forward pass. Its run returns the result and, if it `saves`, what the backward pass needs."""
    shape = Shape(*fields)
    scored, plan = shape.of_prototypes(), ForwardPlan(shape.device)
    given = given_operands(plan, shape)
    sums_by_class = not (shape.is_loss or shape.is_attention or scored.rows_are_classes)
    plan.uses_columns = uses_columns = sums_by_class and not masked.suits(scored)
    if uses_columns:
        groups, order = _plan_groups(plan, shape)
    result = plan.output(*result_size(shape))
    keeps_ready = saves or not scored.is_narrow
    floats = kept_floats(shape, with_ready=keeps_ready)
    kept = kept_buffers(shape, plan.output(floats) if saves else plan.scratch(floats), with_ready=keeps_ready)

    operands = with_kept(given, kept)
    if shape.prototypes:
        operands = _plan_prototypes(plan, shape, given, operands, kept)
    finds_row_terms = scored.is_small and not uses_columns
    if "centre" in kept and not finds_row_terms:
        plan_centre(plan, scored, operands.support, operands.labels, kept["centre"])
    plan_preparation(plan, scored, operands, of_rows=not (finds_row_terms or shape.is_prepared))

    if shape.is_loss:
        plan_loss(plan, scored, operands, LossBuffers(result, kept["divisor"], kept["query_terms"]))
        return plan
    if shape.is_attention:
        plan_attention(plan, shape, operands, result, kept["result"] if saves else None)
        return plan
    out = LogProbBuffers(result, kept["lse"], kept["query_terms"])
    if uses_columns:
        columns.plan_log_probs(plan, scored, operands, groups, order, out)
    elif scored.rows_are_classes:
        class_scores.plan_log_probs(plan, scored, operands, out)
    else:
        masked.plan_log_probs(plan, scored, operands, out)
    return plan


def result_size(shape: Shape) -> tuple[int, ...]:
    if not shape.is_loss:
        return *shape.query_size[:-1], shape.classes
    return tuple(shape.query_size[:-1]) if shape.reduction == "none" else ()


def _plan_groups(plan: Plan, shape: Shape) -> tuple[grouping.Groups, Buffer | None]:
    if shape.is_prepared:
        return grouping.Groups(*map(plan.given, grouping.DTYPES)), None
    sorted_labels, order = plan.given(torch.int64), plan.given(torch.int64)
    counts = map(prod, grouping.group_sizes(shape.episodes, shape.rows, shape.classes))
    groups = grouping.Groups(*map(plan.scratch, counts, grouping.DTYPES))
    grouping.plan_grouping(plan, shape, sorted_labels, groups)
    return groups, order


def _plan_prototypes(
    plan: Plan, shape: Shape, given: Operands, operands: Operands, kept: dict[str, Buffer]
) -> Operands:
    """Plan the class means. The rows are shifted first, or far from the origin rounding would blur the classes."""
    shift = plan.scratch(shape.episodes * shape.width) if shape.finds_centre else None
    out = MeanBuffers(kept["means"], kept["counts"], plan.scratch(shape.episodes * shape.classes, torch.int64))
    plan_means(plan, shape, given.support, given.labels, shift, out, finds_origin=shift is not None)
    return operands._replace(labels=out.class_labels, shift=shift)

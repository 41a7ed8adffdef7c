"""The backend's steps one by one, for `torch.compile`, support sets in blocks and the like. Each runs a plan."""

import torch
from torch import Tensor

from fsl_kernels import blocked
from fsl_kernels.fused import calls, grouping, means, plans, terms
from fsl_kernels.fused.centres import plan_centre
from fsl_kernels.fused.gradient_sums import Sum, plan_sums
from fsl_kernels.fused.numerics import LN_2
from fsl_kernels.fused.operands import Operands, kept_floats
from fsl_kernels.fused.plans import Plan
from fsl_kernels.fused.preparation import plan_preparation
from fsl_kernels.fused.shapes import Shape
from fsl_kernels.problem import Gradients, Needs, Prepared, Problem, Prototypes, Saved, Task, take_rows


def solve(problem: Problem, reduction: str) -> tuple[Tensor, Saved]:
    task, scale = problem.task(reduction), problem.scale
    fields = tuple(shape_of(problem, task))
    result, kept = calls.run_forward(fields, problem.query, problem.support, scale, task, problem.centre, True)
    assert kept is not None
    if problem.targets is not None or problem.values is not None:
        return result, Saved(kept=kept)
    return result, Saved(lse=kept[: result.numel()].view(result.shape) * LN_2.value, kept=kept)


def gradients(problem: Problem, saved: Saved, upstream: Tensor, needs: Needs) -> Gradients:
    assert saved.kept is not None
    task = problem.task("none" if upstream.ndim else "sum")  # a mean differs only in the divisor that was kept
    fields = tuple(shape_of(problem, task))
    return calls.run_backward(
        fields, problem.support, problem.scale, task, problem.centre, saved.kept, upstream, needs, False
    )


def nearest(problem: Problem, order: Tensor | None, k: int) -> tuple[Tensor, Tensor]:
    problem = problem._replace(learned_scale=None)  # `torch.compile` has made a tensor of the 1
    task = problem.task("none")
    fields = tuple(shape_of(problem, task))
    return calls.run_nearest(fields, problem.query, problem.support, task, problem.centre, order, k)


def kept_size(problem: Problem) -> int:
    """Return the length of `Saved.kept`, for sizes that may be symbolic."""
    return kept_floats(shape_of(problem, problem.task("none")))


def shape_of(problem: Problem, task: Task) -> Shape:
    fields = calls.describe(problem.query, problem.support, problem.scale, task, problem.centre)
    return Shape(*fields)._replace(may_centre=False, rows_are_classes=problem.rows_are_classes)


def centre(support: Tensor, labels: Tensor) -> Tensor:
    return _centre_plan(_shape_of_rows(support, labels)).run(support, labels)[0]


def prototypes(support: Tensor, labels: Tensor, num_classes: int, origin: Tensor | None) -> Prototypes:
    if num_classes > means.MAX_CLASSES:
        return blocked.prototypes(support, labels, num_classes, origin)
    plan = _means_plan(_shape_of_rows(support, labels, origin)._replace(classes=num_classes))
    return Prototypes(*plan.run(support, labels, origin))


def prototypes_gradient(upstream: Tensor, labels: Tensor, counts: Tensor, dtype: torch.dtype) -> Tensor:
    size = (*labels.shape, upstream.shape[2])
    shape = Shape(upstream.device, size, size, dtype, dtype, labels.dtype, 2, classes=counts.shape[1])
    return _spread_plan(shape).run(upstream, labels, counts)[0]


def prepare(support: Tensor, labels: Tensor, num_classes: int, metric: str, centre: Tensor | None) -> Prepared:
    """Sort and group the rows. They keep their values, since normalising half precision would round it again."""
    labels, order = labels.sort(dim=1, stable=True)
    rows = take_rows(support, order).masked_fill_(labels[..., None] < 0, 0)
    arrange = torch.ops.fslfast.terms_and_groups if torch.compiler.is_compiling() else _terms_and_groups
    row_terms, *groups = arrange(rows, labels, centre, num_classes, metric)
    return Prepared(rows, labels, order, None, centre, row_terms, groups)


def _terms_and_groups(rows: Tensor, labels: Tensor, centre: Tensor | None, classes: int, metric: str) -> list[Tensor]:
    plan = _prepare_plan(_shape_of_rows(rows, labels, centre)._replace(metric=metric, classes=classes))
    return plan.run(rows, labels, centre)


@torch.library.custom_op("fslfast::terms_and_groups", _terms_and_groups, mutates_args=()).register_fake
def _prepared_shapes(rows: Tensor, labels: Tensor, centre: Tensor | None, classes: int, metric: str) -> list[Tensor]:
    """Tell `torch.compile` the results' shapes, since it cannot look inside a plan."""
    episodes, count = labels.shape
    return [rows.new_empty(size, dtype=dtype) for size, dtype in _prepared_results(episodes, count, classes)]


def _prepared_results(episodes: int, rows: int, classes: int) -> list[tuple[tuple[int, ...], torch.dtype]]:
    of_terms = (episodes, terms.ROW_PLANES.value, terms.plane_length(rows)), torch.float32
    return [of_terms, *zip(grouping.group_sizes(episodes, rows, classes), grouping.DTYPES, strict=True)]


def _shape_of_rows(support: Tensor, labels: Tensor, centre: Tensor | None = None) -> Shape:
    size, dtype = support.shape, support.dtype
    shape = Shape(support.device, size, size, dtype, dtype, labels.dtype, 2, may_centre=False)
    return shape if centre is None else shape._replace(given_centre=centre.dtype)


@plans.cached
def _centre_plan(shape: Shape) -> Plan:
    plan = Plan(shape.device)
    support, labels = plan.given(shape.support_dtype), plan.given(shape.label_dtype)
    plan_centre(plan, shape, support, labels, plan.output(shape.episodes, shape.width, dtype=shape.support_dtype))
    return plan


@plans.cached
def _means_plan(shape: Shape) -> Plan:
    plan = Plan(shape.device)
    support, labels, origin = map(plan.given, (shape.support_dtype, shape.label_dtype, shape.given_centre))
    classes = shape.episodes, shape.classes
    out = means.MeanBuffers(
        plan.output(*classes, shape.width),
        plan.output(*classes, dtype=torch.int64),
        plan.output(*classes, dtype=torch.int64),
    )
    means.plan_means(plan, shape, support, labels, origin, out, finds_origin=False)
    return plan


@plans.cached
def _spread_plan(shape: Shape) -> Plan:
    plan = Plan(shape.device)
    upstream, labels, counts = map(plan.given, (torch.float32, shape.label_dtype, torch.int64))
    out = plan.output(*shape.support_size, dtype=shape.support_dtype)
    plan_sums(plan, shape, Sum(), Sum(upstream, 1, out), Sum(), labels, counts)
    return plan


@plans.cached
def _prepare_plan(shape: Shape) -> Plan:
    plan = Plan(shape.device)
    support, labels, given_centre = map(plan.given, (shape.support_dtype, shape.label_dtype, shape.given_centre))
    results = _prepared_results(shape.episodes, shape.rows, shape.classes)
    row_terms, *groups = [plan.output(*size, dtype=dtype) for size, dtype in results]
    operands = Operands(support=support, labels=labels, centre=given_centre, row_terms=row_terms)
    plan_preparation(plan, shape, operands, of_rows=True, scaled=False)
    grouping.plan_grouping(plan, shape, labels, grouping.Groups(*groups))
    return plan

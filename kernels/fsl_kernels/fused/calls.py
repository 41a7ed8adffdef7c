"""Runs a whole task in one call a pass, through the plan for its shape.

It is written out flat, and makes no view and no record: an episode's time is the host's.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fsl_kernels.fused import gpu, means
from fsl_kernels.fused.forward import forward_plan
from fsl_kernels.fused.gradient import backward_plan
from fsl_kernels.fused.top_k import nearest_plan
from fsl_kernels.problem import Gradients, Task


def accepts(task: Task) -> bool:
    if task.prototypes and task.num_classes > means.MAX_CLASSES:
        return False
    # Forward mode follows autograd's nodes, and a call that needs no gradient has none.
    return forward_ad._current_level < 0


def forward(
    query: Tensor, support: Tensor, scale: float | Tensor, task: Task, centre: Tensor | None, save: bool
) -> tuple[Tensor, Tensor | None, bool]:
    """Return the result, what is saved for the backward pass, and whether the labels' range is still to be checked."""
    result, kept = run_forward(describe(query, support, scale, task, centre), query, support, scale, task, centre, save)
    return result, kept, query.is_cpu


def backward(
    query: Tensor,
    support: Tensor,
    scale: float | Tensor,
    task: Task,
    centre: Tensor | None,
    saved: Tensor,
    upstream: Tensor,
    needs: Sequence[bool],
) -> Gradients:
    """Return the gradients. Where the queries are the support rows, their two gradients come back as one."""
    fields = describe(query, support, scale, task, centre)
    is_one_tensor = query is support and needs[0] and needs[1]
    return run_backward(fields, support, scale, task, centre, saved, upstream, needs, is_one_tensor)


def nearest(
    query: Tensor, support: Tensor, task: Task, centre: Tensor | None, order: Tensor | None, k: int
) -> tuple[Tensor, Tensor]:
    return run_nearest(describe(query, support, 1.0, task, centre), query, support, task, centre, order, k)


def describe(query: Tensor, support: Tensor, scale: float | Tensor, task: Task, centre: Tensor | None) -> tuple:
    """Return the first fields of a `Shape`, as a tuple. Making a `Shape` takes longer than looking up its plan."""
    labels, targets = task.labels, task.targets
    return (
        query.device,
        query.shape,
        support.shape,
        query.dtype,
        support.dtype,
        labels.dtype,
        labels.ndim,
        None if targets is None else targets.dtype,
        0 if targets is None else targets.ndim,
        task.metric,
        task.reduction,
        task.num_classes,
        task.prototypes,
        task.leave_out_self,
        type(scale) is not float,
        None if centre is None else centre.dtype,
        task.terms is not None,
        gpu.allows_tf32(),
    )


def run_forward(
    fields: tuple, query: Tensor, support: Tensor, scale: float | Tensor, task: Task, centre: Tensor | None, save: bool
) -> tuple[Tensor, Tensor | None]:
    plan = forward_plan(fields, save)
    groups: Sequence[Tensor] = ()
    if plan.uses_columns:
        groups = task.groups or sort_labels(task.labels, support)
    outputs = plan.run(query, support, task.labels, task.targets, centre, task.terms, scale, *groups)
    return outputs[0], outputs[1] if save else None


def run_backward(
    fields: tuple,
    support: Tensor,
    scale: float | Tensor,
    task: Task,
    centre: Tensor | None,
    kept: Tensor,
    upstream: Tensor,
    needs: Sequence[bool],
    is_one_tensor: bool,
) -> Gradients:
    needs_query, needs_support, needs_scale, needs_values = needed = tuple(needs[:4])
    if upstream._is_zerotensor():  # autograd may hand over zeros that have no memory
        upstream = torch.zeros(upstream.shape, dtype=upstream.dtype, device=upstream.device)
    gradients = backward_plan(fields, needed, is_one_tensor).run(
        None,  # the queries and the targets were kept as the kernels need them
        None if task.prototypes else support,
        task.labels if task.prototypes else task.values,
        None,
        centre,
        task.terms,
        scale,
        kept,
        upstream,
    )
    return (
        gradients.pop(0) if needs_query and not is_one_tensor else None,
        gradients.pop(0) if needs_support else None,
        gradients.pop(0) if needs_scale else None,
        gradients.pop(0) if needs_values else None,
    )


def run_nearest(
    fields: tuple, query: Tensor, support: Tensor, task: Task, centre: Tensor | None, order: Tensor | None, k: int
) -> tuple[Tensor, Tensor]:
    plan = nearest_plan(fields, k, order is not None)
    scores, indices = plan.run(query, support, task.labels, None, centre, task.terms, 1.0, order)
    return scores, indices


def sort_labels(labels: Tensor, support: Tensor) -> tuple[Tensor, Tensor]:
    """Return each episode's labels in ascending order, and the rows that they belong to."""
    values, order = labels.sort(stable=True)
    if labels.ndim == 1 and support.ndim == 3:
        values, order = values.expand(support.shape[:-1]), order.expand(support.shape[:-1])
    return values.long(), order

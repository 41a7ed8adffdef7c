"""Runs an operation on checked arguments and a chosen backend: in one call a pass, or step by step."""

from typing import Any

import torch
from torch import Tensor

from fsl_kernels import arguments, autograd, backends
from fsl_kernels.backends import OneCall
from fsl_kernels.problem import Prepared, Problem, Task, result_dtype


def solve(query: Tensor, support: Tensor, scale: float | Tensor, task: Task, backend: str) -> Tensor:
    calls = one_call_for(backend, query, support, task)
    if calls:
        return in_one_call(calls, query, support, scale, task, None)
    return _in_steps(query, support, scale, task, backend)


def one_call_for(backend: str, query: Tensor, support: Tensor, task: Task) -> OneCall | None:
    """Return the backend's way to run this task in one call a pass, or None if it must go step by step.

    At an episode's size, the steps' views and autograd nodes would take longer than the work.
    """
    one_call = backends.TABLE[backend].one_call
    if one_call is None or torch.compiler.is_compiling() or 0 in (query.numel(), support.numel(), task.labels.numel()):
        return None
    calls = one_call()
    return calls if calls.accepts(task) else None


def in_one_call(
    calls: OneCall, query: Tensor, support: Tensor, scale: float | Tensor, task: Task, centre: Tensor | None
) -> Tensor:
    if query.ndim == 3 and _share_support(query, support):
        shape, targets = query.shape[:-1], task.targets
        task = task._replace(targets=None if targets is None else targets.expand(shape).flatten())
        result = in_one_call(calls, query.flatten(0, 1), support, scale, task, centre)
        return result.unflatten(0, shape) if result.ndim else result
    needs_gradient = query.requires_grad or support.requires_grad or task.labels.requires_grad
    if type(scale) is not float:
        learned_scale, fixed_scale = arguments.split_scale(scale, query.device, torch.float32)
        scale = fixed_scale if learned_scale is None else learned_scale
        needs_gradient = needs_gradient or (learned_scale is not None and learned_scale.requires_grad)
    if needs_gradient and torch.is_grad_enabled():
        return _OneCall.apply(query, support, scale, task.values, (calls, task, centre))
    result, _, may_be_out_of_range = calls.forward(query, support, scale, task, centre, False)
    if may_be_out_of_range:
        _check_ranges(task)
    return result


def nearest(query: Tensor, support: Tensor, k: int, metric: str, backend: str) -> tuple[Tensor, Tensor]:
    labels = arguments.no_padding(support)
    task = Task(labels, None, metric)
    calls = one_call_for(backend, query, support, task)
    if calls:
        centre = None
        if metric == "sqeuclidean":
            centre = autograd.centre(*arguments.batch_support(support, labels), metric, backend)
        return nearest_in_one_call(calls, query, support, task, centre, None, k)
    scores, indices = autograd.nearest(_centred(_problem_of(query, support, labels, metric, 1.0, backend)), None, k)
    return scores.view(*query.shape[:-1], k), indices.view(*query.shape[:-1], k)


def nearest_in_one_call(
    calls: OneCall, query: Tensor, support: Tensor, task: Task, centre: Tensor | None, order: Tensor | None, k: int
) -> tuple[Tensor, Tensor]:
    if query.ndim == 3 and _share_support(query, support):
        scores, indices = calls.nearest(query.flatten(0, 1), support, task, centre, order, k)
        return scores.unflatten(0, query.shape[:-1]), indices.unflatten(0, query.shape[:-1])
    return calls.nearest(query, support, task, centre, order, k)


def prepare(support: Tensor, labels: Tensor, num_classes: int, metric: str, backend: str) -> Prepared:
    kernels = backends.module(backend if support.numel() else backends.FALLBACK)
    centre = autograd.centre(support, labels, metric, backend)
    return kernels.prepare(support.detach(), labels, num_classes, metric, centre)


def prepared_problem(
    query: Tensor, prepared: Prepared, num_classes: int, metric: str, scale: float | Tensor, backend: str
) -> Problem:
    learned_scale, fixed_scale = arguments.split_scale(scale, query.device, result_dtype(query, prepared.rows))
    query = arguments.batch_queries(query, prepared.rows.shape[0])
    return Problem(
        query if prepared.shift is None else query - prepared.shift[:, None],
        prepared.rows,
        prepared.labels,
        centre=prepared.centre,
        learned_scale=learned_scale,
        terms=prepared.terms,
        groups=prepared.groups,
        fixed_scale=fixed_scale,
        metric=metric,
        backend=backend,
        num_classes=num_classes,
    )


def _share_support(query: Tensor, support: Tensor) -> bool:
    """Return whether several episodes of queries have one support set. They are then run as one long episode."""
    return query.shape[0] > 1 and support.shape[:-2] != query.shape[:1]


def _problem_of(
    query: Tensor, support: Tensor, labels: Tensor, metric: str, scale: float | Tensor, backend: str
) -> Problem:
    learned_scale, fixed_scale = arguments.split_scale(scale, query.device, result_dtype(query, support))
    support, labels = arguments.batch_support(support, labels)
    query = arguments.batch_queries(query, support.shape[0])
    return Problem(
        query, support, labels, learned_scale=learned_scale, fixed_scale=fixed_scale, metric=metric, backend=backend
    )


def _centred(problem: Problem) -> Problem:
    return problem._replace(centre=autograd.centre(problem.support, problem.labels, problem.metric, problem.backend))


def _in_steps(query: Tensor, support: Tensor, scale: float | Tensor, task: Task, backend: str) -> Tensor:
    _check_ranges(task)
    values = task.values
    labels = task.labels if values is None else arguments.no_padding(support)
    problem = _problem_of(query, support, labels, task.metric, scale, backend)
    if values is not None:
        problem = problem._replace(values=values if values.ndim == 3 else values[None])
    targets = task.targets
    if targets is not None:
        targets = targets.long().expand(query.shape[:-1]).contiguous().view(problem.query.shape[:2])
    problem = problem._replace(targets=targets, num_classes=task.num_classes, leave_out_self=task.leave_out_self)
    problem = _on_prototypes(problem) if task.prototypes else _centred(problem)
    result = autograd.solve(problem, task.reduction)
    if targets is None:
        return result.view(*query.shape[:-1], task.num_classes)
    return result.view(query.shape[:-1]) if task.reduction == "none" else result


def _on_prototypes(problem: Problem) -> Problem:
    query, labels, backend = problem.query, problem.labels, problem.backend
    support = problem.support.double() if query.dtype is torch.float64 else problem.support
    # Far from the origin, the means themselves would be rounded by more than the classes differ.
    origin = autograd.centre(support, labels, problem.metric, backend)
    if origin is not None:
        origin = origin.to(result_dtype(support))
        query = query - origin[:, None]
    means, classes = autograd.prototypes(support, labels, problem.num_classes, backend, origin)
    return _centred(problem._replace(query=query, support=means, labels=classes, rows_are_classes=True))


def _check_ranges(task: Task) -> None:
    if task.num_classes and task.values is None:
        arguments.check_range("labels", task.labels, task.num_classes)
        if task.targets is not None:
            arguments.check_range("targets", task.targets, task.num_classes)


class _OneCall(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, support: Tensor, scale: float | Tensor, values: Tensor | None, rest: tuple
    ) -> Tensor:
        calls, task, centre = ctx.rest = rest
        result, saved, may_be_out_of_range = calls.forward(query, support, scale, task, centre, True)
        if may_be_out_of_range:
            _check_ranges(task)
        learned_scale, ctx.fixed_scale = (scale, None) if isinstance(scale, Tensor) else (None, scale)
        labels = _savable(task.labels, support) if values is None else values
        ctx.save_for_backward(query, support, learned_scale, saved, labels, _savable(task.targets, query))
        return result

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        query, support, learned_scale, saved, labels, targets = ctx.saved_tensors
        calls, task, centre = ctx.rest
        scale = ctx.fixed_scale if learned_scale is None else learned_scale
        if labels is not task.labels or targets is not task.targets:
            task = task._replace(labels=labels, targets=targets)
        if not torch.is_grad_enabled():
            return *calls.backward(query, support, scale, task, centre, saved, upstream, ctx.needs_input_grad), None

        def by_reference(query: Tensor, support: Tensor, scale: float | Tensor, labels: Tensor) -> Tensor:
            return _in_steps(query, support, scale, task._replace(labels=labels), "reference")

        needs = ctx.needs_input_grad[:4]
        found = autograd.differentiable_gradients(by_reference, (query, support, scale, labels), needs, upstream)
        return *(found.pop(0) if needed else None for needed in needs), None


def _savable(labels: Tensor | None, rows: Tensor) -> Tensor | None:
    """Return labels to save for the backward pass: the caller's own where `_in_steps` would save those, or a copy."""
    if labels is None:
        return None
    is_in_form = labels.dtype is torch.int64 and labels.ndim + 1 == rows.ndim and labels.is_contiguous()
    if is_in_form and not labels.is_inference():
        return labels
    return labels.to(torch.int64, copy=True)

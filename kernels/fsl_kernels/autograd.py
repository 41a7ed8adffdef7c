"""Runs a checked problem on its backend, with gradients."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fsl_kernels import backends, blocked, custom_ops, reference
from fsl_kernels.problem import Problem, Prototypes, Saved

TENSORS = Problem._fields.index("groups")  # a problem's fields are tensors, then its groups, then settings
SAVED = len(Saved._fields)
DIFFERENTIABLE = [Problem._fields.index(name) for name in ("query", "support", "learned_scale", "values")]


def solve(problem: Problem, reduction: str = "none") -> Tensor:
    """Return the log-probabilities `[E, Q, C]`, or with targets the loss, or with values attention."""
    is_empty = 0 in problem.sizes or (problem.values is not None and problem.num_classes == 0)
    if backends.TABLE[problem.backend].is_reference or is_empty:
        return _by_reference(problem, reduction)
    return _Solve.apply(*problem[:TENSORS], *problem.groups, tuple(problem[TENSORS + 1 :]), reduction)


def centre(support: Tensor, labels: Tensor, metric: str, backend: str) -> Tensor | None:
    """Return each episode's origin for squared distances, or None for another metric."""
    if metric != "sqeuclidean":
        return None
    if backends.TABLE[backend].is_reference or support.numel() == 0:
        return reference.find_centre(support, labels)
    return custom_ops.centre(support.detach(), labels, backend)[0]


def prototypes(
    support: Tensor, labels: Tensor, num_classes: int, backend: str, origin: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return the class means less `origin`, and their labels. The origin is taken off the rows before the sum."""
    if backends.TABLE[backend].is_reference or support.numel() == 0:
        if origin is not None:
            support = support - origin[:, None]
        means, counts = reference.prototypes(support, labels, num_classes)
        return means, reference.class_labels(counts)
    return _Prototypes.apply(support, labels, num_classes, origin, backend)


def nearest(problem: Problem, order: Tensor | None, k: int) -> tuple[Tensor, Tensor]:
    query = problem.query.detach()
    problem = problem._replace(query=query, support=problem.support.detach())
    if backends.TABLE[problem.backend].is_reference or 0 in problem.sizes:
        with custom_ops.without_autocast(query):
            return reference.nearest(problem, order, k)
    scores, indices = custom_ops.nearest(problem, order, k)
    return scores, indices


def differentiable_gradients(
    function: Callable[..., Tensor], inputs: Sequence[Any], needs: Sequence[bool], upstream: Tensor
) -> list[Tensor]:
    """Return the needed gradients by plain autograd, so that with `create_graph=True` they have gradients too."""
    # Through views, or two inputs that are one tensor would each be given the sum of both gradients.
    inputs = [x.view_as(x) if needed else x for x, needed in zip(inputs, needs, strict=True)]
    wanted = [x for x, needed in zip(inputs, needs, strict=True) if needed]
    return list(torch.autograd.grad(function(*inputs), wanted, upstream, create_graph=True))


def _by_reference(problem: Problem, reduction: str) -> Tensor:
    with custom_ops.without_autocast(problem.query):
        if problem.values is not None:
            return reference.attention(problem)
        lse = reference.class_lse(problem)
        if problem.targets is None:
            return reference.normalise(lse)
        return reference.reduce_loss(problem, lse, reduction)[0]


def _problem_of(tensors: list[Any], settings: tuple) -> Problem:
    return Problem(*tensors[:TENSORS], tensors[TENSORS:], *settings)  # type: ignore[call-arg]


class _Solve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *tensors, settings, reduction = arguments
        result, *saved = custom_ops.forward(_problem_of(tensors, settings), reduction)
        ctx.save_for_backward(*tensors, *saved)
        ctx.settings, ctx.reduction = settings, reduction
        return result

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        kept = list(ctx.saved_tensors)
        problem, saved = _problem_of(kept[:-SAVED], ctx.settings), kept[-SAVED:]
        needs = [ctx.needs_input_grad[index] for index in DIFFERENTIABLE]

        def by_reference(query: Tensor, support: Tensor, scale: Tensor | None, values: Tensor | None) -> Tensor:
            given = problem._replace(query=query, support=support, learned_scale=scale, values=values)
            return _by_reference(given, ctx.reduction)

        if torch.is_grad_enabled():
            found = differentiable_gradients(by_reference, [kept[index] for index in DIFFERENTIABLE], needs, upstream)
        else:
            found = list(custom_ops.backward(problem, saved, upstream, needs))
        gradients: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
        for index, needed in zip(DIFFERENTIABLE, needs, strict=True):
            if needed:
                gradients[index] = found.pop(0)
        return tuple(gradients)


class _Prototypes(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, support: Tensor, labels: Tensor, num_classes: int, origin: Tensor | None, backend: str
    ) -> tuple[Tensor, ...]:
        found = Prototypes(*custom_ops.prototypes(support, labels, num_classes, origin, backend))
        ctx.save_for_backward(labels, found.counts)
        ctx.dtype, ctx.backend = support.dtype, backend
        ctx.mark_non_differentiable(found.labels)
        ctx.set_materialize_grads(False)
        return found.means, found.labels

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None, *_: Tensor | None) -> tuple[Tensor | None, ...]:
        labels, counts = ctx.saved_tensors
        if upstream is None:
            gradient = None
        elif torch.is_grad_enabled():
            gradient = blocked.prototypes_gradient(upstream, labels, counts, ctx.dtype)
        else:
            gradient = custom_ops.prototypes_gradient(upstream, labels, counts, ctx.dtype, ctx.backend)[0]
        return gradient, None, None, None, None

"""The loss of one ordinary episode on a CPU, in one piece.

At this size each PyTorch call costs more than its arithmetic, so this path makes as few as it can: it keeps the
softmax for the backward pass, and masks nothing. Instead it looks at values, which is free on a CPU, and declines
whatever would need more care: padding, an empty class, a zero vector, NaN, or a target too unlikely for float32.
"""

from collections.abc import Callable
from functools import lru_cache
from math import inf, isfinite
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import nll_loss

from fsl_kernels.arguments import split_scale
from fsl_kernels.autograd import differentiable_gradients
from fsl_kernels.blocked.products import product
from fsl_kernels.centre import SAMPLES, median_of_nine
from fsl_kernels.opaque import without_autocast
from fsl_kernels.problem import Task

MOST_SCORES = 1 << 20
MOST_VALUES = 1 << 22  # in the queries and in the support set
LEAST_PROBABILITY = 1e-25  # of a target; rows lost to underflow are then far below its last digit

AnyLoss = Callable[[Tensor, Tensor, Tensor | float, Task, str], Tensor]


class _Declined(Exception):
    pass


def attempt(query: Tensor, support: Tensor, scale: Tensor | float, task: Task, any_loss: AnyLoss) -> Tensor | None:
    """The loss, or None if this path declines. `any_loss` is the general path, which gives second derivatives."""
    if not _suits(query, support, task):
        return None
    shape, scales = query.shape[:-1], split_scale(scale, query.device, torch.float32)
    if query.ndim == 3 or task.labels.dtype != torch.int64 or task.targets.dtype != torch.int64:
        query, support = query.flatten(0, -2), support.flatten(0, -2)
        task = task._replace(labels=task.labels.flatten().long(), targets=task.targets.flatten().long())
    try:
        with without_autocast(query):
            result = _Loss.apply(query.float(), support.float(), *scales, task, any_loss)
    except _Declined:
        return None
    return result.view(shape) if task.reduction == "none" else result


def _suits(query: Tensor, support: Tensor, task: Task) -> bool:
    queries, rows, width = query.shape[-2], support.shape[-2], query.shape[-1]
    return (
        query.is_cpu
        and not torch.compiler.is_compiling()
        and (query.ndim == 2 or len(query) == 1)
        and 0 < queries * rows <= MOST_SCORES
        and max(queries, rows) * width <= MOST_VALUES
        and task.prototypes <= rows
        and torch.float64 not in (query.dtype, support.dtype)
        and _in_range(task.labels, task.prototypes)
        and (not task.prototypes or _in_range(task.targets, task.prototypes))
    )


def _in_range(labels: Tensor, classes: int) -> bool:
    least, greatest = labels.aminmax()
    return least.item() >= 0 and (not classes or greatest.item() < classes)


@lru_cache(maxsize=256)
def _sampled_rows(rows: int) -> Tensor:
    with torch.inference_mode(False):
        return torch.arange(SAMPLES, device="cpu") * rows // SAMPLES


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        support: Tensor,
        learned_scale: Tensor | None,
        fixed_scale: float,
        task: Task,
        any_loss: AnyLoss,
    ) -> Tensor:
        rows, moved_query, factor = support, query, fixed_scale if learned_scale is None else learned_scale.item()
        counts = query_terms = row_terms = None
        if task.prototypes:
            counts = task.labels.bincount(minlength=task.prototypes).unsqueeze(1)
            rows = support.new_zeros(task.prototypes, support.shape[1]).index_add_(0, task.labels, support).div_(counts)

        if task.metric == "sqeuclidean":
            centre = median_of_nine(rows.index_select(0, _sampled_rows(len(rows))))
            moved_query, rows = query - centre, rows - centre
            scores = product(moved_query, rows.t()).sub_(torch.linalg.vecdot(rows, rows), alpha=0.5)
            factor *= 2
        else:
            scores = product(query, rows.t())
        if task.metric == "cosine":
            query_terms = torch.linalg.vector_norm(query, dim=1, keepdim=True).reciprocal_()
            row_terms = torch.linalg.vector_norm(rows, dim=1).reciprocal_()
            scores.mul_(query_terms).mul_(row_terms)

        result, softmax, hits = (_by_prototype if task.prototypes else _by_row)(scores * factor, task)
        ctx.save_for_backward(
            *(query, support, learned_scale, task.labels, task.targets),
            *(moved_query, rows, counts, query_terms, row_terms, scores, softmax, hits),
        )
        ctx.task, ctx.factor, ctx.fixed_scale, ctx.any_loss = task, factor, fixed_scale, any_loss
        return result

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        query, support, learned_scale, _, _, *saved = ctx.saved_tensors
        needs = ctx.needs_input_grad[:3]
        if torch.is_grad_enabled():
            inputs = (query, support, ctx.fixed_scale if learned_scale is None else learned_scale)
            found = differentiable_gradients(
                lambda *x: ctx.any_loss(*x, ctx.task, "reference"), inputs, needs, upstream
            )
            return *(found.pop(0) if needed else None for needed in needs), None, None, None
        with without_autocast(query):
            return *_gradients(ctx.task, ctx.factor, needs, upstream, *saved), None, None, None


def _by_prototype(logits: Tensor, task: Task) -> tuple[Tensor, Tensor, None]:
    log_probs = logits.log_softmax(1)
    result = nll_loss(log_probs, task.targets, reduction=task.reduction)
    if not isfinite(result.sum() if result.ndim else result):
        raise _Declined
    return result, log_probs, None


def _by_row(logits: Tensor, task: Task) -> tuple[Tensor, Tensor, Tensor]:
    """The loss, the softmax over all rows, and the softmax over the target's."""
    if task.leave_out_self:
        logits.fill_diagonal_(-inf)
    softmax = logits.softmax(1)
    hits = torch.eq(task.targets.unsqueeze(1), task.labels, out=logits).mul_(softmax)
    probabilities = hits.sum(1, keepdim=True)
    if not probabilities.min().item() > LEAST_PROBABILITY:
        raise _Declined
    hits.div_(probabilities)
    losses = probabilities.clamp_(max=1).reciprocal_().log_()
    result = losses.mean() if task.reduction == "mean" else losses.sum() if task.reduction == "sum" else losses.sum(1)
    return result, softmax, hits


def _gradients(
    task: Task,
    factor: float,
    needs: tuple[bool, ...],
    upstream: Tensor,
    query: Tensor,
    rows: Tensor,
    counts: Tensor | None,
    query_terms: Tensor | None,
    row_terms: Tensor | None,
    scores: Tensor,
    softmax: Tensor,
    hits: Tensor | None,
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    # Each logit's gradient, but for the upstream one.
    weights = (
        softmax.exp().scatter_(1, task.targets.unsqueeze(1), -1.0, reduce="add") if hits is None else softmax - hits
    )
    share = (
        upstream.unsqueeze(1) if upstream.ndim else upstream.item() / (len(query) if task.reduction == "mean" else 1)
    )
    query_gradient = row_gradient = scale_gradient = None
    if needs[2]:  # a query's weights sum to zero, and without its peak large scores would magnify their errors
        spread = scores - (scores.amax if factor >= 0 else scores.amin)(1, keepdim=True)
        scale_gradient = (weights * share * spread).sum() * (2 if task.metric == "sqeuclidean" else 1)
    weights.mul_(share * factor)
    if query_terms is not None and row_terms is not None:
        along = weights * scores
        weights.mul_(query_terms).mul_(row_terms)

    if needs[0]:
        query_gradient = product(weights, rows)
        if query_terms is not None:
            query_gradient.addcmul_(along.sum(1, keepdim=True).mul_(query_terms).mul_(query_terms), query, value=-1)
    if needs[1]:
        row_gradient = product(weights.t(), query)
        if row_terms is not None:
            row_gradient.addcmul_(along.sum(0).mul_(row_terms).mul_(row_terms).unsqueeze(1), rows, value=-1)
        elif task.metric == "sqeuclidean":
            row_gradient.addcmul_(weights.sum(0).unsqueeze(1), rows, value=-1)
        if counts is not None:
            row_gradient = row_gradient.div_(counts).index_select(0, task.labels)
    return query_gradient, row_gradient, scale_gradient

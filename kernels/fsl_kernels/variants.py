"""Weights, a scale for each episode and label smoothing, in terms of the operations without them.

So every backend has them, with gradients, and a call that uses none of them passes by all of this.
"""

from math import inf

import torch
from torch import Tensor

from fsl_kernels import arguments, autograd, reference, tasks
from fsl_kernels.problem import Task, result_dtype


def solve(
    query: Tensor, support: Tensor, scale: float | Tensor, task: Task, backend: str, weights: Tensor | None
) -> Tensor:
    is_per_episode = isinstance(scale, Tensor) and scale.numel() > 1
    if weights is None and not is_per_episode:
        return tasks.solve(query, support, scale, task, backend)
    query, support = (x.to(result_dtype(query, support)) for x in (query, support))
    if task.prototypes:
        arguments.check_range("labels", task.labels, task.num_classes)
        query, support = _centred(query, support, task)
        support, labels = weighted_means(support, task.labels, task.num_classes, weights, backend)
        task, weights = task._replace(labels=labels), None
        if not is_per_episode:
            return tasks.solve(query, support, scale, task, backend)
    return tasks.solve(*_as_products(query, support, scale, task, weights), backend)


def weighted_means(
    support: Tensor, labels: Tensor, num_classes: int, weights: Tensor | None, backend: str
) -> tuple[Tensor, Tensor]:
    """With their labels: a class with no weight at all is padding."""
    rows = support.to(result_dtype(support))
    weights = torch.ones_like(rows[..., :1]) if weights is None else weights.to(rows.dtype)[..., None]
    is_used = (labels >= 0)[..., None] & (weights != 0)
    weights = weights.where(weights >= 0, torch.nan).where(is_used, 0).expand(*rows.shape[:-1], 1)
    joined = torch.cat([rows.where(is_used, 0) * weights, weights], -1)
    sums = autograd.prototypes(*arguments.batch_support(joined, labels), num_classes, backend)[0]
    sums = sums if support.ndim == 3 else sums[0]
    totals = sums[..., -1:]
    classes = torch.arange(num_classes, device=labels.device).where(totals[..., 0] != 0, -1)
    return sums[..., :-1] / totals.where(totals != 0, 1), classes


def smoothed_loss(
    query: Tensor,
    support: Tensor,
    scale: float | Tensor,
    task: Task,
    backend: str,
    weights: Tensor | None,
    smoothing: float,
) -> Tensor:
    """As PyTorch's cross-entropy, but the share `smoothing` is spread only over the classes that have support."""
    assert task.targets is not None
    targets = task.targets.long().expand(query.shape[:-1])
    if task.num_classes:
        arguments.check_range("targets", targets, task.num_classes)
    elif backend == "reference":  # for `vmap`, which needs a fixed size: a class is numbered by the rows below it
        rows = task.labels[..., None, :]
        labels, targets = (
            (x[..., None] > rows).sum(-1).where((x[..., None] == rows).any(-1), rows.shape[-1]).where(x >= 0, -1)
            for x in (task.labels, targets)
        )
        task = task._replace(labels=labels, num_classes=rows.shape[-1] + 1)
    else:  # labels may have any value, and are numbered
        classes = torch.cat([task.labels.flatten(), targets.flatten()]).clamp(min=0).unique()
        labels, targets = (
            torch.searchsorted(classes, x.long().contiguous()).where(x >= 0, -1) for x in (task.labels, targets)
        )
        task = task._replace(labels=labels, num_classes=max(len(classes), 1))
    is_counted, own = targets >= 0, targets.clamp(min=0)[..., None]
    query = query.where(is_counted[..., None], 0)
    log_probs = solve(query, support, scale, task._replace(targets=None, leave_out_self=False), backend, weights)
    if task.leave_out_self:
        log_probs, is_counted = _without_self(
            log_probs, query, support, scale, task._replace(targets=targets), backend, weights
        )
    has_support = log_probs != -inf
    spread = log_probs.where(has_support, 0).sum(-1) / has_support.sum(-1).clamp(min=1)
    losses = -smoothing * spread - ((1 - smoothing) * log_probs.gather(-1, own)[..., 0] if smoothing < 1 else 0)
    losses = losses.where(is_counted, 0)
    if task.reduction == "none":
        return losses
    return losses.sum() / reference.loss_divisor(is_counted, task.reduction, losses.dtype)


def _without_self(
    log_probs: Tensor,
    query: Tensor,
    support: Tensor,
    scale: float | Tensor,
    task: Task,
    backend: str,
    weights: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """NCA's, and which rows have a partner. Leaving a row out changes its own class, and shifts the others alike."""
    assert task.targets is not None
    is_own = task.targets[..., None] == torch.arange(log_probs.shape[-1], device=log_probs.device)
    task = task._replace(reduction="none", num_classes=0)
    others = log_probs.masked_fill(is_own, -inf)
    best, rival = others.max(-1)
    is_row = task.labels >= 0 if weights is None else (task.labels >= 0) & (weights != 0)
    partners = ((is_own & is_row[..., None]).sum(-2, keepdim=True) * is_own).sum(-1) - is_row.long()
    has_rival, is_counted = best != -inf, partners > 0
    of_own = solve(query, support, scale, task, backend, weights)
    of_rival = solve(
        query, support, scale, task._replace(targets=rival.where(has_rival & is_counted, -1)), backend, weights
    )
    return (-of_own[..., None]).where(is_own, others - (best.where(has_rival, 0) + of_rival)[..., None]), is_counted


def _centred(query: Tensor, support: Tensor, task: Task) -> tuple[Tensor, Tensor]:
    if task.metric != "sqeuclidean":
        return query, support
    centre = reference.find_centre(*arguments.batch_support(support, task.labels))
    centre = centre[:, None] if support.ndim == 3 else centre
    return query - centre, support - centre


def _as_products(
    query: Tensor, support: Tensor, scale: float | Tensor, task: Task, weights: Tensor | None
) -> tuple[Tensor, Tensor, float, Task]:
    """Rows with two more values, whose dot product is the scaled score plus the logarithm of the weight."""
    labels = task.labels if weights is None else task.labels.long().where(weights != 0, -1)
    support = support.where((labels >= 0)[..., None], 0)
    query = query if task.targets is None else query.where((task.targets >= 0)[..., None], 0)
    query, support = _centred(query, support, task._replace(labels=labels))
    biases = torch.zeros_like(support[..., :1])
    logs = biases if weights is None else biases + weights.to(biases.dtype).where(labels >= 0, 1).log()[..., None]
    if task.metric == "cosine":
        query, support = reference.unit_length(query), reference.unit_length(support)
    elif task.metric == "sqeuclidean":
        query, biases = 2 * query, -support.square().sum(-1, keepdim=True)
    if isinstance(scale, Tensor):
        scale = scale.to(query.device, query.dtype).reshape((-1, 1, 1) if scale.numel() > 1 else ())
    ones = torch.ones_like(query[..., :1])
    query = torch.cat([torch.cat([query, ones], -1) * scale, ones], -1)
    return query, torch.cat([support, biases, logs], -1), 1.0, task._replace(labels=labels, metric="dot")

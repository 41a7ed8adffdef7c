"""Weights, a scale for each episode, label smoothing and soft targets, in terms of the operations without them.

So every backend has them, with gradients, and a call that uses none of them passes by all of this.
"""

from math import inf

import torch
from torch import Tensor
from torch.nn.functional import pad

from fsl_kernels import arguments, autograd, reference, tasks
from fsl_kernels.problem import Task, result_dtype


def solve(
    query: Tensor, support: Tensor, scale: float | Tensor, task: Task, backend: str, weights: Tensor | None
) -> Tensor:
    is_per_episode = isinstance(scale, Tensor) and scale.numel() != 1
    if weights is None and not is_per_episode:
        return tasks.solve(query, support, scale, task, backend)
    query, support = (x.to(result_dtype(query, support)) for x in (query, support))
    if task.values is not None:
        return _attention(query, support, scale, task, backend, weights)
    if task.prototypes:
        arguments.check_range("labels", task.labels, task.num_classes)
        query, support = _centred(query, support, _support_labels(task.labels, weights), task.metric)
        support, labels = weighted_means(support, task.labels, task.num_classes, weights, backend)
        task, weights = task._replace(labels=labels), None
        if not is_per_episode:
            return tasks.solve(query, support, scale, task, backend)
    return tasks.solve(*_as_products(query, support, scale, task, weights), backend)


def weighted_means(
    support: Tensor, labels: Tensor, num_classes: int, weights: Tensor | None, backend: str
) -> tuple[Tensor, Tensor]:
    """Return the weighted class means and their labels. A class with no weight at all is padding."""
    rows = support.to(result_dtype(support))
    if weights is None:
        weights = torch.ones_like(rows[..., 0])
    weights = _widened(weights).expand(rows.shape[:-1])
    used_labels = _support_labels(labels, weights)
    shares = _relative_to_class(weights, used_labels, num_classes).to(rows.dtype)[..., None]
    joined = torch.cat([rows.where(used_labels[..., None] >= 0, 0) * shares, shares], -1)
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
    """Return the loss with PyTorch's label smoothing, but spread only over the classes that have support."""
    assert task.targets is not None
    targets = task.targets.long().expand(query.shape[:-1])
    if task.num_classes:
        arguments.check_range("targets", targets, task.num_classes)
    else:  # labels may have any value
        renumber = _renumbered_at_fixed_size if backend == "reference" else _renumbered
        labels, targets, num_classes = renumber(task.labels, targets)
        task = task._replace(labels=labels, num_classes=num_classes)
    is_counted, own = targets >= 0, targets.clamp(min=0)[..., None]
    query = query.where(is_counted[..., None], 0)
    log_probs = solve(query, support, scale, task._replace(targets=None), backend, weights)
    of_target = log_probs.gather(-1, own)[..., 0]
    if task.leave_out_self:
        is_counted = is_counted & (of_target != -inf)  # a row with no partner is skipped
    losses = _smoothed(-of_target, log_probs, smoothing).where(is_counted, 0)
    if task.reduction == "none":
        return losses
    return losses.sum() / reference.loss_divisor(is_counted, task.reduction, losses.dtype)


def cross_entropy(log_probs: Tensor, probabilities: Tensor, smoothing: float, reduction: str) -> Tensor:
    """Return PyTorch's loss for class probabilities, but a class with no support costs nothing at probability 0."""
    probabilities = probabilities.to(log_probs.dtype)
    is_empty = log_probs == -inf
    terms = -probabilities * log_probs.masked_fill(is_empty, 0)
    losses = terms.masked_fill(is_empty & (probabilities > 0), inf).sum(-1)
    if smoothing:
        losses = _smoothed(losses, log_probs, smoothing)
    if reduction == "none":
        return losses
    return losses.sum() / (max(losses.numel(), 1) if reduction == "mean" else 1)


def _renumbered(labels: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, int]:
    """Number the classes from 0, and return the labels, the targets and the number of classes."""
    classes = torch.cat([labels.flatten(), targets.flatten()]).clamp(min=0).unique()

    def numbers(values: Tensor) -> Tensor:
        return torch.searchsorted(classes, values.long().contiguous()).where(values >= 0, -1)

    return numbers(labels), numbers(targets), max(len(classes), 1)


def _renumbered_at_fixed_size(labels: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, int]:
    """Do as `_renumbered` does, but in shapes that `vmap` allows: a class's number is the count of lower labels."""
    row_labels, num_rows = labels[..., None, :], labels.shape[-1]

    def numbers(values: Tensor) -> Tensor:
        lower_counts = (values[..., None] > row_labels).sum(-1)
        has_support = (values[..., None] == row_labels).any(-1)
        return lower_counts.where(has_support, num_rows).where(values >= 0, -1)

    return numbers(labels), numbers(targets), num_rows + 1


def _smoothed(losses: Tensor, log_probs: Tensor, smoothing: float) -> Tensor:
    """Mix each query's loss with its mean loss over the classes that have support."""
    has_support = log_probs != -inf
    spread = log_probs.where(has_support, 0).sum(-1) / has_support.sum(-1).clamp(min=1)
    if smoothing == 1:  # or a target with no support would give 0 · inf
        losses = losses.masked_fill(losses == inf, 0)
    return (1 - smoothing) * losses - smoothing * spread


def _attention(
    query: Tensor, support: Tensor, scale: float | Tensor, task: Task, backend: str, weights: Tensor | None
) -> Tensor:
    """Attend with weights or scales. It has no padding, so a row of weight 0 gets zero values and the lowest score."""
    values = task.labels
    query, support, scale, task = _as_products(
        query, support, scale, task._replace(labels=arguments.no_padding(support)), weights
    )
    if weights is not None:
        is_unused = task.labels[..., None] < 0
        is_weight = torch.arange(support.shape[-1], device=support.device) == support.shape[-1] - 1
        lowest = torch.finfo(support.dtype).min / 4  # not -inf, whose product with a gradient of zero would be NaN
        support, values = support.masked_fill(is_unused & is_weight, lowest), values.masked_fill(is_unused, 0)
    return tasks.solve(query, support, scale, task._replace(labels=values), backend)


def _support_labels(labels: Tensor, weights: Tensor | None) -> Tensor:
    """Return the labels with each row of weight zero marked as padding."""
    return labels if weights is None else labels.long().where(weights != 0, -1)


def _widened(weights: Tensor) -> Tensor:
    """Return the weights in float64, so that their logarithms and gradients keep their digits at any size."""
    return weights.float() if weights.is_mps else weights.double()  # Apple's GPUs lack float64


def _relative_to_class(weights: Tensor, labels: Tensor, num_classes: int) -> Tensor:
    """Divide each weight by the largest of its class, so that no sum overflows or vanishes. Padding gets zero."""
    weights = weights.where(weights >= 0, torch.nan).where(labels >= 0, 0)  # a GPU cannot refuse a negative one
    slots = labels.clamp(0, num_classes - 1)
    largest = weights.new_zeros(*weights.shape[:-1], num_classes)
    largest = largest.scatter_reduce(-1, slots, weights.detach(), "amax").gather(-1, slots)
    return weights / largest.where(labels >= 0, 1)


def _relative_logs(weights: Tensor, labels: Tensor) -> Tensor:
    """Return the weights' logarithms less the episode's largest, which would cost the scores their last digits."""
    logs = _widened(weights).where(labels >= 0, 1).log()
    candidates = logs.detach().where((labels >= 0) & logs.isfinite(), -inf)
    largest = pad(candidates, (0, 1), value=-inf).amax(-1, keepdim=True)  # padded, since there may be no rows
    return (logs - largest).where(labels >= 0, 0)


def _centred(query: Tensor, support: Tensor, labels: Tensor, metric: str) -> tuple[Tensor, Tensor]:
    if metric != "sqeuclidean":
        return query, support
    centre = reference.find_centre(*arguments.batch_support(support, labels))
    centre = centre[:, None] if support.ndim == 3 else centre
    return query - centre, support - centre


def _as_products(
    query: Tensor, support: Tensor, scale: float | Tensor, task: Task, weights: Tensor | None
) -> tuple[Tensor, Tensor, float, Task]:
    """Return a task of dot products, on rows with two more values, that gives the scaled score plus the log-weight."""
    labels = _support_labels(task.labels, weights)
    support = support.where((labels >= 0)[..., None], 0)
    if task.targets is not None:
        query = query.where((task.targets >= 0)[..., None], 0)
    query, support = _centred(query, support, labels, task.metric)
    biases = torch.zeros_like(support[..., :1])
    logs = biases if weights is None else biases + _relative_logs(weights, labels).to(biases.dtype)[..., None]
    if task.metric == "cosine":
        query, support = reference.unit_length(query), reference.unit_length(support)
    elif task.metric == "sqeuclidean":
        query, biases = 2 * query, -support.square().sum(-1, keepdim=True)
    if isinstance(scale, Tensor):
        scale = scale.to(query.device, query.dtype).reshape(() if scale.numel() == 1 else (-1, 1, 1))
    ones = torch.ones_like(query[..., :1])
    query = torch.cat([torch.cat([query, ones], -1) * scale, ones], -1)
    return query, torch.cat([support, biases, logs], -1), 1.0, task._replace(labels=labels, metric="dot")

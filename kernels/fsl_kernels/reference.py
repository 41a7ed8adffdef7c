"""The specification: each operation in plain PyTorch, with the whole query × support matrix and ordinary autograd.

log P(c | i) = logsumexp of score(i, j) over the rows j of class c  −  logsumexp of score(i, j) over all rows
attention(i) = Σ over all rows j of  softmax(score(i, ·))[j] · values[j]
"""

from math import inf, nan

import torch
from torch import Tensor

from fsl_kernels.problem import Problem, result_dtype, sum_dtype, take_rows

CENTRE_SAMPLES = 9


def unit_length(rows: Tensor) -> Tensor:
    """Scale each row to unit length. A zero vector stays zero, and gets no gradient."""
    peaks = rows.detach().abs().amax(-1, keepdim=True)
    rows = rows / peaks.where((peaks > 1e12) | ((peaks < 1e-12) & (peaks > 0)), 1)  # whose squares would not fit
    squares = rows.square().sum(-1, keepdim=True)
    return rows * squares.where(squares != 0, inf).rsqrt()


def find_centre(support: Tensor, labels: Tensor) -> Tensor:
    """Return an origin for squared distances, since `2 q·s − |s|²` loses its digits when the rows lie far from it.

    In each dimension it is the median of three medians of three, over nine evenly spread rows that are not padding.
    Any three of those may be outliers, where one would drag a mean away from every other row.
    """
    episodes, rows, width = support.shape
    if rows == 0:
        return support.new_zeros(episodes, width, dtype=result_dtype(support))
    seen = (labels >= 0).cumsum(1)
    ranks = torch.arange(CENTRE_SAMPLES, device=labels.device) * seen[:, -1:] // CENTRE_SAMPLES
    if torch.compiler.is_exporting():  # ONNX has no binary search
        positions = (seen[:, None] <= ranks[..., None]).sum(-1)
    else:
        positions = torch.searchsorted(seen, ranks, right=True)
    sample = take_rows(support.detach(), positions.clamp(max=rows - 1)).to(result_dtype(support))
    return _median_of_three(_median_of_three(sample.unflatten(-2, (3, 3)))).nan_to_num(0.0, 0.0, 0.0)


def _median_of_three(rows: Tensor) -> Tensor:
    first, second, third = rows.unbind(-2)
    return first.clamp(torch.minimum(second, third), torch.maximum(second, third))


def scores(problem: Problem) -> Tensor:
    """Return the scaled scores `[E, Q, S]`. Squared distances leave out `−|q|²`, which is the same for every class."""
    query = problem.query.to(problem.result_dtype)
    support = problem.support.to(problem.result_dtype).where(problem.labels[..., None] >= 0, 0)
    if problem.targets is not None:
        query = query.where(problem.targets[..., None] >= 0, 0)
    if problem.centre is not None:
        query, support = query - problem.centre[:, None], support - problem.centre[:, None]
    if problem.metric == "cosine":
        query, support = unit_length(query), unit_length(support)
    products = query @ support.mT
    if problem.metric == "sqeuclidean":
        products = 2 * products - support.square().sum(-1)[:, None]
    return problem.scale * products


def attention(problem: Problem) -> Tensor:
    assert problem.values is not None
    return scores(problem).softmax(-1) @ problem.values.to(problem.result_dtype)


def grouped_lse(values: Tensor, groups: Tensor, count: int) -> Tensor:
    """Return the log-sum-exp of each of `count` groups of the last axis, or `-inf` if empty. Group −1 is dropped."""
    slots = groups.where(groups >= 0, count).expand_as(values)
    zeros = values.new_zeros(*values.shape[:-1], count + 1)
    maxima = zeros.scatter_reduce(-1, slots, values.detach(), "amax", include_self=False).nan_to_num(neginf=0)
    sums = zeros.scatter_add(-1, slots, (values - maxima.gather(-1, slots)).exp())
    return (maxima + sums.where(sums != 0, 1).log()).where(sums != 0, -inf)[..., :count]


def class_lse(problem: Problem) -> Tensor:
    """Return each query's log-sum-exp in each class or, with targets, in its target class and in the rest."""
    labels = problem.labels[:, None]
    if problem.targets is None:
        groups = labels.clamp(max=problem.num_classes - 1)
    else:
        groups = (labels != problem.targets[..., None]).long().where(labels >= 0, -1)  # 0: the target; 1: the rest
    if problem.leave_out_self:
        groups = groups.where(~torch.eye(labels.shape[-1], dtype=torch.bool, device=labels.device), -1)
    if problem.targets is not None:
        return grouped_lse(scores(problem), groups, 2)
    lse = grouped_lse(scores(problem), groups, problem.num_classes)
    return lse.where((labels < problem.num_classes).all(-1, keepdim=True), nan)


def normalise(lse: Tensor) -> Tensor:
    """Turn log-sum-exps into log-probabilities. An empty class gets `-inf`, and passes no gradient on."""
    empty = lse == -inf
    log_probs = lse.where(~empty.all(-1, keepdim=True), 0).log_softmax(-1)
    return log_probs.where(~empty | log_probs.isnan(), -inf)


def reduce_loss(problem: Problem, lse: Tensor, reduction: str) -> tuple[Tensor, Tensor]:
    """Return the loss and what it was divided by, from each query's log-sum-exps of its target and of the rest."""
    assert problem.targets is not None
    counted = counted_queries(problem, lse)
    losses = (0 - normalise(lse)[..., 0]).where(counted, 0)  # a bare minus would turn a loss of 0 into −0
    if problem.num_classes:
        losses = losses.where(problem.targets < problem.num_classes, nan)
    divisor = loss_divisor(counted, reduction, lse.dtype)
    return (losses if reduction == "none" else losses.sum() / divisor), divisor


def counted_queries(problem: Problem, lse: Tensor) -> Tensor:
    """Return which queries count in a loss: those with a target, and in NCA with a partner too."""
    assert problem.targets is not None
    counted = problem.targets >= 0
    return counted & (lse[..., 0] != -inf) if problem.leave_out_self else counted


def loss_divisor(counted: Tensor, reduction: str, dtype: torch.dtype) -> Tensor:
    return counted.sum().clamp(min=1).to(dtype) if reduction == "mean" else counted.new_ones((), dtype=dtype)


def prototypes(support: Tensor, labels: Tensor, num_classes: int) -> tuple[Tensor, Tensor]:
    """Return each class's mean `[E, C, D]`, which is zero for an empty class, and its number of rows `[E, C]`."""
    support = support.to(result_dtype(support))
    slots = labels.where(labels >= 0, num_classes).clamp(max=num_classes)
    counts = slots.new_zeros(len(slots), num_classes + 1).scatter_add(1, slots, torch.ones_like(slots))[:, :-1]
    values = support.to(sum_dtype(support, support.shape[1]))
    sums = values.new_zeros(len(slots), num_classes + 1, support.shape[-1])
    sums = sums.scatter_add(1, slots[..., None].expand_as(support), values)[:, :-1]
    means = (sums / counts.clamp(min=1)[..., None]).to(support.dtype)
    return means.where((labels < num_classes).all(1)[:, None, None], nan), counts


def class_labels(counts: Tensor) -> Tensor:
    """Return the prototypes' own labels, in which an empty class is padding."""
    return torch.arange(counts.shape[1], device=counts.device).where(counts > 0, -1)


def nearest(problem: Problem, order: Tensor | None, k: int) -> tuple[Tensor, Tensor]:
    """Return the k best scores and their rows. `order` gives the rows' indices where they have been sorted."""
    values = scores(problem).masked_fill(problem.labels[:, None] < 0, -inf)
    indices = torch.arange(values.shape[-1], device=values.device) if order is None else order[:, None]
    values, indices = best_first(values, indices.where(problem.labels[:, None] >= 0, -1).expand_as(values), k)
    return nan_for_nan(true_scores(values, problem.query, problem.centre, problem.metric), problem.query), indices


def nan_for_nan(best_scores: Tensor, query: Tensor) -> Tensor:
    """Give a query that has a NaN the score NaN in all its k places, also in those that no row was left to fill."""
    return best_scores.masked_fill(query.isnan().any(-1, keepdim=True), nan)


def true_scores(ranked: Tensor, query: Tensor, centre: Tensor | None, metric: str) -> Tensor:
    """Add back the query's own term, `−|q − centre|²`, without which squared distances are ranked."""
    if metric != "sqeuclidean":
        return ranked
    moved = query.detach().to(ranked.dtype)
    if centre is not None:
        moved = moved - (centre[:, None] if query.ndim == 3 else centre)
    return (ranked - moved.square().sum(-1, keepdim=True)).clamp(max=0)


def best_first(values: Tensor, indices: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return the k greatest values of the last axis, and their indices. Of equal values, the lower index is first."""
    indices, by_index = indices.sort(dim=-1)
    values, by_value = values.gather(-1, by_index).sort(dim=-1, descending=True, stable=True)
    return values[..., :k].contiguous(), indices.gather(-1, by_value[..., :k])

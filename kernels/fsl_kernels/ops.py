"""Few-shot heads as fused operations: distance or cosine, softmax and the sum by label, in one pass.

query, support   `[Q, D]` and `[S, D]`, or with a leading axis of episodes. Batched queries may share one support set.
labels, targets  One integer a row. A negative label is padding, and a negative target is ignored.
                 Targets may also be class probabilities, `[..., Q, classes]` floats.
values           `[..., S, V]`: for `attention`, a vector of floats in place of each row's label.
metric           `"cosine"`, `"sqeuclidean"` (minus the squared distance) or `"dot"`.
scale            Multiplies the scores: a float, or a tensor that receives a gradient, of one value or one an episode.
weights          One a support row, not negative: its share of the softmax, or of its class's mean.
label_smoothing  The share of each target that is spread over all classes with support.
reduction        `"mean"` over the counted rows of all episodes, `"sum"` or `"none"`.
backend          `"triton"`, `"native"`, `"blocked"`, `"reference"`, or `"auto"`: Triton on CUDA, native on a CPU.

Results are float32, or float64 for float64. A class with no support has log-probability `-inf` and no gradient.
"""

import torch
from torch import Tensor

from fsl_kernels import arguments, autograd, dispatch, tasks, variants
from fsl_kernels.problem import Problem, Task

__all__ = [
    "SupportSet",
    "attention",
    "matching_log_probs",
    "matching_loss",
    "nca_loss",
    "nearest",
    "prepare",
    "proto_log_probs",
    "proto_loss",
    "prototypes",
]


def matching_log_probs(
    query: Tensor,
    support: Tensor,
    labels: Tensor,
    num_classes: int,
    *,
    metric: str = "cosine",
    scale: float | Tensor = 1.0,
    weights: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """Return a Matching Network's log-probabilities `[..., Q, num_classes]`: the rows' softmax, summed by label.

    Parameters
    ----------
    query, support : Tensors of shape [..., Q, D] and [..., S, D]
        The embeddings.
    labels : Tensor of shape [..., S]
        The class of each support row. A negative label is padding.
    num_classes : int
        The number of classes, which are numbered from 0.
    metric, scale, weights, backend
        As `help(ops)` describes them.

    Examples
    --------
    >>> ops.matching_log_probs(torch.randn(10, 8), torch.randn(6, 8), torch.arange(6) % 3, 3).shape
    torch.Size([10, 3])
    """
    task = Task(labels, None, metric, "none", arguments.check_count("num_classes", num_classes))
    return _log_probs(query, support, scale, task, backend, weights)


def matching_loss(
    query: Tensor,
    support: Tensor,
    labels: Tensor,
    targets: Tensor,
    *,
    metric: str = "cosine",
    scale: float | Tensor = 1.0,
    weights: Tensor | None = None,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
    backend: str = "auto",
) -> Tensor:
    """Return minus `matching_log_probs` at the targets, or its cross-entropy with class probabilities.

    With integer targets, its cost does not depend on the number of classes.

    Parameters
    ----------
    query, support : Tensors of shape [..., Q, D] and [..., S, D]
        The embeddings.
    labels : Tensor of shape [..., S]
        The class of each support row. A negative label is padding.
    targets : Tensor of shape [..., Q] or [..., Q, classes]
        The class of each query, where a negative one is ignored; or its class probabilities.
    metric, scale, weights, label_smoothing, reduction, backend
        As `help(ops)` describes them.

    Examples
    --------
    >>> query, support = torch.randn(9, 8, requires_grad=True), torch.randn(6, 8)
    >>> ops.matching_loss(query, support, torch.arange(6) % 3, torch.arange(9) % 3, scale=10.0).backward()
    """
    return _loss(query, support, scale, Task(labels, targets, metric, reduction), backend, weights, label_smoothing)


def attention(
    query: Tensor,
    support: Tensor,
    values: Tensor,
    *,
    metric: str = "cosine",
    scale: float | Tensor = 1.0,
    weights: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """Return a Matching Network's answer `[..., Q, V]` for labels that are vectors: `softmax(scores) @ values`.

    A query with no support gets zeros.

    Parameters
    ----------
    query, support : Tensors of shape [..., Q, D] and [..., S, D]
        The embeddings.
    values : Tensor of shape [..., S, V]
        A vector of floats for each support row, such as a soft label.
    metric, scale, weights, backend
        As `help(ops)` describes them.

    Examples
    --------
    >>> ops.attention(torch.randn(10, 8), torch.randn(6, 8), torch.rand(6, 2)).shape
    torch.Size([10, 2])
    """
    arguments.check_pair(query, support)
    arguments.check_values(values, query, support)
    arguments.check_choice("metric", metric, arguments.METRICS)
    if values.dtype is torch.float64:  # the rows decide the backend and the result's dtype
        query = query.double()
    if isinstance(weights, Tensor) and weights.shape == (1, support.shape[-2]):  # the episodes share them
        weights = weights[0]
    support, values = arguments.same_episodes(support, values)
    if torch.compiler.is_compiling():  # it refuses an autograd function that is given one tensor twice
        support, values = support.view_as(support), values.view_as(values)
    return _solve(query, support, scale, Task(values, None, metric, "none", values.shape[-1]), backend, weights, 0.0)


def prototypes(
    support: Tensor, labels: Tensor, num_classes: int, *, weights: Tensor | None = None, backend: str = "auto"
) -> Tensor:
    """Return the mean of each class, as `[..., num_classes, D]`. A class with no rows gets zeros.

    Parameters
    ----------
    support : Tensor of shape [..., S, D]
        The embeddings.
    labels : Tensor of shape [..., S]
        The class of each support row. A negative label is padding.
    num_classes : int
        The number of classes, which are numbered from 0.
    weights, backend
        As `help(ops)` describes them.

    Examples
    --------
    >>> ops.prototypes(torch.tensor([[1.0], [3.0], [5.0]]), torch.tensor([0, 0, 1]), 2).tolist()
    [[2.0], [5.0]]
    """
    rows, labels, num_classes = _labelled_rows(support, labels, num_classes)
    backend = dispatch.resolve_for(backend, rows, rows)
    if weights is None:
        means = autograd.prototypes(rows, labels, num_classes, backend)[0]
    else:
        arguments.check_weights(weights, support)
        means = variants.weighted_means(rows, labels, num_classes, weights, backend)[0]
    return means if support.ndim == 3 else means[0]


def proto_log_probs(
    query: Tensor,
    support: Tensor,
    labels: Tensor,
    num_classes: int,
    *,
    metric: str = "sqeuclidean",
    scale: float | Tensor = 1.0,
    weights: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """Return a Prototypical Network's log-probabilities `[..., Q, num_classes]`: a softmax over the class means.

    Parameters
    ----------
    query, support : Tensors of shape [..., Q, D] and [..., S, D]
        The embeddings.
    labels : Tensor of shape [..., S]
        The class of each support row. A negative label is padding.
    num_classes : int
        The number of classes, which are numbered from 0.
    metric, scale, weights, backend
        As `help(ops)` describes them.

    Examples
    --------
    >>> ops.proto_log_probs(torch.randn(10, 8), torch.randn(6, 8), torch.arange(6) % 3, 3).shape
    torch.Size([10, 3])
    """
    task = Task(labels, None, metric, "none", arguments.check_count("num_classes", num_classes), prototypes=True)
    return _log_probs(query, support, scale, task, backend, weights)


def proto_loss(
    query: Tensor,
    support: Tensor,
    labels: Tensor,
    targets: Tensor,
    num_classes: int,
    *,
    metric: str = "sqeuclidean",
    scale: float | Tensor = 1.0,
    weights: Tensor | None = None,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
    backend: str = "auto",
) -> Tensor:
    """Return minus `proto_log_probs` at the targets, or its cross-entropy with class probabilities.

    Parameters
    ----------
    query, support : Tensors of shape [..., Q, D] and [..., S, D]
        The embeddings.
    labels : Tensor of shape [..., S]
        The class of each support row. A negative label is padding.
    targets : Tensor of shape [..., Q] or [..., Q, classes]
        The class of each query, where a negative one is ignored; or its class probabilities.
    num_classes : int
        The number of classes, which are numbered from 0.
    metric, scale, weights, label_smoothing, reduction, backend
        As `help(ops)` describes them.

    Examples
    --------
    >>> query, support = torch.randn(9, 8, requires_grad=True), torch.randn(6, 8)
    >>> ops.proto_loss(query, support, torch.arange(6) % 3, torch.arange(9) % 3, 3).backward()
    """
    task = Task(labels, targets, metric, reduction, arguments.check_count("num_classes", num_classes), prototypes=True)
    return _loss(query, support, scale, task, backend, weights, label_smoothing)


def nca_loss(
    embeddings: Tensor,
    labels: Tensor,
    *,
    metric: str = "sqeuclidean",
    scale: float | Tensor = 1.0,
    weights: Tensor | None = None,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
    backend: str = "auto",
) -> Tensor:
    """Return the matching loss of each row against all the others. A row that is alone in its class is not counted.

    Parameters
    ----------
    embeddings : Tensor of shape [..., N, D]
        The rows, which are both the queries and the support set.
    labels : Tensor of shape [..., N]
        The class of each row. A negative label is padding.
    metric, scale, weights, label_smoothing, reduction, backend
        As `help(ops)` describes them.

    Examples
    --------
    >>> ops.nca_loss(torch.randn(6, 8, requires_grad=True), torch.arange(6) % 3).backward()
    """
    arguments.check_rows("embeddings", embeddings)
    arguments.check_labels("labels", labels, "embeddings", embeddings)
    task = Task(labels, labels, metric, reduction, leave_out_self=True)
    # torch.compile refuses an autograd function that is given one tensor twice.
    query = embeddings.view_as(embeddings) if torch.compiler.is_compiling() else embeddings
    return _loss(query, embeddings, scale, task, backend, weights, label_smoothing)


def nearest(
    query: Tensor, support: Tensor, k: int, *, metric: str = "cosine", backend: str = "auto"
) -> tuple[Tensor, Tensor]:
    """Return the scores and the indices `[..., Q, k]` of each query's k best rows, best first, with no gradient.

    Of rows with equal scores, the one with the lower index comes first.

    Parameters
    ----------
    query, support : Tensors of shape [..., Q, D] and [..., S, D]
        The embeddings.
    k : int
        The number of rows to find for each query, which is at most S.
    metric, backend
        As `help(ops)` describes them.

    Examples
    --------
    >>> scores, indices = ops.nearest(torch.tensor([[1.0, 2.0, 3.0]]), torch.eye(3), k=2)
    >>> indices.tolist()
    [[2, 1]]
    """
    arguments.check_pair(query, support)
    arguments.check_choice("metric", metric, arguments.METRICS)
    backend = dispatch.resolve_by_size(backend, query, support)
    return tasks.nearest(query, support, arguments.check_k(k, support), metric, backend)


class SupportSet:
    """A support set as `ops.prepare` returns it. It holds its own copy of the rows, which get no gradient."""

    def __init__(self, support: Tensor, labels: Tensor, num_classes: int, metric: str, backend: str) -> None:
        self._num_classes, self._metric, self._asked_backend = num_classes, metric, backend
        self._backend = dispatch.resolve_for(backend, support, support)
        prepared = tasks.prepare(support, labels, num_classes, metric, self._backend)
        self._prepared = prepared
        self._task = Task(
            prepared.labels, None, metric, "none", num_classes, terms=prepared.terms, groups=prepared.groups
        )
        self._rows = prepared.rows[0] if prepared.rows.shape[0] == 1 else prepared.rows  # as the caller gave them

    def log_probs(self, query: Tensor, scale: float | Tensor = 1.0) -> Tensor:
        """Return what `ops.matching_log_probs` would, with gradients for `query` and `scale`."""
        backend, prepared = self._backend_for(query), self._prepared
        if isinstance(scale, Tensor) and scale.numel() != 1:
            raise ValueError("A SupportSet takes one scale. For one an episode, call ops.matching_log_probs")
        calls = tasks.one_call_for(backend, query, prepared.rows, self._task) if backend == self._backend else None
        if calls:
            return tasks.in_one_call(calls, query, prepared.rows, scale, self._task, prepared.centre)
        return autograd.solve(self._problem(query, scale, backend)).view(*query.shape[:-1], self._num_classes)

    def nearest(self, query: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """Return what `ops.nearest` would, without padding. If fewer than k rows remain, the rest are `-inf` and −1."""
        k = arguments.check_k(k, self._rows)
        backend, prepared = self._backend_for(query), self._prepared
        calls = tasks.one_call_for(backend, query, prepared.rows, self._task) if backend == self._backend else None
        if calls:
            return tasks.nearest_in_one_call(
                calls, query, prepared.rows, self._task, prepared.centre, prepared.order, k
            )
        scores, indices = autograd.nearest(self._problem(query, 1.0, backend), prepared.order, k)
        return scores.view(*query.shape[:-1], k), indices.view(*query.shape[:-1], k)

    def _backend_for(self, query: Tensor) -> str:
        arguments.check_pair(query, self._rows)
        return dispatch.resolve_for(self._asked_backend, query, self._rows)

    def _problem(self, query: Tensor, scale: float | Tensor, backend: str) -> Problem:
        prepared = self._prepared
        if backend != self._backend:  # as for a float64 query: the grouping was made for other kernels
            prepared = prepared._replace(terms=None, groups=())
        return tasks.prepared_problem(query, prepared, self._num_classes, self._metric, scale, backend)


def prepare(
    support: Tensor, labels: Tensor, num_classes: int, *, metric: str = "cosine", backend: str = "auto"
) -> SupportSet:
    """Return a copy of a support set that is arranged by class once, to be queried many times.

    Parameters
    ----------
    support : Tensor of shape [..., S, D]
        The embeddings.
    labels : Tensor of shape [..., S]
        The class of each support row. A negative label is padding.
    num_classes : int
        The number of classes, which are numbered from 0.
    metric, backend
        As `help(ops)` describes them.

    Examples
    --------
    >>> prepared = ops.prepare(torch.randn(6, 8), torch.arange(6) % 3, 3)
    >>> prepared.log_probs(torch.randn(10, 8), scale=10.0).shape
    torch.Size([10, 3])
    """
    arguments.check_choice("metric", metric, arguments.METRICS)
    return SupportSet(*_labelled_rows(support, labels, num_classes), metric, backend)


def _labelled_rows(support: Tensor, labels: Tensor, num_classes: int) -> tuple[Tensor, Tensor, int]:
    arguments.check_rows("support", support)
    arguments.check_labels("labels", labels, "support", support)
    num_classes = arguments.check_count("num_classes", num_classes)
    arguments.check_range("labels", labels, num_classes)
    return *arguments.batch_support(support, labels), num_classes


def _check_episodes(query: Tensor, support: Tensor, task: Task) -> None:
    arguments.check_pair(query, support)
    arguments.check_labels("labels", task.labels, "support", support)
    arguments.check_choice("metric", task.metric, arguments.METRICS)


def _log_probs(
    query: Tensor, support: Tensor, scale: float | Tensor, task: Task, backend: str, weights: Tensor | None
) -> Tensor:
    _check_episodes(query, support, task)
    return _solve(query, support, scale, task, backend, weights, 0.0)


def _loss(
    query: Tensor,
    support: Tensor,
    scale: float | Tensor,
    task: Task,
    backend: str,
    weights: Tensor | None,
    smoothing: float,
) -> Tensor:
    _check_episodes(query, support, task)
    arguments.check_choice("reduction", task.reduction, arguments.REDUCTIONS)
    targets = task.targets
    if not (isinstance(targets, Tensor) and targets.is_floating_point()):
        arguments.check_labels("targets", targets, "query", query)
        return _solve(query, support, scale, task, backend, weights, smoothing)
    num_classes = arguments.check_probabilities(targets, query, task.num_classes)
    arguments.check_fraction("label_smoothing", smoothing)
    log_probs = _solve(query, support, scale, task._replace(targets=None, num_classes=num_classes), backend, weights, 0)
    return variants.cross_entropy(log_probs, targets, smoothing, task.reduction)


def _solve(
    query: Tensor,
    support: Tensor,
    scale: float | Tensor,
    task: Task,
    backend: str,
    weights: Tensor | None,
    smoothing: float,
) -> Tensor:
    resolve = dispatch.resolve_for if task.prototypes else dispatch.resolve_by_size
    backend = resolve(backend, query, support)
    if weights is None and smoothing == 0 and not (isinstance(scale, Tensor) and scale.ndim):
        return tasks.solve(query, support, scale, task, backend)
    arguments.check_scales(scale, query)
    if weights is not None:
        arguments.check_weights(weights, support)
    if arguments.check_fraction("label_smoothing", smoothing):
        return variants.smoothed_loss(query, support, scale, task, backend, weights, smoothing)
    return variants.solve(query, support, scale, task, backend, weights)

"""Few-shot heads as fused operations: distance or cosine, softmax and the sum by label, in one pass.

query, support   `[Q, D]` and `[S, D]`, or with a leading axis of episodes. Batched queries may share one support set.
labels, targets  One integer a row. A negative label is padding, and a negative target is ignored.
metric           `"cosine"`, `"sqeuclidean"` (minus the squared distance) or `"dot"`.
scale            Multiplies the scores: a float, or a 0-d tensor that receives a gradient.
reduction        `"mean"` over the counted rows of all episodes, `"sum"` or `"none"`.
backend          `"triton"`, `"native"`, `"blocked"`, `"reference"`, or `"auto"`: Triton on CUDA, native on a CPU.

Results are float32, or float64 for float64. A class with no support has log-probability `-inf` and no gradient.
"""

import torch
from torch import Tensor

from fsl_kernels import arguments, autograd, dispatch, tasks
from fsl_kernels.problem import Task
from fsl_kernels.support_set import SupportSet

__all__ = [
    "SupportSet",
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
    backend: str = "auto",
) -> Tensor:
    """A Matching Network's log-probabilities `[..., Q, num_classes]`: a softmax over the rows, summed by label."""
    task = Task(labels, None, metric, "none", arguments.check_count("num_classes", num_classes))
    return _log_probs(query, support, scale, task, backend)


def matching_loss(
    query: Tensor,
    support: Tensor,
    labels: Tensor,
    targets: Tensor,
    *,
    metric: str = "cosine",
    scale: float | Tensor = 1.0,
    reduction: str = "mean",
    backend: str = "auto",
) -> Tensor:
    """Minus `matching_log_probs` at the targets. Its cost does not depend on the number of classes."""
    return _loss(query, support, scale, Task(labels, targets, metric, reduction), backend)


def prototypes(support: Tensor, labels: Tensor, num_classes: int, *, backend: str = "auto") -> Tensor:
    """The mean of each class, `[..., num_classes, D]`. A class with no rows gets zeros."""
    rows, labels, num_classes = _labelled_rows(support, labels, num_classes)
    means, _, _ = autograd.prototypes(rows, labels, num_classes, dispatch.resolve_for(backend, rows, rows))
    return means if support.ndim == 3 else means[0]


def proto_log_probs(
    query: Tensor,
    support: Tensor,
    labels: Tensor,
    num_classes: int,
    *,
    metric: str = "sqeuclidean",
    scale: float | Tensor = 1.0,
    backend: str = "auto",
) -> Tensor:
    """A Prototypical Network's log-probabilities `[..., Q, num_classes]`: a softmax over the class means."""
    task = Task(labels, None, metric, "none", arguments.check_count("num_classes", num_classes), prototypes=True)
    return _log_probs(query, support, scale, task, backend)


def proto_loss(
    query: Tensor,
    support: Tensor,
    labels: Tensor,
    targets: Tensor,
    num_classes: int,
    *,
    metric: str = "sqeuclidean",
    scale: float | Tensor = 1.0,
    reduction: str = "mean",
    backend: str = "auto",
) -> Tensor:
    """Minus `proto_log_probs` at the targets."""
    task = Task(labels, targets, metric, reduction, arguments.check_count("num_classes", num_classes), prototypes=True)
    return _loss(query, support, scale, task, backend)


def nca_loss(
    embeddings: Tensor,
    labels: Tensor,
    *,
    metric: str = "sqeuclidean",
    scale: float | Tensor = 1.0,
    reduction: str = "mean",
    backend: str = "auto",
) -> Tensor:
    """The matching loss of each row against all the others. A row that is alone in its class is not counted."""
    arguments.check_rows("embeddings", embeddings)
    arguments.check_labels("labels", labels, "embeddings", embeddings)
    task = Task(labels, labels, metric, reduction, leave_out_self=True)
    # torch.compile refuses an autograd function that is given one tensor twice.
    query = embeddings.view_as(embeddings) if torch.compiler.is_compiling() else embeddings
    return _loss(query, embeddings, scale, task, backend)


def nearest(
    query: Tensor, support: Tensor, k: int, *, metric: str = "cosine", backend: str = "auto"
) -> tuple[Tensor, Tensor]:
    """The scores and the indices `[..., Q, k]` of each query's k best rows, best first, with no gradient.

    Of rows with equal scores, the one with the lower index comes first.
    """
    arguments.check_rows("support", support)
    labels = arguments.no_padding(support)
    _check_episodes(query, support, labels, metric)
    backend = dispatch.resolve_for(backend, query, support)
    return tasks.nearest(query, support, labels, arguments.check_k(k, support), metric, backend)


def prepare(
    support: Tensor, labels: Tensor, num_classes: int, *, metric: str = "cosine", backend: str = "auto"
) -> SupportSet:
    """A copy of a support set, grouped by class and normalised once, to be queried many times."""
    arguments.check_choice("metric", metric, arguments.METRICS)
    return SupportSet(*_labelled_rows(support, labels, num_classes), metric, backend)


def _labelled_rows(support: Tensor, labels: Tensor, num_classes: int) -> tuple[Tensor, Tensor, int]:
    arguments.check_rows("support", support)
    arguments.check_labels("labels", labels, "support", support)
    num_classes = arguments.check_count("num_classes", num_classes)
    arguments.check_range("labels", labels, num_classes)
    return *arguments.batch_support(support, labels), num_classes


def _check_episodes(query: Tensor, support: Tensor, labels: Tensor, metric: str) -> None:
    arguments.check_pair(query, support)
    arguments.check_labels("labels", labels, "support", support)
    arguments.check_choice("metric", metric, arguments.METRICS)


def _log_probs(query: Tensor, support: Tensor, scale: float | Tensor, task: Task, backend: str) -> Tensor:
    _check_episodes(query, support, task.labels, task.metric)
    return tasks.solve(query, support, scale, task, dispatch.resolve_for(backend, query, support))


def _loss(query: Tensor, support: Tensor, scale: float | Tensor, task: Task, backend: str) -> Tensor:
    _check_episodes(query, support, task.labels, task.metric)
    arguments.check_labels("targets", task.targets, "query", query)
    arguments.check_choice("reduction", task.reduction, arguments.REDUCTIONS)
    return tasks.solve(query, support, scale, task, dispatch.resolve_for(backend, query, support))

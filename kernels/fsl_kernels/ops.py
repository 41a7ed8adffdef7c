"""Few-shot heads as fused operations: distance or cosine, softmax and the sum by label, in one pass.

query, support   `[Q, D]` and `[S, D]`, or with a leading axis of episodes. Batched queries may share one support set.
labels, targets  One integer a row. A negative label is padding, and a negative target is ignored.
metric           `"cosine"`, `"sqeuclidean"` (minus the squared distance) or `"dot"`.
scale            Multiplies the scores: a float, or a 0-d tensor that receives a gradient.
reduction        `"mean"` over the counted rows of all episodes, `"sum"` or `"none"`.
backend          `"triton"`, `"blocked"`, `"reference"`, or `"auto"`: Triton on CUDA and blocked elsewhere.

Results are float32, or float64 for float64. A class with no support has log-probability `-inf` and no gradient.
"""

from torch import Tensor

from fsl_kernels import arguments, autograd, backends, episode_loss
from fsl_kernels.problem import Problem, Task, result_dtype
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
    _check_episodes(query, support, labels, metric)
    problem = _with_classes(_problem(query, support, labels, metric, scale, backend), num_classes)
    return autograd.solve(_centred(problem)).view(*query.shape[:-1], problem.num_classes)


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


def prototypes(support: Tensor, labels: Tensor, num_classes: int) -> Tensor:
    """The mean of each class, `[..., num_classes, D]`. A class with no rows gets zeros."""
    rows, labels, num_classes = _labelled_rows(support, labels, num_classes)
    means, _, _ = autograd.prototypes(rows, labels, num_classes, backends.resolve("auto", rows.device, rows.dtype))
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
    _check_episodes(query, support, labels, metric)
    problem = _with_classes(_problem(query, support, labels, metric, scale, backend), num_classes)
    return autograd.solve(_on_prototypes(problem)).view(*query.shape[:-1], problem.num_classes)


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
    task = Task(labels, targets, metric, reduction, prototypes=arguments.check_count("num_classes", num_classes))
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
    return _loss(embeddings.view_as(embeddings), embeddings, scale, task, backend)


def nearest(
    query: Tensor, support: Tensor, k: int, *, metric: str = "cosine", backend: str = "auto"
) -> tuple[Tensor, Tensor]:
    """The scores and the indices `[..., Q, k]` of each query's k best rows, best first, with no gradient.

    Of rows with equal scores, the one with the lower index comes first.
    """
    arguments.check_rows("support", support)
    labels = arguments.no_padding(support)
    _check_episodes(query, support, labels, metric)
    problem = _problem(query, support, labels, metric, 1.0, backend)
    k = arguments.check_k(k, support)
    scores, indices = autograd.nearest(_centred(problem), None, k)
    return scores.view(*query.shape[:-1], k), indices.view(*query.shape[:-1], k)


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


def _problem(
    query: Tensor, support: Tensor, labels: Tensor, metric: str, scale: float | Tensor, backend: str
) -> Problem:
    dtype = result_dtype(query, support)
    learned_scale, fixed_scale = arguments.split_scale(scale, query.device, dtype)
    support, labels = arguments.batch_support(support, labels)
    return Problem(
        arguments.batch_queries(query, support.shape[0]),
        support,
        labels,
        learned_scale=learned_scale,
        fixed_scale=fixed_scale,
        metric=metric,
        backend=backends.resolve(backend, query.device, dtype),
    )


def _with_classes(problem: Problem, num_classes: int) -> Problem:
    num_classes = arguments.check_count("num_classes", num_classes)
    arguments.check_range("labels", problem.labels, num_classes)
    return problem._replace(num_classes=num_classes)


def _centred(problem: Problem) -> Problem:
    return problem._replace(centre=autograd.centre(problem.support, problem.labels, problem.metric, problem.backend))


def _on_prototypes(problem: Problem) -> Problem:
    support = problem.support.double() if problem.query.dtype.itemsize == 8 else problem.support
    means, classes, centre = autograd.prototypes(support, problem.labels, problem.num_classes, problem.backend)
    return problem._replace(
        support=means, labels=classes, centre=centre if problem.metric == "sqeuclidean" else None, rows_are_classes=True
    )


def _loss(query: Tensor, support: Tensor, scale: float | Tensor, task: Task, backend: str) -> Tensor:
    _check_episodes(query, support, task.labels, task.metric)
    arguments.check_labels("targets", task.targets, "query", query)
    arguments.check_choice("reduction", task.reduction, arguments.REDUCTIONS)
    if backend in ("auto", "blocked"):
        loss = episode_loss.attempt(query, support, scale, task, _any_loss)
        if loss is not None:
            return loss
    return _any_loss(query, support, scale, task, backend)


def _any_loss(query: Tensor, support: Tensor, scale: float | Tensor, task: Task, backend: str) -> Tensor:
    problem = _problem(query, support, task.labels, task.metric, scale, backend)
    targets = arguments.batch_targets(task.targets, query, problem.query)
    problem = problem._replace(targets=targets, leave_out_self=task.leave_out_self)
    if task.prototypes:
        problem = _with_classes(problem, task.prototypes)
        arguments.check_range("targets", targets, task.prototypes)
    loss = autograd.solve(_on_prototypes(problem) if task.prototypes else _centred(problem), task.reduction)
    return loss.view(query.shape[:-1]) if task.reduction == "none" else loss

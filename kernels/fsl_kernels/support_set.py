"""A support set that is queried many times."""

from torch import Tensor

from fsl_kernels import arguments, autograd, dispatch, tasks
from fsl_kernels.problem import Problem, Task


class SupportSet:
    """Made by `ops.prepare`. It holds its own copy of the rows, which get no gradient."""

    def __init__(self, support: Tensor, labels: Tensor, num_classes: int, metric: str, backend: str) -> None:
        self._num_classes, self._metric, self._asked_backend = num_classes, metric, backend
        self._backend = dispatch.resolve_for(backend, support, support)
        self._prepared = tasks.prepare(support, labels, num_classes, metric, self._backend)

    def log_probs(self, query: Tensor, scale: float | Tensor = 1.0) -> Tensor:
        """As `ops.matching_log_probs`, with gradients for `query` and `scale`."""
        backend, prepared = self._backend_for(query), self._prepared
        if backend == self._backend and tasks.takes_one_call(backend, query, prepared.rows):
            task = Task(prepared.labels, None, self._metric, "none", self._num_classes)
            return tasks.in_one_call(query, prepared.rows, scale, task, prepared.centre)
        return autograd.solve(self._problem(query, scale, backend)).view(*query.shape[:-1], self._num_classes)

    def nearest(self, query: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """As `ops.nearest`. Padding is passed over; where it leaves fewer than k rows, the rest are `-inf` and −1."""
        k = arguments.check_k(k, self._prepared.rows)
        problem = self._problem(query, 1.0, self._backend_for(query))
        scores, indices = autograd.nearest(problem, self._prepared.order, k)
        return scores.view(*query.shape[:-1], k), indices.view(*query.shape[:-1], k)

    def _backend_for(self, query: Tensor) -> str:
        rows = self._prepared.rows
        arguments.check_pair(query, rows[0] if rows.shape[0] == 1 else rows)
        return dispatch.resolve_for(self._asked_backend, query, rows)

    def _problem(self, query: Tensor, scale: float | Tensor, backend: str) -> Problem:
        prepared = self._prepared
        if backend != self._backend:  # as for a float64 query: the grouping was made for other kernels
            prepared = prepared._replace(terms=None, groups=())
        return tasks.prepared_problem(query, prepared, self._num_classes, self._metric, scale, backend)

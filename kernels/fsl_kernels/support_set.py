"""A support set that is queried many times."""

from torch import Tensor

from fsl_kernels import arguments, autograd, backends
from fsl_kernels.problem import Problem, result_dtype


class SupportSet:
    """Made by `ops.prepare`. It holds its own copy of the rows, which get no gradient."""

    def __init__(self, support: Tensor, labels: Tensor, num_classes: int, metric: str, backend: str) -> None:
        self._num_classes, self._metric, self._asked_backend = num_classes, metric, backend
        self._backend = backends.resolve(backend, support.device, support.dtype)
        layout = backends.module("triton" if self._backend == "triton" and support.numel() else "blocked")
        centre = autograd.centre(support, labels, metric, self._backend)
        self._prepared = layout.prepare(support.detach(), labels, num_classes, metric, centre)

    def log_probs(self, query: Tensor, scale: float | Tensor = 1.0) -> Tensor:
        """As `ops.matching_log_probs`, with gradients for `query` and `scale`."""
        return autograd.solve(self._problem(query, scale)).view(*query.shape[:-1], self._num_classes)

    def nearest(self, query: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """As `ops.nearest`. Padding is passed over; where it leaves fewer than k rows, the rest are `-inf` and −1."""
        k = arguments.check_k(k, self._prepared.rows)
        scores, indices = autograd.nearest(self._problem(query, 1.0), self._prepared.order, k)
        return scores.view(*query.shape[:-1], k), indices.view(*query.shape[:-1], k)

    def _problem(self, query: Tensor, scale: float | Tensor) -> Problem:
        rows, labels, _, shift, centre, terms, groups = self._prepared
        arguments.check_pair(query, rows[0] if rows.shape[0] == 1 else rows)
        dtype = result_dtype(query, rows)
        learned_scale, fixed_scale = arguments.split_scale(scale, query.device, dtype)
        query = arguments.batch_queries(query, rows.shape[0])
        backend = backends.resolve(self._asked_backend, query.device, dtype)
        if backend != self._backend:  # a float64 query on a card: the grouping was made for the kernels
            terms, groups = None, ()
        return Problem(
            query if shift is None else query - shift[:, None],
            rows,
            labels,
            centre=centre,
            learned_scale=learned_scale,
            terms=terms,
            groups=groups,
            fixed_scale=fixed_scale,
            metric=self._metric,
            backend=backend,
            num_classes=self._num_classes,
        )

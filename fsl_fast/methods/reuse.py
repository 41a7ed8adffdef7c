"""Work on a support set that is done once, where a classifier is fitted to answer many batches of queries."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fsl_fast.methods.base import Classifier
from fsl_kernels import ops


def attention(
    support: Tensor, labels: Tensor, num_classes: int, metric: str, scale: Callable[[], float | Tensor], backend: str
) -> Classifier:
    """`ops.matching_log_probs` as a function of the queries."""
    settings: dict[str, Any] = {"metric": metric, "backend": backend}
    if not _is_kept(support, backend):
        return lambda query: ops.matching_log_probs(query, support, labels, num_classes, scale=scale(), **settings)
    prepared = ops.prepare(support, labels, num_classes, **settings)
    return lambda query: prepared.log_probs(query, scale())


def nearest_mean(
    support: Tensor, labels: Tensor, num_classes: int, metric: str, scale: Callable[[], float | Tensor], backend: str
) -> Classifier:
    """`ops.proto_log_probs` as a function of the queries."""
    if _is_kept(support, backend):
        is_present = ops.prototypes(torch.ones_like(support[..., :1]), labels, num_classes, backend=backend)[..., 0] > 0
        support = ops.prototypes(support, labels, num_classes, backend=backend)
        labels = torch.arange(num_classes, device=labels.device).where(is_present, -1)
    return lambda query: ops.proto_log_probs(
        query, support, labels, num_classes, metric=metric, scale=scale(), backend=backend
    )


def _is_kept(support: Tensor, backend: str) -> bool:
    """Training and batches of episodes use each support set once. The reference stays plain, to be exported."""
    is_fixed = not (torch.is_grad_enabled() or support.requires_grad)
    return is_fixed and support.shape[:-2].numel() == 1 and backend != "reference"

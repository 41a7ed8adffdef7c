"""Work on a support set that is done once, where a classifier is fitted to answer many batches of queries."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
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
    with _outliving():
        prepared = ops.prepare(support, labels, num_classes, **settings)
    return lambda query: prepared.log_probs(query, scale())


def nearest_mean(
    support: Tensor, labels: Tensor, num_classes: int, metric: str, scale: Callable[[], float | Tensor], backend: str
) -> Classifier:
    """`ops.proto_log_probs` as a function of the queries."""
    if _is_kept(support, backend):
        with _outliving():
            # A mean of ones is 0 for an empty class, and NaN, which must show, where a card met a label out of range.
            ones = ops.prototypes(torch.ones_like(support[..., :1]), labels, num_classes, backend=backend)
            support = ops.prototypes(support, labels, num_classes, backend=backend)
            labels = torch.arange(num_classes, device=labels.device).where(ones[..., 0] != 0, -1)
    return lambda query: ops.proto_log_probs(
        query, support, labels, num_classes, metric=metric, scale=scale(), backend=backend
    )


@contextmanager
def _outliving() -> Iterator[None]:
    """What is made in inference mode could not be used for the queries' gradient later."""
    with torch.inference_mode(False), torch.no_grad():
        yield


def _is_kept(support: Tensor, backend: str) -> bool:
    """Training and batches of episodes use each support set once. The reference stays plain, to be exported."""
    is_fixed = not (torch.is_grad_enabled() or support.requires_grad or torch.compiler.is_compiling())
    return is_fixed and support.shape[:-2].numel() == 1 and backend != "reference"

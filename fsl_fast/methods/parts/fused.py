"""Heads on the fused operations. One that will answer many batches goes over its support set only once."""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import torch
from torch import Tensor, nn

from fsl_fast.methods.parts.scale import Scale
from fsl_kernels import ops


class FusedHead(nn.Module):
    """The base of the heads that keep support rows, and pass them to a fused operation with the queries."""

    rows: Tensor
    labels: Tensor

    def __init__(self, rows: Tensor, labels: Tensor, num_classes: int, scale: Scale, backend: str) -> None:
        super().__init__()
        self.register_buffer("rows", rows)
        self.register_buffer("labels", labels)
        self.num_classes = num_classes
        self.scale = scale
        self.settings: dict[str, Any] = {"metric": scale.metric, "backend": backend}  # keywords for `ops`
        self._prepare()

    @abstractmethod
    def _prepare(self) -> None:
        """Do the work that depends on the support set alone, if the head `is_reused`."""

    @property
    def is_reused(self) -> bool:
        """Whether this head is likely to answer many batches.

        Training and batches of episodes use each support set once. The reference stays plain, to be exported.
        """
        is_fixed = not (torch.is_grad_enabled() or self.rows.requires_grad or torch.compiler.is_compiling())
        is_one_episode = self.rows.shape[:-2].numel() == 1
        return is_fixed and is_one_episode and self.settings["backend"] != "reference"


class Attention(FusedHead):
    """`ops.matching_log_probs` as a function of the queries."""

    def forward(self, query: Tensor) -> Tensor:
        if self.prepared:
            return self.prepared.log_probs(query, self.scale())
        return ops.matching_log_probs(
            query, self.rows, self.labels, self.num_classes, scale=self.scale(), **self.settings
        )

    def _prepare(self) -> None:
        self.prepared: ops.SupportSet | None = None
        if self.is_reused:
            with _outside_inference_mode():
                self.prepared = ops.prepare(self.rows, self.labels, self.num_classes, **self.settings)

    # The prepared copy must follow the buffers through `to` and `load_state_dict`.
    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        super()._apply(*args, **kwargs)
        self._prepare()
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._prepare()


class NearestMean(FusedHead):
    """`ops.proto_log_probs` as a function of the queries."""

    def forward(self, query: Tensor) -> Tensor:
        return ops.proto_log_probs(query, self.rows, self.labels, self.num_classes, scale=self.scale(), **self.settings)

    def _prepare(self) -> None:
        if not self.is_reused:
            return
        backend = self.settings["backend"]
        with _outside_inference_mode():
            # A mean of ones is 0 for an empty class, and NaN, which must show, where a GPU met a wrong label.
            ones = torch.ones_like(self.rows[..., :1])
            has_rows = ops.prototypes(ones, self.labels, self.num_classes, backend=backend)[..., 0] != 0
            self.rows = ops.prototypes(self.rows, self.labels, self.num_classes, backend=backend)
            self.labels = torch.arange(self.num_classes, device=self.labels.device).where(has_rows, -1)


@contextmanager
def _outside_inference_mode() -> Iterator[None]:
    """Leave inference mode, since a tensor that is made in it could not be used for the queries' gradient later."""
    with torch.inference_mode(False), torch.no_grad():
        yield

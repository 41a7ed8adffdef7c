"""A head fitted to one support set, which is read block by block where it does not fit in memory."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from fsl_fast.encoders.encoder import has_two_roles
from fsl_fast.inference.episodes import COPIED_VALUES
from fsl_fast.methods.base import Classifier, Method, Role, evaluating, sum_by_label
from fsl_fast.methods.knn import KNN
from fsl_fast.methods.matching import Matching
from fsl_fast.methods.metric import MetricMethod
from fsl_fast.methods.nca import NCA
from fsl_fast.methods.proto import Proto
from fsl_fast.methods.whitened import Whitened
from fsl_fast.methods.whitening import Whitening, unchanged, whitening_of_scatter
from fsl_fast.metrics import similarity
from fsl_fast.store.embeddings import Embeddings
from fsl_kernels import in_blocks

VALUES_PER_CALL, MAX_QUERIES = 1 << 23, 4096


@dataclass
class Scorer:
    head: Method
    support: Embeddings
    labels: Tensor  # the support set's, with −1 for rows that are held out
    device: torch.device

    @property
    def num_classes(self) -> int:
        return len(self.support.classes)

    @property
    def batch(self) -> int:
        """How many queries to score in a call."""
        is_fused = isinstance(self.head, MetricMethod) and self.head.context is None
        values = self.num_classes + self.support.width if is_fused else len(self.support)
        if self.head.copies_support:
            values = max(len(self.support) * self.support.width, COPIED_VALUES)
        return max(1, min(VALUES_PER_CALL // values, MAX_QUERIES))

    def score(self, queries: Tensor) -> tuple[Tensor, Tensor]:
        """The log-probabilities of `[Q, D]` queries and their similarity, on the CPU."""
        log_probs, scores = [], []
        with evaluating(self.head):
            for some in queries.split(self.batch):
                query = self.in_role(some.to(self.device), "query")
                log_probs.append(self.classifier(query[None])[0].cpu())
                scores.append(similarity(query, self.unit_means).cpu())
        return torch.cat(log_probs), torch.cat(scores)

    def nearest(self, queries: Tensor, k: int, role: Role = "query") -> tuple[Tensor, Tensor]:
        """The cosines and the places of each query's k nearest support rows."""
        parts = [
            in_blocks.nearest(
                self.in_role(some.to(self.device), role),
                self._blocks(),
                min(k, len(self.support)),
                metric="cosine",
                backend=self.head.backend,
            )
            for some in queries.split(MAX_QUERIES)
        ]
        return torch.cat([part[0] for part in parts]).cpu(), torch.cat([part[1] for part in parts]).cpu()

    def in_role(self, rows: Tensor, role: Role) -> Tensor:
        return rows.chunk(2, -1)[role == "query"] if has_two_roles(self.head) else rows

    @cached_property
    def classifier(self) -> Classifier:
        head = self.head
        if not self.support.fits_in_memory and getattr(head, "context", None) is None:
            # By exact type, since a subclass may classify in another way.
            if isinstance(head, Proto) and type(head) in (Proto, NCA, Whitened) and head.prototypes == 1:
                return self._from_moments(head)
            if isinstance(head, Matching) and type(head) in (Matching, KNN):
                return lambda query: self._by_blocks(head, query[0])[None]
        kept = (self.labels >= 0).nonzero()[:, 0]
        rows = self.in_role(self.support.take(kept).to(self.device), "support")
        return head.condition(rows[None], self.labels[kept].to(self.device), self.num_classes)

    @cached_property
    def unit_means(self) -> Tensor:
        """The class means of the rows at unit length."""
        return self._means(normalise=True)

    def _blocks(self, *, normalise: bool = False) -> Iterator[tuple[Tensor, Tensor]]:
        for span, rows in self.support.blocks(self.device, keep_half=self.device.type == "cpu"):
            rows = self.in_role(rows, "support")
            yield functional.normalize(rows.float()) if normalise else rows, self.labels[span].to(self.device)

    def _means(self, *, normalise: bool) -> Tensor:
        return in_blocks.prototypes(self._blocks(), self.num_classes, normalise=normalise, backend=self.head.backend)

    def _from_moments(self, head: Proto) -> Classifier:
        means = self.unit_means if head.normalise else self._means(normalise=False)
        whiten: Whitening = unchanged
        if head.whitens:
            scatter = means.new_zeros(1, means.shape[1], means.shape[1], dtype=torch.float64)
            for rows, labels in self._blocks(normalise=head.normalise):
                residuals = (rows - means[labels]).mul_(labels[:, None] >= 0)
                scatter += residuals.T @ residuals
            whiten = whitening_of_scatter(scatter, int((self.labels >= 0).sum()) - self.num_classes)
        classes = torch.arange(self.num_classes, device=self.device)
        return head.whitened_classifier(whiten, means[None], classes, self.num_classes)

    def _by_blocks(self, head: Matching, query: Tensor) -> Tensor:
        metric, scale = head.metric, float(head.scale())
        if isinstance(head, KNN):
            k = min(head.k, len(self.support))
            scores, rows = in_blocks.nearest(query, self._blocks(), k, metric=metric, backend=head.backend)
            return sum_by_label(scale * scores, self.labels[rows.cpu()].to(self.device), self.num_classes)
        return in_blocks.matching_log_probs(
            query, self._blocks(), self.num_classes, metric=metric, scale=scale, backend=head.backend
        )

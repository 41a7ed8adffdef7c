"""Prototypical Networks (Snell, Swersky and Zemel, 2017): a softmax over the distance to each class's mean."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from fsl_fast._utils.errors import InputError, check_choice, check_count, check_flag
from fsl_fast.methods.base import Blocks, Info
from fsl_fast.methods.metric import MetricMethod
from fsl_fast.methods.parts.clusters import cluster_classes
from fsl_fast.methods.parts.fused import Attention, FusedHead, NearestMean
from fsl_fast.methods.parts.head import Classifier, Head
from fsl_fast.methods.parts.scale import INITIAL_SCALES, Scale
from fsl_fast.methods.parts.whitening import whitening_of_rows, whitening_of_scatter
from fsl_kernels import ops


class Proto(MetricMethod):
    """Mahalanobis distance and several `prototypes` a class act at test time. It trains on plain means all the same."""

    untrained_options: ClassVar[Mapping[str, Any]] = {"normalise": True}

    def __init__(
        self,
        backbone: nn.Module,
        info: Info,
        metric: str = "sqeuclidean",
        prototypes: int = 1,
        normalise: bool = False,
        **context: Any,
    ) -> None:
        check_choice("metric", metric, [*INITIAL_SCALES, "mahalanobis"])
        check_count("prototypes", prototypes)
        check_flag("normalise", normalise)
        fused_metric = "sqeuclidean" if metric == "mahalanobis" else metric
        super().__init__(backbone, info, Scale(fused_metric, learned=metric == "cosine"), **context)
        self.metric = self.options["metric"] = metric
        self.prototypes, self.normalise = prototypes, normalise
        self.whitens = metric == "mahalanobis"
        self.takes_padding &= prototypes == 1

    def classifier(self, support: Tensor, labels: Tensor, num_classes: int) -> Classifier:
        support = self.normalised(support)
        whitening = whitening_of_rows(support, labels, num_classes, self.backend) if self.whitens else None
        return self._head(support, labels, num_classes, whitening)

    def condition_on_blocks(self, blocks: Blocks, num_classes: int) -> Classifier | None:
        if self.context or self.prototypes > 1:
            return None
        means, whitening = blocks.prototypes(normalise=self.normalise), None
        if self.whitens:
            scatter = means.new_zeros(1, means.shape[1], means.shape[1], dtype=torch.float64)
            for rows, labels in blocks:
                residuals = means[labels].sub_(self.normalised(rows.float())).mul_(labels[:, None] >= 0)
                scatter += residuals.T @ residuals
            whitening = whitening_of_scatter(scatter, int((blocks.labels >= 0).count_nonzero()) - num_classes)
        return self._head(means[None], torch.arange(num_classes, device=means.device), num_classes, whitening)

    def _head(self, rows: Tensor, labels: Tensor, num_classes: int, whitening: Head | None) -> nn.Module:
        """`rows` have been normalised, and may be the class means alone."""
        whiten = whitening or (lambda rows: rows)
        head: FusedHead
        if self.prototypes > 1:
            rows, labels = cluster_classes(whiten(rows), labels, num_classes, self.prototypes, self.backend)
            head = Attention(rows, labels, num_classes, self.scale, self.backend)
        else:
            head = NearestMean(rows, labels, num_classes, self.scale, self.backend)
            head.rows = whiten(head.rows)  # it is linear, so the means alone will do where the head has taken them
        steps = [step for step in (Head(self.normalised) if self.normalise else None, whitening) if step]
        return nn.Sequential(*steps, head) if steps else head

    def _scale_of_cosines(self) -> float | None:
        # Between unit vectors, a squared distance is 2 − 2 cos.
        return 2.0 if self.normalise and self.metric == "sqeuclidean" else super()._scale_of_cosines()

    def fused_loss(self, query: Tensor, support: Tensor, labels: Tensor, targets: Tensor, num_classes: int) -> Tensor:
        query, support = self.normalised(query), self.normalised(support)
        return ops.proto_loss(
            query,
            support,
            labels,
            targets,
            num_classes,
            metric=self.scale.metric,
            scale=self.scale(),
            backend=self.backend,
        )

    @torch.no_grad()
    def as_linear(self, support: Tensor, labels: Tensor, num_classes: int) -> nn.Linear:
        """From `[S, D]` embeddings, the layer whose log-softmax is this classifier: weights 2c and biases −|c|²."""
        if self.metric != "sqeuclidean" or self.prototypes > 1 or self.normalise or self.context is not None:
            raise InputError("Only one prototype a class, by squared Euclidean distance and without FCE, is linear.")
        if support.ndim != 2:
            raise InputError(f"support must have shape [S, D], not {list(support.shape)}.")
        means = ops.prototypes(support, labels, num_classes, backend=self.backend)
        is_empty = labels[labels >= 0].bincount(minlength=num_classes) == 0
        layer = nn.Linear(means.shape[1], num_classes, device="meta")
        layer.weight = nn.Parameter(2 * means)
        layer.bias = nn.Parameter(-means.square().sum(1).masked_fill(is_empty, torch.inf))
        return layer

    def normalised(self, rows: Tensor) -> Tensor:
        return functional.normalize(rows, dim=-1) if self.normalise else rows

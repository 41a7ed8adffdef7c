"""Prototypical Networks (Snell, Swersky and Zemel, 2017): a softmax over the distance to each class's mean."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fsl_fast._utils.errors import InputError, check_choice, check_count
from fsl_fast.methods.base import Classifier, Info
from fsl_fast.methods.clusters import cluster_classes
from fsl_fast.methods.metric import MetricMethod
from fsl_fast.methods.reuse import attention, nearest_mean
from fsl_fast.methods.scale import INITIAL_SCALES, Scale
from fsl_fast.methods.whitening import Whitening, unchanged, whitening_of_rows
from fsl_kernels import ops


class Proto(MetricMethod):
    """Mahalanobis distance and several `prototypes` a class act at test time. It trains on plain means all the same."""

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
        fused_metric = "sqeuclidean" if metric == "mahalanobis" else metric
        super().__init__(backbone, info, Scale(fused_metric, learned=metric == "cosine"), **context)
        self.metric = self.options["metric"] = metric
        self.fused_metric, self.prototypes, self.normalise = fused_metric, prototypes, normalise
        self.whitens = metric == "mahalanobis"

    def classifier(self, support: Tensor, labels: Tensor, num_classes: int) -> Classifier:
        support = self.normalised(support)
        whiten = whitening_of_rows(support, labels, num_classes, self.backend) if self.whitens else unchanged
        return self.whitened_classifier(whiten, support, labels, num_classes)

    def whitened_classifier(self, whiten: Whitening, support: Tensor, labels: Tensor, num_classes: int) -> Classifier:
        """`support` has been normalised, and may be the class means alone."""
        support, head = whiten(support), nearest_mean
        if self.prototypes > 1:
            support, labels = cluster_classes(support, labels, num_classes, self.prototypes, self.backend)
            head = attention
        classify = head(support, labels, num_classes, self.fused_metric, self.scale, self.backend)
        return lambda query: classify(whiten(self.normalised(query)))

    def fused_loss(self, query: Tensor, support: Tensor, labels: Tensor, targets: Tensor, num_classes: int) -> Tensor:
        query, support = self.normalised(query), self.normalised(support)
        return ops.proto_loss(
            query,
            support,
            labels,
            targets,
            num_classes,
            metric=self.fused_metric,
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

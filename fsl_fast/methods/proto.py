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
    """Classify by a softmax over a query's scores against the class means, which are the prototypes.

    Mahalanobis distance and several `prototypes` a class act only at test time. Training uses plain means all the same.

    Parameters
    ----------
    metric : {"sqeuclidean", "cosine", "dot", "mahalanobis"}, default="sqeuclidean"
        How embeddings are compared. "mahalanobis" whitens by the support set's within-class covariance at test time,
        and trains as "sqeuclidean".
    prototypes : int, default=1
        The number of centres that k-means finds in each class.
    normalise : bool, default=False
        Whether to scale the embeddings to unit length first. On an encoder with no run, the default is True.
    **context
        The options `fce`, `fce_joint`, `fce_steps` and `separate_encoders`, which `MetricMethod` describes.
    """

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
        self.metric = metric
        self.options["metric"] = metric
        self.prototypes = prototypes
        self.normalise = normalise
        self.whitens = metric == "mahalanobis"
        if prototypes > 1:
            self.takes_padding = False

    def classifier(self, support: Tensor, labels: Tensor, num_classes: int) -> Classifier:
        support = self.normalised(support)
        whitening = whitening_of_rows(support, labels, num_classes, self.backend) if self.whitens else None
        return self._head(support, labels, num_classes, whitening)

    def condition_on_blocks(self, blocks: Blocks, num_classes: int) -> Classifier | None:
        if self.context is not None or self.prototypes > 1:
            return None
        means = blocks.prototypes(normalise=self.normalise)
        whitening = self._whitening_of_blocks(blocks, means) if self.whitens else None
        classes = torch.arange(num_classes, device=means.device)
        return self._head(means[None], classes, num_classes, whitening)

    def _whitening_of_blocks(self, blocks: Blocks, means: Tensor) -> Head:
        num_classes, width = means.shape
        scatter = means.new_zeros(1, width, width, dtype=torch.float64)
        for rows, labels in blocks:
            residuals = means[labels].sub_(self.normalised(rows.float())).mul_(labels[:, None] >= 0)
            scatter += residuals.T @ residuals
        num_examples = int((blocks.labels >= 0).count_nonzero())
        return whitening_of_scatter(scatter, num_examples - num_classes)

    def _head(self, rows: Tensor, labels: Tensor, num_classes: int, whitening: Head | None) -> nn.Module:
        """Return the head for `rows` that have been normalised. They may be the class means alone."""
        head: FusedHead
        if self.prototypes > 1:
            if whitening is not None:
                rows = whitening(rows)
            centres, centre_labels = cluster_classes(rows, labels, num_classes, self.prototypes, self.backend)
            head = Attention(centres, centre_labels, num_classes, self.scale, self.backend)
        else:
            head = NearestMean(rows, labels, num_classes, self.scale, self.backend)
            if whitening is not None:  # it is linear, so the means alone will do where the head has taken them
                head.rows = whitening(head.rows)
        query_steps = []
        if self.normalise:
            query_steps.append(Head(self.normalised))
        if whitening is not None:
            query_steps.append(whitening)
        return nn.Sequential(*query_steps, head) if query_steps else head

    def _scale_of_cosines(self) -> float | None:
        if self.normalise and self.metric == "sqeuclidean":
            return 2.0  # between unit vectors, a squared distance is 2 − 2 cos
        return super()._scale_of_cosines()

    def fused_loss(self, query: Tensor, support: Tensor, labels: Tensor, targets: Tensor, num_classes: int) -> Tensor:
        return ops.proto_loss(
            self.normalised(query),
            self.normalised(support),
            labels,
            targets,
            num_classes,
            metric=self.scale.metric,
            scale=self.scale(),
            backend=self.backend,
        )

    @torch.no_grad()
    def as_linear(self, support: Tensor, labels: Tensor, num_classes: int) -> nn.Linear:
        """Return the linear layer whose log-softmax is this classifier.

        For a class with the mean c, the weights are 2c and the bias is −|c|². That needs the squared Euclidean
        distance, one prototype a class, no `normalise` and no Full Context Embeddings.

        Parameters
        ----------
        support : Tensor of shape [S, D]
            The embeddings of the support set.
        labels : Tensor of shape [S]
            Their classes, counted from 0. A row with the label −1 is left out.
        num_classes : int
            The number of classes. One with no rows gets the bias −inf.

        Returns
        -------
        nn.Linear
            A layer from `[..., D]` embeddings to `[..., num_classes]` logits.

        Examples
        --------
        >>> import torch
        >>> from fsl_fast import Info
        >>> model = Proto(torch.nn.Identity(), Info(width=2, num_classes=2))
        >>> support = torch.tensor([[0.0, 0.0], [2.0, 0.0], [0.0, 3.0]])
        >>> layer = model.as_linear(support, torch.tensor([0, 0, 1]), num_classes=2)
        >>> layer.weight.tolist(), layer.bias.tolist()
        ([[2.0, 0.0], [0.0, 6.0]], [-1.0, -9.0])
        """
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
        """Return the rows at unit length if `normalise` is set, and otherwise as they are."""
        return functional.normalize(rows, dim=-1) if self.normalise else rows

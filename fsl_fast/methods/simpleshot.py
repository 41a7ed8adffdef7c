"""SimpleShot (Wang et al., 2019): centre, scale to unit length, and take the nearest class mean."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fsl_fast._utils.errors import check_positive
from fsl_fast.methods.base import Info
from fsl_fast.methods.baseline import Baseline
from fsl_fast.methods.parts.head import Head, support_mean
from fsl_kernels import ops


class SimpleShot(Baseline):
    """Centre the embeddings, and classify by the cosine to the class means.

    It trains as a plain classifier, whose batch norm keeps the training classes' mean. That is the centre. Where there
    was no such training, the support set's mean stands in.

    Parameters
    ----------
    scale : float, default=10.0
        The factor on the cosines before the softmax.
    """

    metric = "cosine"
    is_fused = True
    takes_padding = True

    def __init__(self, backbone: nn.Module, info: Info, scale: float = 10.0) -> None:
        super().__init__(backbone, info)
        del self.options["head"]  # an option of the parent alone
        check_positive("scale", scale)
        self.scale = float(scale)

    def condition(self, support: Tensor, labels: Tensor, num_classes: int) -> Head:
        centre = support_mean(support, labels >= 0)
        if not self.knows_the_episode:
            norm: Any = self.classifier[0]
            centre = torch.where(norm.num_batches_tracked > 0, norm.running_mean, centre)
        rows = functional.normalize(support - centre, dim=-1)
        means = ops.prototypes(rows, labels, num_classes, backend=self.backend)
        return Head(self._answer, centre=centre, means=means)

    def _answer(self, query: Tensor, centre: Tensor, means: Tensor) -> Tensor:
        classes = torch.arange(means.shape[1], device=query.device)
        return ops.proto_log_probs(
            query - centre, means, classes, len(classes), metric="cosine", scale=self.scale, backend=self.backend
        )

"""Whitened cosine: prototypes that discount the directions in which one class's own images differ."""

from typing import Any

from torch import nn

from fsl_fast.methods.base import Info
from fsl_fast.methods.proto import Proto


class Whitened(Proto):
    """Scale the embeddings to unit length, whiten them, and classify by the cosine to the class means.

    The whitening is by the support set's within-class covariance, shrunk towards the identity.

    Parameters
    ----------
    prototypes : int, default=1
        The number of centres that k-means finds in each class. It acts only at test time.
    **context
        The options `fce`, `fce_joint`, `fce_steps` and `separate_encoders`, which `MetricMethod` describes.
    """

    def __init__(self, backbone: nn.Module, info: Info, prototypes: int = 1, **context: Any) -> None:
        super().__init__(backbone, info, "cosine", prototypes, normalise=True, **context)
        del self.options["metric"]  # it has no other
        self.whitens = True

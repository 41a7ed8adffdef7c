"""Whitened cosine: prototypes that discount the directions in which one class's own images differ."""

from typing import Any

from torch import nn

from fsl_fast.methods.base import Info
from fsl_fast.methods.proto import Proto


class Whitened(Proto):
    """Rows are scaled to unit length, whitened, and compared with the class means by cosine."""

    def __init__(self, backbone: nn.Module, info: Info, prototypes: int = 1, **context: Any) -> None:
        super().__init__(backbone, info, "cosine", prototypes, normalise=True, **context)
        del self.options["metric"]  # it has no other
        self.whitens = True

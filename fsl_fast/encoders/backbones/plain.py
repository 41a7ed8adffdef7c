"""Encoders with no convolutions."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fsl_fast._utils.errors import InputError

MAX_WIDTH = 8192  # of a row for `LinearMap`, whose matrix grows with the square of it


class Pixels(nn.Flatten):
    """A backbone that gives an image's pixels, or a stored embedding, as they are."""

    def __init__(self, image_shape: Sequence[int]) -> None:
        super().__init__()


class LinearMap(nn.Module):
    """A square matrix to train on stored embeddings. It starts as the identity."""

    def __init__(self, image_shape: Sequence[int]) -> None:
        super().__init__()
        width = math.prod(image_shape)
        if width > MAX_WIDTH:
            raise InputError(f"linear takes rows of up to {MAX_WIDTH:,} values, not {width:,}. Use conv4 for images.")
        self.weight = nn.Parameter(torch.eye(width))

    def forward(self, rows: Tensor) -> Tensor:
        return rows.flatten(1) @ self.weight.T

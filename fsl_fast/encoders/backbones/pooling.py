"""What a vision transformer says of an image beyond its class token: its patches, pooled in several ways.

No one of these suits all photos, so `lda` weighs them on each support set. docs/methods.md says what each is good for.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from fsl_fast._utils.tensors import in_float32

DEPTHS = (0.5, 0.75, 1.0)  # of the layers that are read, as shares of the network
# The weight of each feature until examples say more, in the order of `pool`.
PRIOR = {
    "class token": 3.0,
    "middle": 2.0,
    "maximum": 1.0,
    "deviation": 1.0,
    "outliers": 0.5,
    "inner quadrants": 0.5,
    "inner deviation": 0.5,
    "early mean": 0.5,
}


def pool(layers: Sequence[Tensor], rows: int, columns: int) -> Tensor:
    """Return `[N, features · D]` features, from the `[N, 1 + patches, D]` tokens at each of the `DEPTHS`.

    The class token comes first, as it is. The other features are at unit length.
    """
    with in_float32(layers[-1]):
        class_token = layers[-1][:, 0].float()
        early, inner, last = (tokens[:, 1:].float() for tokens in layers)

        centre = torch.full((1,), 0.5, device=last.device)
        middle = _windows(rows, columns, centre, centre, deviation=0.2)
        # Each quadrant gets a quarter of the channels.
        channels = torch.arange(last.shape[2], device=last.device)
        quadrant_top = 0.3 + 0.4 * (channels // 2 % 2)
        quadrant_left = 0.3 + 0.4 * (channels % 2)
        quadrants = _windows(rows, columns, quadrant_top, quadrant_left, deviation=0.15)

        offsets = last - last.mean(1, keepdim=True)
        squares = offsets.square()
        distances = squares.sum(2, keepdim=True)
        outlier_weights = (distances / distances.amax(1, keepdim=True).clamp(min=1e-12)) ** 4

        features = [
            (last * middle).sum(1),  # middle
            last.amax(1),  # maximum
            squares.mean(1).sqrt(),  # deviation
            (offsets * outlier_weights).sum(1),  # outliers
            (inner * quadrants).sum(1),  # inner quadrants
            (inner - inner.mean(1, keepdim=True)).square().mean(1).sqrt(),  # inner deviation
            early.mean(1),  # early mean
        ]
        unit_features = [functional.normalize(feature, dim=1) for feature in features]
        return torch.cat([class_token, *unit_features], 1)


def _windows(rows: int, columns: int, top: Tensor, left: Tensor, deviation: float) -> Tensor:
    """Return `[patches, windows]` Gaussian weights about places that are given as shares of the image's sides."""
    down = (torch.arange(rows, device=top.device)[:, None] + 0.5) / rows
    across = (torch.arange(columns, device=top.device)[:, None] + 0.5) / columns
    squared_distances = (down - top)[:, None] ** 2 + (across - left) ** 2
    return (squared_distances / (-2 * deviation**2)).exp().flatten(0, 1)

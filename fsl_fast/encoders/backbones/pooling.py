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
    """`[N, features · D]`, from `[N, 1 + patches, D]` tokens at the `DEPTHS`. The class token comes first, as it is."""
    with in_float32(layers[-1]):
        early, inner, last = (tokens[:, 1:].float() for tokens in layers)
        channels = torch.arange(last.shape[2], device=last.device)
        middle = _window(rows, columns, centre := torch.full((1,), 0.5, device=last.device), centre, 0.2)
        # Each quadrant gets a quarter of the channels.
        quadrants = _window(rows, columns, 0.3 + 0.4 * (channels // 2 % 2), 0.3 + 0.4 * (channels % 2), 0.15)
        offsets = last - last.mean(1, keepdim=True)
        squares = offsets.square()
        distances = squares.sum(2, keepdim=True)
        oddness = (distances / distances.amax(1, keepdim=True).clamp(min=1e-12)) ** 4
        features = [
            (last * middle).sum(1),
            last.amax(1),
            squares.mean(1).sqrt(),
            (offsets * oddness).sum(1),
            (inner * quadrants).sum(1),
            (inner - inner.mean(1, keepdim=True)).square().mean(1).sqrt(),
            early.mean(1),
        ]
        return torch.cat([layers[-1][:, 0].float(), *(functional.normalize(x, dim=1) for x in features)], 1)


def _window(rows: int, columns: int, top: Tensor, left: Tensor, deviation: float) -> Tensor:
    """`[patches, windows]`: Gaussians about places that are given as shares of the image's sides."""
    down, across = ((torch.arange(count, device=top.device)[:, None] + 0.5) / count for count in (rows, columns))
    return (((down - top)[:, None] ** 2 + (across - left) ** 2) / (-2 * deviation**2)).exp().flatten(0, 1)

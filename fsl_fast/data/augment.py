"""Random changes to training images, made on their device."""

import torch
from torch import Tensor
from torch.nn import functional

from fsl_fast.randomness import random_uniform

JITTER = 0.12  # the most that an entry of the 2 × 3 affine matrix moves


def augment(images: Tensor, key: int, step: Tensor, *, mirror: bool) -> Tensor:
    """Warp each of `[episodes, way, each, channels, height, width]` images by its own small affine map.

    With `mirror`, half of the classes are also mirrored, all their images together, which makes them new classes.
    """
    noise = random_uniform(key, step, images.shape[:3].numel() * 7).view(*images.shape[:3], 7)
    matrices = torch.eye(2, 3, device=images.device) + JITTER * noise[..., :6].unflatten(-1, (2, 3))
    if mirror:
        matrices[..., 0] *= torch.where(noise[:, :, :1, 6:] < 0, -1.0, 1.0)
    flat = images.flatten(0, 2)
    grid = functional.affine_grid(matrices.flatten(0, 2), list(flat.shape), align_corners=False)
    return functional.grid_sample(flat, grid, padding_mode="border", align_corners=False).view_as(images)

"""Random changes to training images, made on their device."""

import torch
from torch import Tensor
from torch.nn import functional

from fsl_fast._utils.randomness import random_uniform

JITTER = 0.12  # max change to an entry of the 2 × 3 affine matrix
CROP = 0.25  # max fraction of a side that a crop takes off
COLOUR = 0.3  # max relative change to brightness, contrast and saturation


def augment(images: Tensor, key: int, step: Tensor, *, mirror: bool) -> Tensor:
    """Warp each of `[episodes, way, each, channels, height, width]` images by its own small affine map.

    With `mirror`, half of the classes are also mirrored, all their images together, which makes them new classes.
    """
    # Six numbers change an image's matrix. The seventh of a class's first image decides whether the class is mirrored.
    noise = _noise(images, key, step, 7)
    matrices = torch.eye(2, 3, device=images.device) + JITTER * noise[..., :6].unflatten(-1, (2, 3))
    if mirror:
        matrices[..., 0] *= torch.where(noise[:, :, :1, 6:] < 0, -1.0, 1.0)
    return _warp(images, matrices)


def augment_photos(images: Tensor, key: int, step: Tensor) -> Tensor:
    """Crop and flip each image, and change its brightness, contrast and saturation."""
    # Two numbers size the crop, two place it, one decides the flip, and three change the colour.
    noise = _noise(images, key, step, 8)
    kept = 1 - CROP * noise[..., :2].abs()  # of the width and the height
    flips = torch.where(noise[..., 4] < 0, -1.0, 1.0)
    signs = torch.stack([flips, torch.ones_like(noise[..., 4])], -1)
    shifts = (1 - kept) * noise[..., 2:4]
    matrices = torch.cat([torch.diag_embed(kept * signs), shifts.unsqueeze(-1)], -1)
    images = _warp(images, matrices)

    brightness, contrast, saturation = (1 + COLOUR * noise[..., 5:, None, None, None]).unbind(3)
    images = images.mean(3, keepdim=True).lerp(images, saturation)
    return images.mean((3, 4, 5), keepdim=True).lerp(images, contrast) * brightness


def _noise(images: Tensor, key: int, step: Tensor, count: int) -> Tensor:
    """Return `count` random numbers in [−1, 1) for each image, as `[episodes, way, each, count]`."""
    return random_uniform(key, step, images.shape[:3].numel() * count).view(*images.shape[:3], count)


def _warp(images: Tensor, matrices: Tensor) -> Tensor:
    flat = images.flatten(0, 2)
    grid = functional.affine_grid(matrices.flatten(0, 2), list(flat.shape), align_corners=False)
    return functional.grid_sample(flat, grid, padding_mode="border", align_corners=False).view_as(images)

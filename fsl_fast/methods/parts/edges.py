"""From a value for each patch to one for each pixel. Patches know what a thing is, and pixels where it ends."""

import torch
from torch import Tensor
from torch.nn import functional

from fsl_fast.store.features import PATCH_PIXELS

RADII = (1, 2)  # in patches, of the windows in which the probabilities are fitted to the colours
FLATNESS = 1e-3  # a variance of the colours, below which a window has no edge to follow
# For each filter, how much of it is red, green and blue. Those of the texture hardly change with the light.
FILTER_COLOURS = torch.cat([torch.eye(3), torch.eye(3), torch.zeros(2, 3), torch.ones(1, 3) / 3, torch.eye(3)])
NUM_FILTERS = len(FILTER_COLOURS)


def guided_upsample(probabilities: Tensor, pixels: Tensor) -> Tensor:
    """Enlarge `[N, classes, rows, columns]` probabilities to the size of the pixels, so that they follow the colours.

    This is the guided filter (He et al., 2013): within a small window, a probability is taken for a linear function of
    the colour. Its mean over two sizes of window and plain interpolation is used, since not every edge is a class's.
    """
    colours = functional.avg_pool2d(pixels, PATCH_PIXELS)
    pairs = [pixels[:, first] * pixels[:, second] for first in range(3) for second in range(first, 3)]
    products = functional.avg_pool2d(torch.stack(pairs, 1), PATCH_PIXELS)
    slopes, offsets = zip(*(_linear_fit(probabilities, colours, products, radius) for radius in RADII), strict=True)
    count = len(RADII) + 1
    result = _enlarged((probabilities + _blurred(torch.stack(offsets).sum(0), 1)) / count, pixels)
    for channel, slope in enumerate(torch.stack(slopes).sum(0).unbind(0)):
        result = torch.addcmul(result, _enlarged(_blurred(slope, 1) / count, pixels), pixels[:, channel, None])
    return result.clamp(0, 1)


def filter_responses(pixels: Tensor) -> Tensor:
    """Return `[N, NUM_FILTERS, height, width]`: each pixel's colour, its surroundings at two sizes, and the texture."""
    halved = functional.avg_pool2d(pixels, 2)
    near = _blurred(halved, 1)
    far = _blurred(functional.avg_pool2d(halved, PATCH_PIXELS // 2), 1)
    grey = pixels.mean(1, keepdim=True)
    variance = _blurred(functional.avg_pool2d(grey.square(), 2), 1) - near.mean(1, keepdim=True).square()
    roughness = (variance.clamp(min=0) + 1e-5).sqrt().sqrt()
    wider = _blurred(torch.cat([roughness, near.mean(1, keepdim=True)], 1), 2)
    return torch.cat([pixels, _enlarged(torch.cat([near, roughness, wider], 1), pixels), _enlarged(far, pixels)], 1)


def _linear_fit(probabilities: Tensor, colours: Tensor, products: Tensor, radius: int) -> tuple[Tensor, Tensor]:
    """Return each window's slopes, `[3, N, classes, rows, columns]`, and its offsets."""
    means = _blurred(colours, radius).split(1, 1)
    red, green, blue = means
    rr, rg, rb, gg, gb, bb = _blurred(products, radius).split(1, 1)
    rr, gg, bb = rr - red * red + FLATNESS, gg - green * green + FLATNESS, bb - blue * blue + FLATNESS
    rg, rb, gb = rg - red * green, rb - red * blue, gb - green * blue
    # The covariance is inverted by its cofactors, since ONNX has no solver.
    cofactors = [
        [gg * bb - gb * gb, gb * rb - rg * bb, rg * gb - gg * rb],
        [gb * rb - rg * bb, rr * bb - rb * rb, rg * rb - rr * gb],
        [rg * gb - gg * rb, rg * rb - rr * gb, rr * gg - rg * rg],
    ]
    determinant = rr * cofactors[0][0] + rg * cofactors[0][1] + rb * cofactors[0][2]

    usual = _blurred(probabilities, radius)
    with_red, with_green, with_blue = (
        _blurred(probabilities * colour, radius) - usual * mean
        for colour, mean in zip(colours.split(1, 1), means, strict=True)
    )
    slopes = [(row[0] * with_red + row[1] * with_green + row[2] * with_blue) / determinant for row in cofactors]
    return torch.stack(slopes), usual - slopes[0] * red - slopes[1] * green - slopes[2] * blue


def _blurred(maps: Tensor, radius: int) -> Tensor:
    return functional.avg_pool2d(maps, 2 * radius + 1, 1, radius, count_include_pad=False)


def _enlarged(maps: Tensor, like: Tensor) -> Tensor:
    return functional.interpolate(maps, like.shape[2:], mode="bilinear")

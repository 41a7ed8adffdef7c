"""Splits things that touch, by a watershed on the distance to their edge."""

import math

import numpy as np

MIN_EXCESS = 1.15  # a part that is no more times as large as a large single thing is one
MIN_DEPTH = 0.55  # of a thing's middle from the edge, in usual radii
MIN_WAIST = 0.06  # by how much of a usual radius the shape must narrow between two middles
MIN_GAP = 0.9  # between two middles, in usual radii
RADIUS = 12  # in pixels, down to which a large thing is sampled
MAX_PIXELS = 1 << 23  # of a part, down to which it is sampled


def split_touching(pixels: np.ndarray, usual_area: float, large_area: float) -> np.ndarray:
    """Number the single things in a connected part from 1. The areas are those of single things, in pixels."""
    if np.count_nonzero(pixels) <= MIN_EXCESS * large_area:
        return pixels.view(np.uint8)
    from scipy import ndimage
    from skimage.feature import peak_local_max
    from skimage.morphology import h_maxima
    from skimage.segmentation import watershed

    radius = math.sqrt(usual_area / math.pi)
    step = max(int(radius / RADIUS), math.ceil(math.sqrt(pixels.size / MAX_PIXELS)))
    radius /= step
    sampled = np.pad(pixels[step // 2 :: step, step // 2 :: step], 1)
    depths = ndimage.gaussian_filter(ndimage.distance_transform_edt(sampled), 1)
    peaks = np.where(h_maxima(depths, MIN_WAIST * radius), depths, 0)
    middles = peak_local_max(
        peaks,
        max(round(MIN_GAP * radius), 1),
        MIN_DEPTH * radius,
        exclude_border=False,
        p_norm=2,
        footprint=np.ones((3, 3)),
    )
    if len(middles) < 2:
        return pixels.view(np.uint8)
    markers = np.zeros(sampled.shape, dtype=np.int32)
    markers[tuple(middles.T)] = np.arange(1, len(middles) + 1)
    # With no mask the whole box is shared out, so that no pixel is lost between the samples.
    basins = watershed(-depths, markers)[1:-1, 1:-1].astype(np.min_scalar_type(len(middles)))
    rows, columns = (
        np.minimum(np.arange(full) // step, few - 1) for full, few in zip(pixels.shape, basins.shape, strict=True)
    )
    pieces = basins[rows[:, None], columns]
    pieces *= pixels
    return pieces

"""The outlines of regions, drawn on their photo."""

import numpy as np
from PIL import Image

from fsl_fast.inference.regions import Found
from fsl_fast.io.marks.legend import Legend
from fsl_fast.io.marks.writing import colour_of

TINT = 0.18  # of a region's inside
SIDE_A_LINE = 350  # pixels of the picture for each of a line's width


def outlined(photo: Image.Image, found: Found, legend: Legend, side: int) -> Image.Image:
    """Return the photo with a longer side of at most `side`, and each region outlined in its class's colour."""
    from scipy import ndimage

    scale = min(side / max(found.size), 1)
    height, width = (max(round(length * scale), 1) for length in found.size)
    pixels = np.array(photo.resize((width, height), Image.Resampling.BICUBIC, reducing_gap=3).convert("RGB"))
    indices = _indices(found, height, width)
    colours = np.array([(0, 0, 0), *(colour_of(region.number, legend) for region in found.regions)])[indices]

    line = 2 * max(round(max(height, width) / SIDE_A_LINE / 2), 1) + 1
    is_edge = ndimage.maximum_filter(indices, line) != ndimage.minimum_filter(indices, line)
    is_inside = indices > 0
    pixels[is_inside] = (1 - TINT) * pixels[is_inside] + TINT * colours[is_inside]
    pixels[is_edge & is_inside] = colours[is_edge & is_inside]
    pixels[is_edge & ~is_inside] //= 3  # a dark rim shows a line that is of its surroundings' colour
    return Image.fromarray(pixels)


def _indices(found: Found, height: int, width: int) -> np.ndarray:
    """Return a picture of that size with each region's position, from 1. Even the smallest region gets a pixel."""
    indices = np.zeros((height, width), dtype=np.int32)
    down, across = height / found.size[0], width / found.size[1]
    for index, region in sorted(enumerate(found.regions, 1), key=lambda pair: -pair[1].area):
        left, top, box_width, box_height = region.box
        y, x = min(round(top * down), height - 1), min(round(left * across), width - 1)
        bottom = max(round((top + box_height) * down), y + 1)
        right = max(round((left + box_width) * across), x + 1)
        box = indices[y:bottom, x:right]
        pixels = Image.fromarray(region.pixels.view(np.uint8) * np.uint8(255))
        shares = np.asarray(pixels.resize(box.shape[::-1], Image.Resampling.BOX))
        box[shares >= min(128, shares.max())] = index
    return indices

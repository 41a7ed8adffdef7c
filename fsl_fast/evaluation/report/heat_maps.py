"""Heat maps as arrays and as pictures."""

import numpy as np
from PIL import Image, ImageDraw
from torch import Tensor

# From cold to hot: red, green, blue and opacity. Brightness rises too, so that it reads without colour vision.
COLOURS = np.array([(90, 0, 160, 0), (170, 20, 130, 80), (240, 60, 30, 120), (255, 225, 40, 140)])
SPOT_CELLS = 5  # the side of a close-up, in patches


def upsampled(heat: Tensor, size: tuple[int, int]) -> np.ndarray:
    """Return the heat map resized to `(height, width)`."""
    return np.array(Image.fromarray(heat.numpy()).resize(size[::-1], Image.Resampling.BILINEAR))


def overlay(photo: Image.Image, heat: Tensor, scale: tuple[float, float] | None, side: int) -> Image.Image:
    """Return the heat map drawn on the photo in grey, with a longer side of at most `side`.

    `scale` has the values for cold and hot. With none, they are taken from this map.
    """
    if scale:
        cold, hot = scale
    else:
        cold = max(float(heat.quantile(0.7)), 0)
        hot = max(float(heat.max()), 0)
    picture = photo.convert("L")
    picture.thumbnail((side, side))
    levels = (upsampled(heat, (picture.height, picture.width)) - cold) / max(hot - cold, 1e-9)
    stops = np.linspace(0, 1, len(COLOURS))
    colours = np.dstack([np.interp(levels, stops, channel) for channel in COLOURS.T])
    return Image.alpha_composite(picture.convert("RGBA"), Image.fromarray(colours.astype(np.uint8))).convert("RGB")


def close_up(photo: Image.Image, centre: tuple[float, float], cells: int, side: int) -> Image.Image:
    """Return a square of `side` pixels that shows the surroundings of a patch, with the patch outlined.

    `centre` is the patch's, as fractions of the height and the width. The photo's shorter side has `cells` patches.
    """
    crop_side = min(SPOT_CELLS / cells, 1) * min(photo.size)
    centre_y = centre[0] * photo.height
    centre_x = centre[1] * photo.width
    left = min(max(centre_x - crop_side / 2, 0), photo.width - crop_side)
    top = min(max(centre_y - crop_side / 2, 0), photo.height - crop_side)
    crop = (left, top, min(left + crop_side, photo.width), min(top + crop_side, photo.height))
    picture = photo.convert("RGB").resize((side, side), Image.Resampling.BICUBIC, crop)

    patch_x = (centre_x - left) * side / crop_side
    patch_y = (centre_y - top) * side / crop_side
    radius = 0.75 * side / min(SPOT_CELLS, cells)
    outline = (patch_x - radius, patch_y - radius, patch_x + radius, patch_y + radius)
    ImageDraw.Draw(picture).rectangle(outline, outline=(255, 200, 0), width=max(side // 100, 2))
    return picture

"""Heat maps as arrays and as pictures."""

import numpy as np
from PIL import Image, ImageDraw
from torch import Tensor

# From cold to hot: red, green, blue and opacity. Brightness rises too, so that it reads without colour vision.
COLOURS = np.array([(90, 0, 160, 0), (170, 20, 130, 80), (240, 60, 30, 120), (255, 225, 40, 140)])
SPOT_CELLS = 5  # the side of a close-up, in patches


def upsampled(heat: Tensor, size: tuple[int, int]) -> np.ndarray:
    """To `(height, width)`."""
    return np.array(Image.fromarray(heat.numpy()).resize(size[::-1], Image.Resampling.BILINEAR))


def overlay(photo: Image.Image, heat: Tensor, scale: tuple[float, float] | None, side: int) -> Image.Image:
    """On the photo in grey, with a longer side of at most `side`. `scale` has the values for cold and hot."""
    cold, hot = scale or (max(float(heat.quantile(0.7)), 0), max(float(heat.max()), 0))
    picture = photo.convert("L")
    picture.thumbnail((side, side))
    levels = (upsampled(heat, (picture.height, picture.width)) - cold) / max(hot - cold, 1e-9)
    colours = np.dstack([np.interp(levels, np.linspace(0, 1, len(COLOURS)), channel) for channel in COLOURS.T])
    return Image.alpha_composite(picture.convert("RGBA"), Image.fromarray(colours.astype(np.uint8))).convert("RGB")


def close_up(photo: Image.Image, centre: tuple[float, float], cells: int, side: int) -> Image.Image:
    """About a patch, which is outlined. The photo's shorter side has that many `cells`."""
    reach = min(SPOT_CELLS / cells, 1) * min(photo.size)
    y, x = centre[0] * photo.height, centre[1] * photo.width
    left, top = (min(max(at - reach / 2, 0), end - reach) for at, end in ((x, photo.width), (y, photo.height)))
    box = left, top, min(left + reach, photo.width), min(top + reach, photo.height)
    picture = photo.convert("RGB").resize((side, side), Image.Resampling.BICUBIC, box)
    x, y, half = (x - left) * side / reach, (y - top) * side / reach, 0.75 * side / min(SPOT_CELLS, cells)
    ImageDraw.Draw(picture).rectangle((x - half, y - half, x + half, y + half), outline=(255, 200, 0), width=2)
    return picture

"""The colour models of TIFF, and how those other than grey and RGB become RGB."""

from typing import Any

import numpy as np

from fsl_fast.io.colour_profiles import in_srgb
from fsl_fast.io.deep_images import merge, scaled_to_8_bits

# The photometric interpretations.
WHITE_IS_ZERO = 0
BLACK_IS_ZERO = 1
RGB = 2
PALETTE = 3
CMYK = 5
YCBCR = 6
CIELAB = 8
ICCLAB = 9
SENSOR_MODELS = (32803, 34892)  # a camera's mosaic, and its linear values

COLOUR_SAMPLES = {WHITE_IS_ZERO: 1, BLACK_IS_ZERO: 1, RGB: 3, PALETTE: 1, CMYK: 4, YCBCR: 3, CIELAB: 3, ICCLAB: 3}
PILLOW_MODES = {CMYK: "CMYK", YCBCR: "YCbCr", CIELAB: "LAB", ICCLAB: "LAB"}
CONVERTED_MODELS = (PALETTE, *PILLOW_MODES)


def to_rgb(samples: list[np.ndarray], model: int, page: Any, profile: bytes | None) -> list[np.ndarray]:
    """Return red, green and blue in 8 bits, for the samples of a page in one of the `CONVERTED_MODELS`."""
    if model == PALETTE:
        # The standard asks for 16 bits a colour, but some programs write 8.
        colours = page.colormap >> 8 if page.colormap.max() > 255 else page.colormap
        indices = samples[0].view(np.uint8) if samples[0].dtype == bool else samples[0]
        return [colour.astype(np.uint8)[indices] for colour in colours]

    top = 1 if page.dtype.kind == "f" else 2**page.bitspersample - 1
    if model != CIELAB:
        bands = [scaled_to_8_bits(sample, (0, top)) for sample in samples]
    elif page.dtype.kind == "f":
        bands = [scaled_to_8_bits(samples[0], (0, 100))]
        bands += [scaled_to_8_bits(sample, (-128, 127)) for sample in samples[1:]]
    else:  # a and b are signed, whatever the file calls them, and Pillow counts them from -128
        step = (top + 1) // 256
        unsigned, signed = (page.dtype.str.replace("i", "u"), page.dtype.str.replace("u", "i"))
        bands = [scaled_to_8_bits(samples[0].astype(unsigned), (0, top))]
        bands += [scaled_to_8_bits(sample.astype(signed), (-128 * step, 127 * step)) for sample in samples[1:]]
    image = in_srgb(merge(PILLOW_MODES[model], bands), profile).convert("RGB")
    return [np.asarray(band) for band in image.split()]

"""From the colours of an ICC profile to sRGB, on which encoders have learnt."""

import io
from functools import lru_cache
from itertools import product

import numpy as np
from PIL import Image, ImageCms

PROBE_COLOURS = np.array([list(product((0, 64, 128, 192, 255), repeat=3))], np.uint8)
MAX_SRGB_SHIFT = 2  # levels by which the many versions of the sRGB profile differ


def in_srgb(image: Image.Image, profile: object) -> Image.Image:
    """Convert an RGB or a CMYK image to sRGB. Return it as it is if its profile is absent, broken or sRGB."""
    if not profile or not isinstance(profile, bytes) or image.mode not in ("RGB", "CMYK"):
        return image
    transform = _transform(profile, image.mode)
    if transform is None:
        return image
    converted = transform.apply(image)
    converted.info = {key: value for key, value in image.info.items() if key != "icc_profile"}
    return converted


@lru_cache(maxsize=4)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except (ImageCms.PyCMSError, OSError):
        return None
    if mode == "RGB":
        shown = np.asarray(transform.apply(Image.fromarray(PROBE_COLOURS))).astype(int)
        is_srgb = abs(shown - PROBE_COLOURS).max() <= MAX_SRGB_SHIFT
        is_broken = (shown[0, -1] - shown[0, 0]).min() < 128  # white is not much lighter than black
        if is_srgb or is_broken:
            return None
    return transform

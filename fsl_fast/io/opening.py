"""From an image file to the picture that a viewer would show, in 8 bits."""

import io
import struct
import zlib
from contextlib import suppress
from functools import cache

import numpy as np
from PIL import Image

from fsl_fast._utils.errors import InputError, UnreadableImageError
from fsl_fast.io.deep_images import ORIENTATION, TIFF_STARTS, Values, in_8_bits, read_values, values_of
from fsl_fast.io.load_options import ValueMapping

SUFFIXES: tuple[str, ...] = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".ppm", ".pgm")
SUFFIXES += (".avif", ".heic", ".heif")
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "AVIF", "HEIF")  # not EPS, which Pillow would run
JPEG_START = b"\xff\xd8\xff"
LOSS = "fslfast loss"  # in an image's `info`: what could not be kept of it
TURNS = dict(zip(range(2, 9), map(Image.Transpose, (0, 3, 1, 5, 4, 6, 2)), strict=True))  # by EXIF orientation
FAULTS = (
    OSError,
    SyntaxError,
    ValueError,
    EOFError,
    RuntimeError,
    TypeError,
    LookupError,
    ArithmeticError,
    struct.error,
)
NO_MAPPING = ValueMapping()


def open_image(
    content: bytes, name: str, min_size: int | None = None, value_mapping: ValueMapping = NO_MAPPING
) -> Image.Image:
    """With `min_size`, a JPEG may be decoded at a fraction of its size, which is faster but not exact."""
    try:
        if values := read_values(content, name):
            return _shown(values, value_mapping, name)
        image = _opened(content)
        if min_size:
            image.draft(None, (min_size, min_size))
        image.load()
        return upright(image, value_mapping, name)
    except Image.DecompressionBombError as error:
        limit = 2 * (Image.MAX_IMAGE_PIXELS or 0)
        raise UnreadableImageError(f"{name} has over {limit:,} pixels. Scale it down.") from error
    except InputError:
        raise
    except (*FAULTS, zlib.error) as error:
        raise UnreadableImageError(f"{name} is not a whole image. Replace or remove it.") from error


def deep_values(content: bytes, name: str) -> Values | None:
    """None for an ordinary image, whose pixels are then not decoded, and for a broken one."""
    with suppress(*FAULTS, zlib.error, Image.DecompressionBombError):
        return read_values(content, name) or values_of(_opened(content))
    return None


def stored_size(content: bytes) -> tuple[int, int] | None:
    """From its header alone, and so before any turn. None if Pillow cannot tell, as of a TIFF's pages."""
    with suppress(*FAULTS, zlib.error, Image.DecompressionBombError):
        return None if content.startswith(TIFF_STARTS) else _opened(content).size
    return None


def upright(image: Image.Image, value_mapping: ValueMapping = NO_MAPPING, name: str = "An image") -> Image.Image:
    """In mode L or RGB, turned by its EXIF orientation."""
    orientation = 1
    with suppress(*FAULTS):  # the pixels are whole all the same
        orientation = int(image.getexif().get(ORIENTATION, 1))
    if values := values_of(image):
        return _turned(_shown(values, value_mapping, name), orientation)
    image = _turned(_opaque(image), orientation)
    return (
        _shown(Values(np.asarray(image)), value_mapping, name) if value_mapping.bands and image.mode == "RGB" else image
    )


def _opened(content: bytes) -> Image.Image:
    if content.startswith(JPEG_START):  # most photos, for which Pillow need not load its other readers
        Image.preinit()
    else:
        _load_readers()
    return Image.open(io.BytesIO(content), formats=[kind for kind in FORMATS if kind in Image.OPEN])


def _shown(values: Values, value_mapping: ValueMapping, name: str) -> Image.Image:
    image, loss = in_8_bits(values, value_mapping, name)
    if not loss and is_blank(np.asarray(image)) and not is_blank(np.nan_to_num(values.bands), 0):
        loss = f"{name} is blank once it is in 8 bits, though its file is not. Set --value-range or --bands."
    image = _turned(_opaque(image), values.orientation)
    image.info = {LOSS: loss} if loss else {}
    return image


def is_blank(pixels: np.ndarray, tolerance: int = 1) -> bool:
    """Of `[H, W, ...]`."""
    if (abs(pixels[::16, ::16].astype(np.float64) - pixels[0, 0]) > tolerance).any():  # nearly always, and quick
        return False
    return bool((pixels.max((0, 1)).astype(np.float64) - pixels.min((0, 1)) <= tolerance).all())


def _opaque(image: Image.Image) -> Image.Image:
    """It lies on white, unless that hides it: then on black. With nothing visible at all, its alpha is dropped."""
    if not image.has_transparency_data:
        return image.convert("L" if image.mode in ("1", "L") else "RGB")
    grey, alpha = np.moveaxis(np.asarray((image := image.convert("RGBA")).convert("LA")), 2, 0)
    if not alpha.any() and not is_blank(grey):
        return image.convert("RGB")
    is_hidden = (alpha < 128).mean() > 0.01 and alpha[grey < 224].sum() < 0.01 * alpha.sum()
    return Image.alpha_composite(Image.new("RGBA", image.size, "black" if is_hidden else "white"), image).convert("RGB")


def _turned(image: Image.Image, orientation: int) -> Image.Image:
    image = image.transpose(TURNS[orientation]) if orientation in TURNS else image
    image.info = {key: value for key, value in image.info.items() if key == LOSS}  # or it might be turned again
    return image


@cache
def _load_readers() -> None:
    import pillow_heif

    Image.init()
    pillow_heif.register_heif_opener()

"""From an image file to the picture that a viewer would show, in 8 bits."""

import io
import struct
import zlib
from contextlib import suppress
from functools import cache

import numpy as np
from PIL import Image

from fsl_fast._utils.errors import ImageTooLargeError, InputError, UnreadableImageError
from fsl_fast.io.deep_images import ORIENTATION, TIFF_STARTS, RawImage, in_8_bits, read_raw_image, values_of
from fsl_fast.io.load_options import ValueMapping

SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".jfif",
    ".png",
    ".webp",
    ".bmp",
    ".tif",
    ".tiff",
    ".gif",
    ".ppm",
    ".pgm",
    ".avif",
    ".heic",
    ".heif",
)
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "AVIF", "HEIF")  # not EPS, which Pillow would run
JPEG_START = b"\xff\xd8\xff"
LOSS = "fslfast loss"  # the key, in an image's `info`, of a message that says what could not be kept of it
# What turns an image upright, by its EXIF orientation.
TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# What the decoders raise for a damaged file.
DECODER_ERRORS = (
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
    """Decode an image file, and return it upright, in mode L or RGB.

    With `min_size`, a JPEG may be decoded at a fraction of its size, which is faster but not exact.
    """
    try:
        raw = read_raw_image(content, name)
        if raw is not None:
            return _render(raw, value_mapping, name)
        image = _open_lazily(content)
        if min_size:
            image.draft(None, (min_size, min_size))
        image.load()
        return upright(image, value_mapping, name)
    except Image.DecompressionBombError as error:
        limit = 2 * (Image.MAX_IMAGE_PIXELS or 0)
        raise ImageTooLargeError(f"{name} has over {limit:,} pixels. Scale it down.") from error
    except InputError:
        raise
    except (*DECODER_ERRORS, zlib.error) as error:
        raise UnreadableImageError(f"{name} is not a whole image. Replace or remove it.") from error


def open_raw_image(content: bytes, name: str) -> RawImage | None:
    """Return the values of a deep image. Return None for a broken one, and for an ordinary one, without decoding it."""
    with suppress(*DECODER_ERRORS, zlib.error, Image.DecompressionBombError):
        return read_raw_image(content, name) or values_of(_open_lazily(content))
    return None


def stored_size(content: bytes) -> tuple[int, int] | None:
    """Return the width and height in the file's header, which are those before any turn.

    Return None if Pillow cannot tell, as for a TIFF, whose pages may be rows of one image.
    """
    if content.startswith(TIFF_STARTS):
        return None
    with suppress(*DECODER_ERRORS, zlib.error, Image.DecompressionBombError):
        return _open_lazily(content).size
    return None


def decoded_bytes(content: bytes) -> int:
    """Return how many bytes decoding this file will hold, from its header alone. Return 0 if that does not tell."""
    with suppress(*DECODER_ERRORS, zlib.error, Image.DecompressionBombError):
        if content.startswith(TIFF_STARTS):
            import tifffile

            return int(tifffile.TiffFile(io.BytesIO(content)).pages.first.nbytes)
        image = _open_lazily(content)
        return image.width * image.height * (1 if image.mode in ("1", "L") else 4)
    return 0


def upright(image: Image.Image, value_mapping: ValueMapping = NO_MAPPING, name: str = "An image") -> Image.Image:
    """Return the image in mode L or RGB, turned by its EXIF orientation."""
    orientation = 1
    with suppress(*DECODER_ERRORS):  # the EXIF is damaged, but the pixels are whole
        orientation = int(image.getexif().get(ORIENTATION, 1))
    raw = values_of(image)
    if raw is not None:
        return _turn(_render(raw, value_mapping, name), orientation)
    image = _turn(_remove_transparency(image), orientation)
    if value_mapping.bands and image.mode == "RGB":
        return _render(RawImage(np.asarray(image)), value_mapping, name)
    return image


def is_blank(pixels: np.ndarray, tolerance: int = 1) -> bool:
    """Return whether no band of `[H, W, ...]` varies by more than `tolerance`."""
    # A few pixels nearly always settle it, and are quick to look at.
    sample = pixels[::16, ::16].astype(np.float64)
    if (abs(sample - pixels[0, 0]) > tolerance).any():
        return False
    spans = pixels.max(axis=(0, 1)).astype(np.float64) - pixels.min(axis=(0, 1))
    return bool((spans <= tolerance).all())


def _open_lazily(content: bytes) -> Image.Image:
    """Open a file with Pillow, which reads only its header until the pixels are needed."""
    if content.startswith(JPEG_START):  # most photos, for which Pillow need not load its other readers
        Image.preinit()
    else:
        _load_readers()
    return Image.open(io.BytesIO(content), formats=[kind for kind in FORMATS if kind in Image.OPEN])


def _render(raw: RawImage, value_mapping: ValueMapping, name: str) -> Image.Image:
    """Return a raw image upright and in 8 bits. If much of it is lost, its `info` says so."""
    image, loss = in_8_bits(raw, value_mapping, name)
    if not loss and is_blank(np.asarray(image)) and not is_blank(np.nan_to_num(raw.bands), tolerance=0):
        loss = f"{name} is blank once it is in 8 bits, though its file is not. Set --value-range or --bands."
    image = _turn(_remove_transparency(image), raw.orientation)
    image.info = {LOSS: loss} if loss else {}
    return image


def _remove_transparency(image: Image.Image) -> Image.Image:
    """Lay the image on white, or on black if white would hide it. With nothing visible at all, drop its alpha."""
    if not image.has_transparency_data:
        return image.convert("L" if image.mode in ("1", "L") else "RGB")
    image = image.convert("RGBA")
    grey, alpha = np.moveaxis(np.asarray(image.convert("LA")), 2, 0)
    if not alpha.any() and not is_blank(grey):
        return image.convert("RGB")
    is_hidden_by_white = (alpha < 128).mean() > 0.01 and alpha[grey < 224].sum() < 0.01 * alpha.sum()
    background = Image.new("RGBA", image.size, "black" if is_hidden_by_white else "white")
    return Image.alpha_composite(background, image).convert("RGB")


def _turn(image: Image.Image, orientation: int) -> Image.Image:
    if orientation in TURNS:
        image = image.transpose(TURNS[orientation])
    # The EXIF is dropped with the rest, or the image might be turned again.
    image.info = {key: value for key, value in image.info.items() if key == LOSS}
    return image


@cache
def _load_readers() -> None:
    import pi_heif  # it only decodes; pillow-heif's wheels also hold an encoder under the GPL

    Image.init()
    pi_heif.register_heif_opener()

"""From an image file to the picture that a viewer would show, in 8 bits."""

import io
import re
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache

import numpy as np
from PIL import Image

from fsl_fast._utils.errors import InputError
from fsl_fast.io import jpeg2000, png, sgi
from fsl_fast.io.colour_profiles import in_srgb
from fsl_fast.io.deep_images import in_8_bits, slices_among_channels, values_of
from fsl_fast.io.dicom import Dicom, is_dicom
from fsl_fast.io.image_formats import JPEG_START, PILLOW_FORMATS, PNG_START, check_format, not_read, undecodable
from fsl_fast.io.image_limits import MAX_DECODED_BYTES, check_size, too_many_pixels
from fsl_fast.io.load_options import ValueMapping
from fsl_fast.io.raw_images import ORIENTATION, Bands, RawImage, from_array
from fsl_fast.io.tiff import TIFF_STARTS, open_tiff

# The key, in an image's `info`, of a message that says why it cannot be read as its set is, and what settles that.
LOSS = "fslfast loss"
PNM_HEADER = re.compile(rb"P([56])" + 3 * rb"(?:\s|#[^\n]*\n)+(\d+)" + rb"\s")  # width, height and the largest value
ICON_STARTS = (b"\0\0\1\0", b"icns")
MAX_ICON_SIDE = 1024
ANIMATED_FORMATS = ("GIF", "PNG", "WEBP", "AVIF", "FLI", "DCX")  # others' further frames are previews or layers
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
    AttributeError,
    AssertionError,
    ArithmeticError,
    struct.error,
    zlib.error,
)
NO_MAPPING = ValueMapping()


def open_image(
    content: bytes, name: str, min_size: int | None = None, value_mapping: ValueMapping = NO_MAPPING
) -> Image.Image:
    """Decode an image file, and return it upright, in mode L or RGB.

    With `min_size`, a JPEG may be decoded at a fraction of its size, which is faster but not exact.
    """
    with _naming_faults(content, name):
        raw = _read_raw(content, name, value_mapping.bands)
        if raw is not None:
            return _render(raw, value_mapping, name)
        loaded = _load(content, name, min_size)
        image = upright(loaded, value_mapping, name)
        if loaded.format in ANIMATED_FORMATS and getattr(loaded, "is_animated", False):
            if not value_mapping.bands:
                fix = "Give --bands 1,2,3 for its first frame, or save one frame as a file of its own."
                image.info[LOSS] = f"{name} is an animation, and not one picture. {fix}"
            elif value_mapping.has_channels:
                image.info[LOSS] = slices_among_channels(name)
        return image


def open_raw_image(content: bytes, name: str, bands: Bands = None) -> RawImage | None:
    """Return the values of a deep image, or of one with many bands. Return None for an ordinary one, undecoded.

    Raise `UnreadableImageError` for a file that cannot be read.
    """
    with _naming_faults(content, name):
        raw = _read_raw(content, name, bands)
        if raw is None and _open_lazily(content).mode.startswith(("I", "F")):
            return values_of(_load(content, name))
        return raw


def stored_size(content: bytes) -> tuple[int, int] | None:
    """Return the width and height in the file's header, which are those before any turn.

    Return None if Pillow cannot tell, as for a TIFF, whose pages may be rows of one image.
    """
    if content.startswith(TIFF_STARTS) or is_dicom(content):
        return None
    with suppress(*DECODER_ERRORS, Image.DecompressionBombError):
        return _open_lazily(content).size
    return None


def upright_size(content: bytes) -> tuple[int, int] | None:
    """Return the width and height of the upright picture, or None if only decoding it would tell."""
    size = stored_size(content)
    # Pillow decodes a whole PNG to look for its EXIF, which few have.
    if size is None or (content.startswith(PNG_START) and not re.search(b"eXIf|Raw profile|XML:com.adobe", content)):
        return size
    is_on_its_side = _orientation(_open_lazily(content)) in (5, 6, 7, 8)
    return (size[1], size[0]) if is_on_its_side else size


def open_unconverted(content: bytes, name: str) -> Image.Image:
    """Decode a file with Pillow and turn it upright, but keep its values, its palette and its transparency."""
    with _naming_faults(content, name):
        image = _load(content, name)
        turn = TURNS.get(_orientation(image))
        return image if turn is None else image.transpose(turn)


def decoded_bytes(content: bytes) -> int:
    """Return how many bytes the file's values take once decoded, from its header alone, or 0 if that does not tell.

    Of a file with many pages, three count, since no more are ever used.
    """
    try:
        if is_dicom(content):
            return Dicom(content, "").decoded_bytes()
        if png.is_deep(content):
            return png.deep_bytes(content)
        if sgi.is_deep(content):
            return sgi.deep_bytes(content)
        if jpeg2000.is_deep_colour(content):
            return jpeg2000.deep_bytes(content)
        tiff = open_tiff(content, "") if content.startswith(TIFF_STARTS) else None
        if tiff is not None and not tiff.is_ordinary:
            return tiff.decoded_bytes()
        tile_bytes = tiff.decoded_bytes() if tiff else 0
        return max(_bytes_in_pillow(_open_lazily(content)), tile_bytes)
    except Image.DecompressionBombError:  # Pillow does not tell the size of what it refuses
        return MAX_DECODED_BYTES + 1
    except DECODER_ERRORS:
        return 0


def upright(image: Image.Image, value_mapping: ValueMapping = NO_MAPPING, name: str = "An image") -> Image.Image:
    """Return the image in mode L or sRGB, turned by its EXIF orientation."""
    orientation = _orientation(image)
    raw = values_of(image)
    if raw is not None:
        return _render(replace(raw, orientation=orientation), value_mapping, name)
    profile = image.info.get("icc_profile")
    if image.mode == "CMYK":
        image = _remove_transparency(in_srgb(image, profile))
    else:
        image = in_srgb(_remove_transparency(image), profile)
    image = _turn(image, orientation)
    if value_mapping.bands and image.mode == "RGB":
        return _render(from_array(np.asarray(image), value_mapping.bands, name), value_mapping, name)
    return image


def in_mode(image: Image.Image, mode: str) -> Image.Image:
    """Return the image in that mode. Pillow's `convert` would copy one that has it already."""
    return image if image.mode == mode else image.convert(mode)


def is_blank(pixels: np.ndarray, tolerance: int = 1) -> bool:
    """Return whether no band of `[H, W, ...]` varies by more than `tolerance`."""
    # A few pixels nearly always settle it, and are quick to look at.
    sample = pixels[::16, ::16].astype(np.float64)
    if (abs(sample - pixels[0, 0]) > tolerance).any():
        return False
    spans = pixels.max(axis=(0, 1)).astype(np.float64) - pixels.min(axis=(0, 1))
    return bool((spans <= tolerance).all())


@contextmanager
def _naming_faults(content: bytes, name: str) -> Iterator[None]:
    """Turn whatever a decoder raises into an `UnreadableImageError`."""
    try:
        yield
    except Image.DecompressionBombError as error:
        raise too_many_pixels(name) from error
    except InputError:
        raise
    except DECODER_ERRORS as error:
        raise undecodable(content, name, error) from error


def _read_raw(content: bytes, name: str, bands: Bands) -> RawImage | None:
    """Read a file of which Pillow would lose something, or which it cannot read. Return None for any other file."""
    if is_dicom(content):
        return Dicom(content, name).read(bands)
    check_format(content, name)
    if content.startswith(TIFF_STARTS):
        tiff = open_tiff(content, name)
        if tiff is None:
            return None
        if tiff.is_ordinary:
            check_size(tiff.page.imagewidth, tiff.page.imagelength, tiff.decoded_bytes(), name)
            return None
        return tiff.read(bands)
    if png.is_deep(content):
        raw, image = png.read_deep(content, name, bands)
        profile = image.info["icc_profile"] if bands in (None, (1, 2, 3)) else None
        return replace(raw, orientation=_orientation(image), profile=profile)
    if sgi.is_deep(content):
        return sgi.read_deep(content, name, bands)
    if jpeg2000.is_deep_colour(content):
        return jpeg2000.read_deep(content, name, bands)
    header = PNM_HEADER.match(content)
    if header and int(header[4]) > 255:
        return _read_deep_pnm(content, header, name, bands)
    return None


def _read_deep_pnm(content: bytes, header: re.Match[bytes], name: str, bands: Bands) -> RawImage:
    kind, width, height, top = map(int, header.groups())
    is_declared = top < 65_535  # the top of the type says nothing about the sensor
    if kind == 5:  # grey, which Pillow stretches to 16 bits
        values, top = np.asarray(_load(content, name)), 65_535
    else:
        check_size(width, height, 6 * width * height, name)
        values = np.frombuffer(content, ">u2", 3 * width * height, header.end()).reshape(height, width, 3)
    return replace(from_array(values, bands, name), declared_range=(0, top) if is_declared else None)


def _open_lazily(content: bytes) -> Image.Image:
    """Open a file with Pillow, which reads only its header until the pixels are needed."""
    if content.startswith(JPEG_START):  # most photos, for which Pillow need not load its other readers
        Image.preinit()
    else:
        _load_readers()
    if content.startswith(ICON_STARTS):  # Pillow decodes an icon's PNG whatever size the icon's header gives
        for match in re.finditer(PNG_START, content):
            if max(png.size_of(content, match.start())) > MAX_ICON_SIDE:
                raise ValueError("An icon holds a picture that is larger than any icon.")
    try:
        return Image.open(io.BytesIO(content), formats=[kind for kind in PILLOW_FORMATS if kind in Image.OPEN])
    except DECODER_ERRORS:
        if not content.startswith(PNG_START):
            raise
        return png.open_plain(content)


def _load(content: bytes, name: str, min_size: int | None = None) -> Image.Image:
    """Decode a file with Pillow."""
    image = _open_lazily(content)
    check_size(*image.size, _bytes_in_pillow(image), name)
    if image.format == "FITS" and image.mode != "L":  # Pillow heeds neither their byte order nor their scale
        raise not_read(name, "FITS of over 8 bits", "Convert it to TIFF, for example with astropy.")
    if min_size:
        image.draft(None, (min_size, min_size))
    try:
        image.load()
    except DECODER_ERRORS:
        if image.format != "PNG":
            raise
        image = png.open_plain(content)  # the fault may be in metadata that follows the pixels
        image.load()
    return image


def _bytes_in_pillow(image: Image.Image) -> int:
    if image.mode in ("1", "L"):
        return image.width * image.height
    if image.mode.startswith("I;16"):
        return 2 * image.width * image.height
    return 4 * image.width * image.height


def _orientation(image: Image.Image) -> int:
    with suppress(*DECODER_ERRORS):  # the EXIF is damaged, but the pixels are whole
        return int(image.getexif().get(ORIENTATION, 1))
    return 1


def _render(raw: RawImage, value_mapping: ValueMapping, name: str) -> Image.Image:
    """Return a raw image upright and in 8 bits. If it cannot be read as its set is, its `info` says so."""
    image, loss = in_8_bits(raw, value_mapping, name)
    if image.has_transparency_data:
        image = _remove_transparency(image)
    image = _turn(in_srgb(image, raw.profile), raw.orientation)
    image.info = {LOSS: loss} if loss else {}
    return image


def _remove_transparency(image: Image.Image) -> Image.Image:
    """Lay the image on white, or on black if white would hide it. With nothing visible at all, drop its alpha."""
    if not image.has_transparency_data:
        return in_mode(image, "L" if image.mode in ("1", "L") else "RGB")
    image = in_mode(image, "RGBA")
    if image.getchannel("A").getextrema()[0] == 255:  # it hides nothing, as in most slides and mosaics
        return image.convert("RGB")
    grey, alpha = np.moveaxis(np.asarray(image.convert("LA")), 2, 0)
    if not alpha.any() and not is_blank(grey):
        return image.convert("RGB")
    if alpha.max() == 1:  # a program has written true for opaque
        alpha, image = alpha * 255, image.copy()
        image.putalpha(Image.fromarray(alpha))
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

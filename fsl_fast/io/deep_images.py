"""Images of more than 8 bits a value, or of other bands than a photo's: those of microscopes, X-rays and satellites."""

import io
import logging
import math
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image, ImageSequence

from fsl_fast._utils.errors import UnreadableImageError
from fsl_fast.io.load_options import ValueMapping

TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
PNG_START = b"\x89PNG"
DEEP_COLOUR_PNGS = (b"\x10\x02", b"\x10\x06")  # the depth and colour type, in the header, of 16-bit RGB and RGBA
PPM_HEADER = re.compile(rb"P6" + 3 * rb"(?:\s|#[^\n]*\n)+(\d+)" + rb"\s")  # width, height and the largest value

# The tops of the usual ranges. Where a set fills at least half of one, it is taken whole, so that an 8-bit copy would
# be the same.
USUAL_INTEGER_TOPS = (255, 1023, 4095, 16_383, 65_535)
USUAL_FLOAT_TOPS = (1, 255)
OUTLIERS = 0.05  # per cent at each end, such as hot pixels
MAX_SAMPLED = 1 << 18  # values of an image from which its range is found
MAX_VALUES = 1 << 30  # in a file, over all its pages
MAX_CLIPPED = 0.25  # the share of values that may lie outside the range without a warning
MIN_SPAN = 32  # grey levels that an image must span without a warning
MIN_SPAN_IN_RANGE = 4  # the same within a range that its set chose, where a dark image is only dark

# TIFF's tags, and some of their values.
ORIENTATION = 274
NO_DATA = 42113  # GDAL's
WHITE_IS_ZERO = 0  # this and the next three are photometric interpretations
BLACK_IS_ZERO = 1
RGB = 2
CMYK = 5
UNSIGNED = 1  # a sample format
PREVIEW_OR_MASK = 0b101  # bits of the subfile type
ALPHA_SAMPLES = {1, 2}  # kinds of extra sample

logging.getLogger("tifffile").addHandler(logging.NullHandler())  # it reports odd tags, which do no harm here


@dataclass(frozen=True)
class RawImage:
    """An image with the values and the bands that its file holds."""

    bands: np.ndarray  # [H, W, bands], without alpha. NaN is no data
    alpha: np.ndarray | None = None  # [H, W], from 0 to 1
    orientation: int = 1  # as in EXIF
    is_paged: bool = False  # each band is a page of the file
    is_negative: bool = False  # 0 is white

    @property
    def band_count(self) -> int:
        return self.bands.shape[2]

    @property
    def is_deep(self) -> bool:
        return self.bands.dtype != np.uint8

    @property
    def needs_bands_chosen(self) -> bool:
        return self.band_count not in (1, 3) or self.is_paged

    def select_bands(self, bands: tuple[int, ...] | None, name: str) -> np.ndarray:
        """Return those bands, counted from 1. A grey image has no bands to choose from.

        With no `bands`, return the first three, or the first page: pages are not taken for bands unasked.
        """
        if bands is None or self.band_count == 1:
            count = 1 if self.is_paged else 3
            return self.bands[..., :count]
        if max(bands) > self.band_count:
            raise UnreadableImageError(
                f"{name} has {self.band_count} bands, and band {max(bands)} is asked for. Set --bands."
            )
        return self.bands[..., [band - 1 for band in bands]]


def read_raw_image(content: bytes, name: str) -> RawImage | None:
    """Read a TIFF, a colour PNG or a PPM of which Pillow would lose something. Return None for any other file."""
    if content.startswith(TIFF_STARTS):
        return _read_tiff(content, name)
    if content.startswith(PNG_START) and content[24:26] in DEEP_COLOUR_PNGS:
        return _read_deep_png(content)
    header = PPM_HEADER.match(content)
    if header and int(header[3]) > 255:
        width, height = int(header[1]), int(header[2])
        values = np.frombuffer(content, ">u2", count=3 * width * height, offset=header.end())
        return RawImage(values.reshape(height, width, 3))
    return None


def values_of(image: Image.Image) -> RawImage | None:
    """Return the values of a Pillow image, or None if it has only 8 bits a value."""
    if not image.mode.startswith(("I", "F")):
        return None
    return RawImage(np.asarray(image)[..., None])


def find_value_mapping(images: Iterable[tuple[RawImage, str]], given: ValueMapping) -> tuple[ValueMapping, int]:
    """Fill in what is not `given`, from images and their names. Also return the most bands to choose from.

    One range serves them all, since brightness may be what tells the classes apart.
    """
    bands = given.bands
    most_bands = 0
    extremes: list[float] = []
    usual_tops: set[int] = set()
    for image, name in images:
        if image.needs_bands_chosen:
            most_bands = max(most_bands, image.band_count)
            if not bands:
                bands = (1, 2, 3)[: image.band_count]
        if image.is_deep and not given.value_range:
            with suppress(UnreadableImageError):  # it is named when it is embedded
                extremes += _extremes(image.select_bands(bands, name))
                usual_tops.update(USUAL_FLOAT_TOPS if image.bands.dtype.kind == "f" else USUAL_INTEGER_TOPS)

    value_range = given.value_range
    if extremes:
        value_range = _choose_range(min(extremes), max(extremes), usual_tops)
    return ValueMapping(value_range, bands), most_bands


def _choose_range(low: float, high: float, usual_tops: set[int]) -> tuple[float, float]:
    """Return the smallest usual range that these values fill half of, or else their own."""
    for top in sorted(usual_tops):
        if low >= 0 and high <= top <= 2 * (high - low):
            return 0.0, float(top)
    if high > low:
        return low, high
    return low, low + 1


def in_8_bits(raw: RawImage, value_mapping: ValueMapping, name: str) -> tuple[Image.Image, str | None]:
    """Return the image in 8 bits a value, and a message if much of it has been lost."""
    pixels = raw.select_bands(value_mapping.bands, name)
    band_count = pixels.shape[2]
    loss = None
    if raw.needs_bands_chosen and not value_mapping.bands:
        loss = f"{name} has {raw.band_count} bands or pages, and the first {band_count} are used. Set --bands."
    if raw.is_deep:
        pixels, range_loss = _scale_to_8_bits(pixels, value_mapping.value_range, name)
        loss = range_loss or loss
    if raw.is_negative and value_mapping:
        pixels = 255 - pixels

    if band_count == 1:
        image = Image.fromarray(pixels[..., 0])
    else:
        image = Image.fromarray(np.pad(pixels, [(0, 0), (0, 0), (0, 3 - band_count)]))
    if raw.alpha is not None:
        alpha = (255 * raw.alpha.clip(0, 1)).round().astype(np.uint8)
        image.putalpha(Image.fromarray(alpha))
    return image, loss


def _scale_to_8_bits(
    values: np.ndarray, value_range: tuple[float, float] | None, name: str
) -> tuple[np.ndarray, str | None]:
    """Map the range to 0 to 255. Also return a message if the result is faint, or much of it is clipped."""
    low, high = value_range or _default_range(values)
    least, most = _extremes(values) or (low, low)
    scaled: np.ndarray = values.astype(np.float64 if values.dtype.itemsize > 2 else np.float32)
    scaled = np.nan_to_num((scaled - low) * (255 / (high - low)), copy=False)

    min_span = MIN_SPAN_IN_RANGE if value_range else MIN_SPAN
    is_faint = 0 < (most - least) * 255 < min_span * (high - low)
    loss = None
    if is_faint or ((scaled < -2) | (scaled > 257)).mean() > MAX_CLIPPED:
        loss = f"{name} has values from {least:g} to {most:g}, and is read as {low:g} to {high:g}. Set --value-range."
    return scaled.clip(0, 255, out=scaled).round().astype(np.uint8), loss


def _default_range(values: np.ndarray) -> tuple[float, float]:
    if values.dtype.kind != "f":
        return 0, 65_535
    if np.nanmax(values) <= 1:
        return 0, 1
    return 0, 255


def _extremes(values: np.ndarray) -> list[float]:
    """Return the lowest and the highest value but for outliers, or an empty list if none is finite."""
    step = math.ceil((values.size / MAX_SAMPLED) ** 0.5)
    sample = values[::step, ::step].astype(np.float64)
    sample = sample[np.isfinite(sample)]
    if not sample.size:
        return []
    low, high = np.percentile(sample, [OUTLIERS, 100 - OUTLIERS], method="nearest").tolist()
    if low < high:
        return [low, high]
    # The outliers are all that there is to see, such as a few bright spots.
    finite = values[np.isfinite(values)]
    return [float(finite.min()), float(finite.max())]


def _read_deep_png(content: bytes) -> RawImage:
    """Read a colour PNG of 16 bits. Pillow keeps one byte of each value, so it decodes the file once for each byte."""
    high_bytes = Image.open(io.BytesIO(content))
    low_bytes = Image.open(io.BytesIO(content))
    low_bytes.tile = [tile._replace(args=f"{low_bytes.mode};16L") for tile in low_bytes.tile]
    values = np.asarray(high_bytes).astype(np.uint16) << 8 | np.asarray(low_bytes)
    alpha = values[..., 3] / 65_535 if high_bytes.mode == "RGBA" else None
    return RawImage(values[..., :3], alpha)


def _read_tiff(content: bytes, name: str) -> RawImage | None:
    """Read the pages of a TIFF that are like its first. Return None for a file that is better left to Pillow."""
    import tifffile

    try:
        file = tifffile.TiffFile(io.BytesIO(content))
        first: Any = file.pages.first
        pages: list[Any] = [page for page in file.pages if page.shape == first.shape and not _is_preview_or_mask(page)]
        if not pages:
            pages = [first]
        # ImageJ may describe only the first page of a stack.
        page_count = max(len(pages), (file.imagej_metadata or {}).get("images", 1))
    except (ValueError, IndexError):  # Pillow may be more forgiving
        return None

    is_one_8_bit_page = first.bitspersample <= 8 and first.sampleformat == UNSIGNED and page_count == 1
    if first.photometric == CMYK or (is_one_8_bit_page and not _has_extra_bands(first)):
        return None
    if first.dtype is None or first.dtype.kind not in "biuf":
        raise UnreadableImageError(f"{name} holds values that are no real numbers. Save their size or their real part.")
    max_pixels = 2 * (Image.MAX_IMAGE_PIXELS or MAX_VALUES)
    if first.size * page_count > MAX_VALUES or first.imagewidth * first.imagelength > max_pixels:
        raise Image.DecompressionBombError

    try:
        if page_count > len(pages):
            arrays = list(file.asarray().reshape(-1, *first.shape))
        else:
            arrays = [page.asarray() for page in pages]
        image_axes = [first.axes.index("Y"), first.axes.index("X")]
        layers = [np.moveaxis(array, image_axes, (0, 1)) for array in arrays]
        orientation = int(first.tags.valueof(ORIENTATION, 1))
    except (ValueError, ImportError, KeyError, NotImplementedError) as error:
        if "imagecodecs" not in str(error):
            raise
        if not _pillow_can_decode(first):
            raise UnreadableImageError(f"{name} is compressed in a way that needs: pip install imagecodecs") from error
        frames = ImageSequence.Iterator(Image.open(io.BytesIO(content)))
        layers = [np.asarray(frames[page.index]) for page in pages]
        orientation = 1  # Pillow has turned them upright

    # Given [H, W, bands] and no more, tifffile writes each row as a page.
    if file.is_shaped and layers[0].ndim == 2 and 2 * first.imagewidth <= min(page_count, first.imagelength):
        layers = [np.stack(layers)]
    raw = _join_layers(layers, first, orientation)
    if is_one_8_bit_page and raw.alpha is not None:  # its extra band is only transparency
        return None
    return raw


def _is_preview_or_mask(page: Any) -> bool:
    return bool(getattr(page, "subfiletype", 0) & PREVIEW_OR_MASK)


def _has_extra_bands(page: Any) -> bool:
    """Return whether a grey or an RGB page has another number of bands than that implies."""
    if page.photometric == RGB:
        return page.samplesperpixel != 3
    return page.photometric in (WHITE_IS_ZERO, BLACK_IS_ZERO) and page.samplesperpixel != 1


def _pillow_can_decode(page: Any) -> bool:
    max_bits = 8 if page.samplesperpixel > 1 else 32
    return page.bitspersample <= max_bits and page.samplesperpixel <= 4


def _join_layers(layers: list[np.ndarray], first_page: Any, orientation: int) -> RawImage:
    """Make one image of the decoded pages, with its alpha apart, and with NaN where it has no data."""
    values = np.concatenate([layer.reshape(*layer.shape[:2], -1) for layer in layers], axis=2)
    if values.dtype == bool:
        values = values * np.uint8(255)

    alpha = None
    claims_alpha = first_page.samplesperpixel in (2, 4) and ALPHA_SAMPLES.intersection(first_page.extrasamples[-1:])
    if len(layers) == 1 and claims_alpha:
        opaque = 1 if values.dtype.kind == "f" else np.iinfo(values.dtype).max
        last_band = values[..., -1] / opaque
        # Many programs call any fourth band alpha. A real one is mostly clear or opaque, unlike near infrared.
        if np.isin(last_band, (0, 1)).mean() > 0.5 or (last_band == last_band[0, 0]).all():
            values = values[..., :-1]
            alpha = last_band

    if values.dtype != np.uint8:
        with suppress(TypeError, ValueError):  # the tag is absent, or is no number
            is_missing = values == float(first_page.tags.valueof(NO_DATA))
            if is_missing.any():
                values = np.where(is_missing, np.nan, values)
    return RawImage(
        values,
        alpha,
        orientation,
        is_paged=len(layers) > 1 and first_page.samplesperpixel == 1,
        is_negative=first_page.photometric == WHITE_IS_ZERO,
    )

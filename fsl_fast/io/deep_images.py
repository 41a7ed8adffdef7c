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

TIFF_STARTS, PNG_START = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"), b"\x89PNG"
PPM_HEADER = re.compile(rb"P6" + 3 * rb"(?:\s|#[^\n]*\n)+(\d+)" + rb"\s")
# Where a set fills at least half of one of these, it is taken whole, so that an 8-bit copy would be the same.
USUAL_RANGES = {"u": (255, 1023, 4095, 16_383, 65_535), "f": (1, 255)}
OUTLIERS = 0.05  # per cent at each end, such as hot pixels
MAX_SAMPLED = 1 << 18  # values of an image
MAX_VALUES = 1 << 30
MAX_CLIPPED = 0.25  # the share of values outside the range
MIN_SPAN, MIN_SPAN_IN_RANGE = 32, 4  # grey levels; within a range that its set chose, a dark image is only dark
ORIENTATION, NO_DATA = 274, 42113  # TIFF tags

logging.getLogger("tifffile").addHandler(logging.NullHandler())  # it reports odd tags, which do no harm here


@dataclass(frozen=True)
class Values:
    bands: np.ndarray  # [H, W, bands], without alpha. NaN is no data
    alpha: np.ndarray | None = None  # [H, W], from 0 to 1
    orientation: int = 1
    is_paged: bool = False  # a band a page
    is_negative: bool = False  # 0 is white

    @property
    def is_deep(self) -> bool:
        return self.bands.dtype != np.uint8

    @property
    def has_a_choice(self) -> bool:
        """Of which bands to use."""
        return self.bands.shape[2] not in (1, 3) or self.is_paged

    def chosen(self, bands: tuple[int, ...] | None, name: str) -> np.ndarray:
        """A grey image has no bands to choose from. With no `bands`, pages are not taken for bands."""
        count = self.bands.shape[2]
        if bands is None or count == 1:
            return self.bands[..., : 1 if self.is_paged else 3]
        if max(bands) > count:
            raise UnreadableImageError(f"{name} has {count} bands, and band {max(bands)} is asked for. Set --bands.")
        return self.bands[..., [band - 1 for band in bands]]


def read_values(content: bytes, name: str) -> Values | None:
    """None for any file that is no such TIFF, colour PNG or PPM. Pillow reads the others whole."""
    if content.startswith(TIFF_STARTS):
        return _read_tiff(content, name)
    if content.startswith(PNG_START) and content[24:26] in (b"\x10\x02", b"\x10\x06"):  # 16-bit RGB and RGBA
        high, low = (Image.open(io.BytesIO(content)) for _ in range(2))
        low.tile = [tile._replace(args=f"{low.mode};16L") for tile in low.tile]  # Pillow keeps one byte of each value
        values = np.asarray(high).astype(np.uint16) << 8 | np.asarray(low)
        return Values(values[..., :3], values[..., 3] / 65_535 if high.mode == "RGBA" else None)
    if (header := PPM_HEADER.match(content)) and int(header[3]) > 255:
        width, height = int(header[1]), int(header[2])
        return Values(np.frombuffer(content, ">u2", 3 * width * height, header.end()).reshape(height, width, 3))
    return None


def values_of(image: Image.Image) -> Values | None:
    """None if it has 8 bits a value."""
    return Values(np.asarray(image)[..., None]) if image.mode.startswith(("I", "F")) else None


def find_value_mapping(images: Iterable[tuple[Values, str]], given: ValueMapping) -> tuple[ValueMapping, int]:
    """One range for them all, since brightness may be what tells the classes apart. Also their most bands."""
    bands, count, ends, kinds = given.bands, 0, [], set()
    for values, name in images:
        if values.has_a_choice:
            count = max(count, values.bands.shape[2])
            bands = bands or (1, 2, 3)[: values.bands.shape[2]]
        if values.is_deep and not given.value_range:
            with suppress(UnreadableImageError):  # it is named when it is embedded
                ends += _ends(values.chosen(bands, name))
                kinds.add("f" if values.bands.dtype.kind == "f" else "u")
    if not ends:
        return ValueMapping(given.value_range, bands), count
    low, high = min(ends), max(ends)
    usual = [top for kind in kinds for top in USUAL_RANGES[kind] if low >= 0 and high <= top <= 2 * (high - low)]
    return ValueMapping((0.0, float(min(usual))) if usual else (low, high if high > low else low + 1), bands), count


def in_8_bits(values: Values, value_mapping: ValueMapping, name: str) -> tuple[Image.Image, str | None]:
    """The image, and what has been lost of it if that is much."""
    chosen, loss = values.chosen(value_mapping.bands, name), None
    if values.has_a_choice and not value_mapping.bands:
        loss = (
            f"{name} has {values.bands.shape[2]} bands or pages, and the first {chosen.shape[2]} are used. Set --bands."
        )
    if values.is_deep:
        low, high = value_mapping.value_range or (
            0,
            65_535 if chosen.dtype.kind != "f" else 1 if np.nanmax(chosen) <= 1 else 255,
        )
        least, most = _ends(chosen) or (low, low)
        scaled: Any = chosen.astype(np.float64 if chosen.dtype.itemsize > 2 else np.float32)
        scaled = np.nan_to_num((scaled - low) * (255 / (high - low)), copy=False)
        is_faint = (
            0 < (most - least) * 255 < (MIN_SPAN_IN_RANGE if value_mapping.value_range else MIN_SPAN) * (high - low)
        )
        if is_faint or ((scaled < -2) | (scaled > 257)).mean() > MAX_CLIPPED:
            loss = (
                f"{name} has values from {least:g} to {most:g}, and is read as {low:g} to {high:g}. Set --value-range."
            )
        chosen = scaled.clip(0, 255, out=scaled).round().astype(np.uint8)
    chosen = 255 - chosen if values.is_negative and value_mapping else chosen
    image = Image.fromarray(
        chosen[..., 0] if chosen.shape[2] == 1 else np.pad(chosen, [(0, 0), (0, 0), (0, 3 - chosen.shape[2])])
    )
    if values.alpha is not None:
        image.putalpha(Image.fromarray((255 * values.alpha.clip(0, 1)).round().astype(np.uint8)))
    return image, loss


def _ends(values: np.ndarray) -> list[float]:
    step = math.ceil((values.size / MAX_SAMPLED) ** 0.5)
    sample = values[::step, ::step].astype(np.float64)
    if not (sample := sample[np.isfinite(sample)]).size:
        return []
    low, high = np.percentile(sample, [OUTLIERS, 100 - OUTLIERS], method="nearest").tolist()
    if low < high:
        return [low, high]
    finite = values[np.isfinite(values)]  # a few bright spots
    return [float(finite.min()), float(finite.max())]


def _read_tiff(content: bytes, name: str) -> Values | None:
    import tifffile

    try:
        file = tifffile.TiffFile(io.BytesIO(content))
        first: Any = file.pages.first
        pages: Any = [x for x in file.pages if x.shape == first.shape and not getattr(x, "subfiletype", 0) & 5]
        pages = pages or [first]  # 5 marks previews and masks
        # ImageJ may describe only the first page of a stack.
        count = max(len(pages), (file.imagej_metadata or {}).get("images", 1))
    except (ValueError, IndexError):  # Pillow may be more forgiving
        return None
    is_plain = first.photometric not in (0, 1, 2) or first.samplesperpixel == (3 if first.photometric == 2 else 1)
    is_shallow = first.bitspersample <= 8 and first.sampleformat == 1 and count == 1
    if first.photometric == 5 or (is_shallow and is_plain):
        return None
    if first.dtype is None or first.dtype.kind not in "biuf":
        raise UnreadableImageError(f"{name} holds values that are no real numbers. Save their size or their real part.")
    max_pixels = 2 * (Image.MAX_IMAGE_PIXELS or MAX_VALUES)
    if first.size * count > MAX_VALUES or first.imagewidth * first.imagelength > max_pixels:
        raise Image.DecompressionBombError
    try:
        arrays = file.asarray().reshape(-1, *first.shape) if count > len(pages) else [x.asarray() for x in pages]
        layers = [np.moveaxis(x, [first.axes.index(axis) for axis in "YX"], (0, 1)) for x in arrays]
        orientation = int(first.tags.valueof(ORIENTATION, 1))
    except (ValueError, ImportError, KeyError, NotImplementedError) as error:
        if "imagecodecs" not in str(error):
            raise
        if first.bitspersample > (8 if first.samplesperpixel > 1 else 32) or first.samplesperpixel > 4:
            raise UnreadableImageError(f"{name} is compressed in a way that needs: pip install imagecodecs") from error
        frames = ImageSequence.Iterator(Image.open(io.BytesIO(content)))
        layers, orientation = [np.asarray(frames[page.index]) for page in pages], 1  # Pillow turns them upright
    # Given [H, W, bands] and no more, tifffile writes each row as a page.
    if file.is_shaped and layers[0].ndim == 2 and 2 * first.imagewidth <= min(count, first.imagelength):
        layers = [np.stack(layers)]
    values = _as_values(layers, first, orientation)
    return None if is_shallow and values.alpha is not None else values


def _as_values(layers: list[np.ndarray], first: Any, orientation: int) -> Values:
    values, alpha = np.concatenate([x.reshape(*x.shape[:2], -1) for x in layers], 2), None
    values = values * np.uint8(255) if values.dtype == bool else values
    if len(layers) == 1 and first.samplesperpixel in (2, 4) and set(first.extrasamples[-1:]) & {1, 2}:
        last = values[..., -1] / (1 if values.dtype.kind == "f" else np.iinfo(values.dtype).max)
        # Many programs call any fourth band alpha. A real one is mostly clear or opaque, unlike near infrared.
        if np.isin(last, (0, 1)).mean() > 0.5 or (last == last[0, 0]).all():
            values, alpha = values[..., :-1], last
    with suppress(TypeError, ValueError):
        if values.dtype != np.uint8 and (is_missing := values == float(first.tags.valueof(NO_DATA))).any():
            values = np.where(is_missing, np.nan, values)
    return Values(values, alpha, orientation, len(layers) > 1 and first.samplesperpixel == 1, first.photometric == 0)

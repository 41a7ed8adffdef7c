"""From the values of a microscope, an X-ray or a satellite to 8 bits, with a message where that cannot be trusted."""

import numpy as np
from PIL import Image

from fsl_fast.io.load_options import ValueMapping
from fsl_fast.io.raw_images import RawImage, from_array, strips

Range = tuple[float, float]

DEEP_TOPS = (1023, 4095, 16_383, 65_535)
USUAL_INTEGER_TOPS = (255, *DEEP_TOPS)
SMALL_TOPS = (1, 255, 1023)
# The white of each lesser depth, also as 8 bits that were shifted up give it, and that depth's top.
SATURATED_VALUES = {255: 255, 1020: 1023, 1023: 1023, 4080: 4095, 4095: 4095, 16_320: 16_383, 16_383: 16_383}
MIN_SATURATED = 4  # values
MAX_TOO_BRIGHT = 0.25  # the share of a picture that may lie above the range
MAX_CLIPPED = 0.75  # and outside it at either end, as the air around a patient lies below a chosen window
MAX_NEGATIVE = 0.01  # and below a range that is a whole bit depth
MIN_SPAN = 32  # grey levels that an image must span, if its range is only that of its type
MIN_SPAN_IN_RANGE = 4  # the same within a range that its set chose, where a dark image is only dark
MIN_SHARE_OF_DEPTH = 1 / 16  # that a picture of that depth spans; noise spans less


def values_of(image: Image.Image) -> RawImage | None:
    """Return the values of a Pillow image, or None if it has only 8 bits a value."""
    if not image.mode.startswith(("I", "F")):
        return None
    return from_array(np.asarray(image), None, "")


def in_8_bits(raw: RawImage, value_mapping: ValueMapping, name: str) -> tuple[Image.Image, str | None]:
    """Return the image in 8 bits a value, and a message if it cannot be read as its set is."""
    loss = None
    bands = raw.bands
    if raw.is_deep:
        value_range, loss = _range_and_loss(raw, value_mapping.value_range, name)
        loss = loss or _doubt_of_depth(raw, value_mapping.doubted_top, name)
        bands = [scaled_to_8_bits(band, value_range, raw.no_data) for band in bands]
    if raw.needs_bands_chosen and not value_mapping.bands:
        loss = (
            f"{name} has {raw.band_count} bands or pages, unlike the other images. "
            "Set --bands for them all, or save it as one grey or RGB picture."
        )
    if raw.has_slices and value_mapping.has_channels:
        loss = slices_among_channels(name)
    if raw.is_negative:
        bands = [255 - band for band in bands]
    if len(bands) == 2:
        bands = [*bands, np.zeros_like(bands[0])]

    mode = "L" if len(bands) == 1 else "RGB"
    alpha = _alpha_in_8_bits(raw.alpha)
    if alpha is None:
        return merge(mode, bands), loss
    if raw.is_premultiplied:
        return merge(f"{mode}a", [*bands, alpha]).convert(f"{mode}A"), loss
    return merge(f"{mode}A", [*bands, alpha]), loss


def slices_among_channels(name: str) -> str:
    return (
        f"{name} is a stack of slices or frames, while the bands of the other images are channels. "
        "Save the channels of one plane as a file of their own."
    )


def merge(mode: str, bands: list[np.ndarray]) -> Image.Image:
    """Make a Pillow image of bands of 8 bits."""
    images = [Image.fromarray(band) for band in bands]
    return images[0] if mode == "L" else Image.merge(mode, images)


def scaled_to_8_bits(band: np.ndarray, value_range: Range, no_data: float | None = None) -> np.ndarray:
    """Map the range to 0 to 255, a strip at a time. Where there is no data, the result is 0."""
    low, high = value_range
    result = np.empty(band.shape, np.uint8)
    for rows in strips(band):
        values: np.ndarray = band[rows].astype(np.float64 if band.dtype.itemsize > 2 else np.float32)
        with np.errstate(over="ignore"):  # a fill value may be the largest float
            values = np.nan_to_num((values - low) * (255 / (high - low)), copy=False)
        if no_data is not None:
            values[band[rows] == no_data] = 0
        result[rows] = values.clip(0, 255, out=values).round()
    return result


def _alpha_in_8_bits(alpha: np.ndarray | None) -> np.ndarray | None:
    """Return None for an alpha that hides nothing, or everything.

    Programs write opaque as 1, 255, 4095 or 65,535, whatever the type, so the highest value is taken for it.
    """
    if alpha is None:
        return None
    least, most = float(np.fmin.reduce(alpha, axis=None)), float(np.fmax.reduce(alpha, axis=None))
    if alpha.dtype == np.uint8 and most > 1:
        return alpha if least < 255 else None
    if most > 0 and least < most:
        return scaled_to_8_bits(alpha, (0, most))
    return None


def _range_and_loss(raw: RawImage, set_range: Range | None, name: str) -> tuple[Range, str | None]:
    """Return the values that become black and white, and a message if the picture that they give is in doubt."""
    if raw.extremes is None:
        return (0, 1), f"{name} holds no data, only NaN or a fill value. Replace or remove it."
    if raw.declared_range and (set_range is None or _is_shallower(raw.declared_range, set_range)):
        return raw.declared_range, None

    least, most = raw.extremes
    low, high = set_range or _range_of_type(raw.dtype, most)
    values = f"{name} has values from {least:g} to {most:g}"
    if set_range is None:
        if _fills_range(raw, high):
            return (low, high), None
        doubt = "and does not say which value is white, while the other images have 8 bits"
        return (low, high), f"{values}, {doubt}. Set --value-range, such as 0,4095 for 12 bits."
    if _is_in_other_units(raw.extremes, raw.dtype, (low, high)) or _is_clipped(raw, low, high):
        return (low, high), f"{values}, and is read as {low:g} to {high:g}, which loses much. Set --value-range."
    if _has_fewer_bits(raw, (low, high)):
        doubt = f"and ends there as if it had fewer bits than the other images, which go to {high:g}"
        return (low, high), f"{values}, {doubt}. Set --value-range, or save it in their depth."
    return (low, high), None


def _doubt_of_depth(raw: RawImage, doubted_top: int | None, name: str) -> str | None:
    """Return a message if it fits a depth that every example goes far beyond. An empty frame is dark in any depth."""
    if doubted_top is None or raw.extremes is None or raw.declared_range:
        return None
    least, most = raw.extremes
    own_top = min((top for top in USUAL_INTEGER_TOPS if most <= top <= doubted_top), default=None)
    if own_top is None or most - least < MIN_SHARE_OF_DEPTH * own_top:
        return None
    return (
        f"{name} has values from {least:g} to {most:g}, far below those of every example, so it may have fewer bits. "
        f"Set --value-range: to 0,{own_top} if it has, or to the examples' range if it is only dark."
    )


def _is_in_other_units(extremes: Range, dtype: np.dtype, set_range: Range) -> bool:
    """Return whether it is all but blank in the set's range, because its values mean something else.

    They do if they fill a usual smaller range, or are floats beside a sensor's whole numbers. An empty well or a dark
    frame holds only noise, and is read as the dark image that it is.
    """
    span = extremes[1] - extremes[0]
    if not 0 < span * 255 < MIN_SPAN_IN_RANGE * (set_range[1] - set_range[0]):
        return False
    if dtype.kind == "f" and set_range[1] in DEEP_TOPS:
        return True
    return any(extremes[1] <= 1.5 * top and span >= top / 4 for top in SMALL_TOPS)


def _is_shallower(declared: Range, set_range: Range) -> bool:
    """Return whether both ranges are whole bit depths, and the file declares fewer bits than its set has."""
    are_depths = all(low == 0 and high in USUAL_INTEGER_TOPS for low, high in (declared, set_range))
    return are_depths and declared[1] < set_range[1]


def _has_fewer_bits(raw: RawImage, set_range: Range) -> bool:
    """Return whether its highlights pile up at the top of a lesser depth. Those of a photo that is only dark do not."""
    if not raw.sample.size:
        return False
    highest = raw.sample.max()
    is_top = highest in SATURATED_VALUES and _is_shallower((0, SATURATED_VALUES[highest]), set_range)
    return bool(is_top and np.count_nonzero(raw.sample == highest) >= MIN_SATURATED)


def _range_of_type(dtype: np.dtype, most: float) -> Range:
    if dtype.kind != "f":
        return 0, 65_535
    if most < 1.5:  # resampling and sharpening overshoot white a little
        return 0, 1
    return 0, 255


def _fills_range(raw: RawImage, top: float) -> bool:
    """Return whether the values show that `top` is white, and that they are not those of a sensor of fewer bits."""
    sample = raw.sample
    if raw.extremes is None or not sample.size or raw.dtype.name in ("int8", "int16"):
        return False
    least, most = raw.extremes
    if least < -0.1 * top or most > 1.1 * top:
        return False
    levels = sample * (255 / top)
    if (abs(levels - levels.round()) < 1e-3).all() and most > top / 255:  # it has been widened from 8 bits
        return True
    if most == 0 or (top == 65_535 and not (sample % 256).any()):
        return True

    # 14 bits reach a quarter of 16. Floats may be in any unit, and so must reach further.
    needed = top / 2 if raw.dtype.kind == "f" else top / 4
    darkest, brightest = np.percentile(sample, [1, 99])
    if raw.is_negative:
        brightest = min(brightest, top - darkest)
    return bool(brightest > needed and (most - least) * 255 >= MIN_SPAN * top)


def _is_clipped(raw: RawImage, low: float, high: float) -> bool:
    if not raw.sample.size:
        return False
    margin = 2 * (high - low) / 255
    too_bright = (raw.sample > high + margin).mean()
    too_dark = (raw.sample < low - margin).mean()
    if low == 0 and high in DEEP_TOPS and too_dark > MAX_NEGATIVE:  # no sensor of that depth gives such values
        return True
    return bool(too_bright > MAX_TOO_BRIGHT or too_bright + too_dark > MAX_CLIPPED)

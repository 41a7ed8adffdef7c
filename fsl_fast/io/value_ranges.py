"""The one range of values that serves a set of deep images, since brightness may be what tells its classes apart."""

from collections.abc import Sequence
from typing import NamedTuple

from fsl_fast.io.deep_images import DEEP_TOPS, USUAL_INTEGER_TOPS, Range

USUAL_FLOAT_TOPS = (1, 255)
MIN_IMAGES = 4  # among fewer, none can be called an outlier
OUTLIER_SHARE = 0.1  # of the images, at each end
NEARLY_FULL = 0.75  # of a depth
FAR = 3  # times the range of the other images


class Extremes(NamedTuple):
    """The lowest and the highest value of one image."""

    low: float
    high: float
    is_float: bool


def choose_range(images: Sequence[Extremes]) -> Range:
    """Return the smallest usual range that the images fill half of, or else their own. Outliers do not count.

    A usual range is taken whole so that an 8-bit copy of the set would be the same.
    """
    images = _without_outliers(images)
    unsigned = [image for image in images if image.low >= 0]
    signed_count = len(images) - len(unsigned)
    if 0 < signed_count < len(unsigned) and signed_count <= _suspect_count(images):
        low, high = _suited_range(unsigned)
        if low == 0 and high in DEEP_TOPS:  # the odd signed image is not from the sensor whose depth the rest fill
            return low, high
    return _suited_range(images)


def doubted_top(images: Sequence[Extremes]) -> int | None:
    """Return the top of the deepest usual depth that every image goes far beyond, if there is one.

    Nothing in the set is as dark as an image that stays below it, which may therefore have fewer bits.
    """
    if any(image.is_float for image in images):
        return None
    dimmest = min(image.high for image in images)
    return max((top for top in USUAL_INTEGER_TOPS if 2 * top < dimmest), default=None)


def _suited_range(images: Sequence[Extremes]) -> Range:
    low, high = _range_of(images)
    usual_tops = {top for image in images for top in (USUAL_FLOAT_TOPS if image.is_float else USUAL_INTEGER_TOPS)}
    for top in sorted(usual_tops):
        if low >= 0 and high <= top <= 2 * (high - low):
            return 0.0, float(top)
    if high > low:
        return low, high
    return low, low + 1


def _without_outliers(images: Sequence[Extremes]) -> Sequence[Extremes]:
    """Leave out the few images, such as those of another camera, that would flatten all the others."""
    if len(images) < MIN_IMAGES:
        return images
    images = _without_deeper_minority(images)
    suspects = _suspect_count(images)

    low, high = _range_of(sorted(images, key=lambda image: image.high)[:-suspects])
    if low < high:
        ceiling = high + FAR * (high - low)
        if low >= 0:
            # Beyond this, an image has more bits a value. Within the depth that the others need, it is only bright.
            depth = min((top for top in DEEP_TOPS if top >= high), default=0)
            is_in_depth = high > USUAL_INTEGER_TOPS[0] and not any(image.is_float for image in images)
            ceiling = max(min(ceiling, 2 * high), depth if is_in_depth else 0)
        images = [image for image in images if image.high <= ceiling]

    low, high = _range_of(sorted(images, key=lambda image: image.low)[suspects:])
    if low < high:
        images = [image for image in images if image.low >= low - FAR * (high - low)]
    return images


def _without_deeper_minority(images: Sequence[Extremes]) -> Sequence[Extremes]:
    """Return those that end just below the top of a usual depth, if they are most, and all others go far beyond it."""
    for top in DEEP_TOPS:
        within = [image for image in images if image.high <= top]
        has_gap = not any(top < image.high <= 2 * top for image in images)
        if 2 * len(within) > len(images) and has_gap and _range_of(within)[1] >= NEARLY_FULL * top:
            return within
    return images


def _suspect_count(images: Sequence[Extremes]) -> int:
    return max(int(OUTLIER_SHARE * len(images)), 1)


def _range_of(images: Sequence[Extremes]) -> Range:
    return min(image.low for image in images), max(image.high for image in images)

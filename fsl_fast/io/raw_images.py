"""An image with the values that its file holds, as the readers of TIFF, DICOM and 16-bit PNG return it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from fsl_fast._utils.caching import cached_property
from fsl_fast._utils.errors import UnreadableImageError

Bands = tuple[int, ...] | None  # counted from 1

ORIENTATION = 274  # the tag, in EXIF and in TIFF
STRIP_VALUES = 1 << 18  # that are converted at a time, since their floats take several times their memory
MAX_SAMPLED = 1 << 18  # values of an image from which its range is found
OUTLIERS = 0.05  # per cent at each end, such as hot pixels
NEGATIVE_FILLS = (-999, -9999, -32_767, -32_768, -99_999, -999_999)
POSITIVE_FILLS = (9999, 32_767, 65_535)
MIN_LEVELS = 16  # distinct values in a photo; with fewer it may be a drawing, whose ink is no fill


@dataclass(frozen=True)
class RawImage:
    """The bands that are used of an image, and what its file says about them."""

    bands: list[np.ndarray]  # one to three, each [H, W]
    band_count: int  # in the file, without alpha
    needs_bands_chosen: bool = False  # the file does not say which of its bands make the picture
    is_paged: bool = False  # its bands come from several pages
    has_slices: bool = False  # its file says that those are slices or frames, and no channels
    alpha: np.ndarray | None = None  # [H, W], in any range
    is_premultiplied: bool = False  # the bands have been multiplied by the alpha
    is_negative: bool = False  # 0 is white
    declared_range: tuple[float, float] | None = None  # black and white, by the file's bit depth or window
    no_data: float | None = None  # the declared fill value
    orientation: int = 1  # as in EXIF
    profile: bytes | None = None  # ICC

    @property
    def dtype(self) -> np.dtype:
        return self.bands[0].dtype

    @property
    def is_deep(self) -> bool:
        return self.dtype != np.uint8

    @cached_property
    def sample(self) -> np.ndarray:
        """An even sample of the values that belong to the picture: not NaN, a fill value or transparent."""
        return self._grid[self._is_data(self._grid)].astype(np.float64)

    @cached_property
    def extremes(self) -> tuple[float, float] | None:
        """The lowest and the highest value but for outliers, or None if the image holds no data."""
        if self.sample.size:
            low, high = np.percentile(self.sample, [OUTLIERS, 100 - OUTLIERS], method="nearest").tolist()
            if low < high:
                return low, high
        # The outliers are all that there is to see, such as a few bright spots.
        ends = []
        for band in self.bands:
            for rows in strips(band):
                values = band[rows][self._is_data(band[rows])]
                if values.size:
                    ends += [float(values.min()), float(values.max())]
        return (min(ends), max(ends)) if ends else None

    @cached_property
    def _grid(self) -> np.ndarray:
        step = math.ceil((len(self.bands) * self.bands[0].size / MAX_SAMPLED) ** 0.5)
        grid = np.stack([band[::step, ::step] for band in self.bands], axis=2)
        if self.alpha is not None and self.alpha[::step, ::step].any():
            grid = grid[self.alpha[::step, ::step] > 0]
        return grid.ravel()

    @cached_property
    def _fills(self) -> np.ndarray:
        return _fill_values(self._grid[np.isfinite(self._grid)].astype(np.float64))

    def _is_data(self, values: np.ndarray) -> np.ndarray:
        is_data: np.ndarray = np.isfinite(values) & ~np.isin(values, self._fills)
        if self.no_data is not None:
            is_data &= values != self.no_data
        return is_data


def _fill_values(sample: np.ndarray) -> np.ndarray:
    """Return the values that stand for no data: the customary ones, and common ones that lie far from all the rest."""
    values, counts = np.unique(sample, return_counts=True)
    is_fill = np.isin(values, NEGATIVE_FILLS) | (abs(values) >= 1e30)
    if len(values) >= MIN_LEVELS:
        low, high = np.percentile(values, [10, 90], method="nearest")
        margin = 3 * (high - low)
        # A bright value that a sensor can give is more likely a highlight.
        is_far = (values <= min(low - margin, 0)) | (values > max(high + margin, 65_535))
        is_fill |= is_far & (100 * counts > OUTLIERS * sample.size)
        is_fill |= np.isin(values, POSITIVE_FILLS) & (values > high + margin / 3)
    fills: np.ndarray = values[is_fill]
    return fills


def band_indices(bands: Bands, band_count: int, name: str, default_count: int = 3) -> list[int]:
    """Return the bands to use, counted from 0: those asked for, or else the first. A grey image has no choice."""
    if bands is None or band_count == 1:
        return list(range(min(band_count, default_count)))
    if max(bands) > band_count:
        raise UnreadableImageError(f"{name} has {band_count} bands, and band {max(bands)} is asked for. Set --bands.")
    return [band - 1 for band in bands]


def from_array(values: np.ndarray, bands: Bands, name: str) -> RawImage:
    """Wrap the values of a grey or an RGB image, `[H, W]` or `[H, W, 3]`."""
    values = np.atleast_3d(values)
    band_count = values.shape[2]
    return RawImage([values[..., index] for index in band_indices(bands, band_count, name)], band_count)


def from_samples(values: np.ndarray, bands: Bands, name: str) -> RawImage:
    """Wrap `[H, W, samples]` of a format in which a second or a fourth sample is alpha."""
    if values.shape[2] in (2, 4):
        return replace(from_array(values[..., :-1], bands, name), alpha=values[..., -1])
    return from_array(values, bands, name)


def unclear_stack(name: str, contents: str) -> UnreadableImageError:
    return UnreadableImageError(
        f"{name} is a stack of {contents}, and not one picture. Choose from it with --bands, such as --bands 1 for "
        "its first grey plane, or save a plane or a projection as a file of its own."
    )


def strips(band: np.ndarray) -> Iterator[slice]:
    """Yield the rows of `[H, W]`, a few at a time."""
    step = max(STRIP_VALUES // band.shape[1], 1)
    for top in range(0, band.shape[0], step):
        yield slice(top, top + step)

"""TIFF, read as its tags declare it: which pages are the picture, what their axes mean, and what their samples are."""

import io
import logging
import math
import re
from contextlib import suppress
from typing import Any

import numpy as np
from PIL import Image

from fsl_fast._utils.errors import UnreadableImageError
from fsl_fast.io import tiff_colours as colours
from fsl_fast.io.image_formats import CAMERA_RAW, not_read
from fsl_fast.io.image_limits import check_size
from fsl_fast.io.raw_images import ORIENTATION, Bands, RawImage, band_indices, from_array, unclear_stack

TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
BIG_ENDIAN_BIGTIFF = b"MM\0+"  # which Pillow cannot read

# Tags, and some of their values.
PHOTOMETRIC = 262
MAX_SAMPLE_VALUE = 281
ICC_PROFILE = 34675
NO_DATA = 42113  # GDAL's
DNG_VERSION = 50706
UNCOMPRESSED = 1
UNSIGNED = 1  # a sample format
SEPARATE_PLANES = 2  # a planar configuration
PREVIEW_OR_MASK = 0b101  # bits of the subfile type
PREMULTIPLIED_ALPHA, PLAIN_ALPHA = 1, 2  # kinds of extra sample
PILLOW_COMPRESSIONS = (1, 2, 3, 4, 5, 6, 7, 8, 32773, 32946)  # none, fax, LZW, JPEG, Deflate and PackBits
JPEG_COMPRESSIONS = (6, 7, 33003, 33007, 34892)  # whose decoders turn YCbCr into RGB

CHANNEL_AXES = "CE"  # tifffile's letters for channels and wavelengths
UNNAMED_AXES = "IQ"
READ_BUFFER = 1 << 22  # compressed bytes that are held at a time

logging.getLogger("tifffile").addHandler(logging.NullHandler())  # it reports odd tags, which do no harm here


def open_tiff(content: bytes, name: str) -> "Tiff | None":
    """Read a TIFF's header. Return None if tifffile cannot, since Pillow may be more forgiving."""
    import tifffile

    try:
        file = tifffile.TiffFile(io.BytesIO(content))
        if not file.pages:
            return None
    except (ValueError, IndexError):
        return None
    all_series = None
    if not file.is_ome or _holds_its_planes(file, name):
        with suppress(Exception):  # tifffile parses many programs' descriptions, and each fails in its own way
            all_series = file.series
    if not all_series:  # the pages are taken as they come
        file = tifffile.TiffFile(io.BytesIO(content), is_ome=False, is_imagej=False, is_shaped=False)
        all_series = file.series
    return Tiff(content, name, file, all_series) if all_series else None


def _holds_its_planes(file: Any, name: str) -> bool:
    """Return whether an OME-TIFF holds all that it describes. One of a series of files describes them all."""
    planes = 0
    for pixels in re.findall(r"<(?:\w+:)?Pixels\s[^<>]*", file.pages.first.description):
        sizes = {axis: int(size) for axis, size in re.findall(r"Size([CZT])\s*=\s*.(\d{1,12})", pixels)}
        planes += math.prod(sizes.values())
        if planes > len(file.pages) * file.pages.first.samplesperpixel:
            if len(file.pages) > 1 and sizes.get("Z", 1) * sizes.get("T", 1) > 1:
                raise UnreadableImageError(f"{name} holds part of a stack. Save one plane as a file of its own.")
            return False
    return True


class Tiff:
    """The picture in a TIFF. Its bands are the samples of its first page, then those of its second, and so on."""

    def __init__(self, content: bytes, name: str, file: Any, all_series: list[Any]) -> None:
        self.content = content
        self.name = name
        is_from_sensor = any(series.keyframe.photometric in colours.SENSOR_MODELS for series in all_series)
        if is_from_sensor or DNG_VERSION in all_series[0].keyframe.tags:
            raise CAMERA_RAW.error(name)

        self.series = _main_series(all_series, name, file.is_ome)
        first = self.series[0]
        self.page: Any = first.keyframe  # it describes every page
        self.page_count = sum(series.size for series in self.series) // self.page.size
        self.orientation = int(self._number(ORIENTATION) or 1)
        # The axes that are neither the picture's sides nor its samples.
        sizes = zip(first.axes, first.shape, strict=True)
        self.stack = [axis for axis, size in sizes if size > 1 and axis not in "YXS"]

        self.model = self.page.photometric if PHOTOMETRIC in self.page.tags else colours.BLACK_IS_ZERO
        if self.model == colours.YCBCR and self.page.compression in JPEG_COMPRESSIONS:
            self.model = colours.RGB
        self.bands_per_page = 3 if self.model in colours.CONVERTED_MODELS else self.page.samplesperpixel

        # Given [H, W, bands] and no more, tifffile writes each row as a page.
        is_narrow = 2 * self.page.imagewidth <= min(self.page_count, self.page.imagelength)
        is_grey_stack = first.kind == "shaped" and self.page.ndim == 2 and first.ndim == 3 and self.page_count > 1
        self.has_page_per_row = is_grey_stack and (first.axes[:2] == "YX" or (first.axes[0] == "Q" and is_narrow))

    @property
    def is_ordinary(self) -> bool:
        """Whether it is one plain picture of 8 bits at most, at the start of the file, which Pillow reads."""
        page = self.page
        return (
            self.page_count == 1
            and not self.stack
            and self._suits_pillow
            and page.index == 0
            and page.sampleformat == UNSIGNED
            and page.bitspersample in (1, 2, 4, 8)
            and page.samplesperpixel == colours.COLOUR_SAMPLES.get(self.model)
            and self.model != colours.ICCLAB
            and (self.model != colours.YCBCR or page.compression != UNCOMPRESSED)
        )

    @property
    def _suits_pillow(self) -> bool:
        page = self.page
        is_plain = page.compression in PILLOW_COMPRESSIONS and not self.content.startswith(BIG_ENDIAN_BIGTIFF)
        is_shallow = page.samplesperpixel == 1 or (page.samplesperpixel <= 4 and page.bitspersample == 8)
        return is_plain and is_shallow and page.imagedepth == 1 and not page.is_subifd

    def decoded_bytes(self, page_count: int = 3) -> int:
        """Return the bytes that must be decoded for three bands, which lie in `page_count` pages at most."""
        page = self.page
        if self.has_page_per_row:
            return int(self.page_count * page.nbytes)
        page_bytes = page.nbytes
        if page.planarconfig == SEPARATE_PLANES and page.samplesperpixel > 4:
            page_bytes = 3 * page.nbytes // page.samplesperpixel
        tile_bytes = math.prod(page.chunks) * page.dtype.itemsize  # a tile may be larger than its page
        return int(min(page_count, self.page_count) * max(page_bytes, tile_bytes))

    def read(self, bands: Bands) -> RawImage:
        """Decode the pages that hold these bands, and no others."""
        self._check_meaning(bands)
        page = self.page
        if self.has_page_per_row:
            check_size(page.imagelength, self.page_count, self.decoded_bytes(), self.name)
            values = np.stack([self._decode(index, [0])[0] for index in range(self.page_count)])
            return RawImage(from_array(values, bands, self.name).bands, values.shape[2], values.shape[2] not in (1, 3))

        band_count = self.page_count * self.bands_per_page
        is_rgb = self.model not in (colours.WHITE_IS_ZERO, colours.BLACK_IS_ZERO)
        has_named_channels = any(axis in CHANNEL_AXES for axis in self.stack)
        if self.page_count == 1:
            needs_choice = not is_rgb and band_count not in (1, 3)
        else:
            needs_choice = not (has_named_channels and band_count == 3)

        alpha = None
        samples_by_page: dict[int, dict[int, np.ndarray]] = {}
        if self.page_count == 1 and self._alpha_kind:
            check_size(page.imagewidth, page.imagelength, self.decoded_bytes(), self.name)
            samples = samples_by_page[0] = self._decode(0, list(range(page.samplesperpixel)))
            last = samples[page.samplesperpixel - 1]
            if self.model in colours.CONVERTED_MODELS:
                alpha = last
            elif _looks_like_alpha(last) or (band_count == 2 and 2 not in (bands or ())):
                alpha, band_count, needs_choice = last, band_count - 1, False

        # Pages are not taken for colours unasked.
        default_count = min(self.bands_per_page, 3) if needs_choice else 3
        indices = band_indices(bands, band_count, self.name, default_count)
        used_bands = self._read_bands(indices, samples_by_page)
        return RawImage(
            used_bands,
            band_count,
            needs_choice,
            is_paged=self.page_count > 1,
            has_slices=self._has_slices,
            alpha=alpha,
            is_premultiplied=self._alpha_kind == PREMULTIPLIED_ALPHA,
            is_negative=self.model == colours.WHITE_IS_ZERO,
            declared_range=self._declared_range(),
            no_data=self._number(NO_DATA),
            orientation=self.orientation,
            profile=page.tags.valueof(ICC_PROFILE) if is_rgb and indices == [0, 1, 2] else None,
        )

    def _check_meaning(self, bands: Bands) -> None:
        """Refuse values, a colour model or axes of which no one picture can be made."""
        page, name = self.page, self.name
        if page.dtype is None or page.dtype.kind not in "biuf":
            raise not_read(name, "values that are no real numbers", "Save their size or their real part.")
        if self.model not in colours.COLOUR_SAMPLES:
            raise not_read(name, "TIFF in a rare colour model", "Convert it to RGB.")
        first = self.series[0]
        shape = " × ".join(map(str, first.shape))
        if len(self.stack) > 1 or page.imagedepth > 1:
            raise UnreadableImageError(
                f"{name} is a stack with the axes {first.axes} ({shape}), and not one picture. "
                "Save the channels of one plane, or of a projection, as a file of their own."
            )
        if self._has_slices and bands is None:
            raise unclear_stack(name, f"slices or frames ({first.axes}, {shape})")

    def _read_bands(self, indices: list[int], samples_by_page: dict[int, dict[int, np.ndarray]]) -> list[np.ndarray]:
        """Return these bands. `samples_by_page` holds what has been decoded already."""
        page = self.page
        places = [divmod(index, self.bands_per_page) for index in indices]
        used_pages = {index for index, _ in places}
        check_size(page.imagewidth, page.imagelength, self.decoded_bytes(len(used_pages)), self.name)
        is_converted = self.model in colours.CONVERTED_MODELS
        for index in used_pages:
            wanted = [sample for owner, sample in places if owner == index]
            if is_converted:
                wanted = list(range(colours.COLOUR_SAMPLES[self.model]))
            samples = samples_by_page.get(index) or self._decode(index, wanted)
            if is_converted:
                has_own_palette = self.model == colours.PALETTE and not self._is_truncated
                own = self._page_at(index).aspage() if has_own_palette else page
                profile = page.tags.valueof(ICC_PROFILE)
                samples = dict(enumerate(colours.to_rgb([samples[at] for at in wanted], self.model, own, profile)))
            samples_by_page[index] = samples
        bands = [samples_by_page[index][sample] for index, sample in places]
        if not is_converted and page.dtype.kind in "bu" and page.dtype.itemsize == 1 and self._bits < 8:
            levels = np.linspace(0, 255, 2**self._bits).round().astype(np.uint8)
            return [levels[band.view(np.uint8)] for band in bands]
        return bands

    def _decode(self, index: int, wanted: list[int]) -> dict[int, np.ndarray]:
        """Return the `wanted` samples of a page, each as `[H, W]`."""
        page = self.page
        try:
            if self._is_truncated:
                start = page.dataoffsets[0] + index * page.nbytes
                values = np.frombuffer(self.content, page.parent.byteorder + page.dtype.char, page.size, start)
            elif page.samplesperpixel > 4:
                return self._decode_segments(self._page_at(index), wanted)
            else:
                values = self._page_at(index).asarray(maxworkers=1, buffersize=READ_BUFFER)
        except (ValueError, ImportError, KeyError, NotImplementedError) as error:
            if "imagecodecs" in str(error):
                return self._decode_by_pillow(index, error)
            if "COMPRESSION" in str(error):
                raise not_read(self.name, "TIFF in a rare compression", "Save it with LZW or Deflate.") from error
            raise
        values = values.reshape(page.shaped)[:, 0]  # [planes, H, W, samples], where one of the two ends is 1
        if len(values) > 1:
            return {sample: values[sample, ..., 0] for sample in wanted}
        return {sample: values[0, ..., sample] for sample in wanted}

    def _decode_segments(self, frame: Any, wanted: list[int]) -> dict[int, np.ndarray]:
        """Decode a page of many samples by its strips or tiles, and keep only the `wanted` samples."""
        page = self.page
        samples = {sample: np.full(page.shaped[2:4], page.nodata, page.dtype) for sample in wanted}
        segments_per_plane = math.prod(page.chunked) // page.shaped[0]
        for index in range(math.prod(page.chunked)):
            start, length = frame.dataoffsets[index], frame.databytecounts[index]
            sources = {sample: sample for sample in wanted}
            if page.planarconfig == SEPARATE_PLANES:
                sources = {sample: 0 for sample in wanted if sample == index // segments_per_plane}
            if not sources or not length:
                continue
            data = self.content[start : start + length]
            segment, (_, _, top, left, _), _ = page.decode(data, index, jpegtables=frame.jpegtables)
            for sample, source in sources.items():
                target = samples[sample][top : top + segment.shape[1], left : left + segment.shape[2]]
                target[:] = segment[0, : target.shape[0], : target.shape[1], source]
        return samples

    def _decode_by_pillow(self, index: int, error: Exception) -> dict[int, np.ndarray]:
        """Decode a page whose compression tifffile lacks, if Pillow keeps its values."""
        page = self.page
        is_unchanged = self.model in (colours.BLACK_IS_ZERO, colours.RGB, colours.PALETTE) or (
            self.model == colours.WHITE_IS_ZERO and self._bits == 16
        )
        if self._suits_pillow and is_unchanged and self._bits in (8, 16, 32):
            with suppress(Image.UnidentifiedImageError):
                image = Image.open(io.BytesIO(self.content), formats=["TIFF"])
                image.seek(self._page_at(index).index)
                self.orientation = 1  # Pillow turns it upright
                if self._alpha_kind == PREMULTIPLIED_ALPHA and image.mode == "RGBA":  # and divides by the alpha
                    values = np.asarray(image.convert("RGBa"))
                else:
                    values = np.atleast_3d(np.asarray(image))
                if values.shape[2] == page.samplesperpixel:
                    return dict(enumerate(np.moveaxis(values, 2, 0)))
        raise not_read(self.name, "TIFF in this compression", "To read it: pip install imagecodecs") from error

    def _page_at(self, index: int) -> Any:
        series, index = divmod(index, self.page_count // len(self.series))
        page = self.series[series][index]
        if page is None:
            raise UnreadableImageError(f"{self.name} lacks some of its planes. Save them all in one file.")
        return page

    @property
    def _has_slices(self) -> bool:
        return bool(self.stack) and self.stack[0] not in CHANNEL_AXES + UNNAMED_AXES

    @property
    def _is_truncated(self) -> bool:
        """Whether only the first page of a stack is described, as ImageJ may do. The others follow its bytes."""
        return bool(self.series[0].is_truncated)

    @property
    def _bits(self) -> int:
        return int(np.max(self.page.bitspersample))

    @property
    def _alpha_kind(self) -> int | None:
        """The kind of alpha that the last sample is said to be, if it is the only one beyond the colours."""
        page = self.page
        if self.model in colours.CONVERTED_MODELS:
            has_one_extra = page.samplesperpixel == colours.COLOUR_SAMPLES[self.model] + 1
        else:
            has_one_extra = page.samplesperpixel in (2, 4)
        if has_one_extra and page.extrasamples and page.extrasamples[-1] in (PREMULTIPLIED_ALPHA, PLAIN_ALPHA):
            return int(page.extrasamples[-1])
        return None

    def _declared_range(self) -> tuple[float, float] | None:
        """Return the range of a depth that is less than that of the values' type, such as 12 bits."""
        if self.page.dtype.kind != "u":
            return None
        if self._bits < 8 * self.page.dtype.itemsize:
            return 0, 2**self._bits - 1
        top = self._number(MAX_SAMPLE_VALUE)
        if top in (1023, 4095, 16_383):  # any other is more likely this picture's own highest value
            return 0, top
        return None

    def _number(self, tag: int) -> float | None:
        """Return a tag's first value, or None if the tag is absent or holds no number."""
        with suppress(TypeError, ValueError, IndexError):
            number = float(np.ravel(self.page.tags.valueof(tag))[0])
            if math.isfinite(number):
                return number
        return None


def _main_series(all_series: list[Any], name: str, is_ome: bool) -> list[Any]:
    """Return the series of pages that make the picture, without its thumbnails, labels and masks."""

    def area(series: Any) -> int:
        return int(series.keyframe.imagewidth * series.keyframe.imagelength)

    candidates = [series for series in all_series if not series.keyframe.subfiletype & PREVIEW_OR_MASK] or all_series
    largest = max(map(area, candidates))
    main = [series for series in candidates if 2 * area(series) > largest]
    forms = {(series.shape, series.dtype, series.keyframe.photometric) for series in main}
    are_pages = len(forms) == 1 and main[0].size == main[0].keyframe.size and not is_ome
    if len(main) > 1 and not are_pages:
        raise UnreadableImageError(f"{name} holds {len(main)} pictures. Save each as a file of its own.")
    return main


def _looks_like_alpha(band: np.ndarray) -> bool:
    """Many programs call any fourth band alpha. A real one is mostly clear or opaque, unlike near infrared."""
    step = math.ceil(max(band.shape) / 512)
    sample = band[::step, ::step]
    return bool(((sample == 0) | (sample == sample.max())).mean() > 0.5)

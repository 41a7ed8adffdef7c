"""JPEG 2000 of over 8 bits in several bands. Pillow would round it to 8, and turn its brightest values black."""

import struct
from dataclasses import replace
from typing import NamedTuple

from fsl_fast.io.image_formats import not_read
from fsl_fast.io.image_limits import check_size
from fsl_fast.io.raw_images import Bands, RawImage, from_samples

JP2_START = b"\0\0\0\x0cjP  "
CODESTREAM_START = b"\xff\x4f\xff\x51"  # its own marker, and that of the segment with its sizes
SIZES = struct.Struct(">8x4I16xHB")  # from there: the far and the near corner, the bands, and the first one's depth
DEPTH_BITS = 0x7F  # of that byte, which hold one less than the depth


class _Header(NamedTuple):
    width: int
    height: int
    band_count: int
    bits: int


def is_deep_colour(content: bytes) -> bool:
    if not content.startswith((JP2_START, CODESTREAM_START)) or CODESTREAM_START not in content:
        return False
    header = _header(content)
    return header.band_count > 1 and header.bits > 8


def deep_bytes(content: bytes) -> int:
    header = _header(content)
    return 4 * header.width * header.height * header.band_count  # the decoder holds each value in 32 bits


def read_deep(content: bytes, name: str, bands: Bands) -> RawImage:
    header = _header(content)
    check_size(header.width, header.height, deep_bytes(content), name)
    if header.band_count > 4:
        raise not_read(name, "JPEG 2000 of over four bands")
    try:
        from imagecodecs import jpeg2k_decode
    except ImportError as error:
        raise not_read(name, "colour JPEG 2000 of over 8 bits", "To read it: pip install imagecodecs") from error
    raw = from_samples(jpeg2k_decode(content, planar=False), bands, name)
    if raw.dtype.kind == "u" and header.bits < 8 * raw.dtype.itemsize:
        return replace(raw, declared_range=(0, 2**header.bits - 1))
    return raw


def _header(content: bytes) -> _Header:
    # In a JP2 file, the codestream is the content of the box "jp2c". Other boxes may hold any bytes.
    start = 0
    while content.startswith(JP2_START) and content[start + 4 : start + 8] != b"jp2c":
        (length,) = struct.unpack_from(">I", content, start)
        if length == 1:  # the length follows the box's name, in 64 bits
            (length,) = struct.unpack_from(">Q", content, start + 8)
        if length < 8:
            raise ValueError("A JP2 file has no codestream.")
        start += length
    right, bottom, left, top, band_count, depth = SIZES.unpack_from(content, content.index(CODESTREAM_START, start))
    return _Header(right - left, bottom - top, band_count, (depth & DEPTH_BITS) + 1)

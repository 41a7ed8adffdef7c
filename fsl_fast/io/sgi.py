"""SGI files of 16 bits, of which Pillow would keep only the high byte."""

import io
import struct

import numpy as np
from PIL import Image

from fsl_fast.io.image_limits import check_size
from fsl_fast.io.raw_images import Bands, RawImage, from_samples

PLAIN_START = b"\x01\xda\x00\x02"  # the signature, no compression, and two bytes a value
COMPRESSED_START = b"\x01\xda\x01\x02"
HEADER_BYTES = 512
LOW_BYTE_MODES = {"L": "L;16", "RGB": "RGB;16L", "RGBA": "RGBA;16L"}  # with which Pillow keeps the other byte


def is_deep(content: bytes) -> bool:
    return content.startswith((PLAIN_START, COMPRESSED_START))


def deep_bytes(content: bytes) -> int:
    width, height, sample_count = _shape(content)
    return 2 * width * height * sample_count


def read_deep(content: bytes, name: str, bands: Bands) -> RawImage:
    width, height, sample_count = _shape(content)
    check_size(width, height, deep_bytes(content), name)
    image = Image.open(io.BytesIO(content), formats=["SGI"])  # which also checks the header
    if content.startswith(PLAIN_START):
        planes = np.frombuffer(content, ">u2", sample_count * height * width, HEADER_BYTES)
        values = planes.reshape(sample_count, height, width).transpose(1, 2, 0)[::-1]  # its rows run upwards
        return from_samples(values, bands, name)

    values = np.asarray(Image.open(io.BytesIO(content), formats=["SGI"])).astype(np.uint16)
    values <<= 8
    image.tile = [tile._replace(args=(LOW_BYTE_MODES[image.mode], -1, 2)) for tile in image.tile]
    values |= np.asarray(image)
    return from_samples(np.atleast_3d(values), bands, name)


def _shape(content: bytes) -> tuple[int, int, int]:
    """Return the width, the height and the number of samples in a pixel."""
    width, height, sample_count = struct.unpack_from(">3H", content, 6)
    return width, height, sample_count

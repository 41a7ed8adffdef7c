"""The PNGs that Pillow cannot read alone: those of 16 bits in several bands, and those whose metadata it refuses."""

import io
import struct
import zlib
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
from PIL import Image

from fsl_fast.io.image_formats import PNG_START
from fsl_fast.io.image_limits import check_size
from fsl_fast.io.raw_images import Bands, RawImage, from_samples

# The number of samples in a pixel, by the depth and the colour type in the header.
DEEP_SAMPLES = {b"\x10\x02": 3, b"\x10\x04": 2, b"\x10\x06": 4}
SIGNATURE_BYTES = 8
PICTURE_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND")
MAX_PROFILE_BYTES = 32 << 20


def is_deep(content: bytes) -> bool:
    return content.startswith(PNG_START) and content[24:26] in DEEP_SAMPLES


def size_of(content: bytes, start: int = 0) -> tuple[int, int]:
    """Return the width and the height of the PNG that begins at `start`."""
    width, height = struct.unpack_from(">II", content, start + 16)
    return width, height


def deep_bytes(content: bytes) -> int:
    width, height = size_of(content)
    return 2 * width * height * DEEP_SAMPLES[content[24:26]]


def open_plain(content: bytes) -> Image.Image:
    """Open a PNG with no metadata but its EXIF and its colour profile, each of which is dropped if it is malformed."""
    kept: list[bytes | memoryview] = [content[:SIGNATURE_BYTES]]
    profile = None
    for kind, chunk in _chunks(content):
        if kind in PICTURE_CHUNKS:
            kept.append(chunk)
        elif kind == b"eXIf" and zlib.crc32(chunk[4:-4]) == int.from_bytes(chunk[-4:]):
            kept.insert(2, chunk)  # just after the header, where it is found without decoding
        elif kind == b"iCCP":
            compressed = bytes(chunk[8:-4]).partition(b"\0")[2][1:]  # after the name and the method
            with suppress(zlib.error):
                profile = zlib.decompressobj().decompress(compressed, MAX_PROFILE_BYTES)
    image = Image.open(io.BytesIO(b"".join(kept)), formats=["PNG"])
    image.info["icc_profile"] = profile
    return image


def read_deep(content: bytes, name: str, bands: Bands) -> tuple[RawImage, Image.Image]:
    """Return the values of a 16-bit PNG of several bands, and the Pillow image that holds its metadata."""
    check_size(*size_of(content), deep_bytes(content), name)
    sample_count = DEEP_SAMPLES[content[24:26]]
    image = open_plain(content)
    if sample_count == 2:  # the four bytes of a pixel are decoded as if they were four bands
        values = _decode_as(image, "RGBA").view(">u2")
    else:  # Pillow keeps one byte of each value, so the file is decoded once for each byte
        values = np.asarray(image).astype(np.uint16)
        values <<= 8
        values |= _decode_as(open_plain(content), f"{image.mode};16L")
    return from_samples(values, bands, name), image


def _decode_as(image: Image.Image, raw_mode: str) -> np.ndarray:
    image.tile = [tile._replace(args=raw_mode) for tile in image.tile]  # type: ignore[attr-defined]
    return np.asarray(image)


def _chunks(content: bytes) -> Iterator[tuple[bytes, memoryview]]:
    """Yield each chunk's kind, and the whole chunk: its length, its kind, its data and its checksum."""
    start = SIGNATURE_BYTES
    while start + 8 <= len(content):
        length, kind = struct.unpack_from(">I4s", content, start)
        end = start + length + 12
        yield kind, memoryview(content)[start:end]
        start = end

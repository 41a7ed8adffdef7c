"""Ways to write one picture: the formats, depths and layouts of cameras, scanners and microscopes."""

import io
import struct
import zlib

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageCms

# The columns are red, green and blue in XYZ under D50, as ICC profiles hold them.
SRGB = np.array([[0.4361, 0.3851, 0.1431], [0.2225, 0.7169, 0.0606], [0.0139, 0.0971, 0.7141]])
DISPLAY_P3 = np.array([[0.5151, 0.2920, 0.1571], [0.2412, 0.6922, 0.0666], [-0.0011, 0.0419, 0.7841]])


def picture(seed, height=40, width=48):
    """Blocks of 24 colours, among them black and white, so that every format can hold it exactly."""
    random = np.random.default_rng(seed)
    colours = random.integers(30, 256, (24, 3), dtype=np.uint8)
    colours[0], colours[1] = 0, 255
    blocks = random.integers(0, 24, (height // 4, width // 4))
    blocks[0, :2] = 0, 1
    return colours[blocks.repeat(4, 0).repeat(4, 1)]


def widened(pixels, bits=16):
    return (pixels * ((2**bits - 1) / 255)).round().astype(np.uint16)


def with_alpha(values, opaque):
    return np.dstack([values, np.full(values.shape[:2], opaque, values.dtype)])


def indexed(pixels):
    """Return a picture's indices, and its palette as TIFF holds it."""
    colours, indices = np.unique(pixels.reshape(-1, 3), axis=0, return_inverse=True)
    palette = np.zeros((3, 256), np.uint16)
    palette[:, : len(colours)] = widened(colours.T)
    return indices.reshape(pixels.shape[:2]).astype(np.uint8), palette


def linear(pixels):
    values = pixels / 255
    return np.where(values > 0.04045, ((values + 0.055) / 1.055) ** 2.4, values / 12.92)


def in_display_p3(pixels):
    values = (linear(pixels) @ (np.linalg.inv(DISPLAY_P3) @ SRGB).T).clip(0, 1)
    values = np.where(values > 0.0031308, 1.055 * values ** (1 / 2.4) - 0.055, 12.92 * values)
    return (255 * values).round().astype(np.uint8)


def in_cielab(pixels):
    """Return the 16-bit samples of TIFF, in which a and b are signed."""
    xyz = linear(pixels) @ SRGB.T / SRGB.sum(1)
    x, y, z = np.moveaxis(np.where(xyz > 0.008856, np.cbrt(xyz), 7.787 * xyz + 16 / 116), 2, 0)
    samples = np.dstack([(116 * y - 16) * 655.35, 500 * 256 * (x - y), 200 * 256 * (y - z)])
    return samples.round().astype(np.int32).astype(np.uint16)


def icc_profile(primaries=None):
    """Return the sRGB profile, or one with its curves and other primaries."""
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    if primaries is not None:
        for tag, column in zip((b"rXYZ", b"gXYZ", b"bXYZ"), primaries.T, strict=True):
            (start,) = struct.unpack_from(">I", profile, profile.index(tag) + 4)
            struct.pack_into(">3i", profile, start + 8, *(round(65_536 * value) for value in column))
    return bytes(profile)


def by_pillow(pixels, kind, **how):
    file = io.BytesIO()
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(file, kind, **how)
    return file.getvalue()


def tiff(values, photometric="minisblack", **how):
    if how.get("compression") not in (None, "zlib") or "bitspersample" in how:
        pytest.importorskip("imagecodecs")
    file = io.BytesIO()
    tifffile.imwrite(file, values, photometric=photometric, **how)
    return file.getvalue()


def tiff_of_pages(*pages):
    """Each page is its values and the keywords with which to write them."""
    file = io.BytesIO()
    with tifffile.TiffWriter(file) as writer:
        for values, how in pages:
            writer.write(values, **how)
    return file.getvalue()


def png_chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def png_16(values):
    colour_type = {2: 4, 3: 2, 4: 6}[values.shape[2]]
    header = struct.pack(">IIBBBBB", *values.shape[1::-1], 16, colour_type, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    return b"\x89PNG\r\n\x1a\n" + png_chunk(b"IHDR", header) + png_chunk(b"IDAT", rows) + png_chunk(b"IEND", b"")


def dicom(values, model="MONOCHROME2", bits=None, **elements):
    pydicom = pytest.importorskip("pydicom")
    dataset = pydicom.Dataset()
    dataset.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    dataset.set_pixel_data(values, model, bits or 8 * values.itemsize)
    dataset.update(elements)
    file = io.BytesIO()
    dataset.save_as(file, enforce_file_format=True)
    return file.getvalue()

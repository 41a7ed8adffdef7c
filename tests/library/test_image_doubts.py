"""What is refused, what sets a range, and how much memory reading takes."""

import io
import struct
import sys
import tracemalloc

import numpy as np
import pytest
import tifffile
from PIL import Image

from fsl_fast._utils.errors import ImageTooLargeError, InputError, UnreadableImageError
from fsl_fast.io import image_limits
from fsl_fast.io.image_files import ImageFile, is_image_name, value_mapping_of
from fsl_fast.io.load_options import ValueMapping
from fsl_fast.io.opening import LOSS, decoded_bytes, open_image
from tests.library.pictures import by_pillow, dicom, picture, png_16, tiff, tiff_of_pages, widened, with_alpha

pytestmark = pytest.mark.filterwarnings("error")

TWELVE_BITS = ValueMapping((0, 4095))


def grey(seed=0):
    return np.random.default_rng(seed).integers(0, 256, (80, 80), dtype=np.uint8)


def mapping_of(contents, suffix=".tif", photos=0):
    files = [ImageFile(f"{index}{suffix}", lambda content=content: content) for index, content in enumerate(contents)]
    files += [ImageFile(f"{index}.jpg", lambda: by_pillow(picture(0), "JPEG")) for index in range(photos)]
    found = value_mapping_of(files, ValueMapping())
    return ValueMapping(found.value_range, found.bands)


def loss_of(values, value_range=None):
    return open_image(tiff(values), "x", value_mapping=ValueMapping(value_range)).info.get(LOSS)


def test_the_names_of_photos():
    assert all(map(is_image_name, ["a.DNG", "a.cr2", "a.nef", "a.jxl", "a.exr", "a.svs", "a.dcm", "a.jp2", "a.tga"]))
    assert not any(map(is_image_name, ["a.pdf", "a.h5", "a.mpg", "a.bin", "a.ico", "a.eps", "a.npy", "a.xml"]))


@pytest.mark.parametrize(
    ("name", "content", "kind"),
    [
        ("a.nef", tiff(picture(0), "rgb"), "camera RAW"),
        ("a.tif", tiff(picture(0), "rgb", extratags=[(50706, "B", 4, (1, 4, 0, 0))]), "camera RAW"),
        ("upload", tiff_of_pages((picture(0), {"subfiletype": 1}), (grey(), {"photometric": 32803})), "camera RAW"),
        ("a.jpg", b"\xff\x0a" + bytes(99), "JPEG XL"),
        ("a.exr", b"v/1\x01" + bytes(99), "high dynamic range"),
        ("a.mrxs", by_pillow(picture(0), "JPEG"), "a whole slide"),
        ("a.png", by_pillow(picture(0), "EPS"), "a document"),
        ("a.jpg", by_pillow(grey(), "JPEG").replace(b"\xff\xc0\0\x0b\x08", b"\xff\xc1\0\x0b\x0c"), "JPEG of over 8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_format_that_is_not_read_is_called_that(name, content, kind):
    with pytest.raises(UnreadableImageError, match=rf"{name} is in a format that is not read \({kind}.*\)\. \w+"):
        open_image(content, name)


def test_a_file_is_read_by_its_content():
    for name, kind in (("a.dng", "PNG"), ("a.bin", "BMP"), ("a.ico", "ICO")):
        pixels = picture(0, 48, 48)
        assert np.array_equal(open_image(by_pillow(pixels, kind), name), pixels)


def test_without_pydicom_the_install_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "pydicom", None)
    with pytest.raises(UnreadableImageError, match=r"not read \(DICOM\).*fslfast\[dicom\]"):
        open_image(bytes(128) + b"DICM", "scan")


def test_without_imagecodecs_pillow_reads_turned_and_premultiplied_tiffs(monkeypatch):
    values, expected = with_alpha(picture(0), 255), picture(0)
    values[:4], expected[:4] = (0, 50, 100, 128), (127, 177, 227)
    how = {"compression": "lzw", "extrasamples": ["assocalpha"], "extratags": [(274, "H", 1, 6)]}
    content = tiff(np.rot90(values), "rgb", **how)

    def missing(*_, **__):
        raise ValueError("<COMPRESSION.LZW: 5> requires the 'imagecodecs' package")

    monkeypatch.setattr(tifffile.TiffPage, "asarray", missing)
    np.testing.assert_allclose(np.asarray(open_image(content, "x")).astype(int), expected, atol=1)


def test_a_set_of_ct_slices_has_its_range_in_hounsfield_units():
    offsets = (1024, 1500, 2000)  # each scanner stores the same values from another zero
    slices = [dicom(grey().astype(np.uint16) + offset, RescaleSlope=1, RescaleIntercept=-offset) for offset in offsets]
    mapping = mapping_of(slices, ".dcm")
    assert all(np.array_equal(open_image(each, "x", value_mapping=mapping), grey()) for each in slices)


@pytest.mark.parametrize(
    "write",
    [
        lambda stack: tiff(stack, ome=True, metadata={"axes": "ZYX"}),
        lambda stack: tiff(stack, imagej=True, metadata={"axes": "TYX"}),
        dicom,
    ],
)
def test_slices_are_refused_unless_they_are_chosen(write):
    content = write(np.stack([grey(seed) for seed in range(5)]))
    assert not mapping_of([content] * 3)
    with pytest.raises(UnreadableImageError, match=r"is a stack of .*--bands"):
        open_image(content, "x")
    assert np.array_equal(open_image(content, "x", value_mapping=ValueMapping(bands=(4,))), grey(3))


def test_no_bands_settle_two_axes_or_unlike_pictures():
    channels_of_slices = tiff(np.zeros((2, 5, 16, 16), np.uint8), ome=True, metadata={"axes": "CZYX"})
    for content, message in ((channels_of_slices, "axes CZYX"), (tiff_of_pages((grey(), {}), (grey()[9:], {})), "2 p")):
        with pytest.raises(UnreadableImageError, match=message):
            open_image(content, "x", value_mapping=ValueMapping(bands=(1, 2, 3)))


def test_one_file_of_an_ome_series_is_its_own_plane():
    content = tiff(grey(), ome=True)
    description = tifffile.tiffcomment(io.BytesIO(content)).replace('SizeZ="1"', 'SizeZ="50"')
    assert np.array_equal(open_image(tiff(grey(), description=description, metadata=None), "x"), grey())


def test_an_odd_file_changes_nothing_for_the_others():
    pair = tiff(np.stack([grey(0), grey(1)]))
    assert not mapping_of([pair], photos=5) and not mapping_of([tiff(widened(grey(), 12))], photos=5)
    assert "--bands" in open_image(pair, "x").info[LOSS]
    assert mapping_of([pair] * 5 + [tiff(grey())]).bands == (1, 2)
    with pytest.raises(InputError, match=r"0\.tif has 2 bands or pages, but 0\.jpg has more"):
        mapping_of([pair] * 5, photos=1)


@pytest.mark.parametrize(
    "outlier", [widened(grey()), widened(grey(), 14) // 8 * 5, grey() * np.float32(1e6), grey() - np.float32(1e5)]
)
def test_an_outlier_does_not_set_the_range(outlier):
    assert mapping_of([*(tiff(widened(grey(seed), 12)) for seed in range(5)), tiff(outlier)]) == TWELVE_BITS
    assert "--value-range" in loss_of(outlier, (0, 4095))


def test_a_signed_image_does_not_shift_the_range_of_a_sensor():
    signed = grey().astype(np.int16) * 8 - 500
    assert mapping_of([tiff(widened(grey(0), 12)), tiff(widened(grey(1), 12)), tiff(signed)]) == TWELVE_BITS
    assert "--value-range" in loss_of(signed, (0, 4095))


def test_a_minority_of_more_bits_does_not_set_the_range():
    assert mapping_of([tiff(widened(grey(seed), 16 if seed < 3 else 12)) for seed in range(12)]) == TWELVE_BITS


def test_a_few_bright_images_within_the_sensors_depth_are_no_outliers():
    dim = [tiff(grey(seed).astype(np.uint16) * 4 + 150) for seed in range(19)]
    assert mapping_of([*dim, *(tiff(widened(grey(seed), 12)) for seed in range(2))]) == TWELVE_BITS


def test_a_bright_class_is_no_outlier():
    assert mapping_of([tiff(widened(grey(seed), 12 if seed < 3 else 9)) for seed in range(9)]) == TWELVE_BITS


@pytest.mark.parametrize("fill", [-9999, -1234.5, np.finfo(np.float32).min, 9.96921e36, 65_535])
@pytest.mark.parametrize("rows", [5, 70])
def test_an_undeclared_fill_is_no_part_of_the_range(fill, rows):
    values = grey() / np.float32(255)
    values[:rows] = fill
    mapping = mapping_of([tiff(values)] * 3)
    image = open_image(tiff(values), "x", value_mapping=mapping)
    assert mapping.value_range == (0, 1) and LOSS not in image.info
    assert np.array_equal(np.asarray(image)[rows:], grey()[rows:])


def test_hot_pixels_neither_spoil_a_photo_nor_vouch_for_one():
    twelve_bits, floats = widened(grey(), 12), grey() / np.float32(255)
    twelve_bits[0, :2], floats[0, :2] = (60_000, 61_000), (40, 50)
    assert loss_of(twelve_bits, (0, 4095)) is None and loss_of(floats) is None
    assert "--value-range" in loss_of(twelve_bits)


def test_16_bits_are_trusted_only_where_fewer_are_ruled_out():
    noise = grey(1).astype(np.uint16)
    assert loss_of(grey() * np.uint16(200) + noise) is None and loss_of(widened(grey() // 16)) is None
    assert loss_of(widened(grey(), 14)) and loss_of(noise + 29_000) and loss_of(np.full((9, 9), np.nan))


def test_fewer_bits_than_the_examples_are_told_from_a_dark_photo():
    assert "fewer bits" in loss_of(widened(grey(), 12), (0, 65_535))
    assert loss_of(widened(grey() // 16), (0, 65_535)) is None


def test_a_declared_depth_holds_among_deeper_examples():
    content = dicom(widened(grey(), 12), bits=12)
    assert np.array_equal(open_image(content, "x", value_mapping=ValueMapping((0, 65_535))), grey())


@pytest.mark.parametrize("opaque", [255, 4095, 65_535])
@pytest.mark.parametrize("kind", ["unassalpha", "assocalpha"])
def test_deep_transparency_lies_on_white(opaque, kind):
    values, expected = with_alpha(widened(picture(0), 12), opaque), picture(0)
    values[:9], expected[:9] = 0, 255
    content = tiff(values, "rgb", extrasamples=[kind])
    assert np.array_equal(open_image(content, "x", value_mapping=TWELVE_BITS), expected)


def test_an_alpha_of_zeros_and_ones_hides_only_its_zeros():
    values, expected = with_alpha(picture(0), 1), picture(0)
    values[:9], expected[:9] = 0, 255
    assert np.array_equal(open_image(by_pillow(values, "PNG"), "x"), expected)


def sgi_16(values, is_compressed):
    planes = np.atleast_3d(values)[::-1].transpose(2, 0, 1).astype(">u2")
    count, height, width = planes.shape
    header = struct.pack(">HBB4H", 474, is_compressed, 2, 2 if count == 1 else 3, width, height, count).ljust(
        512, b"\0"
    )
    if not is_compressed:
        return header + planes.tobytes()
    rows = [struct.pack(">H", 0x80 | width) + row.tobytes() + bytes(2) for plane in planes for row in plane]
    starts = 512 + 8 * len(rows) + len(rows[0]) * np.arange(len(rows))
    return header + np.array([starts, [len(rows[0])] * len(rows)], ">u4").tobytes() + b"".join(rows)


def jpeg_2000(values, **how):
    return pytest.importorskip("imagecodecs").jpeg2k_encode(values, reversible=True, **how)


@pytest.mark.parametrize(
    "write",
    [
        lambda x: sgi_16(x, False),
        lambda x: sgi_16(x, True),
        lambda x: jpeg_2000(x, codecformat="jp2"),
        lambda x: jpeg_2000(x, codecformat="j2k"),
    ],
)
@pytest.mark.parametrize("layout", ["grey", "rgb", "rgba"])
def test_sgi_and_jpeg_2000_keep_their_16_bits(write, layout):
    expected = picture(0)[..., 0] if layout == "grey" else picture(0)
    values = widened(expected, 12)
    content = write(with_alpha(values, 65_535) if layout == "rgba" else values)
    assert mapping_of([content] * 2, ".sgi") == TWELVE_BITS and decoded_bytes(content) >= values.nbytes
    assert np.array_equal(open_image(content, "x", value_mapping=TWELVE_BITS), expected)
    assert "--value-range" in open_image(content, "x").info[LOSS]
    with pytest.raises(UnreadableImageError, match="not a whole image"):
        open_image(content[: len(content) // 2], "x")


def test_colour_jpeg_2000_is_read_by_its_declared_depth_or_the_install_is_named(monkeypatch):
    content = jpeg_2000(widened(picture(0), 12), bitspersample=12)
    image = open_image(content, "x")
    assert np.array_equal(image, picture(0)) and LOSS not in image.info
    monkeypatch.setitem(sys.modules, "imagecodecs", None)
    with pytest.raises(UnreadableImageError, match="pip install imagecodecs"):
        open_image(content, "x")


@pytest.mark.parametrize("kind", ["GIF", "WEBP", "PNG"])
def test_an_animation_gives_its_first_frame_only_on_request(kind):
    content = by_pillow(picture(0), kind, save_all=True, append_images=[Image.fromarray(picture(1))], lossless=True)
    assert "is an animation" in open_image(content, "x").info[LOSS]
    first = open_image(content, "x", value_mapping=ValueMapping(bands=(1, 2, 3)))
    assert np.array_equal(first, picture(0)) and LOSS not in first.info
    assert LOSS not in open_image(by_pillow(picture(0), kind), "x").info


def test_a_cameras_preview_is_no_animation():
    content = by_pillow(picture(0), "MPO", save_all=True, append_images=[Image.fromarray(picture(1))])
    assert LOSS not in open_image(content, "x").info


def peak_of(action):
    """Return the most memory that Python and NumPy held at once."""
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("layout", [{}, {"planarconfig": "separate"}])
def test_only_the_pages_that_are_used_are_decoded(layout):
    stack = np.broadcast_to(np.arange(200, dtype=np.uint16)[:, None, None], (200, 400, 400))
    content, mapping = tiff(stack, compression="zlib", **layout), ValueMapping((0, 255), (77,))
    assert decoded_bytes(content) == 3 * stack[0].nbytes
    assert open_image(content, "x", value_mapping=mapping).getextrema() == (76, 76)
    assert peak_of(lambda: open_image(content, "x", value_mapping=mapping)) < stack.nbytes / 6


def test_a_large_float_image_takes_little_more_than_its_values():
    values = np.tile(np.linspace(0, 1, 3000, dtype=np.float32), (3000, 1))
    content = tiff(values)
    assert peak_of(lambda: open_image(content, "x")) < 1.6 * values.nbytes


@pytest.mark.parametrize(
    ("write", "bytes_per_pixel"),
    [
        (lambda x: tiff(widened(x), "rgb", compression="zlib"), 6),
        (lambda x: png_16(widened(x)), 6),
        (lambda x: by_pillow(x, "JPEG"), 4),
        (lambda x: by_pillow(x, "TIFF"), 4),
        (lambda x: dicom(widened(x[..., 0])), 2),
    ],
)
def test_the_limit_counts_decoded_bytes_before_any_are_decoded(write, bytes_per_pixel, monkeypatch):
    content, size = write(picture(0)), 40 * 48 * bytes_per_pixel
    monkeypatch.setattr(image_limits, "MAX_DECODED_BYTES", size)
    assert open_image(content, "x").size == (48, 40)
    monkeypatch.setattr(image_limits, "MAX_DECODED_BYTES", size - 1)
    without_its_end = content[:-60]
    assert decoded_bytes(without_its_end) == size
    with pytest.raises(ImageTooLargeError, match=f"takes {size:,} bytes once decoded"):
        open_image(without_its_end, "x")


def test_a_size_that_pillow_refuses_counts_as_over_the_limit(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    assert decoded_bytes(by_pillow(grey(), "PNG")) > image_limits.MAX_DECODED_BYTES
    assert decoded_bytes(b"no image") == 0

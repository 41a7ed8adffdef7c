"""One picture, in any format, depth and layout, gives the answer of its plain copy or a refusal, and never another."""

import random
import warnings
import zlib

import numpy as np
import pytest
from PIL import Image

from fsl_fast import FewShotClassifier
from fsl_fast._utils.errors import InputError, UnreadableImageError
from fsl_fast.io.opening import LOSS, decoded_bytes, open_image
from tests.library import pictures
from tests.library.pictures import by_pillow, dicom, indexed, picture, png_16, tiff, tiff_of_pages, widened, with_alpha

pytestmark = pytest.mark.filterwarnings("ignore:The probabilities are a guess")

RGB = {"photometric": "rgb"}
# Each is a suffix, and a function from 8-bit pixels to a file. These declare all that is needed, and must be read.
COLOUR_FORMS = {
    **{
        kind: (suffix, lambda x, kind=kind: by_pillow(x, kind))
        for kind, suffix in {
            "PNG": ".png",
            "BMP": ".bmp",
            "TIFF": ".tif",
            "PPM": ".ppm",
            "JPEG2000": ".jp2",
            "TGA": ".tga",
            "PCX": ".pcx",
            "QOI": ".qoi",
            "SGI": ".sgi",
            "DDS": ".dds",
        }.items()
    },
    "PNG named as JPEG": (".JPG", lambda x: by_pillow(x, "PNG")),
    "WebP": (".webp", lambda x: by_pillow(x, "WEBP", lossless=True)),
    "CMYK": (".tif", lambda x: by_pillow(Image.fromarray(x).convert("CMYK"), "TIFF")),
    "16-bit CMYK": (".tif", lambda x: tiff(widened(with_alpha(255 - x, 0)), "separated")),
    "JPEG 2000 in TIFF": (".tif", lambda x: tiff(x, "rgb", compression="jpeg2000")),
    "WebP in TIFF": (".tif", lambda x: tiff(x, "rgb", compression="webp", compressionargs={"lossless": True})),
    "LERC": (".tif", lambda x: tiff(x, "rgb", compression="lerc")),
    "Zstandard tiles": (".tif", lambda x: tiff(x, "rgb", compression="zstd", tile=(32, 32))),
    "big-endian BigTIFF": (".tif", lambda x: tiff(x, "rgb", bigtiff=True, byteorder=">")),
    "planes": (".tif", lambda x: tiff(x.transpose(2, 0, 1), "rgb", planarconfig="separate")),
    "turned": (".tif", lambda x: tiff(widened(np.rot90(x)), "rgb", extratags=[(274, "H", 1, 6)])),
    "palette": (".tif", lambda x: tiff(indexed(x)[0], "palette", colormap=indexed(x)[1], bigtiff=True, byteorder=">")),
    "a thumbnail first": (".tif", lambda x: tiff_of_pages((x[::4, ::4], RGB | {"subfiletype": 1}), (x, RGB))),
    "an unmarked thumbnail first": (".tif", lambda x: tiff_of_pages((x[::3, ::3], RGB), (x, RGB))),
    "the picture under its thumbnail": (
        ".tif",
        lambda x: tiff_of_pages((x[::4, ::4], RGB | {"subfiletype": 1, "subifds": 1}), (x, RGB | {"metadata": None})),
    ),
    "OME channels": (".ome.tif", lambda x: tiff(x.transpose(2, 0, 1), ome=True, metadata={"axes": "CYX"})),
    "a broken description": (".tif", lambda x: tiff(x, "rgb", description='{"shape": [9, ', metadata=None)),
    "8-bit RGBA": (".tif", lambda x: tiff(with_alpha(x, 255), "rgb")),
    "16-bit RGBA": (".tif", lambda x: tiff(with_alpha(widened(x), 65_535), "rgb")),
    "16 bits, an alpha of 255": (".tif", lambda x: tiff(with_alpha(widened(x), 255), "rgb")),
    "16-bit PNG, an alpha of 255": (".png", lambda x: png_16(with_alpha(widened(x), 255))),
    "floats": (".tif", lambda x: tiff(x.astype(np.float32) / 255, "rgb")),
    "colour DICOM": (".dcm", lambda x: dicom(x, "RGB")),
}
GREY_FORMS = {
    "GIF": (".gif", lambda x: by_pillow(x, "GIF")),
    "16-bit PNG": (".png", lambda x: by_pillow(widened(x), "PNG")),
    "16-bit PNG with alpha": (".png", lambda x: png_16(with_alpha(widened(x), 65_535))),
    "16-bit TIFF with alpha": (".tif", lambda x: tiff(with_alpha(widened(x), 65_535), extrasamples=["unassalpha"])),
    "white is zero": (".tif", lambda x: tiff(255 - x, "miniswhite")),
    "white is zero, 16 bits": (".tif", lambda x: tiff(65_535 - widened(x), "miniswhite")),
    "white is zero, LERC": (".tif", lambda x: tiff(255 - x, "miniswhite", compression="lerc")),
}
DECLARED_12_BITS = {
    "packed": (".tif", lambda x: tiff(widened(x, 12), bitspersample=12)),
    "by its highest value": (".tif", lambda x: tiff(widened(x, 12), extratags=[(281, "H", 1, 4095)])),
    "PGM": (".pgm", lambda x: b"P5 %d %d 4095\n" % x.shape[::-1] + widened(x, 12).astype(">u2").tobytes()),
    "DICOM": (".dcm", lambda x: dicom(widened(x, 12), bits=12)),
    "MONOCHROME1": (".dcm", lambda x: dicom(4095 - widened(x, 12), "MONOCHROME1", 12)),
    "CT with a window": (
        ".dcm",
        lambda x: dicom(
            x * np.uint16(2), RescaleSlope=2, RescaleIntercept=-1000, WindowCenter=-489.5, WindowWidth=1021
        ),
    ),
}
# These leave the range or the bands open. A whole set of one of them settles that, and one file alone may be refused.
OPEN_COLOUR_FORMS = {
    "12-bit RGBA": (".tif", lambda x: tiff(with_alpha(widened(x, 12), 4095), "rgb")),
    "14 bits": (".png", lambda x: png_16(widened(x, 14))),
    "a page a colour": (".tif", lambda x: tiff(x.transpose(2, 0, 1))),
    "six bands in tiles": (".tif", lambda x: tiff(np.dstack([x, 255 - x]), planarconfig="contig", tile=(32, 32))),
    "a palette stack": (".tif", lambda x: tiff(np.stack([indexed(x)[0]] * 2), "palette", colormap=indexed(x)[1])),
}
OPEN_GREY_FORMS = {
    "10 bits": (".tif", lambda x: tiff(widened(x, 10))),
    "12 bits, white is zero": (".tif", lambda x: tiff(4095 - widened(x, 12), "miniswhite")),
    "8 bits in 16": (".png", lambda x: by_pillow(x.astype(np.uint16), "PNG")),
    "signed": (".tif", lambda x: tiff(x.astype(np.int16) * 100 - 2000)),
    "kelvin": (".tif", lambda x: tiff(x.astype(np.float32) / 8 + 280)),
}
NEVER_READ = {
    "CZYX": (".tif", lambda x: tiff(np.stack([x.transpose(2, 0, 1)] * 2, 1), ome=True, metadata={"axes": "CZYX"})),
    "DNG": (".dng", lambda x: tiff(x[::4, ::4], "rgb", extratags=[(50706, "B", 4, (1, 4, 0, 0))])),
    "JPEG XL": (".jxl", lambda x: b"\xff\x0a" + x.tobytes()),
}
CLEAR_FORMS = COLOUR_FORMS | GREY_FORMS | DECLARED_12_BITS
OPEN_FORMS = OPEN_COLOUR_FORMS | OPEN_GREY_FORMS
FORMS = CLEAR_FORMS | OPEN_FORMS | NEVER_READ
STRAYS = (".DS_Store", "Thumbs.db", "._0.png", "notes.md", "desktop.ini", "__MACOSX/0.png", "0.tif.aux.xml")


def pixels_for(form, seed):
    is_grey = form in GREY_FORMS | DECLARED_12_BITS | OPEN_GREY_FORMS
    return picture(seed)[..., 0] if is_grey else picture(seed)


def shown(content, name="x"):
    image = open_image(content, name)
    return np.asarray(image.convert("RGB")).astype(int), image.info.get(LOSS)


def in_rgb(pixels):
    return np.asarray(Image.fromarray(pixels).convert("RGB"))


@pytest.mark.parametrize("form", CLEAR_FORMS)
def test_a_file_that_declares_itself_is_its_picture(form):
    suffix, write = FORMS[form]
    pixels = pixels_for(form, 0)
    content = write(pixels)
    result, loss = shown(content, f"x{suffix}")
    assert loss is None and np.array_equal(result, in_rgb(pixels))
    assert pixels.size / 3 <= decoded_bytes(content) <= 8 * pixels.size


@pytest.mark.parametrize("form", OPEN_FORMS)
def test_a_file_that_leaves_its_reading_open_names_the_flag(form):
    assert "Set --" in shown(FORMS[form][1](pixels_for(form, 0)))[1]


@pytest.mark.filterwarnings("ignore:::PIL.TiffImagePlugin")
@pytest.mark.parametrize("form", FORMS)
def test_a_file_cut_short_is_refused_or_is_still_its_picture(form):
    suffix, write = FORMS[form]
    pixels = pixels_for(form, 0)
    content = write(pixels)
    for length in (9, 140, len(content) // 2, len(content) - 40):
        assert decoded_bytes(content[:length]) >= 0
        try:
            result, loss = shown(content[:length], f"x{suffix}")
        except UnreadableImageError:
            continue
        assert loss or np.array_equal(result, in_rgb(pixels)), length


def write_set(root, forms, strays=()):
    """Write the same pictures twice: in these forms, and plainly. Return the two folders."""
    for index, form in enumerate(forms):
        suffix, write = FORMS[form]
        pixels = pixels_for(form, index)
        for copy, ending, content in (("odd", suffix, write(pixels)), ("plain", ".png", by_pillow(pixels, "PNG"))):
            folder = root / copy / "abc"[index % 3]
            folder.mkdir(parents=True, exist_ok=True)
            (folder / f"{index}{ending}").write_bytes(content)
    for stray in strays:
        path = root / "odd" / stray
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(b"\0\5\x16\7")
    return root / "odd", root / "plain"


def answers(folder):
    """Return the classes and the pixels that the encoder saw, or None for a refusal."""
    model = FewShotClassifier(backbone="pixels", image_size=12, device="cpu")
    try:
        with warnings.catch_warnings(action="error"):
            warnings.filterwarnings("ignore", "(?!.*Set --)")  # only what is said of a single photo is a refusal
            return model.fit(folder).classes_.tolist(), np.asarray(model.embed(folder))
    except (InputError, UserWarning):
        return None


def assert_same(odd, plain):
    assert odd[0] == plain[0] == ["a", "b", "c"]
    np.testing.assert_allclose(odd[1], plain[1], atol=1.01 / 255)


@pytest.mark.parametrize("form", OPEN_FORMS)
def test_a_whole_set_settles_its_reading(form, tmp_path):
    assert_same(*map(answers, write_set(tmp_path, [form] * 6)))


@pytest.mark.parametrize("seed", range(24))
def test_any_mixture_gives_the_clean_answer_or_a_refusal(seed, tmp_path):
    draw = random.Random(seed)
    forms = draw.sample(sorted(COLOUR_FORMS | GREY_FORMS), 6)
    forms[0] = "PNG"  # so that both copies are colour sets
    has_doubt = seed % 2
    if has_doubt:
        forms[draw.randrange(1, 6)] = draw.choice(sorted(DECLARED_12_BITS | OPEN_FORMS | NEVER_READ))
    strays = [f"{draw.choice('abc')}/{name}" for name in draw.sample(STRAYS, 3)]
    odd, plain = map(answers, write_set(tmp_path, forms, strays))
    if odd is not None:
        assert_same(odd, plain)
    elif not has_doubt:
        # Files that declare themselves are refused only for differing in depth, such as floats beside 16 bits.
        assert "floats" in forms, forms


def test_cielab_is_converted():
    pixels = picture(1)
    result, loss = shown(tiff(pictures.in_cielab(pixels), "cielab"))
    # It passes through 8 bits, whose steps in a and b are a few levels of a strong colour.
    assert loss is None and abs(result - pixels).mean() < 1.5


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "WEBP", "16 bits", "a large profile"])
def test_a_wide_gamut_is_converted_to_srgb(kind):
    pixels, profile = picture(2), pictures.icc_profile(pictures.DISPLAY_P3)
    stored = pictures.in_display_p3(pixels)
    if kind == "16 bits":
        content = tiff(widened(stored), "rgb", iccprofile=profile)
    elif kind == "a large profile":
        content = by_pillow(stored, "PNG", icc_profile=profile + bytes(2_000_000))
    else:
        content = by_pillow(stored, kind, icc_profile=profile, lossless=True)
    assert abs(shown(content)[0] - pixels).mean() < 1 < 5 < abs(stored.astype(int) - pixels).mean()


@pytest.mark.parametrize("profile", [pictures.icc_profile(), pictures.icc_profile()[:300], b"none"], ids=len)
def test_an_srgb_or_a_broken_profile_changes_nothing(profile):
    assert np.array_equal(shown(by_pillow(picture(2), "PNG", icc_profile=profile))[0], picture(2))


@pytest.mark.parametrize("is_after_the_pixels", [False, True])
@pytest.mark.parametrize(
    "chunk",
    [
        pictures.png_chunk(b"zTXt", b"Comment\0\0" + zlib.compress(bytes(3_000_000))),
        pictures.png_chunk(b"tEXt", b"Comment\0text")[:-4] + bytes(4),
        pictures.png_chunk(b"pHYs", b"\1"),
    ],
    ids=["large", "a wrong checksum", "too short"],
)
def test_a_png_is_read_upright_whatever_its_metadata(chunk, is_after_the_pixels):
    exif = Image.Exif()
    exif[274] = 6
    content = by_pillow(np.rot90(picture(3)), "PNG", exif=exif)
    place = content.rindex(b"IEND") - 4 if is_after_the_pixels else content.index(b"IDAT") - 4
    assert np.array_equal(shown(content[:place] + chunk + content[place:])[0], picture(3))

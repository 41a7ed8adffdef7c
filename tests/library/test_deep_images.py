"""Images as microscopes, thermal cameras and satellites write them, and others that must not be misread in silence."""

import io
import struct
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageDraw

from fsl_fast import FewShotClassifier, evaluate, train
from fsl_fast._utils.errors import InputError
from fsl_fast.io.load_options import ValueMapping
from fsl_fast.io.opening import open_image
from tests.library.parts import look_alike

pytestmark = pytest.mark.filterwarnings("error", "ignore:The probabilities are a guess")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def colour(kind, number):
    """Its values reach 0 and 255 only in class a, so a range for each image would change the others."""
    pixels = np.asarray(look_alike(kind, number, noise=60))
    return pixels if kind == "a" else pixels // 2 + 20 * (kind == "b")


def png_16(path, values):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header, rows = (
        struct.pack(">IIBBBBB", *values.shape[1::-1], 16, 2, 0, 0, 0),
        (b"\0" + row.astype(">u2").tobytes() for row in values),
    )
    path.write_bytes(
        b"\x89PNG\r\n\x1a\n"
        + chunk(b"IHDR", header)
        + chunk(b"IDAT", zlib.compress(b"".join(rows)))
        + chunk(b"IEND", b"")
    )


def ppm_16(path, values):
    path.write_bytes(b"P6\n# a comment\n%d %d 65535\n" % values.shape[1::-1] + values.tobytes())


def tiff(**how):
    return lambda path, values: tifffile.imwrite(path, values, **{"photometric": "minisblack"} | how)


def by_pillow(kind, **how):
    return lambda path, values: Image.fromarray(values).save(path, kind, **how)


# What is made of 8-bit colour values, how it is written, and whether it is grey.
FORMS = {
    "12 bits in 16": (lambda x: x[..., 0].astype(np.uint16) * 16, tiff(), True),
    "16 bits, big-endian": (lambda x: x[..., 0].astype(np.uint16) * 257, tiff(byteorder=">"), True),
    "a narrow part of 16 bits": (lambda x: x[..., 0].astype(np.uint16) * 4 + 29_000, by_pillow("PNG"), True),
    "signed": (lambda x: x[..., 0].astype(np.int16) * 8 - 1024, tiff(), True),
    "kelvin, compressed": (
        lambda x: x[..., 0].astype(np.float32) / 8 + 280,
        by_pillow("TIFF", compression="tiff_lzw"),
        True,
    ),
    "tiny float64": (lambda x: x[..., 0] * 1e-9, tiff(), True),
    "float colour": (lambda x: x.astype(np.float32) - 100, tiff(photometric="rgb"), False),
    "12-bit colour": (lambda x: x.astype(np.uint16) * 16, tiff(photometric="rgb"), False),
    "12-bit colour PNG": (lambda x: x.astype(np.uint16) * 16, png_16, False),
    "five bands": (lambda x: np.dstack([x, x[..., :2]]).astype(np.uint16) * 64, tiff(planarconfig="contig"), False),
    "five planes": (lambda x: np.dstack([x, x[..., :2]]).transpose(2, 0, 1), tiff(planarconfig="separate"), False),
    "infrared called alpha": (
        lambda x: np.dstack([x, x[..., 1]]).astype(np.uint16) * 16,
        tiff(photometric="rgb"),
        False,
    ),
    "the same in 8 bits": (lambda x: np.dstack([x, x[..., 1] // 2 + 9]), tiff(photometric="rgb"), False),
    "a page a row": (lambda x: np.dstack([x, x]), tiff(), False),
    "ImageJ's short form": (lambda x: x.transpose(2, 0, 1), tiff(imagej=True, truncate=True), False),
    "12-bit PPM": (lambda x: (x.astype(np.uint16) * 16).astype(">u2"), ppm_16, False),
    "a page a channel": (lambda x: x.transpose(2, 0, 1), tiff(), False),
}


def write(root, numbers, make, save, kinds="abc"):
    for kind in kinds:
        Path(root, kind).mkdir(parents=True, exist_ok=True)
        for number in numbers:
            save(Path(root, kind, f"{number}.tif"), make(colour(kind, number)))
    return root


def classifier(**settings):
    return FewShotClassifier(backbone="pixels", device="cpu", **settings)


@pytest.mark.parametrize("form", FORMS)
def test_a_set_is_read_as_its_8_bit_copy(form, caplog):
    make, save, is_grey = FORMS[form]
    plain = (lambda x: x[..., 0] if is_grey else x), by_pillow("PNG")
    expected = classifier().fit(write("plain", range(3), *plain)).embed(write("plain new", [5], *plain, "b"))
    with caplog.at_level("INFO", "fsl_fast"):
        model = classifier().fit(write("deep", range(3), make, save))
    assert "--value-range" in caplog.text or "--bands" in caplog.text
    model.save("file")
    for each in (model, FewShotClassifier.load("file", device="cpu")):
        np.testing.assert_allclose(each.embed(write("new", [5], make, save, "b")), expected, atol=1.01 / 255)
    model.save_embeddings("deep", "deep.npz")
    np.testing.assert_allclose(classifier().fit("deep.npz").predict_proba("new"), model.predict_proba("new"), atol=1e-6)


def test_arrays_and_runs_get_a_range_too():
    make, save, _ = FORMS["12 bits in 16"]
    arrays, labels = [make(colour(kind, n)) for kind in "abc" for n in range(3)], sorted("abc" * 3)
    assert classifier().fit(arrays, labels).summary()["encoder"].endswith("values 0 to 4095")
    with pytest.raises(InputError, match=r"Give value_range=\(0, 4095\)"):
        classifier().embed(arrays)
    model = train("proto", write("deep", range(3), make, save), backbone="linear", episodes=1, value_range="0,5000")
    assert model.run_config.decoding["value_range"] == [0, 5000]
    assert evaluate(None, "deep", backbone="pixels", split="all", episodes=5).accuracy == 1


def test_range_and_bands_can_be_set():
    tifffile.imwrite(
        file := io.BytesIO(),
        np.arange(5, dtype=np.float32).reshape(1, 1, 5) * 100,
        photometric="minisblack",
        planarconfig="contig",
    )
    for bands, expected in (((5, 3, 2), (255, 85, 0)), ((3,), 85), ((3, 4), (85, 170, 0))):
        assert (
            open_image(file.getvalue(), "x", value_mapping=ValueMapping((100, 400), bands)).getpixel((0, 0)) == expected
        )
    with pytest.raises(InputError, match="has 5 bands, and band 6"):
        open_image(file.getvalue(), "x", value_mapping=ValueMapping(None, (6,)))
    for settings in ({"value_range": "5,1"}, {"value_range": 7}, {"bands": [0]}, {"bands": "red"}, {"encoding": "x"}):
        with pytest.raises(InputError, match=r"must be|Unknown encoding"):
            classifier(**settings).fit("anything")


def test_missing_values_and_hot_pixels_do_not_set_the_range():
    def make(pixels):
        values = np.kron(pixels[..., 0], np.ones((4, 4))).astype(np.float32) + 1000
        values[:8], values[50, 50], values[60, 60] = -9999, 1e9, np.nan
        return values

    model = classifier().fit(write("deep", range(2), make, tiff(extratags=[(42113, "s", 0, "-9999")])))
    assert model.summary()["encoder"].endswith("values 1000 to 1255")


@pytest.mark.parametrize("form", ["12 bits in 16", "kelvin, compressed", "a page a channel"])
def test_a_classifier_of_ordinary_photos_gives_no_answer_until_a_flag_settles_it(form):
    model, (make, save, _) = classifier().fit(write("plain", range(2), lambda x: x, by_pillow("PNG"))), FORMS[form]
    write("new", [5], make, save, "b")
    with pytest.warns(UserWarning, match=r"5\.tif has .* Set --"):
        assert model.predict("new").tolist() == [None]
    model.set_params(value_range=(0, 4095) if "12" in form else (280, 312), bands=(1, 2, 3))
    assert model.predict("new").tolist() == ["b"]


def test_a_range_that_flattens_another_cameras_images_is_named():
    model = classifier().fit(write("deep", range(2), *FORMS["12 bits in 16"][:2]))
    with pytest.warns(UserWarning, match="is read as 0 to 4095"):
        assert not any(model.predict(write("thermal", [5], *FORMS["kelvin, compressed"][:2])))


def test_without_its_codecs_a_tiff_is_read_by_pillow_or_the_install_is_named(monkeypatch):
    values = colour("a", 0).astype(np.float32)
    (
        tifffile.imwrite("grey.tif", values[..., 0], compression="lzw"),
        tifffile.imwrite("rgb.tif", values, compression="lzw", photometric="rgb"),
    )

    def missing(*_, **__):
        raise ValueError("<COMPRESSION.LZW: 5> requires the 'imagecodecs' package")

    monkeypatch.setattr(sys.modules["tifffile"].TiffPage, "asarray", missing)
    assert np.array_equal(
        open_image(Path("grey.tif").read_bytes(), "x", value_mapping=ValueMapping((0, 255))), values[..., 0]
    )
    with pytest.raises(InputError, match="pip install imagecodecs"):
        open_image(Path("rgb.tif").read_bytes(), "x")


@pytest.mark.parametrize(("ink", "page"), [("white", 0), ("black", 255)])
def test_a_drawing_on_transparency_shows(ink, page):
    ImageDraw.Draw(image := Image.new("RGBA", (30, 30))).line((3, 3, 25, 20), ink, 2)
    image.save(file := io.BytesIO(), "PNG")
    shown = np.asarray(open_image(file.getvalue(), "x"))
    assert shown[29, 0, 0] == page and np.ptp(shown) == 255


@pytest.mark.parametrize("crop", [False, True])
def test_a_blank_page_with_a_speck_is_a_blank_page(crop):
    page = Image.new("L", (850, 1100), 255)
    page.putpixel((3, 3), 0)
    assert np.ptp(classifier(crop=crop, image_size=24).embed([page])) < 0.01


def test_a_picture_that_the_crop_leaves_blank_is_named():
    ImageDraw.Draw(image := Image.new("RGB", (200, 40), "grey")).ellipse((2, 2, 30, 30), "red")
    with pytest.raises(InputError, match=r"image 0 is blank as the encoder sees it.*without the crop"):
        classifier(crop=True).embed([image])


@pytest.mark.parametrize("orientation", range(1, 9))
def test_malformed_exif_leaves_a_photo_upright(orientation):
    entries = struct.pack("<HHIHH", 274, 3, 1, orientation, 0) + struct.pack("<HHI4s", 282, 2, 3, b"72\0\0")
    stored, files = look_alike("a", 0, size=(32, 16)), [io.BytesIO(), io.BytesIO()]
    stored.save(files[0], "JPEG", exif=b"Exif\0\0II*\0\x08\0\0\0\x02\0" + entries + bytes(4))
    (exif := Image.Exif())[274] = orientation
    stored.save(files[1], "JPEG", exif=exif)
    from PIL.ImageOps import exif_transpose

    assert np.array_equal(open_image(files[0].getvalue(), "x"), exif_transpose(Image.open(files[1])))

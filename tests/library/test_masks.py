"""A file is left out as a mask only when that is certain. Drawings stay, and doubt stops the job."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw

from fsl_fast._utils.errors import InputError
from fsl_fast.classifier.examples import read_labelled, read_unlabelled
from tests.library import parts

SIZE = (96, 96)


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def photo(number):
    return parts.photo(number, SIZE)


def on_white(number):
    image = blank(number)
    image.paste(parts.photo(number, (30, 30)), (30, 30))
    return image


def blank(_):
    return Image.new("RGB", SIZE, "white")


def drawing(number):
    image = blank(number)
    ImageDraw.Draw(image).line(np.random.default_rng(number).integers(5, 90, 8).tolist(), fill="black", width=2)
    return image


def mask(number, colour="white"):
    image = Image.new("RGB", SIZE)
    ImageDraw.Draw(image).ellipse((20 + number, 20, 60, 70), fill=colour)
    return image


def red_mask(number):
    return mask(number, "maroon")


def bicubic(number):
    return mask(number).resize((24, 24)).resize(SIZE, Image.Resampling.BICUBIC)


def bilinear(number):
    return mask(number).resize((48, 48)).resize(SIZE, Image.Resampling.BILINEAR)


def write(layout, count=4):
    for pattern, make in layout.items():
        for number in range(count):
            path = Path("set", pattern.format(number))
            path.parent.mkdir(parents=True, exist_ok=True)
            make(number).save(path)


def counts(path="set"):
    return dict(Counter(read_labelled([path]).as_images().labels))


def queries():
    return [file.path for file in read_unlabelled(["set"]).files]


@pytest.mark.parametrize(
    "layout",
    [
        {"label/label_{}.png": drawing, "arrow/{}.png": drawing},
        {"mask/mask_{}.png": drawing, "arrow/{}.png": drawing},
        {"target/target_{}.png": drawing, "image/image_{}.png": drawing},
        {"images/{}.png": drawing, "unlabeled/{}.png": drawing},
        {"images/{}.jpg": photo, "unlabeled/{}.png": drawing},
        {"manual/m{}.png": drawing, "photo/p{}.jpg": photo},
        {"no_label/a{}.png": blank, "ok/b{}.jpg": photo},
        {"line_segment/s{}.png": drawing, "dog/d{}.jpg": photo},
        {"a/target_{}.png": drawing, "a/img_{}.png": drawing},
        {"a/{}.jpg": drawing, "a/{}.png": drawing, "a/{}_bold.png": drawing},
        {"a/x{}.jpg": photo, "a/x{}_2.jpg": blank, "a/x{}_side.png": on_white, "a/x{}_label.jpg": on_white},
        {"a/{}.jpg": photo, "a/{}1.png": drawing},
    ],
)
def test_drawings_and_further_shots_stay(layout):
    write(layout)
    assert counts() == Counter(pattern.split("/")[0] for pattern in list(layout) * 4)
    assert len(queries()) == 4 * len(layout)


@pytest.mark.parametrize("place", [0, 1, 39])
def test_one_photo_among_drawings_shows_a_class_wherever_it_lies(place):
    write({"label/l{}.png": drawing, "photo/p{}.jpg": photo}, 40)
    photo(0).save(f"set/label/l{place}.png")
    assert counts() == {"label": 40, "photo": 40}


def test_a_file_without_a_namesake_is_not_judged_by_the_others():
    write({"a/x{}.jpg": photo, "a/x{}_mask.png": mask}, 40)
    Path("set/a/x1.jpg").unlink()
    photo(0).save("set/a/x1_mask.png")
    assert "set/a/x1_mask.png" in queries() and counts() == {"a": 40}


@pytest.mark.parametrize("make_photo", [photo, on_white])
@pytest.mark.parametrize(
    ("pattern", "make"),
    [
        ("a/x{}_mask.png", bicubic),
        ("a/x{}_mask.jpg", red_mask),
        ("a/x{}.png", bilinear),
        ("a/x{}_m.png", mask),
        ("a/x{}-roi.png", bicubic),
        ("a/x{}defect.png", mask),
        ("a/x{}_1.png", mask),
        ("a/mask{}.png", mask),
        ("a_mask/x{}.png", mask),
        ("label/x{}.png", mask),
        ("trainannot/x{}.png", mask),
        ("masks/other{}.png", mask),
    ],
)
def test_masks_of_any_make_are_left_out(pattern, make, make_photo):
    write({"a/x{}.jpg": make_photo, "b/y{}.jpg": photo, pattern: make})
    assert counts() == {"a": 4, "b": 4} and len(queries()) == 8


@pytest.mark.parametrize(
    "layout",
    [
        {"label/a{}.png": drawing, "dog/d{}.jpg": photo},
        {"label/{}.png": drawing, "dog/{}.jpg": photo, "cat/{}.jpg": photo},
        {"no_label/{}.png": blank, "ok/{}.jpg": photo},
        {"a/{}.png": drawing, "a/{}_mask.png": mask},
        {"train_masks/a{}a.png": mask, "dog/d1{}.jpg": photo},
    ],
)
def test_doubt_stops_the_job(layout):
    write(layout)
    with pytest.raises(InputError, match=r"look like masks.*If they are masks.*If not"):
        counts()


@pytest.mark.parametrize("source", ["set", "set/labels.csv"])
@pytest.mark.parametrize("cell", ["label/a{}.png", "a{}.png", "label/{}.png"])
def test_a_row_with_a_label_of_its_own_stays(source, cell, caplog):
    caplog.set_level("INFO", "fsl_fast")
    write({f"label/{Path(cell).name}": drawing, "p/{}.jpg": photo})
    folder = "p/" if "/" in cell else ""
    rows = [f"{cell.format(number)},sticker\n{folder}{number}.jpg,field\n" for number in range(4)]
    Path("set/labels.csv").write_text("path,label\n" + "".join(rows))
    assert counts(source) == {"field": 4, "sticker": 4}
    assert "as masks" not in caplog.text

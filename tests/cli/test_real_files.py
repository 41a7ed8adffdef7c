"""Files as users bring them, through each command that reads them."""

import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.library.parts import look_alike, write_look_alikes

NAMES = ["a, [b]", "größe 1", "猫"]
READERS = [
    "predict photos --support good --backbone pixels",
    "predict good --support photos --backbone pixels",
    "fit photos --backbone pixels --out shop",
    "embed photos --backbone pixels --out rows.npz",
    "eval --support good --test photos --backbone pixels",
    "eval --data photos --split all --backbone pixels --episodes 2",
    "train proto --data photos --episodes 1 --image-size 8",
]


@pytest.fixture(autouse=True)
def photos(fslfast):
    write_look_alikes(Path("photos"), NAMES, range(3))
    write_look_alikes(Path("good"), NAMES, range(3, 6))


def embedded(fslfast, source):
    status, _, err = fslfast(f"embed {source} --backbone pixels --out rows.npz --overwrite")
    assert status == 0, err
    with np.load("rows.npz") as stored:
        return dict(stored)


@pytest.mark.parametrize("line", READERS)
def test_a_broken_image_is_named_or_skipped_and_counted(fslfast, line):
    Path("photos/猫/empty.jpg").touch()
    Path("photos/猫/cut.png").write_bytes(Path("photos/猫/0.png").read_bytes()[:900])
    status, out, err = fslfast(line)
    assert (status, out) == (1, "") and "cut.png is not a whole image" in err
    status, _, err = fslfast(f"{line} --skip-broken")
    assert status == 0 and "Images skipped: 2" in err and "empty.jpg" in err


@pytest.mark.parametrize("line", READERS)
def test_a_cut_heic_and_a_huge_image_are_refused(fslfast, line):
    Path("photos/猫/phone.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    assert "phone.HEIC is not a whole image" in fslfast(line)[2]
    Path("photos/猫/phone.HEIC").unlink()
    Path("photos/猫/huge.ppm").write_bytes(b"P5 20000 20000 255 ")
    assert "huge.ppm has over" in fslfast(line)[2]


@pytest.mark.parametrize("name", ["phone.heic", "phone.avif"])
def test_heic_and_avif_are_read(fslfast, name):
    if name.endswith(".heic"):  # nothing that fslfast depends on can write one
        shutil.copy(Path(__file__).with_name(name), name)
    else:
        look_alike("猫", 9, size=(64, 64)).save(name)
    answers = json.loads(fslfast(f"predict {name} --support photos --backbone pixels --json")[1])
    assert answers["predictions"][0]["label"] == "猫"


def test_other_formats_litter_links_and_zips_change_nothing(fslfast):
    clean = embedded(fslfast, "photos")
    exif = Image.Exif()
    exif[0x0112] = 6
    for path, suffix in zip(
        sorted(Path("photos").glob("*/*")), [".JPG", ".jpeg", ".bmp", ".tif", ".webp"], strict=False
    ):
        image = Image.open(path).copy()
        path.unlink()
        if suffix in (".JPG", ".jpeg"):
            image.transpose(Image.Transpose.ROTATE_90).convert("RGBA").save(path.with_suffix(suffix), "PNG", exif=exif)
        else:
            image.save(path.with_suffix(suffix), lossless=True)
    for litter in (
        ".DS_Store",
        "README.md",
        "猫/Thumbs.db",
        "猫/._0.png",
        "__MACOSX/猫/0.png",
        ".ipynb_checkpoints/0.png",
    ):
        Path("photos", litter).parent.mkdir(parents=True, exist_ok=True)
        Path("photos", litter).write_bytes(b"x")
    with zipfile.ZipFile("photos.zip", "w") as archive:
        for path in Path("photos").rglob("*"):
            archive.write(path)
    Path("photos/猫").symlink_to(Path("photos/猫").rename("elsewhere").resolve())
    for source in ("photos", "photos.zip"):
        found = embedded(fslfast, source)
        assert found["labels"].tolist() == sorted(NAMES * 3)
        np.testing.assert_array_equal(found["embeddings"], clean["embeddings"])


def test_splits_are_kept_in_stored_embeddings(fslfast):
    write_look_alikes(Path("set/train"), ["a", "b"], range(2))
    write_look_alikes(Path("set/test"), ["c", "d", "e"], range(2))
    fslfast("embed set --backbone pixels --out rows.safetensors")
    assert json.loads(fslfast("eval --data rows.safetensors --json")[1])["way"] == 3


@pytest.mark.parametrize(
    ("top", "row", "encoding"),
    [
        ("PATH;Label\r\n", "{};{}\r\n\r\n", "utf-8-sig"),
        ("My photos\n\nClass\tFile name\tNote\n", "{1}\t{0}\tok\n", "utf-16"),
        ("", '"{}","{}"\n', "cp1252"),
        ("sep=;\nimage;category\n", " {} ; {} \n;\n", "utf-8"),
    ],
)
def test_a_list_as_people_save_it(fslfast, top, row, encoding):
    entries = [(f"photos\\{name}\\{number}.png", name) for name in NAMES[:2] for number in range(3)]
    Path("list.csv").write_bytes((top + "".join(row.format(*entry) for entry in entries)).encode(encoding))
    source = "list.csv --encoding cp1252" if encoding == "cp1252" else "list.csv"
    found = embedded(fslfast, source)
    assert found["labels"].tolist() == [name for _, name in entries]
    np.testing.assert_array_equal(found["embeddings"], embedded(fslfast, "photos")["embeddings"][:6])
    assert len(json.loads(fslfast(f"predict {source} --support good --backbone pixels --json")[1])["predictions"]) == 6


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,label\nphotos/猫/9.png,cat\n", "Line 2 of list.csv lists photos/猫/9.png"),
        ("photos/猫/0.png,cat,pet\n", "unclear which columns"),
        ("path,label\n", "no rows"),
        ("", "empty"),
    ],
)
def test_an_unusable_list_is_explained(fslfast, text, message):
    Path("list.csv").write_text(text, "utf-8")
    status, _, err = fslfast("predict good --support list.csv --backbone pixels")
    assert status == 1 and message in err

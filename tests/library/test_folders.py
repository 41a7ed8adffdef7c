"""Folders and zips of images, as users have them."""

import io
import shutil
import warnings
import zipfile

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw, ImageOps

from fsl_fast import evaluate, load_run, train
from fsl_fast._utils.errors import InputError
from fsl_fast.datasets import cache
from fsl_fast.datasets.mapped import MappedImages
from fsl_fast.datasets.sources import load_data
from fsl_fast.io import trees
from fsl_fast.io.decoding import Decoding
from fsl_fast.io.opening import open_image
from tests.library.parts import photo, write_classes


def decoded(image, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return Decoding(8, fit="squash").pixels(open_image(file.getvalue(), "any.jpg")).astype(int)


def test_every_kind_of_file_gives_the_picture_of_its_rgb_copy():
    colour = photo(0).quantize(16).convert("RGB")
    grey = colour.convert("L")
    deep = Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)
    exif = Image.Exif()
    exif[0x0112] = 6
    hidden = Image.new("RGBA", (8, 8), (9, 9, 9, 0))
    for image, kind, options, plain in (
        (colour.quantize(16), "GIF", {}, colour),
        (colour.convert("CMYK"), "TIFF", {}, colour),
        (colour.convert("RGBA"), "WEBP", {"lossless": True}, colour),
        (colour.transpose(Image.Transpose.ROTATE_90), "PNG", {"exif": exif}, colour),
        (grey, "BMP", {}, grey),
        (deep, "PNG", {}, grey),
        (grey.convert("1"), "PNG", {}, grey.convert("1")),
        (hidden, "PNG", {}, Image.new("RGB", (8, 8), "white")),
    ):
        assert np.array_equal(decoded(image, kind, **options), decoded(plain.convert("RGB"), "PNG")), (image.mode, kind)


def test_classes_are_the_folders_that_hold_images_in_a_folder_or_a_zip(tmp_path):
    names = ["fruit/apple, red", "fruit/poire é", "train", "果物 [b]"]
    root = write_classes(tmp_path / "all" / "wrapper", names, 2)
    write_classes(root, [".ipynb_checkpoints", "__MACOSX/train"], 1)
    (root / "train" / "0.png").rename(root / "train" / "0.JPG")
    for junk in ("README.md", "train/._0.JPG", "train/Thumbs.db", ".DS_Store"):
        (root / junk).write_text("junk")
    data = load_data(tmp_path / "all")
    assert (data.images.names, data.images.counts) == (names, [2] * 4)
    assert (data.decoding, data.photos) == (Decoding(16, fit="squash"), True)
    zipped = load_data(shutil.make_archive(tmp_path / "packed", "zip", tmp_path / "all"))
    assert zipped.images.names == names and torch.equal(zipped.images.images, data.images.images)
    (root / "linked").symlink_to(root / "train")
    (root / "train" / "circle").symlink_to(root)
    assert load_data(root).images.names == sorted([*names, "linked"])


def test_drawings_on_white_are_recognised_and_turned_only_when_asked(tmp_path):
    for index in range(4):
        page = Image.new("RGB", (105, 90), "white")
        ImageDraw.Draw(page).line([(10, 10), (90, 20 * index)], "black", 4)
        (tmp_path / str(index // 2)).mkdir(exist_ok=True)
        page.save(tmp_path / str(index // 2) / f"{index}.png")
    data = load_data(tmp_path)
    assert data.images.shape == (1, 28, 28) and data.images.images.median() == 0 < data.images.images.max()
    for path in tmp_path.rglob("*.png"):
        ImageOps.colorize(Image.open(path).convert("L"), "blue", "white").save(path)
    assert load_data(tmp_path, None, data.decoding).images.images.median() == 0
    for path in tmp_path.rglob("*.png"):
        Image.open(path).convert("L").save(path)
    plain, turned = (train("proto", tmp_path, episodes=1, rotations=turn).run_config for turn in (None, True))
    assert (plain.num_classes, turned.num_classes) == (2, 8) and turned.settings["mirror"]


def test_classes_are_split_by_name_and_a_run_keeps_its_split(tmp_path):
    root = write_classes(tmp_path / "photos", 20, 3)
    model = train("proto", root, episodes=1, out=tmp_path / "run")
    splits = model.run_config.class_splits
    assert [len(splits[name]) for name in ("train", "val", "test")] == [14, 2, 4]
    assert model.info.num_classes == 14 and model.run_config.settings["query"] == 2
    write_classes(root, [f"new{index}" for index in range(9)], 3)
    with warnings.catch_warnings(action="error"):
        assert evaluate(load_run(tmp_path / "run"), way=13, episodes=2).split == "test"
    with pytest.raises(InputError, match="Use --way 13"):
        evaluate(model, way=14)
    assert train("proto", root, episodes=1, train_on="all").info.num_classes == 29
    with pytest.raises(InputError, match="no longer at"):
        evaluate(model, root.rename(tmp_path / "moved") and None)
    with pytest.warns(UserWarning, match="not a few-shot test"):
        evaluate(model, tmp_path / "moved", split="train", episodes=1)


def test_given_splits_are_kept_and_shared_classes_are_named(tmp_path):
    write_classes(tmp_path, ["Train/a", "Train/b", "valid/c", "test/b", "test/d"], 2)
    with pytest.warns(UserWarning, match="not a few-shot test: b"):
        data = load_data(tmp_path)
    assert [data.split(name).names for name in ("train", "val", "test")] == [["a", "b"], ["c"], ["b", "d"]]
    assert data.split("all").counts == [2, 4, 2, 2]


@pytest.mark.filterwarnings("ignore:Images of")
@pytest.mark.parametrize(
    ("folders", "classes", "tested"),
    [
        (["training/a", "training/b", "testing/c"], ["a", "b", "c"], [2]),
        ([".", "data/train/a", "data/train/b", "data/test/c"], ["a", "b", "c"], [2]),
        (["train/a", "train/b", "test"], ["a", "b"], []),
    ],
    ids=["other spellings", "a cover picture", "an unlabelled test folder"],
)
def test_common_split_layouts(folders, classes, tested, tmp_path):
    data = load_data(write_classes(tmp_path, folders, 2))
    assert (data.images.names, data.classes_in("test")) == (classes, tested)


def test_a_run_is_tested_across_domains_with_its_own_decoding(tmp_path, few_glyphs):
    photos = write_classes(tmp_path, 10, 3)
    on_glyphs, on_photos = train("proto", "glyphs", way=3, episodes=1, image_size=8), train("proto", photos, episodes=1)
    assert evaluate(on_glyphs, photos, episodes=2).image_size == 8
    assert evaluate(on_photos, "glyphs", episodes=2).image_size == 16


def test_the_cache_is_used_until_a_file_changes_or_it_is_damaged(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    caplog.set_level("INFO", "fsl_fast")
    root = write_classes(tmp_path / "photos", 2, 2)
    first = load_data(root).images.images
    assert torch.equal(load_data(root).images.images, first) and len(caplog.records) == 1
    photo(77).save(root / "class00" / "1.png")
    changed = load_data(root).images.images
    assert (changed != first).flatten(1).any(1).tolist() == [False, True, False, False]
    (copy,) = (tmp_path / "cache").rglob("*.bin")
    copy.write_bytes(copy.read_bytes()[:-5])
    assert torch.equal(load_data(root).images.images, changed)


def test_a_large_data_set_streams_from_disk_with_the_same_results(tmp_path, monkeypatch):
    def results():
        model = train("proto", root, episodes=3, rotations=True, device="cpu")
        return model.state_dict(), evaluate(model, episodes=5, rotations=True).accuracies

    root, limit = write_classes(tmp_path, 20, 3), cache.MAX_IN_MEMORY
    monkeypatch.setattr(cache, "MAX_IN_MEMORY", 0)
    assert isinstance(load_data(root).split("train", rotations=True).images, MappedImages)
    streamed = results()
    monkeypatch.setattr(cache, "MAX_IN_MEMORY", limit)
    torch.testing.assert_close(streamed, results(), rtol=0, atol=0)


def test_unusable_files_are_named(tmp_path):
    root = write_classes(tmp_path / "photos", 2, 2)
    whole = (root / "class00" / "0.png").read_bytes()
    for name, content, message in (
        ("cut.png", whole[:200], r"cut\.png is not a whole image"),
        ("empty.jpg", b"", r"empty\.jpg is not a whole image"),
        ("phone.HEIC", b"any", r"phone\.HEIC is not a whole image"),
    ):
        (root / "class01" / name).write_bytes(content)
        with pytest.raises(InputError, match=message):
            load_data(root)
        (root / "class01" / name).unlink()
    with pytest.raises(InputError, match="no folders of images"):
        load_data(root / "class00")
    (tmp_path / "page.zip").write_text("<html>Not found</html>")
    with pytest.raises(InputError, match="not a whole zip"):
        load_data(tmp_path / "page.zip")


def test_what_expands_past_the_limits_is_refused(tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "big.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a/zeros.png", bytes(5000))
    monkeypatch.setattr(trees, "MAX_MEMBER_BYTES", 4999)
    with pytest.raises(InputError, match="expands to over"):
        load_data(tmp_path / "big.zip")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    with pytest.raises(InputError, match="over 200 pixels"):
        load_data(write_classes(tmp_path / "photos", 2, 1))

"""Every file of a folder is used or is left out aloud. No class vanishes, and no mask, bin or split becomes one."""

import json
import os
import shutil
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw

from fsl_fast import FewShotClassifier
from fsl_fast._utils.errors import InputError
from fsl_fast.classifier.examples import read_labelled, read_unlabelled
from fsl_fast.classifier.sorting import folder_name
from fsl_fast.classifier.tasks.good_parts import read_good, read_test
from fsl_fast.datasets.sources import load_data
from fsl_fast.io.load_options import AS_FOUND
from fsl_fast.io.masks import find_masks
from fsl_fast.web.labelling.labels import Labels
from tests.library.parts import look_alike, photo, write_look_alikes

MARKED = Path(os.environ.get("FSLFAST_DATA", "absent")) / "marked"
SIZE = (48, 36)
pytestmark = pytest.mark.filterwarnings("ignore:The probabilities are a guess")


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    caplog.set_level("INFO", "fsl_fast")


def at(path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    return Path(path)


def shoot(*paths, size=SIZE):
    for path in paths:
        photo(list(path.encode()), size).save(at(path))


def blob(number, size=SIZE, mode="L", fill=255):
    image = Image.new(mode, size)
    if number:  # the mask of a good part is empty
        ImageDraw.Draw(image).ellipse((number, 4, number + size[0] // 3, size[1] // 2), fill=fill)
    return image


def counts(path):
    return dict(Counter(read_labelled([path]).as_images().labels))


def rows(path):
    images = read_labelled([path]).as_images()
    splits = images.splits or [None] * len(images.files)
    return sorted(zip((Path(file.path).stem for file in images.files), images.labels, splits, strict=True))


def paths(examples):
    return [file.path for file in examples.files]


@pytest.mark.parametrize(
    ("name", "style"),
    [
        ("{kind}/p{n}_label.bmp", {}),
        ("{kind}/p{n}.png", {"mode": "1", "fill": 1}),
        ("{kind}/p{n}_GT.png", {"fill": 1}),
        ("{kind}/mask_p{n}.tif", {"mode": "I;16", "fill": 3}),
        ("{kind}/p{n}Mask.png", {"size": (20, 20)}),
        ("{kind}/masks/p{n}.png", {"mode": "RGB", "fill": "red"}),
        ("mask/{kind}/p{n}.png", {"size": (96, 72)}),
        ("Ground Truth/{kind}/other{n}.gif", {}),
        ("SegmentationClass/{kind}/p{n}.png", {"mode": "P", "fill": 7}),
    ],
)
def test_masks_are_neither_examples_nor_queries(name, style, caplog):
    photos = [f"set/{kind}/p{n}.jpg" for kind in ("cracked", "good") for n in range(3)]
    shoot(*photos)
    for kind in ("cracked", "good"):
        for n in range(3):
            blob(n, **style).save(at(f"set/{name.format(kind=kind, n=n)}"))
    assert counts("set") == counts(shutil.make_archive("set", "zip", "set")) == {"cracked": 3, "good": 3}
    assert "as masks: 6 (" in caplog.text
    assert paths(read_unlabelled(["set"])) == paths(read_test("set", None, AS_FOUND)) == photos
    with pytest.warns(UserWarning, match="Only the good parts"):
        assert paths(read_good("set", AS_FOUND, "good")) == photos[3:]


def test_masks_that_jpeg_has_blurred_or_that_a_shell_or_a_table_lists():
    photos = [f"set/{n}.jpg" for n in range(3)]
    shoot(*photos, size=(320, 240))
    for n in range(3):
        blob(n + 1, (320, 240)).save(f"set/{n}_mask.jpg")
    everything = sorted(map(str, Path("set").iterdir()))
    Path("list.csv").write_text("".join(f"{path},a\n" for path in everything))
    Path("pairs.csv").write_text("mask,scan,kind\n" + "".join(f"set/{n}_mask.jpg,set/{n}.jpg,a\n" for n in range(3)))
    assert paths(read_good("set", AS_FOUND, "good")) == paths(read_good(everything, AS_FOUND, "good")) == photos
    assert paths(read_labelled(["list.csv"])) == paths(read_labelled(["pairs.csv"])) == photos
    assert paths(read_unlabelled(everything)) == photos


def test_a_class_may_be_called_mask_or_label():
    shoot(*(f"photos/{kind}/{kind}_{n}.png" for kind in ("mask", "no_mask", "label", "cap") for n in range(2)))
    blob(1).save("photos/mask/mask_0_mask.png")
    assert counts("photos") == {"cap": 2, "label": 2, "mask": 2, "no_mask": 2}
    for kind in ("mask", "cat"):
        for n in range(3):
            blob(n + 1).save(at(f"drawings/{kind}/{n}.png"))
    assert counts("drawings") == {"cat": 3, "mask": 3}
    Path("drawings/cat").rename("drawings/images")
    assert counts("drawings") == {"images": 3}
    shoot("deep/cap/0.png")
    dim = np.tile(np.arange(48, dtype=np.uint16) * 9, (36, 1))  # two values, if it is cut to 8 bits
    Image.fromarray(dim).save(at("deep/label/0.png"))
    assert counts("deep") == {"cap": 1, "label": 1}


def test_what_may_be_masks_or_a_class_is_refused():
    shoot("set/bottle/0.jpg", "set/cap/0.jpg")
    blob(1, (90, 20)).save(at("set/label/0.png"))
    with pytest.raises(InputError, match=r"look like masks.*label/0\.png"):
        counts("set")


def test_few_files_of_a_large_set_are_opened():
    shoot("photo.png"), blob(1).save("mask.png")
    opened = []

    def read(name):
        opened.append(name)
        return Path("mask.png" if "mask" in name else "photo.png").read_bytes()

    photos, masks = ([f"{n}/{kind}/{n}.png" for n in range(3000)] for kind in ("images", "masks"))
    assert find_masks(photos, read) == ([], [], []) and not opened
    assert find_masks(photos + masks, read) == (sorted(masks), [], []) and len(opened) <= 32


@pytest.mark.skipif(not MARKED.exists(), reason="needs the marked photos in FSLFAST_DATA")
@pytest.mark.parametrize(("name", "count"), [("leaves", 50), ("streets", 40), ("commutators", 80), ("bottles", 80)])
def test_real_masks_are_found(name, count):
    found = paths(read_unlabelled([MARKED / name]))
    assert len(found) == count and all(path.endswith(".jpg") for path in found)


@pytest.mark.parametrize(
    "folder",
    [
        "$RECYCLE.BIN/S-1-5-21-7",
        "Recycle Bin",
        "$Recycle.Bin",
        "RECYCLER",
        "System Volume Information",
        "#recycle/a",
        "a/@__thumb",
    ],
)
def test_a_systems_folder_is_no_class(folder, caplog):
    shoot("set/a/0.png", "set/trash/0.png", "set/recycled/0.png", f"set/{folder}/0.png", "set/Recycled old/0.png")
    at("set/Recycled old/INFO2").touch()
    assert counts("set") == counts(shutil.make_archive("set", "zip", "set")) == {"a": 1, "recycled": 1, "trash": 1}
    assert len(read_unlabelled(["set"]).files) == 3 and "hidden or of the system: 2 (" in caplog.text


def test_one_line_counts_all_that_is_left_out(caplog):
    shoot("set/a/0.png", "set/b/0.png", "set/_review/0.png")
    for name in ("a/clip.mp4", "docs/paper.pdf", "notes/day 1.md", ".DS_Store"):
        at(f"set/{name}").write_text("x")
    assert counts("set") == {"a": 1, "b": 1}
    assert caplog.messages == [
        "Left out of set, as not in an image format: 3 (a/clip.mp4, docs/paper.pdf, notes/day 1.md); "
        "waiting for review: 1 (_review/0.png); hidden or of the system: 1 (.DS_Store)"
    ]


@pytest.mark.parametrize("top", ["", "train/", "wrapper/fruit/"])
@pytest.mark.parametrize(
    ("file", "message"), [("0.dng", r"0\.dng"), ("day/0.xyz", r"0\.xyz"), ("0", "lost/0"), (".gitkeep", "no images")]
)
def test_a_class_with_no_usable_image_stops_the_job(top, file, message):
    shoot(f"set/{top}a/0.png", f"set/{top}b/0.png")
    at(f"set/{top}lost/{file}").write_bytes(b"unknown")
    for source in ("set", shutil.make_archive("set", "zip", "set")):
        with pytest.raises(InputError, match=message):
            FewShotClassifier(backbone="pixels").fit(source)


@pytest.mark.filterwarnings("ignore:Images skipped")
def test_skipping_broken_images_never_skips_a_whole_class():
    shoot("set/a/0.png", "set/b/0.png")
    at("set/lost/0.png").touch()
    for read in (FewShotClassifier(backbone="pixels", skip_broken=True).fit, partial(load_data, skip_broken=True)):
        with pytest.raises(InputError, match="No image of these classes can be read: lost"):
            read("set")


def test_a_class_is_not_lost_behind_a_broken_link_nor_bad_parts_taken_for_it():
    shoot("set/a/0.png", "set/b/0.png", "parts/other/0.png")
    Path("set/c").symlink_to("unplugged")
    with pytest.raises(InputError, match="set/c is a link that leads nowhere"):
        counts("set")
    at("parts/good/0.xyz").touch()
    with pytest.raises(InputError, match="parts/good looks like a class"):
        read_good("parts", AS_FOUND, "good")


SPLIT_LAYOUTS = ["{split}/{kind}", "{kind}/{split}", "data/{split}2017/images/{kind}", "seg_{split}/seg_{split}/{kind}"]


def write_splits(folder, splits=("train", "val", "test")):
    """Each split has one photo more of each class than the one before."""
    listed = []
    for count, split in enumerate(splits, 2):
        for kind in ("good", "worn"):
            for n in range(count):
                path = f"{folder.format(split=split, kind=kind)}/{split}{kind}{n}.png"
                look_alike(kind, 10 * count + n).save(at(f"set/{path}"))
                listed.append((path, kind, split))
    return listed


def check_parts(source):
    model = FewShotClassifier(backbone="pixels").fit(source)
    assert (model.classes_.tolist(), len(model.ids_), model.evaluate(source)["tested"]) == (["good", "worn"], 4, 8)
    assert len(model.task_.read_calibration(source, None, AS_FOUND, []).files) == 6


@pytest.mark.parametrize("folder", SPLIT_LAYOUTS)
def test_support_is_the_training_part_and_a_test_the_test_part(folder):
    write_splits(folder)
    check_parts("set")
    assert len(read_unlabelled(["set"]).files) == 18


@pytest.mark.filterwarnings("ignore:Only the good parts")
@pytest.mark.parametrize(
    ("folder", "header", "row", "sources"),
    [
        ("photos", "Split,path,label", "{2},{0},{1}", ["set/list.csv", "set"]),
        ("photos", "file,kind,fold", "{0},{1},{2}", ["set/list.csv", "set"]),
        ("{kind}", "path,label,subset", "{0},{1},{2}", ["set/list.csv", "set"]),
        ("{kind}", "path,split", "{0},{2}", ["set"]),
        ("{kind}", "path,split,camera", "{0},{2},c{2}", ["set"]),
        ("{split}", "path,label", "{0},{1}", ["set/list.csv", "set"]),
    ],
)
def test_a_table_gives_splits_too(folder, header, row, sources):
    Path("set").mkdir()
    Path("set/list.csv").write_text("\n".join([header, *(row.format(*entry) for entry in write_splits(folder))]))
    for source in sources:
        check_parts(source)
        assert [Path(path).stem for path in paths(read_good(source, AS_FOUND, "good"))] == ["traingood0", "traingood1"]
        assert len(read_test(source, None, AS_FOUND).files) == 8


def test_stored_embeddings_keep_their_parts_and_val_serves_where_there_is_no_test():
    write_splits("{split}/{kind}", ("train", "valid"))
    for name in ("rows.npz", "rows.safetensors"):
        FewShotClassifier(backbone="pixels").save_embeddings("set", name)
    for source in ("set", "rows.npz", "rows.safetensors"):
        model = FewShotClassifier(backbone="pixels").fit(source)
        assert (len(model.ids_), model.evaluate(source)["tested"]) == (4, 6)


def test_a_splits_name_is_never_a_class():
    shoot("flat/train/0.png", "flat/test/1.png", "years/images/train2017/0.png", "deep/train/images/0.png")
    shoot("deep/valid/images/0.png")
    Path("list.csv").write_text("path,split\nflat/train/0.png,train\nflat/test/1.png,test\n")
    for source in ("flat", "years", "deep", "list.csv"):
        with pytest.raises(InputError, match=r"are splits|has no labels"):
            counts(source)
    for source in ("flat", "list.csv"):
        assert paths(read_good(source, AS_FOUND, "good")) == ["flat/train/0.png"]
    names = ["car", "test tube", "train", "train station"]
    assert list(counts(write_look_alikes(Path("things"), names, [0]))) == names
    shoot("pets/cat/train/0.png", "pets/cat/test/0.png", "pets/dog/0.png", "pets/eel/train/0.png")
    with pytest.raises(InputError, match="have splits, but for: dog"):
        counts("pets")
    Path("list.csv").write_text("path,label,split\nflat/train/0.png,a,train\nflat/test/1.png,b,tset\n")
    with pytest.raises(InputError, match=r"Line 3 .* 'tset' as its split"):
        counts("list.csv")


NAMES = ["dent", "no", "rust"]
BOXES = {("train", "0"): [0, 0], ("train", "1"): [1], ("train", "2"): [2], ("val", "3"): [2], ("val", "4"): [0]}


def yolo(boxes, photos="images/{split}2017", labels="labels/{split}2017"):
    for (split, stem), classes in boxes.items():
        shoot(f"set/{photos.format(split=split)}/{stem}.jpg")
        at(f"set/{labels.format(split=split)}/{stem}.txt").write_text(
            "".join(f"{x} 0.5 0.5 0.2 0.1\n" for x in classes)
        )
    Path("set/data.yaml").write_text(f"names: [{', '.join(NAMES)}]\n")


def darknet(boxes):
    yolo(boxes, "obj", "obj"), Path("set/data.yaml").unlink()
    Path("set/obj.names").write_text("\n".join(NAMES))
    for split in ("train", "val"):
        Path(f"set/{split}.txt").write_text("".join(f"data/obj/{stem}.jpg\n" for own, stem in boxes if own == split))


def coco(boxes, photos="photos", file="annotations/instances_{split}2017.json"):
    for split in ("train", "val"):
        own = {stem: classes for (part, stem), classes in boxes.items() if part == split}
        shoot(*(f"set/{photos.format(split=split)}/{stem}.jpg" for stem in own))
        content = {
            "images": [{"id": int(stem), "file_name": f"{stem}.jpg"} for stem in own],
            "annotations": [{"image_id": int(stem), "category_id": x + 1} for stem in own for x in own[stem]],
            "categories": [{"id": number, "name": name} for number, name in enumerate(["unused", *NAMES])],
        }
        at(f"set/{file.format(split=split)}").write_text(json.dumps(content))


def voc(boxes):
    for (split, stem), classes in boxes.items():
        shoot(f"set/JPEGImages/{stem}.jpg")
        objects = "".join(f"<object><name>{NAMES[x]}</name><part><name>rim</name></part></object>" for x in classes)
        at(f"set/Annotations/{stem}.xml").write_text(f"<annotation>{objects}</annotation>")
        for name, line in ((split, stem), (f"dent_{split}", f"{stem} -1")):
            with at(f"set/ImageSets/Main/{name}.txt").open("a") as file:
                file.write(f"{line}\n")


def labelme(boxes):
    for (split, stem), classes in boxes.items():
        shoot(f"set/{split}/{stem}.jpg")
        Path(f"set/{split}/{stem}.json").write_text(json.dumps({"shapes": [{"label": NAMES[x]} for x in classes]}))


EXPORTS = {
    "yolo": yolo,
    "roboflow yolo": lambda boxes: yolo(boxes, "{split}/images", "{split}/labels"),
    "darknet": darknet,
    "coco": coco,
    "roboflow coco": lambda boxes: coco(boxes, "{split}", "{split}/_annotations.coco.json"),
    "voc": voc,
    "labelme": labelme,
}


@pytest.mark.parametrize("export", EXPORTS)
def test_a_detection_export_gives_its_own_classes(export):
    EXPORTS[export](BOXES)
    expected = [(stem, NAMES[classes[0]], split) for (split, stem), classes in BOXES.items()]
    assert rows("set") == rows(shutil.make_archive("set", "zip", "set")) == expected


@pytest.mark.parametrize("export", EXPORTS)
@pytest.mark.parametrize(("classes", "message"), [([0, 2], r"several: \S*5.jpg.*dent, rust"), ([], r"none: \S*5.jpg")])
def test_an_export_is_refused_unless_each_photo_has_one_class(export, classes, message):
    EXPORTS[export](BOXES | {("val", "5"): classes})
    with pytest.raises(InputError, match=message):
        counts("set")


def test_the_splits_of_an_export_may_share_file_names():
    yolo({("train", "0"): [0], ("val", "0"): [2]})
    assert rows("set") == [("0", "dent", "train"), ("0", "rust", "val")]


def test_class_folders_stay_unless_their_boxes_say_otherwise():
    yolo({("cat", "0"): [0], ("cat", "1"): [0], ("dog", "2"): [0]}, "{split}", "{split}")
    assert counts("set") == {"cat": 2, "dog": 1}
    yolo({("cat", "1"): [2]}, "{split}", "{split}")
    with pytest.raises(InputError, match=r"may be its folders \(cat, dog\) or those of its YOLO"):
        counts("set")


def test_a_table_of_boxes_gives_each_photo_once():
    shoot("set/a.jpg", "set/b.jpg")
    table = Path("set/_annotations.csv")
    table.write_text("filename,class,xmin,ymin\na.jpg,dent,1,2\na.jpg,dent,3,4\nb.jpg,rust,1,2\n")
    assert counts("set") == {"dent": 1, "rust": 1}
    table.write_text(table.read_text() + "b.jpg,dent,5,6\n")
    with pytest.raises(InputError, match=r"b\.jpg has several classes"):
        counts("set")


def test_a_raw_file_beside_its_jpeg_is_left_out_and_one_alone_is_refused(tmp_path):
    folder = write_look_alikes(tmp_path / "camera", "ab", range(2))
    (folder / "a/0.CR2").write_bytes(b"II*\0 raw")
    assert len(FewShotClassifier(backbone="pixels").fit(folder).ids_) == 4
    (folder / "a/7.CR2").write_bytes(b"II*\0 raw")
    with pytest.raises(InputError, match=r"7\.CR2"):
        FewShotClassifier(backbone="pixels").fit(folder)


def test_good_parts_need_not_be_fit_for_a_classifier_but_bad_ones_are_refused():
    shoot("days/day1/0.png", "days/day1/1.png")
    Path("days/day2").mkdir()
    assert len(read_good("days", AS_FOUND, "good").files) == 2
    shoot("days/broken/0.png")
    with pytest.raises(InputError, match="has bad parts too: broken"):
        read_good("days", AS_FOUND, "good")

    yolo({("day1", "0"): [0, 1], ("day1", "1"): [1]}, "{split}", "{split}")
    Path("set/data.yaml").write_text("names: [screw, nut]")
    assert len(read_good("set", AS_FOUND, "good").files) == 2
    Path("set/data.yaml").write_text("names: [scratch, nut]")
    with pytest.raises(InputError, match="scratch"):
        read_good("set", AS_FOUND, "good")


@pytest.mark.parametrize("names", [["bus", "car", "test", "train"], ["invalid", "test", "valid"], ["test1", "test2"]])
def test_class_folders_may_be_named_like_splits(names):
    shoot(*(f"set/{name}/0.png" for name in names))
    assert rows("set") == [("0", name, None) for name in names]


@pytest.mark.parametrize("names", [("dev", "test"), ("val", "holdout"), ("eval", "test"), ("dev", "Evaluation")])
def test_splits_have_rarer_names_too(names):
    write_splits("{split}/{kind}", ("train", *names))
    check_parts("set")


def test_stray_files_are_counted_and_stop_nothing(caplog):
    shoot("set/a/0.png", "set/a/1.png", "set/b/2.png")
    for name in ("reports/x.pdf", "embeddings/x.npy", "clips/x.mp4", "a/calib.raw", "a/notes.hdr", "a/1.txt"):
        at(f"set/{name}").write_text("a cat")
    Path("set/a/0.txt").write_text("1 2 3 4 5")
    assert counts("set") == {"a": 2, "b": 1}
    assert "folders with no image: 3 (clips, embeddings, reports)" in caplog.text


def test_the_labelling_pages_table_is_read_whole_and_as_it_is():
    given = {"train/0.png": "a", "train/1.png": "A", "test/2.png": "NA"}
    shoot(*(f"set/{path}" for path in given))
    labels = Labels(Path("set/labels.csv"), str)
    for path, name in given.items():
        labels.give([path], name)
    assert rows("set/labels.csv") == rows("set") == [("0", "a", None), ("1", "A", None), ("2", "NA", None)]


def test_a_class_that_the_training_part_lacks_is_refused_unless_the_splits_share_none():
    shoot("set/train/good/0.png", "set/train/worn/1.png", "set/val/rare/2.png")
    assert FewShotClassifier(backbone="pixels").fit("set").classes_.tolist() == ["good", "worn"]
    shoot("both/train/good/0.png", "both/train/worn/1.png", "both/val/rare/2.png", "both/val/good/3.png")
    with pytest.raises(InputError, match="lacks classes of its other parts: rare"):
        FewShotClassifier(backbone="pixels").fit("both")
    with pytest.warns(UserWarning, match="Only the good parts"):
        assert paths(read_good("both", AS_FOUND, "good")) == ["both/train/good/0.png"]


def test_no_label_is_sorted_into_a_hidden_folder():
    labels = ["#recycle", "lost+found", "Recycle Bin", "a/Thumbs.db", "__MACOSX", "@eaDir"]
    shoot(*(f"set/{folder_name(label)}/0.png" for label in labels))
    assert sorted(read_labelled(["set"], labels).classes) == sorted(labels)

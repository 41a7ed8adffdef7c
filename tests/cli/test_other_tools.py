"""Labels as other tools write them give what class folders give."""

import json
import os
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pandas
import pytest
import torch

from fsl_fast import FewShotClassifier
from fsl_fast._utils.errors import InputError
from tests.library.parts import clusters, look_alike

PHOTOS = {f"{1000 + 7 * number}": label for number, label in enumerate(["猫", "sea lion", "狗"] * 4)}
NAMES = sorted(set(PHOTOS.values()))


def write(folder, photos=PHOTOS, shift=0):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for name, label in photos.items():
        look_alike(label, int(name) + shift).save(f"{folder}/{name}.png")


def table(path, header, row, photos=PHOTOS, encoding="utf-8"):
    lines = [
        row.format(id=name, label=label, n=number, x=number % 2, hot=",".join(str(int(label == x)) for x in NAMES))
        for number, (name, label) in enumerate(photos.items())
    ]
    Path(path).write_bytes("\n".join([*filter(None, [header]), *lines, ""]).encode(encoding))


def kaggle():
    write("set/train_images"), write("set/test_images", shift=1)
    table("set/train.csv", "id_code,diagnosis", "{id},{label}")
    table("set/test.csv", "id_code", "{id}"), table("set/sample_submission.csv", "id_code,diagnosis", "{id},0")
    return "set/train.csv"


def third_column(heading):
    def make():
        write("set/jpeg")
        table("set/list.csv", f"age,{heading},variety", "{n}.5,{id}.png,{label}")
        return "set/list.csv"

    return make


def roboflow():
    for split, own in (("train", dict(list(PHOTOS.items())[:7])), ("valid", dict(list(PHOTOS.items())[7:]))):
        write(f"set/{split}", own)
        table(f"set/{split}/_classes.csv", ", ".join(["filename", *NAMES]), "{id}.png,{hot}", own)
    Path("set/README.roboflow.txt").write_text("This data set was exported.\nIt has 12 images.\n")


def hugging_face(name, header, row):
    def make():
        write("set/train")
        table(f"set/train/{name}", header, row)
        return f"set/train/{name}"

    return make


def label_studio():
    write("set/photos")
    row = "{n},{x},{label},2026-01-0{x}T10:00:00Z,{n},/data/upload/3/0a1b2c3d-{id}.png,1.{n}"
    table("set/project-3.csv", "annotation_id,annotator,choice,created_at,id,image,lead_time", row)
    return "set/project-3.csv"


def lines(row):
    def make():
        write("set/my photos")
        table("set/train.txt", "", row)
        return "set/train.txt"

    return make


def workbook():
    write("set/photos")
    sheet = (book := openpyxl.Workbook()).active
    for row in (["My photos"], [], ["Bild", "Art"], *([float(name), label] for name, label in PHOTOS.items())):
        sheet.append(row)
    book.save("set/labels.xlsx")
    return "set/labels.xlsx"


def gbk():
    write("set")
    table("set/labels.csv", "文件,类别", "{id}.png,{label}", encoding="gbk")
    return "set/labels.csv"


LAYOUTS = {"kaggle": kaggle, "roboflow": roboflow, "label studio": label_studio, "xlsx": workbook, "gbk": gbk}
LAYOUTS |= {heading: third_column(heading) for heading in ("image_name", "img_path", "image_id")}
LAYOUTS["metadata.csv"] = hugging_face("metadata.csv", "file_name,label", "{id}.png,{label}")
LAYOUTS["metadata.jsonl"] = hugging_face("metadata.jsonl", "", '{{"file_name": "{id}.png", "kind": "{label}"}}')
LAYOUTS |= {"path label": lines("my photos/{id}.png {label}"), "id label": lines("{id}  {label}")}


def embedded(fslfast, source):
    status, _, err = fslfast(f"embed {source} --backbone pixels --out rows.npz --overwrite")
    assert status == 0, err
    with np.load("rows.npz") as stored:
        return sorted(zip(stored["labels"].tolist(), stored["embeddings"].tolist(), strict=True)), err


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_gives_the_labels_of_class_folders(fslfast, layout):
    for name, label in PHOTOS.items():
        write(f"folders/{label}", {name: label})
    own, expected = LAYOUTS[layout](), embedded(fslfast, "folders")[0]
    with zipfile.ZipFile("set.zip", "w") as archive:
        for path in Path("set").rglob("*"):
            archive.write(path)
    flags = "--encoding gbk" if layout == "gbk" else ""
    for source in filter(None, (own, "set", "set.zip")):
        found, said = embedded(fslfast, f"{source} {flags}")
        assert found == expected and "paths from" in said
    line = f"eval --data set --split all --backbone pixels --episodes 3 --json {flags}"
    assert json.loads(fslfast(line)[1])["way"] == 3


@pytest.mark.parametrize("name", ["labels.csv", "train.txt", "test.csv"])
@pytest.mark.parametrize(("encoding", "labels"), [("cp1250", ["gęś", "żółw"]), ("cp1254", ["ağaç", "ışık"])])
def test_polish_and_turkish_labels_are_refused_and_then_read_as_typed(fslfast, name, encoding, labels):
    photos = dict(zip(PHOTOS, labels * 2, strict=False))
    write("set/photos", photos)
    table(f"set/{name}", "file,label", "photos/{id}.png,{label}", photos, encoding)
    for source in (f"set/{name}", "set"):
        status, _, err = fslfast(f"fit {source} --backbone pixels --out x")
        assert status == 1 and f"{name} is not in utf-8" in err and "--encoding" in err
        assert [label for label, _ in embedded(fslfast, f"{source} --encoding {encoding}")[0]] == sorted(labels * 2)


def test_a_note_in_another_encoding_is_named_and_stops_nothing(fslfast):
    write("set")
    table("set/labels.csv", "file,label", "{id}.png,{label}")
    Path("set/notes.txt").write_bytes("Photos by Zoë\n".encode("cp1252"))
    found, said = embedded(fslfast, "set")
    assert {label for label, _ in found} == set(NAMES) and "passed over" in said and "notes.txt is not in utf-8" in said


def test_doubt_is_named_and_settled_by_flags(fslfast):
    write("photos"), write("masks", shift=1)
    table("list.csv", "scan,overlay,kind,side", "photos/{id}.png,masks/{id}.png,{label},{x}", encoding="big5hkscs")
    line = "predict photos/1000.png --support list.csv --backbone pixels --json --encoding big5hkscs"
    assert "Choose one with --path-column" in fslfast(line)[2]
    assert "--label-column one of: 'kind', 'side'" in fslfast(f"{line} --path-column 1")[2]
    assert "no column 'sort'" in fslfast(f"{line} --path-column 1 --label-column sort")[2]
    assert json.loads(fslfast(f"{line} --path-column Scan --label-column kind")[1])["classes"] == NAMES
    assert "is not in ascii" in fslfast(f"{line} --encoding ascii")[2]
    table("ids.csv", "id,label", "{id},{label}")
    assert "may be any of" in fslfast("fit ids.csv --backbone pixels --out x")[2]


def test_one_hot_rows_with_two_ones_or_none_are_named(fslfast):
    write("set")
    for row, message in (
        ("1,1,0", "Line 3 of set/_classes.csv has several classes: a, b"),
        ("0,0,0", "have no label, and are left out: 3"),
    ):
        Path("set/_classes.csv").write_text(f"filename,a,b,c\n1000.png,1,0,0\n1007.png,{row}\n1014.png,0,0,1\n")
        assert message in fslfast("fit set --backbone pixels --out x --overwrite")[2]


def test_splits_are_never_labels_and_notes_never_replace_class_folders(fslfast):
    kaggle()
    Path("set/train.csv").unlink()
    assert "are splits, and no table" in fslfast("fit set --backbone pixels --out x")[2]
    for name, label in PHOTOS.items():
        write(f"folders/{label}", {name: label})
    expected = embedded(fslfast, "folders")[0]
    for header, row in (
        ("file,camera", "{label}/{id}.png,c{x}"),
        ("path,label,probability", "{label}/{id}.png,{x},0.5"),
    ):
        table("folders/notes.csv", header, row)
        assert embedded(fslfast, "folders")[0] == expected


def test_our_own_table_opens_in_excel_and_reads_back_the_same(fslfast):
    names, labels = [os.fsdecode(b"\xff.png"), "é.png", "a\\b.png", "=.png"], [" é", "é", "b ", "b"]
    for name in names:
        look_alike(ascii(name), 0).save(name)
    with pytest.warns(UserWarning, match="guess"):
        FewShotClassifier(backbone="pixels").fit(names, labels).classify(names).save("out.csv")
    assert Path("out.csv").read_bytes().decode().startswith("\ufeffpath,label")
    with pytest.warns(UserWarning, match="guess"):
        assert FewShotClassifier(backbone="pixels").fit("out.csv").predict(names).tolist() == labels


def test_features_as_other_code_leaves_them(fslfast):
    rows, labels = clusters(3, 4)
    expected = FewShotClassifier().fit(rows, labels).predict_proba(rows)
    np.savez("xy.npz", X=rows[:, :, None, None], y=labels, notes=np.array([{}] * 12))
    for given in (
        pandas.Series(list(rows)),
        pandas.Series(rows.tolist()),
        rows[:, :, None, None],
        list(torch.tensor(rows)[:, :, None, None]),
    ):
        np.testing.assert_allclose(FewShotClassifier().fit(given, labels).predict_proba(given), expected, atol=1e-6)
    np.testing.assert_allclose(FewShotClassifier().fit("xy.npz").predict_proba("xy.npz"), expected, atol=1e-6)
    np.savez("objects.npz", X=rows, y=labels.astype(object))
    with pytest.raises(InputError, match=r"Save it as np.array\(y, dtype=str\)"):
        FewShotClassifier().fit("objects.npz")
    write("photos")
    assert (
        FewShotClassifier(backbone="pixels").save_embeddings(sorted(Path("photos").iterdir())[:5], "five.npz")["rows"]
        == 5
    )


NUMBERED = {str(number): NAMES[number % 3] for number in (4, 0, 7, 2, 5, 1, 8, 3, 6)}


def test_numbered_files_are_taken_from_the_tables_own_folder_and_column(fslfast):
    for name, label in NUMBERED.items():
        write(f"folders/{label}", {name: label})
    expected = embedded(fslfast, "folders")[0]
    write("set/train", NUMBERED), write("set/test", dict.fromkeys(map(str, range(20)), "other"))
    table("set/train.csv", ",id,label", "{n},{id},{label}", NUMBERED)
    table("set/test.csv", "id,sex", "{id},s{x}", NUMBERED)
    assert embedded(fslfast, "set/train.csv")[0] == embedded(fslfast, "set")[0] == expected
    line = "fit set/train.csv --backbone pixels --out x"
    table("set/train.csv", "id,image_id,label", "{n},{id},{label}", NUMBERED)
    assert "--path-column" in fslfast(line)[2]
    table("set/train.csv", "id,label", "{id},{label}", {"gone": "a"} | NUMBERED)
    assert "lists gone, which is not there" in fslfast(line)[2]
    table("set/train.csv", "id,label", "{id},{label}", NUMBERED), Path("set/train/5.png").unlink()
    assert "lists 5, which is not there" in fslfast(line)[2]
    table("set/train.csv", "id,label", "x/train/{id}.png,{label}", {"12": "a", "13": "b"})
    assert "which is not there" in fslfast(line)[2]
    table("set/train.csv", "id,label", "img{id},{label}", NUMBERED), Path("set/test.csv").unlink()
    assert "are splits, and no table" in fslfast("fit set --backbone pixels --out x")[2]


def test_a_table_beside_class_folders_replaces_them_only_whole_and_aloud(fslfast):
    for name, label in NUMBERED.items():
        write(f"folders/{label}", {name: label})
    expected = embedded(fslfast, "folders")[0]
    Path("folders/classes.csv").write_text("id,class\n0,a\n1,b\n2,c\n")
    Path("folders/sea lion/notes.csv").write_text("file,lighting\n0.png,dark\n3.png,light\n6.png,dark\n")
    assert embedded(fslfast, "folders")[0] == expected
    table("folders/labels.csv", "file,label", "{id}.png,{x}", NUMBERED)
    found, said = embedded(fslfast, "folders")
    assert {label for label, _ in found} == {"0", "1"} and "not the names of the folders" in said


def test_odd_labels_are_read_or_named(fslfast):
    write("set")
    table("set/_classes.csv", "filename,bottle,cap,label", "{id}.png,{hot}")
    assert {label for label, _ in embedded(fslfast, "set")[0]} == {"bottle", "cap", "label"}
    table("set/_classes.csv", "file,label", "{id}.png,A{x}A类", encoding="gbk")
    assert "not in utf-8" in fslfast("fit set --backbone pixels --out x")[2]
    assert {label for label, _ in embedded(fslfast, "set --encoding gbk")[0]} == {"A0A类", "A1A类"}
    Path("set/_classes.csv").write_text('image,choice\n1000.png,a\n1007.png,"{""choices"": [""a"", ""b""]}"\n')
    assert "Line 3 of set/_classes.csv has several classes" in fslfast("fit set --backbone pixels --out x")[2]


def test_a_measurement_is_never_taken_for_the_labels(fslfast):
    write("set")
    table("set/list.csv", "file,age,kind", "{id}.png,{n}.5e1,{label}")
    Path("set/list.csv").write_bytes(Path("set/list.csv").read_bytes().replace(b",3.5e1", b",n/a"))
    assert {label for label, _ in embedded(fslfast, "set/list.csv")[0]} == set(NAMES)
    table("set/list.csv", "file,age,kind", "{id}.png,{n}.5,")
    assert "--label-column" in fslfast("fit set/list.csv --backbone pixels --out x")[2]

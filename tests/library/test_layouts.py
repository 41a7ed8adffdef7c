"""Published data sets, stored embeddings and class metadata, as small files in their real layouts."""

import os
import pickle
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import scipy.io
import torch

from fsl_fast import evaluate, train
from fsl_fast._utils.errors import InputError
from fsl_fast.datasets.metadata import with_metadata
from fsl_fast.datasets.sources import load_data
from fsl_fast.io.metadata import read_metadata
from fsl_fast.io.tables import read_text
from tests.library.parts import photo, write_classes

SHARED = Path(os.environ.get("FSLFAST_DATA", "absent"))
SPLITS = {"train": ["n01", "n02"], "val": ["n03"], "test": ["n04", "n05"]}


def assert_split(data):
    assert {split: data.split(split).names for split in SPLITS} == SPLITS
    assert set(data.images.counts) == {2} and not data.splits_drawn


def seed_of(label, number):
    return 10 * int(label[1:]) + number


def assert_pictures(data):
    expected = [data.decoding.pixels(photo(seed_of(label, n))) for label in data.images.names for n in range(2)]
    assert np.array_equal(data.images.images, expected)


@pytest.mark.parametrize(
    ("header", "row", "encoding"),
    [
        ("filename,label", "{file},{label}", "utf-8"),
        ("miniImageNet, é\r\n\r\nLabel;File Name\r", "{label};images\\{file}\r", "utf-8-sig"),
        ("FILENAME\tLABEL", "{file}\t{label}\n", "utf-16"),
    ],
)
def test_mini_imagenet_as_lists_beside_a_flat_folder(header, row, encoding, tmp_path, monkeypatch):
    root = tmp_path / "miniImageNet"
    (root / "images").mkdir(parents=True)
    for split, labels in SPLITS.items():
        files = {f"{label}000{n}.png": (label, n) for label in labels for n in range(2)}
        lines = [row.format(file=file, label=label) for file, (label, _) in files.items()]
        (root / f"{split}.csv").write_bytes("\n".join([header, *lines]).encode(encoding))
        for file, which in files.items():
            photo(seed_of(*which)).save(root / "images" / file)
    monkeypatch.setenv("FSLFAST_DATA", str(tmp_path))
    data = load_data("miniImageNet")
    assert data.name == "mini-imagenet"
    assert_split(data), assert_pictures(data)
    (root / "images" / "n040001.png").unlink()
    with pytest.raises(InputError, match=r"test\.csv lists .*n040001\.png, which is not there"):
        load_data("mini-imagenet")


@pytest.mark.parametrize("protocol", [2, 5])
def test_mini_imagenet_as_pickles(protocol, tmp_path):
    for split, labels in zip(("train", "validation", "test"), SPLITS.values(), strict=True):
        images = np.stack([photo(seed_of(label, n)) for n in range(2) for label in labels])
        rows = {label: [place, place + len(labels)] for place, label in enumerate(labels)}
        content = pickle.dumps({"image_data": images, "class_dict": rows}, protocol)
        (tmp_path / f"mini-imagenet-cache-{split}.pkl").write_bytes(content)
    assert_split(load_data(tmp_path)), assert_pictures(load_data(tmp_path))


def test_a_pickle_cannot_run_code_and_an_error_page_is_no_data(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    for content, message in ((pickle.dumps(MakesAFolder()), "may only hold arrays"), (b"<html>", "Fetch it again")):
        (tmp_path / "mini-imagenet-cache-train.pkl").write_bytes(content)
        with pytest.raises(InputError, match=message):
            load_data(tmp_path)
    assert not (tmp_path / "made").exists()


def test_cifar_fs_as_class_lists(tmp_path):
    write_classes(tmp_path / "cifar100" / "data", [label for labels in SPLITS.values() for label in labels], 2)
    (lists := tmp_path / "cifar100" / "splits" / "bertinetto").mkdir(parents=True)
    for split, labels in SPLITS.items():
        (lists / f"{split}.txt").write_text("\r\n".join(labels))
    assert_split(load_data(tmp_path))


def test_cub_and_its_attributes(tmp_path):
    root, names = tmp_path / "CUB_200_2011", [f"00{number}.Bird_{number}" for number in range(1, 9)]
    write_classes(root / "images", names, 2)
    (root / "attributes").mkdir()
    (root / "classes.txt").write_text("".join(f"{number} {name}\n" for number, name in enumerate(names, 1)))
    attributes = root / "attributes" / "class_attribute_labels_continuous.txt"
    attributes.write_text("".join(f"{number}.0 0.5\n" for number in range(1, 9)))
    data = with_metadata(load_data(tmp_path), attributes)
    firsts = [data.split(split).metadata[:, 0].tolist() for split in ("train", "val", "test")]
    assert firsts == [[1, 3, 5, 7], [2, 6], [4, 8]]


def test_xlsa17_counts_from_one_and_joins_by_name(tmp_path):
    names, labels = ["n05", "n01", "n03", "n02", "n04"], np.arange(1, 6).repeat(3)
    features = np.stack([labels, np.arange(15)]).astype(np.float64)
    scipy.io.savemat(tmp_path / "res101.mat", {"features": features, "labels": labels[:, None]})
    places = {"trainval": [4, 5, 7, 8, 10, 11], "val": [7, 8, 9], "test_unseen": [1, 2, 13, 14]}
    stored = {f"{key}_loc": np.array(rows)[:, None] for key, rows in places.items()}
    stored |= {"allclasses_names": np.array(names, dtype=object)[:, None], "att": np.arange(1.0, 6)[None]}
    scipy.io.savemat(tmp_path / "att_splits.mat", stored)
    data = with_metadata(load_data(tmp_path), tmp_path / "att_splits.mat")
    assert_split(data)
    assert data.split("test").images.tolist() == [[5, 12], [5, 13], [1, 0], [1, 1]]
    assert torch.equal(data.images.metadata[:, 0], data.images.images[::2, 0])


def test_embeddings_in_each_format_train_and_test(tmp_path):
    labels = np.tile(np.arange(20), 4)
    rows = (np.eye(20)[labels] + 0.1 * np.random.default_rng(0).normal(size=(80, 20))).astype(np.float16)
    np.save(tmp_path / "rows.npy", rows.astype(np.float64)), np.save(tmp_path / "labels.npy", labels)
    np.savez(tmp_path / "rows.npz", features=rows, labels=labels.astype(str))
    safetensors.torch.save_file(
        {"embeddings": torch.from_numpy(rows), "labels": torch.from_numpy(labels)}, tmp_path / "rows.safetensors"
    )
    results = {
        evaluate(None, tmp_path / f"rows.{kind}", episodes=9).accuracies for kind in ("npy", "npz", "safetensors")
    }
    assert len(results) == 1 and min(results.pop()) > 0.9
    result = evaluate(train("proto", tmp_path / "rows.npz", episodes=2), episodes=2)
    assert (result.backbone, result.image_size) == ("linear", None)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"embeddings": [[0, 1], [2, np.nan]], "labels": [0, 1]}, "Row 1 of .* NaN"),
        ({"embeddings": [[0, 1], [2, 3]], "labels": [0]}, "as many labels"),
        ({"embeddings": np.array([[0, 1], [2]], dtype=object), "labels": [0, 1]}, "different widths"),
        ({"x": [[0.0]]}, "must hold 'embeddings' and 'labels', and holds: x"),
        ({"embeddings": [[0.0]], "labels": [0], "splits": ["dev"]}, "the split 'dev'"),
    ],
)
def test_unusable_embeddings_are_explained(arrays, message, tmp_path):
    np.savez(tmp_path / "rows.npz", **arrays)
    with pytest.raises(InputError, match=message):
        load_data(tmp_path / "rows.npz")


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("café,0.5,-1\nb,2,3.25\n", "utf-8"),
        ("class,v0,v1\r\ncafé,0.5,-1\r\n\r\nb,2,3.25\r\n,,\r\n", "utf-8-sig"),
        ("Birds of 2024;;\n\nKlasse;x;y\ncafé;0,5;-1\nb;2;3,25\n", "utf-8-sig"),
        ("CLASS\t0\t1\ncafé\t0.5\t-1\nb\t2\t3.25\n", "utf-16"),
        ("class,notes,x,y\ncafé,rare,0.5,-1\nb,,2,3.25\n", "utf-8"),
        (",v0,v1,label\n0,0.5,-1,café\n1,2,3.25,b\n", "utf-8"),
        ('name,x,y\n"café","0,5","-1"\n"b","2","3,25"\n', "utf-8"),
    ],
)
def test_metadata_as_people_save_it(text, encoding, tmp_path):
    (tmp_path / "vectors.csv").write_bytes(text.encode(encoding))
    assert read_metadata(tmp_path / "vectors.csv").vectors == [("café", [0.5, -1]), ("b", [2, 3.25])]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,1,2\n", "no row for these classes .*: b"),
        ("a,1,2\nb,3,4\na,5,6\n", "more than one row for: a"),
        ("a,1,2\nb,3\n", "Line 2 .* has nothing where a number belongs"),
        ("a,1,2\nb,3,n/a\n", "Line 2 .* 'n/a'"),
        ('a,"1,200",2\nb,3,4\n', "Line 1 .* thousands"),
        ("a,1,2\nb\0,3,4\n", "not text"),
        ("", "empty"),
    ],
)
def test_unusable_metadata_is_explained(text, message, tmp_path):
    (tmp_path / "vectors.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        with_metadata(load_data(write_classes(tmp_path / "photos", ["a", "b"], 1)), tmp_path / "vectors.csv")


@pytest.mark.skipif(not (SHARED / "cub").exists(), reason="needs CUB's attribute files under FSLFAST_DATA")
def test_cubs_two_attribute_files_agree_once_joined_by_name():
    text, mat = (
        read_metadata(SHARED / "cub" / name).vectors
        for name in ("class_attribute_labels_continuous.txt", "att_splits.mat")
    )
    assert [name for name, _ in text] != [name for name, _ in mat] and len(text) == 200
    cosines = torch.cosine_similarity(*(torch.tensor([row for _, row in sorted(vectors)]) for vectors in (text, mat)))
    assert cosines.min() > 0.999


@pytest.mark.parametrize("label", ["猫", "犬", "€5", "größe", "−0.5"])
def test_utf_8_is_never_taken_for_windows_1252(label):
    for rows in range(1, 40):
        text = "path,label\n" + "".join(f"photos/{number}.png,{label}\n" for number in range(rows))
        assert read_text(text.encode(), "list") == text


@pytest.mark.parametrize(
    "text",
    [
        ",0,1,2\ncat,1,0,2\ndog,0,1,3\n",
        "animal,1,2,3\ncat,1,0,2\ndog,0,1,3\n",
        "id,class,a,b,c\n7,cat,1,0,2\n8,dog,0,1,3\n",
        "class,a,b,c\ncat,True,no,2\ndog,FALSE,yes,3\n",
    ],
)
def test_metadata_as_programs_export_it(text, tmp_path):
    (tmp_path / "vectors.csv").write_text(text)
    assert read_metadata(tmp_path / "vectors.csv").vectors == [("cat", [1, 0, 2]), ("dog", [0, 1, 3])]

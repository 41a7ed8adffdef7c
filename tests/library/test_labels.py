"""What counts as a label and as an example, in a table and in Python."""

import unicodedata
from pathlib import Path

import numpy as np
import openpyxl
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset
from torchvision.datasets import ImageFolder
from torchvision.transforms import ToTensor

from fsl_fast import FewShotClassifier
from fsl_fast._utils.errors import InputError
from fsl_fast.classifier.examples import read_labelled
from fsl_fast.classifier.tasks.good_parts import read_good
from fsl_fast.io.class_names import read_class_names
from fsl_fast.io.load_options import AS_FOUND, LoadOptions
from fsl_fast.io.metadata import read_metadata
from fsl_fast.io.spellings import common_spellings
from tests.library.parts import clusters, look_alike, photo, write_look_alikes

pytestmark = pytest.mark.filterwarnings("ignore:The probabilities are a guess")
DECOMPOSED = unicodedata.normalize("NFD", "café")


@pytest.fixture(autouse=True)
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("set").mkdir()
    for number in range(6):
        photo(number).save(f"set/p{number}.png")


def write_table(labels, name="list", start=0):
    lines = [f"p{number}.png,{label}" for number, label in enumerate(labels, start)]
    Path(f"set/{name}.csv").write_text("\n".join(["file,label", *lines]), "utf-8")
    return f"set/{name}.csv"


def labels_of(source, known=(), **options):
    return list(read_labelled([source], known, LoadOptions.of(**options)).as_images().labels)


def write_workbook(sheets):
    book = openpyxl.Workbook()
    for title, (state, rows) in sheets.items():
        sheet = book.create_sheet(title)
        sheet.sheet_state = state
        for row in rows:
            sheet.append(row)
    book.save("set/list.xlsx")
    return "set/list.xlsx"


@pytest.mark.parametrize(
    ("usual", "other"),
    [
        ("crazing", "Crazing"),
        ("OK", "ok"),
        ("1", "1.0"),
        ("café", DECOMPOSED),
        ("sea lion", "\u00a0Sea  lion\u200b"),
        ("Type A", "type a"),
        ("é", DECOMPOSED[3:]),
    ],
)
def test_a_class_takes_its_commonest_spelling(usual, other, caplog):
    caplog.set_level("INFO", "fsl_fast")
    table = write_table([other, usual, usual, "z", "z", "z"])
    assert labels_of(table) == [usual] * 3 + ["z"] * 3 and sorted(labels_of("set")) == sorted(labels_of(table))
    assert f"as {usual!r}" in caplog.text
    assert labels_of(write_table([other, "z"]), known=[usual, "z"]) == [usual, "z"]


def test_spellings_are_joined_across_the_tables_of_a_folder():
    write_table(["mug", "mug", "cup"], "train"), write_table(["Mug", "CUP", "cup"], "test", start=3)
    assert sorted(labels_of("set")) == ["cup"] * 3 + ["mug"] * 3


@pytest.mark.parametrize("pair", [["A", "a"], ["BB", "Bb"], ["CO", "Co"], ["letter Ж", "letter ж"]])
def test_the_case_of_a_lone_letter_is_refused_until_the_column_is_named(pair):
    for source in (write_table(pair * 3), "set"):
        with pytest.raises(InputError, match="--label-column"):
            labels_of(source)
        assert sorted(set(labels_of(source, label_column="label"))) == pair


@pytest.mark.parametrize("cell", ["#N/A", "#DIV/0!", "#NAME?", "#REF!", "#NV", "#¡VALOR!", "Err:502", "<NA>"])
def test_a_spreadsheets_error_is_no_label(cell):
    labels = ["#1", cell, "none"]
    rows = [["file", "label"], *([f"p{number}.png", label] for number, label in enumerate(labels))]
    for source in (write_table(labels), write_workbook({"labels": ("visible", rows)})):
        with pytest.warns(UserWarning, match="have no label, and are left out: 3"):
            assert labels_of(source) == ["#1", "none"]
    assert labels_of(write_table(["NA", "EU"])) == ["NA", "EU"]


@pytest.mark.parametrize("cell", ["NA", "N/A", "nan", "NULL"])
def test_a_word_that_may_mean_no_label_is_refused_until_the_column_is_named(cell):
    for source in (write_table([cell, "Ca", "K"]), "set"):
        with pytest.raises(InputError, match="empty those cells"):
            labels_of(source)
    assert labels_of("set/list.csv", label_column="label") == [cell, "Ca", "K"]


def test_the_sheet_that_is_read_is_the_visible_one_that_lists_images():
    old, new = ([["file", "label"], ["p0.png", label]] for label in ("old", "new"))
    notes = ("visible", [["Photos of March"], ["By", "Ann"]])
    for state in ("hidden", "veryHidden"):
        assert labels_of(write_workbook({"old": (state, old), "notes": notes, "new": ("visible", new)})) == ["new"]
    with pytest.raises(InputError, match=r"Several sheets .* old, new"):
        labels_of(write_workbook({"old": ("visible", old), "new": ("visible", new)}))
    with pytest.raises(InputError, match=r"No visible sheet .* notes"):
        labels_of(write_workbook({"old": ("hidden", old), "notes": notes}))


def test_measurements_are_no_classes():
    rows, _ = clusters(2, 3)
    np.savez("rows.npz", X=rows, y=np.arange(6) / 2)
    for given in ((rows, np.arange(6) / 2), (rows, [0.5, 1] * 3), (rows, torch.arange(6) / 4), ("rows.npz",)):
        with pytest.raises(InputError, match="Unknown label type: continuous"):
            FewShotClassifier().fit(*given)
    assert FewShotClassifier().fit(rows, [0.0, 7.0] * 3).classes_.tolist() == [0, 7]
    with pytest.raises(InputError, match="holds measurements"):
        labels_of(write_table(np.arange(6) + 0.25))
    assert labels_of(write_table(["1.1", "1.2"] * 3)) == ["1.1", "1.2"] * 3


@pytest.mark.parametrize("file", ["names.csv", "names.txt"])
def test_a_header_is_never_a_class(file):
    for text in ("id,name\n", "Name;Class ID", "name\n"):
        Path(file).write_text(text)
        with pytest.raises(InputError, match="only a header"):
            read_class_names(file)
    for text in ("id,name\n1,cap\n2,label\n3,#N/A\n4,cork", "cap,label,cork", "cap\nlabel\ncork"):
        Path(file).write_text(text)
        assert read_class_names(file) == ["cap", "label", "cork"]


def test_a_table_that_has_lost_its_names_gives_no_numbers_for_classes():
    Path("table.csv").write_text("id\n1\n2\n")
    with pytest.raises(InputError, match="only numbers"):
        read_class_names("table.csv")
    Path("table.csv").write_text("legs,weight\n4,350.5\n2,40\n")
    with pytest.raises(InputError, match="no column of class names: its first is headed 'legs'"):
        read_metadata(Path("table.csv"))
    Path("table.csv").write_text("class_id,weight\n4,350.5\n2,40\n")
    assert read_metadata(Path("table.csv")).vectors == [("4", [350.5]), ("2", [40])]


def test_full_width_letters_and_a_full_stop_make_no_other_class():
    full_width = "".join(chr(0xFEE0 + ord(letter)) for letter in "mug")
    labels = ["mug", "mug", "mug.", full_width, "x²", "x2", "v1.", "v1"]
    spellings = common_spellings(labels, "table", trusts_letters=False)
    assert [spellings[label] for label in labels] == ["mug"] * 4 + labels[4:]


@pytest.mark.parametrize("text", ["name,a,b\n,1,2\n,3,4\n", "name,a,b\n#N/A,1,2\n,3,4\ncat,5,6\n"])
def test_metadata_without_names_says_so(text):
    Path("vectors.csv").write_text(text)
    with pytest.raises(InputError, match="have no class name in column 1: 2, 3"):
        read_metadata(Path("vectors.csv"))


def test_a_grey_frame_as_wide_as_an_embedding_is_not_taken_for_embeddings(dinov2):
    support = write_look_alikes(Path("support"), "ab", range(5))
    model = FewShotClassifier(backbone=dinov2[0], method="proto").fit(support)
    frame = np.asarray(look_alike("a", 9, noise=3, size=(model.n_features_in_, 24)).convert("L"))
    for given in (frame, frame / 255, frame.astype(np.uint16) * 9, torch.tensor(frame / 4 - 30), frame[:, 1:]):
        with pytest.raises(InputError, match=r"Give one image as \[image\]"):
            model.predict(given)
    with pytest.raises(InputError, match="one image of many bands"):
        model.predict(np.dstack([frame] * 6))
    assert len(model.predict([frame])) == 1
    for own in (model, FewShotClassifier(backbone="pixels").fit(support)):
        assert own.predict(own.embed(support)).tolist() == own.predict(support).tolist()


class Endless(Dataset):
    """Like many a user's, it raises no IndexError."""

    def __init__(self, items):
        self.items = items

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.items[index % len(self)]


def test_a_dataset_gives_what_its_folder_gives():
    root = write_look_alikes(Path("support"), ["good", "worn"], range(3))
    images, labels = [Image.open(path) for path in sorted(root.glob("*/*"))], [0, 0, 0, 1, 1, 1]
    by_folder = FewShotClassifier(backbone="pixels").fit(root)
    expected = by_folder.predict_proba(root)
    pixels = torch.stack([ToTensor()(image) for image in images])
    for dataset in (
        ImageFolder(root),
        ImageFolder(root, ToTensor()),
        Subset(ImageFolder(root), range(6)),
        TensorDataset(pixels, torch.tensor(labels)),
        Endless([[np.asarray(image), label] for image, label in zip(images, labels, strict=True)]),
        Endless([{"image": image, "label": label} for image, label in zip(images, labels, strict=True)]),
    ):
        model = FewShotClassifier(backbone="pixels").fit(dataset)
        assert model.classes_.tolist() == [0, 1] and model.score(dataset) == 1
        np.testing.assert_allclose(model.predict_proba(dataset), expected, atol=1e-6)
    for dataset in (Endless(images), TensorDataset(pixels)):
        np.testing.assert_allclose(by_folder.predict_proba(dataset), expected, atol=1e-6)
        assert FewShotClassifier(backbone="pixels").fit(dataset, list("aaabbb")).classes_.tolist() == ["a", "b"]
    assert by_folder.score(ImageFolder(root)) == 1
    assert len(read_good(ImageFolder(root), AS_FOUND, "good").files) == 3
    with pytest.raises(InputError, match="several labels"):
        read_good(TensorDataset(pixels, torch.tensor(labels)), AS_FOUND, "good")
    with pytest.raises(InputError, match="Give its dataset"):
        by_folder.predict(DataLoader(TensorDataset(pixels)))

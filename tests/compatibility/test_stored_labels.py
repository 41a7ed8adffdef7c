"""The files that the first release of the labelling page wrote still open, whole."""

import shutil
from pathlib import Path

import pytest

from fsl_fast import FewShotClassifier
from tests.cli.test_label import FILE, labelling
from tests.library.parts import write_look_alikes

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
# In the order of their keys, with their numbers of labels. Dent and dent were two classes on that page.
CLASSES = {"Dent": 3, "no photo yet": 0, "rouillé, léger": 3, "dent": 2, "NA": 1, '=5" nail': 1, "none": 1}


@pytest.fixture(autouse=True)
def stored_files(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).with_name("labels-from-the-page"), tmp_path / "job")
    monkeypatch.chdir(tmp_path / "job")
    write_look_alikes(Path("photos"), "abc", range(10, 40), flat=True)


def test_the_page_has_every_class_label_and_accepted_guess():
    stored = FILE.read_bytes()
    # This support set was imported then, and the label of its photo has since been cleared.
    Path("start.csv").write_text("path,label\nphotos/b10.png,Dent\nphotos/b11.png,Dent\nphotos/b12.png,Dent\n")
    with labelling(support=[Path("start.csv")]) as page:
        overview = page.settled()
        page.label(dent=[65])
        page.travel("undo")
    assert [(own["name"], own["labelled"]) for own in overview["classes"]] == list(CLASSES.items())
    assert [overview["estimate"][key] for key in ("tested", "accepted")] == [6, 2]
    assert not overview["multi_label"]
    assert FILE.read_bytes() == stored


@pytest.mark.parametrize("support", [FILE, Path("..", "job")], ids=["table", "folder"])
def test_the_labels_are_a_support_set_with_the_same_classes(support):
    classifier = FewShotClassifier(backbone="pixels").fit(support)
    assert list(classifier.classes_) == sorted(name for name, count in CLASSES.items() if count)
    assert len(classifier.ids_) == sum(CLASSES.values())

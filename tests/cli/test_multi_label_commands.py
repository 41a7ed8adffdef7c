"""Several labels a photo in the commands, the server and the labelling page."""

import csv
import json
from pathlib import Path

import pytest
from fastapi.testclient import TestClient
from playwright.sync_api import expect

from fsl_fast import FewShotClassifier
from fsl_fast._utils.errors import InputError
from fsl_fast.web.labelling.session import Session
from fsl_fast.web.service import make_app
from tests.cli.label_page import FILE, saved_labels
from tests.library.spots import NAMES, truth_of, write_spotted


def cell(number):
    return ", ".join(name for name, has in zip(NAMES, truth_of(number), strict=True) if has) or "none"


def write_columns(folder, numbers):
    write_spotted(folder, numbers)
    rows = [f"{number}.png,{','.join(map(str, truth_of(number)))}\n" for number in numbers]
    Path(folder, "labels.csv").write_text("".join([f"image,{','.join(NAMES)}\n", *rows]))


def test_a_table_goes_from_fit_to_the_server(fslfast):
    write_columns("support", range(24))
    write_columns("test", range(104, 112))
    status, out, _ = fslfast("fit support --backbone pixels --out spots.fsl")
    assert status == 0 and "red: precision 100.0%, recall 100.0%, average precision 100.0% (12 with it" in out
    assert "Mean average precision: 100.0%, on 8 examples" in fslfast("eval --classifier spots.fsl --test test")[1]
    lines = fslfast("predict test --classifier spots.fsl")[1].splitlines()
    assert lines[0].split() == ["path", "labels", *NAMES] and "blue, green, red" in lines[-1]

    Path("more.csv").write_text('path,label\ntest/107.png,"Green, blue"\n')  # which needs no flag now
    added = json.loads(fslfast("fit more.csv --classifier spots.fsl --out more.fsl --json")[1])
    assert added["classes"] == NAMES and added["support"]["labels"]["green"]["with"] == 13
    assert "--parent is for" in fslfast("predict test --classifier spots.fsl --parent")[2]

    client = TestClient(make_app(FewShotClassifier.load("spots.fsl")))
    files = [("images", Path(f"test/{number}.png").read_bytes()) for number in (104, 107, 109)]
    answers = client.post("/predict", files=files).json()
    assert [answer["labels"] for answer in answers["predictions"]] == [[], ["blue", "green"], ["blue", "red"]]
    assert list(answers["thresholds"]) == NAMES
    assert 'fslfast_predictions_total{label="blue",status="ok"} 2.0' in client.get("/metrics").text


def test_the_flag_overrules_a_table_of_lists_and_suits_no_other_task(fslfast):
    write_spotted("photos", range(8))
    Path("lists.csv").write_text("path,label\n" + "".join(f'photos/{n}.png,"{cell(n)}"\n' for n in range(8)))
    fit = "fit lists.csv --backbone pixels --method lda --out f --overwrite"
    assert "Saved a classifier of 3 labels" in fslfast(fit)[1]
    assert "Leave out --no-multi-label" in fslfast("predict photos --classifier f --no-multi-label")[2]
    assert "Saved 8 classes" in fslfast(f"{fit} --no-multi-label")[1]
    assert "Fit a new one with --multi-label" in fslfast("predict photos --classifier f --multi-label")[2]
    assert "Leave it out" in fslfast("fit --good photos --multi-label --out g")[2]


def test_the_page_starts_from_a_table_and_keeps_what_is_not_known(fslfast):
    write_columns("photos", range(8))
    Path("photos/labels.csv").write_text(Path("photos/labels.csv").read_text().replace("1.png,1,0,0", "1.png,1,,"))
    session = Session(FewShotClassifier(backbone="pixels"), [Path("photos")], [Path("photos/labels.csv")], FILE)
    with session.running():
        assert saved_labels()["photos/1.png"] == "blue, green (?), red (?)"
        session.labels.give(["photos/1.png"], "red", False)
        session.labels.rename("green", "blue")
    assert [saved_labels()[f"photos/{n}.png"] for n in (0, 1, 2, 7)] == ["none", "blue", "blue", "blue, red"]
    assert FewShotClassifier(backbone="pixels").fit(FILE).classes_.tolist() == ["blue", "red"]  # with no flag


def test_a_file_of_one_class_a_photo_opens_with_and_without_the_flag(fslfast):
    write_spotted("photos", range(3))
    FILE.write_text('path,label\nphotos/0.png,a\nphotos/1.png,"a, b"\n')
    notes = {"classes": ["a", "a, b"], "accepted": [], "imported": []}  # as the release before wrote them
    Path(f".{FILE}.json").write_text(json.dumps(notes))
    for multi_label, classes in ((None, ["a", "a, b"]), (True, ["a", "b"])):
        session = Session(FewShotClassifier(backbone="pixels", multi_label=multi_label), [Path("photos")], [], FILE)
        assert list(session.labels.state.classes.values()) == classes and len(session.by_photo()) == 2


@pytest.mark.parametrize("joint", [", ", '"\nphotos/{}.png,"'])
def test_the_page_opens_a_file_of_several_labels_with_no_flag_and_loses_none(fslfast, joint):
    write_spotted("photos", range(8))
    rows = [f'photos/{n}.png,"{cell(n).replace(", ", joint.format(n))}"\n' for n in range(8)]
    FILE.write_text("".join(["path,label\n", *rows]))
    session = Session(FewShotClassifier(backbone="pixels"), [Path("photos")], [], FILE)
    with session.running():
        session.labels.give(["photos/0.png"], "red")
    assert saved_labels() == {f"photos/{n}.png": cell(n) for n in range(8)} | {"photos/0.png": "red"}
    with pytest.raises(InputError, match="Leave out --no-multi-label"):
        Session(FewShotClassifier(backbone="pixels", multi_label=False), [Path("photos")], [], FILE)


def test_a_key_turns_a_label_on_or_off(open_tab):
    for photo in Path("photos").iterdir():
        photo.unlink()
    write_spotted("photos", range(48))
    FILE.write_text("path,label\n" + "".join(f'photos/{n}.png,"{cell(n)}"\n' for n in range(24)))
    open_tab.server.multi_label = True
    tab = open_tab()
    assert tab.classes() == NAMES
    first, second, third = tab.paths()[:3]

    tab.press_at_once("3121")
    assert saved_labels()[first] == "green, red" and tab.paths(selected=True, tag="green, red") == [first]
    assert tab["#cards .tag"].evaluate_all("(tags) => tags.every((tag) => tag.scrollWidth <= tag.clientWidth)")
    tab.press("2", "3")
    assert saved_labels()[first] == "none"
    tab.press("z")
    assert saved_labels()[first] == "red"
    tab.press("Enter", "-")  # on to the next photo, which has none
    assert saved_labels()[second] == "none" and tab.paths(selected=True) == [third]
    tab.type("chail\n")
    tab.press("Escape", "1")
    assert saved_labels()[third] == "blue, hail" and tab.classes() == [*NAMES, "hail"]
    tab.rename("hail", "a, b")
    expect(tab["#problem"]).to_contain_text("cannot be one label")
    tab.edit("hail")
    tab.click("#delete")
    assert saved_labels()[third] == "blue" and tab.classes() == NAMES

    tab.click(tab["#cards article"].first)
    tab.press("a", "Delete")
    tab.reload()  # which forgets the guesses that this has turned down
    open_tab.server.session.checked_now()
    tab.view("class")
    shown = tab.paths()
    assert len(shown) >= 10 and all("blue" in card["tag"] for card in tab.seen()["cards"])
    tab.page.wait_for_timeout(400)  # or a guess would be too new to accept
    tab.click("#accept")
    assert all("blue" in saved_labels()[path] for path in shown)

    open_tab.server.multi_label = None  # the file remembers
    open_tab.server.restart()
    tab.click("#save-classifier")
    tab.click("#save-predictions")
    saved = FewShotClassifier.load("photos.fsl")
    assert saved.classes_.tolist() == NAMES and saved.summary()["method"] == "patches"
    rows = list(csv.DictReader(Path("photos-predictions.csv").read_text().splitlines()))
    guessed = {row["path"]: row["label"] for row in rows if row["status"] == "ok"}
    assert len(rows) == 48 and len(guessed) == 48 - len(saved_labels()) > 0
    assert guessed == {answer["path"]: answer["label"] for answer in saved.classify(list(guessed))}

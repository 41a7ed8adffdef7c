"""The labelling page's server. test_label_page.py has the page itself."""

import csv
import json
import os
import re
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest
from fastapi.testclient import TestClient

from fsl_fast import FewShotClassifier
from fsl_fast._utils.errors import InputError
from fsl_fast.web.labelling import fits, labels
from fsl_fast.web.labelling.app import make_app
from fsl_fast.web.labelling.session import Session
from tests.cli.processes import start
from tests.library.parts import look_alike, write_look_alikes

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
FILE = Path("photos-labels.csv")


@pytest.fixture(autouse=True)
def photos(fslfast):
    write_look_alikes(Path("photos"), "abc", range(10, 40), flat=True)  # so that a is 0 to 29, and b 30 to 59


def rows(path=FILE):
    return list(csv.reader(path.read_text("utf-8").splitlines()))[1:]


class Page:
    def __init__(self, client):
        self.client, self.session = client, client.get("/api/overview").json()["session"]

    def post(self, route="command", **body):
        return self.client.post(f"/api/{route}", json={"session": self.session, **body})

    def send(self, **body):
        return self.post(**body).raise_for_status().json()

    def label(self, **photos):
        return [self.send(action="label", photos=list(own), names=[name]) for name, own in photos.items()][-1]

    def ids(self, view, **more):
        return [card["id"] for card in self.send(view=view, **more)["cards"]]

    def settled(self):
        deadline = time.monotonic() + 60
        while not (x := self.send()["overview"])["checked"] or x["embedded"] + x["unreadable"] < x["photos"]:
            assert time.monotonic() < deadline and not x["failure"]
            time.sleep(0.02)
        return x


@contextmanager
def labelling(support=(), **settings):
    session = Session(FewShotClassifier(**{"backbone": "pixels"} | settings), [Path("photos")], support, FILE)
    with session.running():
        yield Page(TestClient(make_app(session), "http://127.0.0.1:8765"))


def test_labelling_with_patches_guesses_checks_and_saves_by_patches():
    with labelling(method="patches", image_size=24) as page:
        page.label(a=range(4), b=range(30, 34), c=range(60, 64))
        overview = page.settled()
        assert [each["predicted"] for each in overview["classes"]] == [26] * 3 and overview["estimate"]["tested"] == 12
        assert page.send(route="heat", photo=5)["label"] == "a"
        saved = FewShotClassifier.load(page.send(route="save", what="classifier")["path"])
        table = rows(Path(page.send(route="save", what="predictions")["path"]))
    expected = FewShotClassifier(backbone="pixels", method="patches", image_size=24).fit(FILE)
    assert saved.summary()["method"] == "patches" and saved.heat_maps("photos/a15.png")[0].shape == (24, 24)
    assert saved.predict_proba("photos") == pytest.approx(expected.predict_proba("photos"), abs=1e-4)
    guessed = [row for row in table if row[3] == "ok"]
    answers = list(saved.classify([row[0] for row in guessed]))
    assert len(guessed) == 78 and [row[1] for row in guessed] == [answer["label"] for answer in answers]
    assert [float(row[2]) for row in guessed] == pytest.approx([answer["probability"] for answer in answers], abs=1e-5)


def test_labels_become_predictions_a_classifier_and_a_support_set(dinov2):
    before = {path: path.read_bytes() for path in Path("photos").iterdir()}
    Path("photos.fsl").write_text("someone else's")
    with labelling(backbone=dinov2[0]) as page:
        page.settled()
        assert {photo // 30 for photo in page.ids("suggested")[:4]} == {0, 1, 2}
        assert "two classes" in page.post(route="save", what="classifier").json()["detail"]
        page.label(a=range(3), b=range(30, 33), c=range(60, 63))
        cards = page.send(shown=[5, 35, 65])["cards"]
        assert [[card["guess"], *(x["label"] for x in card["nearest"])] for card in cards] == [[x] * 4 for x in "abc"]
        saved = [page.send(route="save", what=what)["path"] for what in ("classifier", "classifier", "predictions")]
    assert saved == ["photos-2.fsl", "photos-2.fsl", "photos-predictions.csv"]
    expected = FewShotClassifier(backbone=dinov2[0]).fit(FILE).predict_proba("photos")
    assert FewShotClassifier.load(saved[0]).predict_proba("photos") == pytest.approx(expected, abs=1e-5)
    predictions = rows(Path(saved[2]))
    assert len(predictions) == 90 and all(Path(path).name[0] == label for path, label, *_ in predictions)
    assert predictions[0][3] == "labelled" and float(predictions[5][2]) == pytest.approx(expected[5, 0], abs=1e-5)
    assert {path: path.read_bytes() for path in Path("photos").iterdir()} == before


def test_each_view_holds_what_it_says(monkeypatch):
    monkeypatch.setattr(fits, "MAX_QUICK", 8)
    with labelling() as page:
        page.label(a=[*range(12), 59], b=range(30, 42))
        estimate = page.settled()["estimate"]
        assert (estimate["accuracy"], estimate["tested"]) == (24 / 25, 25) and 0.8 < estimate["low"] < 0.81
        assert page.ids("suspects") == [59] and page.send(shown=[59])["cards"][0]["guess"] == "b"
        assert min(page.ids("unknown")) >= 60 and min(page.ids("unsure")) >= 60
        assert page.ids("labelled", label="b") == [*range(41, 29, -1)]
        surest = page.ids("class", label="b")[:10]
        assert set(surest) < set(range(42, 59))
        page.send(action="accept", photos=surest, names=["b"] * 10)
        assert [page.settled()["estimate"][key] for key in ("tested", "accepted")] == [25, 10]
        first = page.ids("suggested")
        assert not set(first) & set(page.ids("suggested", action="pass", photos=first))


def test_classes_are_renamed_merged_and_deleted_and_all_is_undone():
    with labelling() as page:
        history = []
        for action, photos, *names in (
            ("label", [0, 1], ' =a, "1" '),
            ("label", [30], "b"),
            ("add", [], "empty"),
            ("rename", [], "b", "猫"),
            ("rename", [], '=a, "1"', "猫"),
            ("clear", [1]),
            ("delete", [], "猫"),
        ):
            classes = page.send(action=action, photos=photos, names=names)["overview"]["classes"]
            history.append(([x["name"] for x in classes], [label for _, label in rows()]))
        assert history[3] == (['=a, "1"', "猫", "empty"], ['\'=a, "1"'] * 2 + ["猫"])
        assert history[4:] == [(["猫", "empty"], ["猫"] * 3), (["猫", "empty"], ["猫"] * 2), (["empty"], [])]
        for expected in history[-2:1:-1]:
            classes = page.send(action="undo")["overview"]["classes"]
            assert ([x["name"] for x in classes], [label for _, label in rows()]) == expected
    with labelling() as page:
        assert [(x["name"], x["labelled"]) for x in page.settled()["classes"]] == [
            ('=a, "1"', 2),
            ("b", 1),
            ("empty", 0),
        ]


def test_labelling_begins_before_embedding_ends(monkeypatch):
    batches, embed, asked = threading.Semaphore(0), FewShotClassifier.encode, []

    def held(classifier, files):
        assert batches.acquire(timeout=60)
        asked.append([file.path for file in files])
        return embed(classifier, files)

    monkeypatch.setattr(FewShotClassifier, "encode", held)
    Path("photos/z.png").write_text("broken")
    with labelling() as page:
        assert len(page.ids("suggested")) == 20
        assert page.label(a=[0], b=[30])["overview"]["embedded"] == 0 and len(rows()) == 2
        assert "not been embedded" in page.post(route="save", what="classifier").json()["detail"]
        batches.release(99)
        assert page.settled()["unreadable"] == 1 and {"photos/a10.png", "photos/b10.png"} < {*asked[0], *asked[1]}
        assert "z.png is not a whole image" in page.post(action="label", photos=[90], names=["a"]).json()["detail"]
        assert rows(Path(page.send(route="save", what="predictions")["path"]))[-1] == [
            "photos/z.png",
            "",
            "",
            "unreadable",
        ]


def test_nothing_in_the_file_is_lost(monkeypatch):
    FILE.write_text("Path;Label\n./photos/a10.png;a\nelsewhere/x.png;far\n")
    write_look_alikes(Path("more"), "b", [1])
    with labelling([Path("more")]) as page:
        assert page.settled()["labelled"] == 2
        with FILE.open("a") as file:
            file.write("photos/c10.png,typed\n")
        page.label(again=[0])
        assert rows() == [
            ["elsewhere/x.png", "far"],
            ["more/b/1.png", "b"],
            ["photos/c10.png", "typed"],
            ["./photos/a10.png", "again"],
        ]

        def full(path, _):
            raise OSError(28, "No space left on device", str(path))

        monkeypatch.setattr(labels, "write_atomically", full)
        assert "Nothing was saved" in page.post(action="label", photos=[1], names=["a"]).json()["detail"]
        assert page.settled()["labelled"] == 3
        with pytest.raises(InputError, match="Another 'fslfast label'"), labelling():
            pass
    FILE.write_text("path,label,note\nphotos/a10.png,a,mine\n")
    with pytest.raises(InputError, match="would be lost"), labelling():
        pass


def test_any_file_name_is_kept_and_a_class_needs_a_name():
    names = [os.fsdecode(b"photos/\xff.png"), "photos/é\\.png"]
    for name in names:
        look_alike("a", 0).save(name)
    with labelling() as page:
        page.label(a=[90, 91])
    with labelling() as page:
        assert sorted(card["path"] for card in page.send(view="labelled")["cards"]) == sorted(names)
        for name in ("", " ", "a\nb", "x" * 201):
            assert page.post(action="label", photos=[0], names=[name]).status_code == 422


def test_it_answers_only_its_own_page_and_serves_only_its_photos():
    with labelling() as page:
        get, body = page.client.get, {"session": page.session, "action": "add", "names": ["x"]}
        assert get(f"/photos/{page.session}/small/89").content[:2] == b"\xff\xd8"
        assert get("/", headers={"host": "localhost:9000", "origin": "http://localhost:9000"}).status_code == 200
        for headers in (
            {"host": "other.example:8765"},
            {"host": "127.0.0.1.other.example"},
            {"origin": "http://other.example"},
            {"origin": "http://127.0.0.1:1"},
            {"origin": "null"},
            {"sec-fetch-site": "cross-site"},
            {"sec-fetch-site": "same-site"},
        ):
            assert page.client.post("/api/command", json=body, headers=headers).status_code == 403
            assert get(f"/photos/{page.session}/small/0", headers=headers).status_code == 403
        for route in ("small/90", "small/-1", "small/..%2F..%2Fphotos-labels.csv", "raw/0"):
            assert get(f"/photos/{page.session}/{route}").status_code in (404, 422)
        assert page.post(session="an earlier one", action="add", names=["x"]).status_code == 409
        assert page.post(action="label", photos=[90], names=["x"]).status_code == 404
        assert not FILE.exists() and "frame-ancestors 'none'" in get("/").headers["content-security-policy"]


def test_after_a_kill_the_same_command_goes_on(fslfast):
    for number, name in enumerate("ab"):
        with start("-m", "fsl_cli", "label", "photos", "--backbone", "pixels", "--port", "0", cwd=Path()) as process:
            try:
                url = next(
                    match[0] for line in process.stderr if (match := re.search(r"http://127\.0\.0\.1:\d+", line))
                )
                with httpx.Client(base_url=url, trust_env=False, timeout=60) as client:
                    overview = Page(client).label(**{name: [30 * number]})["overview"]
            finally:
                process.kill()
        assert overview["labelled"] == number + 1
    answers = json.loads(fslfast(f"predict photos/b20.png --support {FILE} --backbone pixels --json")[1])
    assert answers["predictions"][0]["label"] == "b"


def test_no_label_is_lost_to_a_guess_a_stale_page_or_an_old_copy():
    with labelling() as page:
        seen = page.label(**{"a;1": [0]})["overview"]["revision"]
        old = FILE.read_bytes()
        page.label(**{"b;2": [30]})
        page.send(action="accept", photos=[30, 1], names=["a;1"] * 2)
        assert "changed elsewhere" in page.post(action="undo", revision=seen).json()["detail"]
        assert [label for _, label in rows()] == ["a;1", "b;2", "a;1"]
        FILE.write_bytes(old)
        assert [page.send()["overview"][key] for key in ("labelled", "changed_outside")] == [1, True]
        assert page.send(action="undo")["overview"]["labelled"] == 3
    assert FewShotClassifier(backbone="pixels").fit(FILE).classes_.tolist() == ["a;1", "b;2"]


def test_a_label_from_the_support_set_stays_cleared():
    write_look_alikes(Path("more"), "ab", [1])
    for expected in (2, 1):
        with labelling([Path("more")]) as page:
            assert page.settled()["labelled"] == expected
            page.send(action="clear", photos=[90])

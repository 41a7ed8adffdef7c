"""The labelling page's server. test_label_page.py has the page itself."""

import csv
import json
import math
import os
import re
import stat
import threading
import time
from contextlib import chdir, contextmanager
from pathlib import Path

import httpx
import pytest
from fastapi.testclient import TestClient

from fsl_fast import FewShotClassifier
from fsl_fast._utils.errors import InputError
from fsl_fast.io.listings import read_listing
from fsl_fast.methods.lda import LDA
from fsl_fast.web.labelling import fits, label_file
from fsl_fast.web.labelling.app import make_app
from fsl_fast.web.labelling.session import Session
from fsl_kernels.native import library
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
        return [self.send(action="label", photos=list(own), name=name) for name, own in photos.items()][-1]

    def id_of(self, name):
        return next(own["id"] for own in self.send()["overview"]["classes"] if own["name"] == name)

    def travel(self, action):
        return self.send(action=action, step=self.send()["overview"][action]["id"])

    def ids(self, view, **more):
        return [card["id"] for card in self.send(view=view, **more)["cards"]]

    def settled(self):
        deadline = time.monotonic() + 60
        while not (x := self.send()["overview"])["checked"] or x["embedded"] + x["unreadable"] < x["photos"]:
            assert time.monotonic() < deadline and not x["failure"]
            time.sleep(0.02)
        return x


@contextmanager
def labelling(support=(), path=FILE, groups=None, **settings):
    session = Session(FewShotClassifier(**{"backbone": "pixels"} | settings), [Path("photos")], support, path, groups)
    with session.running():
        yield Page(TestClient(make_app(session), "http://127.0.0.1:8765"))


def test_labelling_with_patches_guesses_checks_and_saves_by_patches():
    with labelling(method="patches", image_size=24) as page:
        page.label(a=range(4), b=range(30, 34), c=range(60, 64))
        overview = page.settled()
        assert [*page.send(view="class")["predicted"].values()] == [26] * 3 and overview["estimate"]["tested"] == 12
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


def test_the_estimate_and_the_saved_classifier_go_by_groups():
    with labelling(groups=r"(\w\d)") as page:  # ten photos in a row are one group
        page.label(a=range(7, 13), b=range(37, 43), c=range(60, 63))
        estimate = page.settled()["estimate"]
        saved = FewShotClassifier.load(page.send(route="save", what="classifier")["path"])
    assert estimate["tested"] == 12 and estimate["low"] == pytest.approx(4 / (4 + 1.96**2), abs=1e-3)
    assert set(saved.groups_) == {"a1", "a2", "b1", "b2", "c1"}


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
        answers = [page.send(route="save", what=what) for what in ("classifier", "classifier", "predictions")]
    saved = [answer["path"] for answer in answers]
    assert saved == ["photos.fsl", "photos.fsl", "photos-predictions.csv"]
    assert [answer["former"] for answer in answers] == ["photos-old-1.fsl", None, None]
    assert Path("photos-old-1.fsl").read_text() == "someone else's"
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
        assert page.ids("labelled", of_class=page.id_of("b")) == [*range(41, 29, -1)]
        surest = page.ids("class", of_class=page.id_of("b"))[:10]
        assert set(surest) < set(range(42, 59))
        page.send(action="accept", photos=surest, classes=[page.id_of("b")] * 10)
        assert [page.settled()["estimate"][key] for key in ("tested", "accepted")] == [25, 10]
        first = page.ids("suggested")
        assert not set(first) & set(page.ids("suggested", skip=first))


def test_classes_are_renamed_merged_and_deleted_and_all_is_undone():
    with labelling() as page:
        history = []
        for action, photos, old, name in (
            ("label", [0, 1], [], ' =a, "1" '),
            ("label", [30], [], "b"),
            ("add", [], [], "empty"),
            ("rename", [], ["b"], "猫"),
            ("rename", [], ['=a, "1"'], "猫"),
            ("clear", [1], [], ""),
            ("delete", [], ["猫"], ""),
        ):
            answer = page.send(action=action, photos=photos, classes=[*map(page.id_of, old)], name=name, count=2)
            classes = answer["overview"]["classes"]
            history.append(([x["name"] for x in classes], [label for _, label in rows()]))
        assert history[3] == (['=a, "1"', "猫", "empty"], ['\'=a, "1"'] * 2 + ["猫"])
        assert history[4:] == [(["猫", "empty"], ["猫"] * 3), (["猫", "empty"], ["猫"] * 2), (["empty"], [])]
        for expected in history[-2:1:-1]:
            classes = page.travel("undo")["overview"]["classes"]
            assert ([x["name"] for x in classes], sorted(label for _, label in rows())) == expected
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
        assert "z.png is not a whole image" in page.post(action="label", photos=[90], name="a").json()["detail"]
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

        monkeypatch.setattr(label_file, "write_atomically", full)
        assert "No space left" in page.post(action="label", photos=[1], name="a").json()["detail"]
        assert page.settled()["labelled"] == 3
        with pytest.raises(InputError, match="Another 'fslfast label'"), labelling():
            pass
    with labelling([Path("more")]) as page:
        assert page.settled()["undo"]["description"] == "labelling a10.png as again"


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("", "path,label\n{b},b\n"),
        (',,\n"","",""\n', "path,label\n{b},b\n"),
        ("\ufeffPath;Label\r\n;\r\n", "path,label\n{b},b\n"),
        ("path,label\n{a},a\n./{a},a\n", "path,label\n{b},b\n"),
        ("path,label\n{a},\n{b},\n{c},\n", "path,label\n{a},\n{c},\n{b},b\n"),
        ("path,label,note\n{a},a,mine\n{c},c,=1\n", "path,label,note\n{a},,mine\n{c},c,'=1\n{b},b,\n"),
        ("path,label,mm\n{c},c,-3.5\n{b},,+1e-3\n", "path,label,mm\n{c},c,-3.5\n{b},b,+1e-3\n"),
        ("Who\tLabel\tPath\t\nme\tc\t{b}\tx\nall\t\t\t\n", "path,label,Who,\n{b},b,me,x\n,,all,\n"),
        ("path,label,note\n{b},a,one\n./{b},c,two\n", "path,label,note\n./{b},b,one; two\n"),
        ("Batch 7,\n\npath,label\n{c},c\n", "Batch 7,\npath,label\n{c},c\n{b},b\n"),
    ],
)
def test_a_file_as_users_save_it_keeps_all_that_is_not_a_label(before, after):
    paths = {kind: f"photos/{kind}10.png" for kind in "abc"}
    FILE.write_text(before.format(**paths), "utf-8")
    with labelling() as page:
        page.send(action="clear", photos=[0])
        page.label(b=[30])
        count = page.send()["overview"]["labelled"]
    assert FILE.read_text() == after.format(**paths)
    if "\n,," not in after:  # a row with no path is no support set's
        assert len([example for example in read_listing(FILE) if example.label]) == count


def test_a_file_with_no_header_is_refused_and_stays_as_it_is():
    FILE.write_text("photos/a10.png,a\n")
    with pytest.raises(InputError, match='one column named "path"'), labelling():
        pass
    assert FILE.read_text() == "photos/a10.png,a\n"


def test_a_private_file_stays_private_and_so_do_its_notes_and_what_is_kept_aside():
    for path in (FILE, Path("photos-predictions.csv")):
        path.touch(0o600)
    with labelling() as page:
        page.label(a=[0], b=[30])
        page.settled()
        page.send(route="save", what="predictions")
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in [*Path().glob("*.csv"), *Path().glob(".*.json")]}
    assert len(modes) == 4 and set(modes.values()) == {0o600}


def test_a_link_from_another_folder_has_the_same_labels_and_history():
    link = Path("elsewhere/link.csv")
    link.parent.mkdir()
    link.symlink_to(FILE.resolve())
    with labelling(path=link) as page:
        page.label(a=[0], b=[30], A=[1])
    with labelling() as page:
        assert page.settled()["labelled"] == 3 and page.travel("undo")["overview"]["labelled"] == 2
        page.travel("redo")
        with chdir("elsewhere"):
            assert [example.label for example in read_listing(Path("link.csv"))] == ["a", "b", "A"]
        page.travel("undo")
    assert link.is_symlink() and rows() == [["photos/a10.png", "a"], ["photos/b10.png", "b"]]


def test_undo_after_a_restart_leaves_what_was_edited_meanwhile():
    with labelling() as page:
        page.label(a=[0, 1, 2], b=[30])
        assert "has 3 labels by now" in page.post(action="delete", classes=[page.id_of("a")], count=2).text
        page.send(action="delete", classes=[page.id_of("a")], count=3)
    with FILE.open("a") as file:
        file.write("photos/a11.png,typed\n")
    with labelling() as page:
        assert [own["name"] for own in page.travel("undo")["overview"]["classes"]] == ["a", "b", "typed"]
    assert [label for _, label in sorted(rows())] == ["a", "typed", "a", "b"]


def test_a_class_that_is_renamed_in_a_spreadsheet_keeps_its_key():
    with labelling() as page:
        page.label(dent=[0, 1], b=[30])
        key = page.id_of("dent")
        FILE.write_text(FILE.read_text().replace("dent", "ding"))
        assert page.send(action="label", photos=[2], classes=[key])["message"] == "Labelled a12.png as ding."


def test_the_page_has_the_classes_that_its_file_has_as_a_support_set():
    with labelling() as page:
        page.label(**{"deep dent": [0], "Deep  Dent": [1], "a": [30], "A": [31], "crack": [60]})
        assert "deep dent" in page.post(action="rename", classes=[page.id_of("crack")], name="DEEP DENT").text
        classes = page.send(action="rename", classes=[page.id_of("crack")], name="Crack")["overview"]["classes"]
    expected = ["A", "Crack", "a", "deep dent"]
    assert sorted(own["name"] for own in classes) == expected
    assert FewShotClassifier(backbone="pixels").fit(FILE).classes_.tolist() == expected


def test_the_first_label_does_not_wait_for_a_compiler():
    library.failure.cache_clear()
    with labelling(device="cpu"):
        assert library.failure.cache_info().currsize == 1


def test_the_page_says_when_the_file_has_gone():
    with labelling() as page:
        page.label(a=[0])
        FILE.unlink()
        assert "moved or deleted" in page.send()["overview"]["failure"]
        assert page.label(b=[30])["overview"]["failure"] is None and len(rows()) == 2


def test_each_label_updates_the_fit_to_that_of_all_the_labels(dinov2, monkeypatch):
    monkeypatch.setattr(fits, "MAX_QUICK", 4)
    with labelling(backbone=dinov2[0]) as page:
        page.label(a=range(8), b=range(30, 38))
        page.settled()
        scale = FewShotClassifier(backbone=dinov2[0]).fit(FILE).scale_
        with monkeypatch.context() as patch:
            patch.setattr(Session, "put_off_check", lambda session: setattr(session, "_pause", math.inf))
            patch.setattr(LDA, "condition", None)  # which would fit anew
            for command in (
                {"action": "label", "photos": [60, 61, 0], "name": "c"},
                {"action": "clear", "photos": [30, 61]},
                {"action": "rename", "classes": [page.id_of("b")], "name": "0"},
            ):
                cards = page.send(**command, shown=[20, 50, 80])["cards"]
    expected = FewShotClassifier(backbone=dinov2[0]).with_examples(FILE, scale=scale)
    answers = list(expected.classify([card["path"] for card in cards]))
    assert [card["guess"] for card in cards] == [answer["label"] for answer in answers]
    assert [card["probability"] for card in cards] == pytest.approx([x["probability"] for x in answers], abs=1e-3)


def test_any_file_name_is_kept_and_a_class_needs_a_name():
    names = [os.fsdecode(b"photos/\xff.png"), "photos/é\\.png"]
    for name in names:
        look_alike("a", 0).save(name)
    with labelling() as page:
        page.label(a=[90, 91])
    with labelling() as page:
        assert sorted(card["path"] for card in page.send(view="labelled")["cards"]) == sorted(names)
        for name in ("", " ", "a\nb", "x" * 201):
            assert page.post(action="label", photos=[0], name=name).status_code == 422


def test_it_answers_only_its_own_page_and_serves_only_its_photos():
    with labelling() as page:
        get, body = page.client.get, {"session": page.session, "action": "add", "name": "x"}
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
        assert page.post(session="an earlier one", action="add", name="x").status_code == 409
        assert page.post(action="label", photos=[90], name="x").status_code == 404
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
        seen = page.label(**{"a;1": [0]})["overview"]["undo"]["id"]
        old = FILE.read_bytes()
        page.label(**{"b;2": [30]})
        page.send(action="accept", photos=[30, 1], classes=[page.id_of("a;1")] * 2)
        assert "changed elsewhere" in page.post(action="undo", step=seen).json()["detail"]
        assert [label for _, label in rows()] == ["a;1", "b;2", "a;1"]
        FILE.write_bytes(old)
        overview = page.send()["overview"]
        assert overview["labelled"] == 1 and overview["undo"]["is_outside"]
        assert page.travel("undo")["overview"]["labelled"] == 3
    assert FewShotClassifier(backbone="pixels").fit(FILE).classes_.tolist() == ["a;1", "b;2"]


def test_a_label_from_the_support_set_stays_cleared():
    write_look_alikes(Path("more"), "ab", [1])
    for expected in (2, 1):
        with labelling([Path("more")]) as page:
            assert page.settled()["labelled"] == expected
            page.send(action="clear", photos=[90])

"""The labelling page in a browser. test_label.py has its server."""

import csv
import re
import stat
from pathlib import Path

import pytest
from playwright.sync_api import expect

from fsl_fast import FewShotClassifier
from fsl_fast.web.labelling import fits
from tests.cli.label_page import FILE, saved_labels
from tests.cli.processes import start
from tests.library.parts import look_alike

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
MARKUP = "<img src=x onerror=document.title='run'>"


@pytest.fixture(autouse=True)
def none_unknown(monkeypatch):
    """One photo in twenty turns unknown when a check ends, which would make the counts depend on the timing."""
    monkeypatch.setattr(fits, "MIN_FOR_UNKNOWN", 1000)


def write_labels(count=3, kinds="abc", **more):
    labels = {f"photos/{kind}{number}.png": kind for kind in kinds for number in range(10, 10 + count)}
    labels |= {f"photos/{name}.png": label for name, label in more.items()}
    FILE.write_text("path,label\n" + "".join(f"{path},{label}\n" for path, label in labels.items()))
    return labels


def kind(path):
    return Path(path).name[0]


def test_a_folder_becomes_a_classifier_by_keyboard(open_tab):
    with start("-m", "fsl_cli", "label", "photos", "--backbone", "pixels", "--port", "0", cwd=Path()) as process:
        try:
            tab = open_tab(next(match[1] for line in process.stderr if (match := re.search(r"http://.*:(\d+)", line))))
            expect(tab["#embedding"]).to_be_hidden()
            classes = []
            for own in map(kind, tab.paths()):  # without waiting for any answer
                if own in classes:
                    tab.page.keyboard.press(str(classes.index(own) + 1))
                else:
                    tab.page.keyboard.type(f"c{own}\n")
                    tab.page.keyboard.press("Escape")
                    classes.append(own)
            tab.press("1")  # one too many changes nothing
            expect(tab["#count"]).to_have_text("20 of 90 photos labelled")
            expect(tab["#accuracy"]).to_have_text("100%")
            expect(tab["#basis"]).to_contain_text(re.compile("From (19|20) labels"))  # never a class's only one

            tab.press("n")
            guessed = tab.paths(kind="guess")  # all but the few that are unknown
            assert len(guessed) > 10 and tab["article figure"].count() == 60
            tab.press(" ")
            expect(tab["#large > img"]).to_have_js_property("naturalWidth", 24)
            tab.press("Escape", "a", "Enter")
            assert list(saved_labels())[20:] == guessed
            assert all(kind(path) == label for path, label in saved_labels().items())
            tab.click("#save-classifier")
            expect(tab["#message"]).to_contain_text("photos.fsl")
        finally:
            process.kill()
    assert FewShotClassifier.load("photos.fsl").predict([look_alike("b", 50)]) == ["b"]


def test_after_a_click_the_keys_do_what_the_panel_says(open_tab):
    write_labels()
    tab = open_tab()
    tab.view("class")
    tab.click("#accept")
    expect(tab["#message"]).to_have_text("Accepted 20 photos as a.")
    tab.press(" ")
    expect(tab["#large"]).to_be_visible()
    tab.press(" ", "Enter")
    assert len(saved_labels()) == 30
    tab.click("#undo")
    tab.press("Enter")
    assert len(saved_labels()) == 30
    tab.click("#which")
    tab["#which"].select_option(index=1)
    tab.settle()
    first = tab.paths()[0]
    tab.press("3")
    assert kind(first) == "b" and saved_labels()[first] == "c"


def test_a_button_that_is_reached_with_tab_is_pressed_once(open_tab):
    write_labels()
    tab = open_tab()
    tab.press("1", "2", "Shift+Tab")
    tab["#undo"].focus()
    tab.press("Enter")
    assert len(saved_labels()) == 10
    tab.press(" ")
    assert len(saved_labels()) == 10 and tab["#large"].is_visible()


def test_a_guess_that_is_unticked_or_deleted_is_not_accepted(open_tab):
    before = write_labels()
    tab = open_tab()
    tab.view("class")
    paths = tab.paths(ticked=True)
    tab.click(tab[".tick"].nth(0))
    tab.click(tab["article > .name"].nth(1))
    tab.press("Delete", "ArrowRight", "2", "ArrowLeft", "Delete")  # the third is corrected, and then cleared
    tab.click(tab[".tick"].nth(3))
    assert tab.paths(selected=True) == [paths[3]]
    tab.click(tab[".tick"].nth(3))
    expect(tab["#accept"]).to_have_text("Accept these 17")
    tab.click("#accept")
    assert saved_labels() == before | dict.fromkeys(paths[3:], "a")
    tab.click("#accept")
    assert sorted(tab.paths(kind="guess left-out")) == sorted(paths[:3])
    tab.press("a", "Enter")
    assert len(saved_labels()) == 9 + 24 and not saved_labels().keys() & paths[:3]


def test_undo_after_leaving_a_guess_out_takes_back_that_and_no_label(open_tab):
    write_labels()
    tab = open_tab()
    tab.press("1", "Delete")
    assert len(tab.paths(kind="guess left-out")) == 1
    tab.press("z")
    assert len(saved_labels()) == 10 and not tab.paths(kind="guess left-out")
    tab.press("z")
    assert len(saved_labels()) == 9


def test_with_several_selected_only_those_are_accepted(open_tab):
    before = write_labels()
    tab = open_tab()
    tab.view("class")
    paths = tab.paths()
    tab.press("Shift+ArrowRight", "Shift+ArrowRight")
    expect(tab["#accept"]).to_have_text("Accept the 3 selected")
    tab.click("#accept")
    assert saved_labels() == before | dict.fromkeys(paths[:3], "a")


@pytest.mark.parametrize("begin", ["key", "click", "nothing"])
def test_names_that_are_typed_one_after_another_are_classes(open_tab, begin):
    tab = open_tab()
    paths = tab.paths()
    if begin == "key":
        tab.press("c")
    elif begin == "click":
        tab.click("#class-name")
    tab.type("dent\ncrack\npatches\n10 mm\n")
    assert tab.classes() == ["dent", "crack", "patches", "10 mm"]
    assert saved_labels() == dict(zip(paths, tab.classes(), strict=False))
    assert tab["#typing-keys"].is_visible() and not tab["#keys"].is_visible()
    tab.press("Escape", "2")
    assert saved_labels()[paths[4]] == "crack"


def test_a_name_that_begins_with_keys_changes_no_label(open_tab):
    before = write_labels()
    tab = open_tab()
    before[tab.paths()[0]] = "b"
    tab.press("2")
    for name in ("zone", "apple", "accept", "normal", "hazy"):
        tab.click(tab["article > .name"].nth(1))
        tab.type(name)
        tab.press("Enter")
        assert tab.classes()[-1] == name and saved_labels() == before


def test_a_name_in_the_box_is_for_the_photo_that_is_clicked_next(open_tab):
    before = write_labels()
    tab = open_tab()
    paths = tab.paths()
    tab.type("cdent")
    tab.click(tab["article > .name"].nth(2))
    tab.press("Enter")
    tab.type("scrach")
    tab.click("#hint")
    tab.press("Backspace", "Backspace")
    tab.type("tch\n")
    assert saved_labels() == before | {paths[2]: "dent", paths[3]: "scratch"}


def test_a_key_that_comes_during_an_undo_is_said_to_have_done_nothing(open_tab):
    before = write_labels()
    tab = open_tab()
    tab.press("1")
    tab.press_at_once("z2")
    expect(tab["#message"]).to_have_text(re.compile("^Undid .* did nothing.$"))
    assert saved_labels() == before


def test_labels_that_a_spreadsheet_takes_away_are_told_of_while_the_user_goes_on(open_tab):
    before = write_labels()
    tab = open_tab()
    tab.page.evaluate("Object.defineProperty(document, 'hidden', {value: true})")
    write_labels(2)
    tab.press("1", "2")
    assert "changed the labels of 3 photos" in tab["#problem:popover-open"].text_content(timeout=1000)
    tab.press("z", "z", "z")
    assert saved_labels() == before and not tab["#problem"].is_visible()


def test_a_double_click_counts_once(open_tab):
    before = write_labels()
    tab = open_tab()
    first = tab.paths()[0]
    tab.double_click("#classes li:nth-child(2) .give")
    assert saved_labels() == before | {first: "b"}
    tab.view("class")
    tab.double_click("#accept")
    assert len(saved_labels()) == 30
    tab.double_click("#undo")
    assert saved_labels() == before | {first: "b"}


def test_deleting_a_class_says_what_goes_and_is_undone_after_a_restart(open_tab):
    before = write_labels(23)
    tab = open_tab()
    tab.edit("b")
    expect(tab["#delete"]).to_have_text("Delete the class and its 23 labels")
    tab.click("#delete")
    expect(tab["#message"]).to_contain_text("Deleted the class b and its 23 labels")
    assert len(saved_labels()) == 46
    open_tab.server.restart()
    tab.reload()
    tab.press("z")
    assert saved_labels() == before and tab.classes() == ["a", "b", "c"]
    open_tab.server.restart()
    tab.press("Shift+Z")
    expect(tab["#message"]).to_have_text("Redid deleting the class b and its 23 labels.")
    assert len(saved_labels()) == 46


def test_a_key_follows_its_class_through_what_another_tab_does(open_tab):
    write_labels(kinds="abc", a39="d")
    stale, other = open_tab(), open_tab()
    paths = stale.paths()
    stale.page.evaluate("Object.defineProperty(document, 'hidden', {value: true})")  # so that it does not look
    other.rename("b", "bee")
    stale.press("2")
    assert saved_labels()[paths[0]] == "bee" and stale.classes() == ["a", "bee", "c", "d"]
    other.rename("c", "a")
    stale.press("3")
    assert saved_labels()[paths[1]] == "a"
    other.edit("d")
    other.click("#delete")
    stale.press("3")
    expect(stale["#problem"]).to_contain_text("has just been deleted")
    assert paths[2] not in saved_labels() and set(saved_labels().values()) == {"a", "bee"}
    stale.press("z")
    assert "d" not in saved_labels().values()  # the last step is not the one that this tab offered


def test_while_the_server_is_down_the_page_names_what_is_not_saved_and_stays(open_tab):
    before = write_labels()
    tab = open_tab()
    paths = tab.paths()
    tab.press("1")
    open_tab.server.stop()
    tab.press_at_once("23n")
    expect(tab["#problem"]).to_contain_text(f"Not saved: {Path(paths[1]).name} (b), {Path(paths[2]).name} (c).")
    assert tab.paths() == paths and tab.paths(selected=True) == [paths[1]] and tab[".unsaved"].count() == 2
    open_tab.server.start()
    expect(tab["#problem"]).not_to_contain_text("does not answer")
    tab.page.wait_for_timeout(400)
    tab.press("2", "3")
    expect(tab["#problem"]).to_be_hidden()
    assert saved_labels() == before | dict(zip(paths, "abc", strict=False))


def test_after_a_restart_on_other_photos_no_key_labels_the_wrong_one(open_tab):
    before = write_labels()
    tab = open_tab()
    first = tab.paths()[0]
    tab.page.evaluate("Object.defineProperty(document, 'hidden', {value: true})")
    look_alike("a", 0).save("photos/a0.png")
    open_tab.server.restart()
    tab.page.keyboard.press("1")
    expect(tab["#count"]).to_have_text("9 of 91 photos labelled")
    expect(tab["#problem"]).to_contain_text(f"Not saved: {Path(first).name} (a)")
    assert saved_labels() == before
    tab.settle()
    tab.press("1")
    assert "Not saved" in tab["#problem:popover-open"].text_content(timeout=1000)


def test_a_second_command_on_a_link_to_the_file_is_refused(open_tab, fslfast):
    write_labels()
    tab = open_tab()
    Path("link.csv").symlink_to(FILE)
    status, _, errors = fslfast("label photos --labels link.csv --backbone pixels --port 0")
    assert status and "Another 'fslfast label'" in errors
    tab.press("1")
    assert len(saved_labels()) == 10


def test_what_the_page_calls_unknown_is_saved_as_unknown(open_tab, monkeypatch):
    monkeypatch.setattr(fits, "MIN_FOR_UNKNOWN", 19)
    write_labels(12, "ab")
    tab = open_tab()
    tab.view("unknown")
    unknown = tab.paths(tag="unknown")
    assert len(unknown) == 20 and set(map(kind, unknown)) == {"c"}
    tab.press("a", "Enter")
    tab.view("class")
    assert len(saved_labels()) == 24 and set(map(kind, tab.paths())) == {"a"}
    tab.click("#save-predictions")
    rows = {row["path"]: row for row in csv.DictReader(Path("photos-predictions.csv").read_text().splitlines())}
    assert {(rows[path]["label"], rows[path]["status"]) for path in unknown} == {("", "unknown")}
    assert {(rows[path]["label"], rows[path]["status"]) for path in tab.paths()} == {("a", "ok")}


def test_the_newest_classifier_has_the_usual_name_and_the_former_is_kept(open_tab):
    write_labels(kinds="ab")
    tab = open_tab()
    tab.click("#save-classifier")
    tab.type("cnew\n")
    open_tab.server.restart()
    tab.click("#save-classifier")
    expect(tab["#message"]).to_contain_text("as photos.fsl. The former file is kept as photos-old-1.fsl.")
    assert FewShotClassifier.load("photos.fsl").classes_.tolist() == ["a", "b", "new"]
    assert FewShotClassifier.load("photos-old-1.fsl").classes_.tolist() == ["a", "b"]


def test_the_labels_file_may_be_edited_while_the_page_is_open(open_tab):
    FILE.write_text(",\n,\n")
    FILE.chmod(0o600)
    tab = open_tab()
    first = tab.paths()[0]
    FILE.write_text("what is this\n")
    expect(tab["#problem"]).to_contain_text('one column named "path"')
    FILE.write_text(f"path,label,note\n{first},a,mine\n./{first},a,\n")
    expect(tab["#count"]).to_have_text("1 of 90 photos labelled")
    tab.press("Delete")
    assert FILE.read_text() == f"path,label,note\n./{first},,mine\n" and stat.S_IMODE(FILE.stat().st_mode) == 0o600


def test_a_dozen_classes_are_in_view_and_typing_finds_one_of_a_hundred(open_tab):
    names = [f"kind {number}" for number in range(98)] + ["Rolled-in scale", "crazé"]
    write_labels(0, **{"a10": names[0]})
    FILE.with_name(f".{FILE}.json").write_text(
        f'{{"classes": {names}, "accepted": [], "imported": []}}'.replace("'", '"')
    )
    tab = open_tab()
    paths = tab.paths()
    expect(tab["#classes li"].nth(11)).to_be_in_viewport(ratio=1)
    tab.type("cscale roll")
    assert tab.classes() == ["Rolled-in scale"]
    tab.press("ArrowDown", "Enter")
    tab.type("craze\n")  # which may be a new class, or part of a name
    assert len(saved_labels()) == 2
    tab.press("Enter")
    tab.type("kind 7\nkind\n")
    tab.press("ArrowUp", "Enter")
    assert [saved_labels()[path] for path in paths[:4]] == ["Rolled-in scale", "crazé", "kind 7", "kind"]


def test_a_slip_is_at_once_likely_mislabelled(open_tab):
    write_labels(5)
    tab = open_tab()
    tab.view("class")
    slip = tab.paths()[0]
    tab.press("2")
    tab.view("suspects")
    assert tab.paths() == [slip]


@pytest.mark.parametrize("view", ["labelled", "class"])
@pytest.mark.parametrize("change", ["rename", "merge", "delete"])
def test_a_list_follows_a_change_to_its_class_and_its_undoing(open_tab, view, change):
    write_labels()
    tab = open_tab()
    tab.view(view)
    before = [(card["path"], card["tag"]) for card in tab.seen()["cards"]]
    if change == "delete":
        tab.edit("a")
        tab.click("#delete")
    else:
        tab.rename("a", "x" if change == "rename" else "b")
    tags = {card["tag"] for card in tab.seen()["cards"]}
    assert tags and tags <= set(tab.classes()) and "a" not in tags
    tab.press("z")
    if view == "class" and change != "rename":  # the view has gone on to b
        assert {(kind(card["path"]), card["tag"]) for card in tab.seen()["cards"]} == {("b", "b")}
    else:
        assert sorted((card["path"], card["tag"]) for card in tab.seen()["cards"]) == sorted(before)


@pytest.mark.parametrize("view", ["unsure", "suggested"])
def test_next_passes_no_photo_over_and_repeats_none(open_tab, view):
    before = write_labels(1)
    tab = open_tab()
    tab.view(view)
    pages = []
    for _ in range(5):
        pages.append(tab.paths())
        tab.press(*(str("abc".index(kind(path)) + 1) for path in pages[-1][:3]), "n", "Shift+N")
        if len(pages) < 5:
            assert tab.paths() == pages[-1]
            tab.press("n")
    shown = [path for page in pages for path in page]
    assert sorted([*shown, *before]) == sorted(path.as_posix() for path in Path("photos").iterdir())
    assert not tab.paths(kind="given")  # after the last page came the first, as it is now


def test_undo_goes_back_to_its_photos(open_tab):
    write_labels()
    tab = open_tab()
    paths = tab.paths()
    tab.press("1", "2", "n", "Control+z")
    assert tab.paths() == paths and tab.paths(selected=True) == [paths[1]]
    tab.click("#redo")
    assert saved_labels()[paths[1]] == "b"


def test_a_guess_that_has_just_changed_is_not_accepted(open_tab):
    write_labels(1, "ab")
    tab = open_tab()
    tab.page.evaluate("performance.now = () => 1000")  # so that no time passes
    first, second = [index for index, path in enumerate(tab.paths()) if kind(path) == "c"][:2]
    tab.click(tab["article > .name"].nth(first))
    tab.type("cnew\n")
    tab.click(tab["article > .name"].nth(second))
    tab.press("Enter")
    expect(tab["#message"]).to_contain_text("has just become new")
    assert len(saved_labels()) == 3
    tab.page.evaluate("performance.now = () => 2000")
    tab.press("Enter")
    assert list(saved_labels().values())[2:] == ["new", "new"]


def test_names_stay_text_and_a_heat_map_lies_on_the_enlarged_photo(open_tab):
    look_alike("a", 99).save(f"photos/a{MARKUP}.png")
    tab = open_tab()
    tab.press("h")
    expect(tab["#heat-note"]).to_contain_text("another one labelled")
    tab.type("cfirst\n")
    tab.press("Escape", "h")
    expect(tab["#heat-note"]).to_have_text("Yellow is most unlike first.")
    tab.type(f"c{MARKUP}\n")
    tab.press("Escape", "h")
    expect(tab["#heat-note"]).to_contain_text("Yellow speaks most for")
    for image in tab["#large > img, #patches img"].all():
        expect(image).to_have_attribute("src", re.compile("^data:image/jpeg"))
    tab.click("#heat")
    expect(tab["#large > img"]).to_have_attribute("src", re.compile("^photos/"))
    tab.press("Escape")
    for _ in range(5):
        tab.press("a", "2", "n")
    tab.view("labelled")
    tab.edit(MARKUP)
    assert saved_labels()[f"photos/a{MARKUP}.png"] == MARKUP
    assert tab["img[src=x]"].count() == 0 and tab.page.title() == "fslfast label"

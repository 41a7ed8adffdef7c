"""The labelling page in Chromium, against the real command."""

import csv
import re
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from fsl_fast import FewShotClassifier
from tests.cli.processes import start
from tests.library.parts import look_alike, write_look_alikes
from tests.library.test_report import CHROMIUM

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium on the PATH")
MARKUP = "<img src=x onerror=document.title='run'>"
expect.set_options(timeout=60_000)


@pytest.fixture
def page(fslfast):
    write_look_alikes(Path("photos"), "abc", range(25), flat=True)
    look_alike("a", 99).save(f"photos/a{MARKUP}.png")
    command = "-m", "fsl_cli", "label", "photos", "--backbone", "pixels", "--port", "0"
    with start(*command, cwd=Path()) as process, sync_playwright() as playwright:
        try:
            url = next(match[0] for line in process.stderr if (match := re.search(r"http://\S+", line)))
            rules = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
            page, faults = playwright.chromium.launch(executable_path=CHROMIUM, args=[rules]).new_page(), []
            page.on("pageerror", faults.append)
            page.on("request", lambda request: request.url.startswith(url) or faults.append(request.url))
            page.goto(url)
            expect(page.locator("#count")).to_have_text("0 of 76 photos labelled")
            expect(page.locator("#embedding")).to_be_hidden()
            page.process = process
            yield page
            assert not faults and page.title() == "fslfast label"
        finally:
            process.kill()


def kinds(page):
    return [name[0] for name in page.locator("article > .name").all_inner_texts()]


def labels():
    return dict(list(csv.reader(Path("photos-labels.csv").read_text().splitlines()))[1:])


def labelled(page, count):
    expect(page.locator("#count")).to_have_text(f"{count} of 76 photos labelled")


def test_a_folder_becomes_a_classifier_by_keyboard(page):
    classes = []
    for kind in kinds(page):
        if kind in classes:
            page.keyboard.press(str(classes.index(kind) + 1))
        else:
            page.keyboard.type(f"c{kind}\n")
            classes.append(kind)
    page.keyboard.press("1")  # one too many changes nothing
    labelled(page, 20)
    expect(page.locator("#accuracy")).to_have_text("100%")
    expect(page.locator("#basis")).to_contain_text(re.compile("Rests on (19|20) of your"))  # never a class's only one

    page.keyboard.press("n")
    expect(page.locator("article .tag.guess")).to_have_count(20)
    assert page.locator("article .tag").all_inner_texts() == kinds(page)
    expect(page.locator("article figure")).to_have_count(60)
    for key in ("Shift+ArrowRight", "Shift+ArrowRight", "Enter"):
        page.keyboard.press(key)
    labelled(page, 23)
    page.keyboard.press("z")
    labelled(page, 20)
    page.keyboard.press(" ")
    expect(page.locator("#large > img")).to_have_js_property("naturalWidth", 24)
    page.keyboard.press("Escape")
    expect(page.locator("#large")).to_be_hidden()
    page.keyboard.type("a\n")
    labelled(page, 40)
    assert all(Path(path).name[0] == label for path, label in labels().items())

    page.click("#save-classifier")
    expect(page.locator("#message")).to_contain_text("photos.fsl")
    assert FewShotClassifier.load("photos.fsl").predict([look_alike("b", 50)]) == ["b"]
    page.process.kill()
    page.process.wait()
    page.click("#undo")
    expect(page.locator("#message")).to_contain_text("nothing new is saved")


def test_classes_and_selections_by_mouse_and_names_stay_text(page):
    cards, shown, counts = page.locator("article > .name"), kinds(page), []
    for number, (kind, name) in enumerate(zip("abc", (MARKUP, "b", "c"), strict=True)):
        page.fill("#class-name", name)
        page.click("#add-class")
        expect(page.locator("#classes li")).to_have_count(number + 1)
        first, *others = [index for index, own in enumerate(shown) if own == kind][:2]
        cards.nth(first).click()
        for other in others:
            cards.nth(other).click(modifiers=["Control"])
        counts.append(1 + len(others))
        page.locator("#classes .give").nth(number).click()
        labelled(page, sum(counts))

    page.click("text=By predicted class")
    expect(page.locator("#accept")).to_have_text("Accept these 20")
    page.click("#accept")
    expect(page.locator("#accept")).to_have_text(f"Accept these {6 - counts[0]}")
    page.click("#accept")
    labelled(page, total := 26 + sum(counts[1:]))
    assert labels()[f"photos/a{MARKUP}.png"] == MARKUP

    for name, button, count in (("bee", "Rename", 3), ("c", "Merge", 2)):
        page.locator("#classes .edit").nth(1).click()
        page.fill("#new-name", name)
        page.click(f"#rename >> text={button}")
        expect(page.locator("#classes .name").nth(1)).to_have_text(name)
        expect(page.locator("#classes li")).to_have_count(count)
    assert sorted(labels().values()).count("c") == sum(counts[1:]) > 2
    for view in ("Least sure", "Unknown", "Likely mislabelled", "Labelled"):
        page.get_by_role("button", name=view, exact=True).click()
        expect(page.locator("[aria-current=true]")).to_have_text(view)
    expect(page.locator("#position")).to_have_text(f"1–20 of {total}")
    assert page.locator("img[src=x]").count() == 0
    page.click("#save-predictions")
    expect(page.locator("#message")).to_contain_text("photos-predictions.csv")


def test_a_heat_map_lies_on_the_enlarged_photo(page):
    page.keyboard.press("h")
    expect(page.locator("#heat-note")).to_contain_text("another one labelled")
    page.keyboard.type("cfirst\n")
    labelled(page, 1)
    page.keyboard.press("h")
    expect(page.locator("#heat-note")).to_have_text("Yellow is most unlike first.")
    page.keyboard.type(f"c{MARKUP}\n")
    labelled(page, 2)
    page.keyboard.press("h")
    expect(page.locator("#heat-note")).to_contain_text("Yellow speaks most for")
    for image in page.locator("#large > img, #patches img").all():
        expect(image).to_have_attribute("src", re.compile("^data:image/jpeg"))
    page.click("#heat")
    expect(page.locator("#large > img")).to_have_attribute("src", re.compile("^photos/"))

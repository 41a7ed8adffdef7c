"""The page, as headless Chromium shows it."""

import re
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import tifffile
from playwright.sync_api import expect

from fsl_fast import FewShotClassifier, evaluate
from tests.library import marks
from tests.library.parts import clusters, look_alike, photo, write_look_alikes
from tests.library.test_class_names import two_towers  # noqa: F401

MARKUP = "<b>x</script><img src=a onerror=document.title='run'>"
LAPTOP, PHONE = {"width": 1366, "height": 768}, {"width": 390, "height": 800}

pytestmark = [
    pytest.mark.filterwarnings("ignore::UserWarning"),
    pytest.mark.xdist_group("report"),
]


@pytest.fixture
def show(browser, tmp_path, monkeypatch):
    """Opens page.html. No page may raise an error, or ask for anything but itself."""
    monkeypatch.chdir(tmp_path)
    url, faults, pages = (tmp_path / "page.html").as_uri(), [], []

    def opened(viewport=LAPTOP, **settings):
        page = browser.new_page(viewport=viewport, **settings)
        pages.append(page)
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda message: faults.append(message.text))
        page.on("request", lambda request: request.url.startswith((url, "data:")) or faults.append(request.url))
        page.goto(url)
        return page

    yield opened
    titles = {page.title() for page in pages}
    for page in pages:
        page.close()
    assert not faults and titles <= {"fslfast: Predictions", "fslfast: Evaluation"}


def counts(page):
    pairs = page.eval_on_selector_all(".filter", "all => all.map(x => [...x.children].map(y => y.textContent))")
    return {name: int(count.replace(",", "")) for count, name in pairs}


def choose(page, name):
    page.locator(".filter", has=page.get_by_text(name, exact=True)).click()


def names(page):
    return page.locator("article .name").all_text_contents()


def answers(page):
    return page.locator("article .answer b").all_text_contents()


def fits(page):
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def pets(classes=("cat", "dog"), **settings):
    return FewShotClassifier(backbone="pixels", **settings).fit(write_look_alikes(Path("support"), classes, range(10)))


def new_pets(classes=("cat", "dog"), each=2):
    return write_look_alikes(Path("new"), classes, range(20, 20 + each), flat=True)


def test_it_opens_with_what_was_found_and_each_count_is_a_filter(show):
    predictions = pets(["cat", "dog", "hen"], unknown=0.05).classify(new_pets(["cat", "dog", "cow"], 3))
    predictions.report("page.html")
    page = show()
    assert counts(page) == {"all": 9, "unknown": 3, "cat": 3, "dog": 3, "hen": 0}
    tops = [page.locator(part).bounding_box()["y"] for part in (".filters", "article >> nth=0", "#diagnostics")]
    assert tops == sorted(tops) and tops[1] < LAPTOP["height"] / 2
    above = page.inner_text("#found") + page.inner_text("#photos")
    assert not re.search("quer|support|head|lda|pixels|cosine", above, re.IGNORECASE)
    expect(page.locator("#diagnostics")).to_contain_text("method on pixels")
    assert page.locator("#confusion td").count() == 9 and page.locator("#reliability circle").count()

    for name in ("unknown", "cat", "dog"):
        choose(page, name)
        assert sorted(names(page)) == [x["path"] for x in predictions if (x["label"] or "unknown") == name]
        assert answers(page) == [name] * 3
        expect(page.locator(".filter[aria-pressed=true]")).to_have_text(f"3 {name}")
    choose(page, "dog")  # again, which takes the filter off
    assert answers(page)[:3] == ["unknown"] * 3 and len(names(page)) == 9


def test_an_unknown_photo_is_not_shown_or_found_as_its_closest_class(show):
    pets(["cat", "unknown"], unknown=0.05).report(new_pets(["cat", "unknown", "cow"]), "page.html")
    page = show()
    page.click(".filter.exception")
    assert sorted(names(page)) == ["new/cow20.png", "new/cow21.png"]
    assert page.locator("article .answer").all_inner_texts() == ["unknown"] * 2
    expect(page.locator("article").first).to_contain_text("closest: ")
    page.click(".filter.class:has-text('unknown')")  # a class of that name is something else
    assert sorted(names(page)) == ["new/unknown20.png", "new/unknown21.png"]
    choose(page, "all")
    page.fill("#search", " CAT")
    assert sorted(names(page)) == ["new/cat20.png", "new/cat21.png"]
    page.fill("#search", "hen")
    expect(page.locator("#position")).to_have_text("Nothing matches.")
    page.click(".filter.exception")
    assert len(names(page)) == 2


def test_the_least_sure_come_first_and_those_for_review_have_a_filter(show):
    predictions = (
        FewShotClassifier()
        .fit(*clusters(3, 5, noise=3))
        .classify(clusters(3, 15, noise=3, draw=1)[0], min_confidence=0.9)
    )
    predictions.report("page.html")
    page = show()
    assert names(page) == [x["path"] for x in sorted(predictions, key=lambda x: x["probability"])]
    unsure = {x["path"] for x in predictions if x["status"] == "review"}
    assert counts(page) == {"all": 45, "for review": len(unsure), **Counter(x["label"] for x in predictions)}
    choose(page, "for review")
    assert set(names(page)) == unsure and page.locator("article mark").count() == len(unsure) > 0


def test_a_photo_that_got_no_answer_is_counted_and_says_why(show):
    classifier = pets()
    new_pets()
    tifffile.imwrite("new/deep.tif", np.asarray(look_alike("cat", 30)).astype(np.uint16) * 4, photometric="rgb")
    classifier.report("new", "page.html")
    page = show()
    assert counts(page) == {"all": 5, "unreadable": 1, "cat": 2, "dog": 2}
    choose(page, "unreadable")
    assert names(page) == ["new/deep.tif"] and page.inner_text("article .answer") == "unreadable"
    expect(page.locator("article")).to_contain_text("--value-range")


def test_a_photo_enlarges_by_mouse(show):
    Path("new").mkdir()
    for number in range(2):
        look_alike("cat", number, noise=5, size=(800, 600)).save(f"new/{number}.jpg")
    pets(image_size=24).report("new", "page.html")
    page = show()
    small, large, viewer = page.locator("article img").first, page.locator("#large img"), page.locator("#viewer")
    small.click()
    assert large.bounding_box()["height"] > 2 * small.bounding_box()["height"]
    expect(large).to_have_js_property("naturalWidth", 800)
    page.click("#later")
    expect(large).to_have_attribute("alt", names(page)[1])
    page.locator("#choices button").nth(1).click()
    expect(large).to_have_attribute("alt", re.compile("support/cat/"))
    page.click("#close")
    expect(viewer).to_be_hidden()
    page.locator("article .strip img").first.click()
    expect(large).to_have_attribute("alt", re.compile("support/cat/"))
    page.mouse.click(5, 5)
    expect(viewer).to_be_hidden()


def test_the_keyboard_filters_enlarges_and_steps_across_pages(show):
    pets().report(new_pets(each=61), "page.html")
    page = show()

    def press(*keys):
        for key in keys:
            page.keyboard.press(key)

    press("Tab", "Tab", "Tab", "Enter")  # past the link and "all"
    assert set(answers(page)) == {"cat"}
    press("Tab", "Tab", "Tab", "Tab", "Tab", "Enter")  # past "dog", the search, "Next" and the first photo
    expect(page.locator("#large img")).to_have_attribute("alt", names(page)[1])
    press("ArrowLeft", "ArrowLeft")
    expect(page.locator("#place")).to_have_text("1 of 61")
    press("Escape")
    expect(page.locator("article button").first).to_be_focused()
    page.locator("article > figure button").last.focus()
    press("Space", "ArrowRight", "ArrowRight")
    expect(page.locator("#place")).to_have_text("61 of 61")
    press("Escape")
    expect(page.locator("#position")).to_have_text("61–61 of 61")
    expect(page.locator("article button").first).to_be_focused()


@pytest.mark.parametrize("viewport", [LAPTOP, PHONE])
def test_hostile_and_long_names_stay_text_and_fit(show, viewport):
    classes = [MARKUP, "W" * 500 + "a", "W" * 500 + "b", "{{ 7 * 7 }} \u202e\n\udcff\"'><!--"]
    labels = [name for name in classes for _ in range(3)]
    examples = [look_alike(str(classes.index(name)), number) for number, name in enumerate(labels)]
    Path("new").mkdir()
    for index in range(4):
        look_alike(str(index), 20).save(f"new/{'W' * 150}<img src=a onerror=document.title='run'>\udcfe{index}.png")
    classifier = FewShotClassifier(backbone="pixels").fit(examples, labels)
    classifier.evaluate(sorted(Path("new").iterdir()), classes, report="page.html")
    page = show(viewport)
    titles = page.eval_on_selector_all(".filter.class", "all => all.map(x => x.title)")
    assert sorted(titles) == [*classes[:3], "{{ 7 * 7 }} \\u202e\\n\\udcff\"'><!--"]
    assert len(counts(page)) == 6, "the two long names can be told apart"
    assert fits(page) and page.evaluate("[...document.images].every(x => x.src.startsWith('data:'))")
    page.locator(".filter.class").first.click()
    page.locator("article button").first.click()
    expect(page.locator("#about .answer b")).to_have_text(MARKUP)
    expect(page.locator("#about .name")).to_contain_text("'run'>\\udcfe0.png")
    expect(page.locator("#close")).to_be_in_viewport(ratio=1)
    assert not re.search("https?:", Path("page.html").read_text())


def test_a_hundred_classes_of_embeddings_leave_room_for_the_cards(show):
    FewShotClassifier().fit(*clusters(100, 3, noise=0.1)).report(clusters(100, 2, noise=0.1, draw=1)[0], "page.html")
    for viewport in (LAPTOP, PHONE):
        page = show(viewport)
        assert counts(page) == {"all": 200} | {f"c{number}": 2 for number in range(100)}
        expect(page.locator("h1")).to_have_text("Predictions 200 embeddings")
        expect(page.locator("article").first).to_be_in_viewport()
        assert page.locator(".picture").count() == 0 and "enlarge" not in page.inner_text("#photos")
        page.click("summary:has-text('88 more classes, with 176 embeddings')")
        choose(page, "c99")
        assert answers(page) == ["c99"] * 2 and fits(page)
        expect(page.locator("article").first).to_be_in_viewport()
        expect(page.locator("article .listed").first).to_contain_text("c99")


def test_in_a_large_job_the_counts_are_of_all_and_every_filter_finds_its_own(show, monkeypatch):
    monkeypatch.setattr("fsl_fast.classifier.report.MAX_SHOWN_WITHOUT_PHOTOS", 100)
    rows, labels = clusters(4, 1000, noise=0.3, draw=1)
    rare = np.flatnonzero(labels == "c2")[:3]
    rows = np.concatenate([rows[labels != "c2"], rows[rare]])  # c3 is unknown, and alone would fill the page
    predictions = FewShotClassifier(unknown=0.02).fit(*clusters(3, 50, noise=0.3)).classify(rows)
    predictions.report("page.html")
    page = show()
    found = Counter(x["label"] or "unknown" for x in predictions)
    assert counts(page) == {"all": 3003, **found} and found["c2"] == 3 and found["unknown"] >= 1000
    expect(page.locator("#partial")).to_contain_text("The counts are of all 3,003 embeddings. The page holds 100")
    choose(page, "c2")
    expect(page.locator("#position")).to_have_text("1–3 of 3")
    for name in ("unknown", "c0", "c1"):
        choose(page, name)
        own = sorted((x for x in predictions if (x["label"] or "unknown") == name), key=lambda x: x["probability"])
        paths = set(names(page))
        shown = [x["probability"] for x in own if x["path"] in paths]
        assert len(shown) >= 5 and shown == pytest.approx([x["probability"] for x in own[: len(shown)]], abs=1e-6)
        expect(page.locator("#position")).to_contain_text(f"({found[name]:,} in all)")


def test_ten_thousand_answers_are_paged_and_the_wrong_ones_found(show):
    result = FewShotClassifier().fit(*clusters(50, 3)).evaluate(*clusters(50, 200, draw=1), report="page.html")
    page = show()
    page.click("#next")
    expect(page.locator("#position")).to_have_text("61–120 of 10,000")
    assert page.locator("*").count() < 4000 and page.locator("#partial").count() == 0
    choose(page, "wrong")
    expect(page.locator("#position")).to_have_text(f"1–60 of {round(10_000 * (1 - result['accuracy'])):,}")
    assert page.locator("article .wrong").count() == 60


def test_in_a_test_unknown_is_right_only_for_another_class(show):
    classifier = pets(unknown=0.05)
    write_look_alikes(Path("test"), ["cat", "dog", "cow"], range(20, 22))
    look_alike("hen", 0).save("test/cat/odd.png")
    look_alike("cat", 20).save("test/cow/like a cat.png")
    classifier.evaluate("test", report="page.html")
    page = show()
    assert classifier.score("test") == 6 / 8
    expect(page.locator("#found")).to_contain_text("6 of 8 got the right answer: 75.0%.")
    choose(page, "wrong")
    assert dict(zip(names(page), answers(page), strict=True)) == {
        "test/cat/odd.png": "unknown",
        "test/cow/like a cat.png": "cat",
    }


def test_an_inspector_counts_the_anomalous_and_its_heat_maps_enlarge(show):
    inspector = FewShotClassifier(backbone="pixels", image_size=64).fit(good=marks.write("good", range(19)))
    marks.write("new", range(30, 33)), marks.write("new", range(40, 42), mark=10)
    inspector.report("new", "page.html")
    page = show()
    assert counts(page) == {"all": 5, "anomalous": 2, "good": 3}
    choose(page, "anomalous")
    assert sorted(names(page)) == ["new/040.png", "new/041.png"] and answers(page) == ["anomalous"] * 2
    page.locator("figure", has_text="heat map").first.locator("img").click()
    page.keyboard.press("ArrowRight")
    expect(page.locator("#caption")).to_have_text(f"heat map · {names(page)[1]}")
    assert fits(show(PHONE))


def test_without_a_threshold_no_photo_is_called_good_or_right(show):
    inspector = FewShotClassifier(backbone="pixels", image_size=64).fit(good=marks.write("good", range(3)))
    marks.write("test/good", [30]), marks.write("test/stain", [40], mark=10)
    inspector.evaluate("test", report="page.html")
    page = show()
    assert counts(page) == {"all": 2, "no verdict": 2} and answers(page) == ["no verdict"] * 2
    assert "too few examples" in page.inner_text("#found") and "right" not in page.inner_text("#found")


@pytest.mark.parametrize("two_towers", ["CLIP"], indirect=True)
def test_classes_that_have_only_names_show_no_examples(show, two_towers):  # noqa: F811
    predictions = FewShotClassifier(backbone=two_towers[0], device="cpu").fit(classes="ant, bee").classify("new")
    predictions.report("page.html")
    page = show()
    assert counts(page) == {"all": 6, "ant": 0, "bee": 0, **Counter(x["label"] for x in predictions)}
    assert page.locator("article figure").count() == 6 and page.locator(".listed").count() == 0
    assert "2 class names" in page.inner_text("#diagnostics") and "example" not in page.inner_text("body")


def test_parents_are_counted_and_a_selection_has_its_own_page(show):
    classifier = pets(["pet/cat", "pet/dog", "farm/cow"])
    predictions = classifier.classify(new_pets(["pet/cat", "pet/dog", "farm/cow"]), parent=True)
    for selection, expected in ((slice(None), (4, 2)), ([-1, 0, 2], (2, 1)), ([], (0, 0))):
        predictions[selection].report("page.html")
        page = show()
        assert counts(page) == {"all": sum(expected), "pet": expected[0], "farm": expected[1]}
        assert sorted(names(page)) == sorted(x["path"] for x in predictions[selection])


def test_photos_that_have_gone_leave_their_cards(show):
    predictions = pets().classify(new_pets())
    shutil.rmtree("support"), Path("new/cat20.png").unlink(), Path("new/dog20.png").write_text("no image")
    predictions.report("page.html")
    page = show()
    assert len(names(page)) == 4 and page.locator("article img").count() == 2
    assert page.locator("article", has_text="no picture").count() == 2


def test_the_pictures_keep_to_their_budget_however_grainy(show, monkeypatch):
    monkeypatch.setattr("fsl_fast.evaluation.report.page.PICTURE_BYTES", 200_000)
    pets(image_size=24).report([photo(seed, (400, 300)) for seed in range(12)], "page.html")
    assert 100_000 < Path("page.html").stat().st_size < 240_000
    assert show().evaluate("[...document.images].every(x => x.naturalWidth)")


def test_it_follows_a_dark_theme(show):
    pets().report(new_pets(), "page.html")
    script = "['color', 'backgroundColor'].map(x => +getComputedStyle(document.body)[x].match(/\\d+/)[0])"
    (dark_text, light_ground), (light_text, dark_ground) = (
        show(color_scheme=scheme).evaluate(script) for scheme in ("light", "dark")
    )
    assert max(dark_text, dark_ground) < 50 and min(light_text, light_ground) > 200


def test_a_test_on_episodes_has_a_page(show, few_glyphs):
    result = evaluate(data="glyphs", backbone="pixels", way=3, query=2, episodes=4, report="page.html")
    page, wrong = show(), round(24 * (1 - result.accuracy))
    expect(page.locator("#found")).to_contain_text(f"{result.accuracy:.2%}")
    assert "quer" not in page.inner_text("#found") and page.locator("img").count() == 96
    assert counts(page)["wrong"] == wrong and sum(counts(page).values()) == 2 * 24 + wrong
    choose(page, "wrong")
    assert page.locator("article .wrong").count() == page.locator("article").count() == wrong > 0


def test_files_that_were_skipped_are_counted_and_named(show):
    classifier = FewShotClassifier(backbone="pixels", skip_broken=True)
    classifier.fit(write_look_alikes(Path("support"), "ab", range(3)))
    write_look_alikes(Path("new"), "ab", [7], flat=True)
    Path("new/cut.png").write_bytes(Path("new/a7.png").read_bytes()[:60])
    classifier.report("new", "page.html")
    page = show()
    assert counts(page) == {"all": 2, "a": 1, "b": 1}
    expect(page.get_by_text("are not counted here: 1. new/cut.png")).to_be_in_viewport()

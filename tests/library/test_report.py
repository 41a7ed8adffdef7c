"""The page, as headless Chromium shows it."""

import os
import re
import shutil
import subprocess

import pytest

from fsl_fast import FewShotClassifier, evaluate
from tests.library.parts import clusters, look_alike, write_look_alikes

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
FLAGS = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
MARKUP = "<b>x</script><img src=a onerror=document.title='run'>"

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium on the PATH")


def in_chromium(page, script):
    """What `script` returns once the page has loaded, and the document as it then is."""
    probe = page.with_name("probe.html")
    probe.write_text(
        page.read_text() + f"<script>onload = () => document.body.dataset.result = (() => {{ {script} }})()</script>"
    )
    flags = [*FLAGS.split(), "--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND"]
    flags += [f"--user-data-dir={page.parent / 'profile'}", *["--no-sandbox"] * (os.geteuid() == 0)]
    shown = subprocess.run(
        [CHROMIUM, *flags, "--dump-dom", probe.as_uri()], capture_output=True, text=True, timeout=120
    )
    return re.search('data-result="(.*?)"', shown.stdout)[1], shown.stdout


def test_queries_stand_beside_their_neighbours_least_sure_first_and_labels_stay_text(tmp_path):
    names = ["cat", MARKUP]
    model = FewShotClassifier(backbone="pixels").fit(
        [look_alike(x, n) for x in names for n in range(3)], sorted(names * 3)[::-1]
    )
    queries = write_look_alikes(tmp_path / "new", ["cat", "cow"], range(7, 9), flat=True)
    model.add(write_look_alikes(tmp_path / "more", ["cat"], range(3, 6))).report(queries, tmp_path / "page.html")
    script = "return [cards.children.length, [...document.images].every(x => x.naturalWidth), document.title]"
    result, document = in_chromium(tmp_path / "page.html", script)
    assert result == "4,true,fslfast: Predictions"
    cards = re.findall("<article>.*?</article>", document)
    shares = [float(re.search(r"([\d.]+)% ", card)[1]) for card in cards]
    assert shares == sorted(shares) and "cow" in cards[0] and cards[-1].count("<img") == 4
    assert "&lt;b&gt;x&lt;/script&gt;" in document and "<circle" in document and "<td" in document
    assert not re.search("https?:", (tmp_path / "page.html").read_text())


def test_ten_thousand_queries_are_paged_and_filtered(tmp_path):
    result = (
        FewShotClassifier().fit(*clusters(50, 3)).evaluate(*clusters(50, 200, draw=1), report=tmp_path / "page.html")
    )
    script = """
        byId("next").click();
        const seen = [byId("position").textContent, document.querySelectorAll("*").length < 4000];
        byId("flagged").click();
        return [...seen, byId("position").textContent]"""
    wrong = round(10_000 * (1 - result["accuracy"]))
    assert in_chromium(tmp_path / "page.html", script)[0] == f"61–120 of 10000,true,1–60 of {wrong}"


def test_a_test_on_episodes_has_a_page(tmp_path, few_glyphs):
    result = evaluate(data="glyphs", backbone="pixels", way=2, query=3, episodes=4, report=tmp_path / "page.html")
    script = "return [document.images.length, document.querySelectorAll('mark.wrong').length]"
    assert in_chromium(tmp_path / "page.html", script)[0] == f"72,{round(24 * (1 - result.accuracy))}"

"""A labelling page in a browser, with a server in this process that a test can stop and start again."""

import csv
import socket
import threading
import time
from contextlib import ExitStack
from pathlib import Path

import uvicorn
from playwright.sync_api import expect

from fsl_fast import FewShotClassifier
from fsl_fast.web.labelling.app import make_app
from fsl_fast.web.labelling.session import Session
from tests.conftest import IS_FIREFOX

FILE = Path("photos-labels.csv")
LAPTOP = {"width": 1366, "height": 650}  # what a browser leaves of 1366 × 768
# A snapshot of what the user sees.
SEEN = """() => {
  const all = (selector) => [...document.querySelectorAll(selector)];
  const text = (selector, root = document) => root.querySelector(selector).textContent;
  return {
    count: text("#count"),
    message: text("#message"),
    classes: all("#classes li:not(.new)").map((item) => [text(".name", item), Number(text(".quiet", item))]),
    cards: all("#cards article").map((card) => ({
      path: card.querySelector(".name").title,
      tag: text(".tag", card),
      kind: card.querySelector(".tag").className.replace("tag", "").trim(),
      selected: card.getAttribute("aria-selected") === "true",
      ticked: card.querySelector(".tick").getAttribute("aria-checked") === "true",
    })),
  };
}"""
SECOND_CLICK = """document.elementFromPoint(first.clientX, first.clientY)
  .dispatchEvent(new MouseEvent("click", {detail: 2, bubbles: true, cancelable: true}))"""
expect.set_options(timeout=30_000)


def saved_labels(path=FILE):
    rows = csv.DictReader(path.read_text("utf-8-sig").splitlines()) if path.exists() else []
    return {row["path"]: row["label"] for row in rows if row["label"]}


class Server:
    port = 0
    multi_label = None

    def start(self):
        classifier = FewShotClassifier(backbone="pixels", multi_label=self.multi_label)
        self.session = Session(classifier, [Path("photos")], [], FILE)
        self._running = ExitStack()
        self._running.enter_context(self.session.running())
        listener = socket.create_server(("127.0.0.1", self.port))
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.port = listener.getsockname()[1]
        self._server = uvicorn.Server(uvicorn.Config(make_app(self.session), log_config=None, lifespan="off"))
        self._thread = threading.Thread(target=self._server.run, args=([listener],))
        self._thread.start()
        while not self.session.collection.is_complete:
            assert not self.session.failure
            time.sleep(0.01)

    def stop(self):
        self._server.should_exit = True
        self._thread.join()
        self._running.close()

    def restart(self):
        self.stop()
        self.start()


class Tab:
    """Each action waits until the page has nothing under way."""

    def __init__(self, context, url):
        self.page, self.faults = context.new_page(), []
        self.page.on("pageerror", lambda error: self.faults.append(error))
        self.page.on("request", lambda request: request.url.startswith((url, "data:")) or self.faults.append(request))
        self.page.goto(url)
        self.settle()

    def __getitem__(self, selector):
        return self.page.locator(selector)

    def settle(self):
        self.page.wait_for_selector("#cards[aria-busy=false]", state="attached")

    def press(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)
            self.settle()

    def press_at_once(self, keys):
        """Press all the keys before any answer can come."""
        press = "document.body.dispatchEvent(new KeyboardEvent('keydown', {key, bubbles: true}))"
        self.page.evaluate(f"(keys) => [...keys].forEach((key) => {press})", keys)
        self.settle()

    def type(self, text):
        self.page.keyboard.type(text)
        self.settle()

    def click(self, target, **options):
        (self[target] if isinstance(target, str) else target).click(**options)
        self.settle()

    def double_click(self, target):
        target = self[target] if isinstance(target, str) else target
        if IS_FIREFOX:  # whose driver counts each click as the first
            target.evaluate("x => x.addEventListener('mousedown', (event) => (window.first = event), {once: true})")
            target.click()
            self.page.evaluate(SECOND_CLICK)
        else:
            target.dblclick()
        self.settle()

    def view(self, name):
        self.click(f"[data-view={name}]:not(#cards)")

    def edit(self, name):
        self.click(self["#classes li"].filter(has=self.page.get_by_text(name, exact=True)).locator(".edit"))

    def rename(self, old, new):
        self.edit(old)
        self.type(f"{new}\n")

    def reload(self):
        self.page.reload()
        self.settle()

    def seen(self):
        return self.page.evaluate(SEEN)

    def paths(self, **having):
        return [card["path"] for card in self.seen()["cards"] if having.items() <= card.items()]

    def classes(self):
        return [name for name, _ in self.seen()["classes"]]

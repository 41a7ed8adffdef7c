"""Random clicks and keys on the labelling page, beside a plain model of what they ask for."""

import copy
import os
import random
from collections import Counter

import pytest

from tests.cli.label_page import SEEN, saved_labels

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
STEPS = 300
NAMES = ["dent", "crack", "patches", "zone 2", "hole", "a n"]  # with letters and digits that are keys too
VIEWS = ["suggested", "unsure", "class", "class", "unknown", "suspects", "labelled"]
MOVES = ["ArrowLeft", "ArrowRight", "ArrowDown", "ArrowUp", "Shift+ArrowRight", "a", "n", "Shift+N", " ", " ", "Escape"]
# Guesses change in the background, so the model goes by what was shown at the very moment of the key or the click.
WATCH = f"""for (const type of ["keydown", "click"])
  addEventListener(type, (event) => event.detail > 1 || (window.before = ({SEEN})()), {{capture: true}});"""


class User:
    """Each method does one thing on the page, and the same to the model: `labels` and `classes`."""

    def __init__(self, tab, server, seed):
        self.tab, self.server, self.random = tab, server, random.Random(seed)
        self.labels, self.classes, self.done, self.undone = {}, [], [], []

    def shown(self, **having):
        cards = self.tab.page.evaluate("window.before")["cards"]
        return [card for card in cards if having.items() <= card.items()]

    def change(self, labels, classes=None):
        now = {path: name for path, name in (self.labels | labels).items() if name}, classes or self.classes
        if now != (self.labels, self.classes):
            self.done.append((self.labels, self.classes))
            self.undone = []
            self.labels, self.classes = copy.deepcopy(now)

    def label_selected(self, name):
        classes = list(dict.fromkeys([*self.classes, name]))
        self.change({card["path"]: name for card in self.shown(selected=True)}, classes)

    def accept(self, cards):
        if "has just become" not in self.tab.seen()["message"]:
            self.change({card["path"]: card["tag"] for card in cards})

    def click(self, selector):
        """Click one of those that can be clicked, once or twice. Return its index, or None if there is none."""
        if self.tab["#large"].is_visible():
            self.tab.click("#close")
        usable = self.tab[selector].evaluate_all("all => all.map((x) => !x.disabled && x.checkVisibility())")
        if not any(usable):
            return None
        index = self.random.choice([index for index, is_usable in enumerate(usable) if is_usable])
        self.random.choice([self.tab.click, self.tab.click, self.tab.double_click])(self.tab[selector].nth(index))
        return index

    def press_a_number(self):
        number = self.random.randrange(1, 6)
        self.tab.press(str(number))
        if number <= len(self.classes):
            self.label_selected(self.classes[number - 1])

    def click_a_class(self):
        index = self.click("#classes .give")
        if index is not None:
            self.label_selected(self.classes[index])

    def type_names(self):
        self.tab.press("F2", "c")  # as a pause would, F2 keeps an A and this C from being the start of a name
        for name in self.random.sample(NAMES, self.random.choice([1, 2])):
            self.tab.type(name)
            if not self.tab[".chosen"].count():  # it is part of another name, and the new class is the last choice
                self.tab.press("ArrowUp")
            self.tab.press("Enter")
            self.label_selected(name)
        self.tab.press("Escape")

    def press_enter(self):
        self.tab.press("Enter")
        is_class_view = self.tab["#accept"].is_visible()
        self.accept([card for card in self.shown(selected=True, kind="guess") if card["ticked"] or not is_class_view])

    def click_accept(self):
        if self.click("#accept") is not None:
            several = {"selected": True} if len(self.shown(selected=True)) > 1 else {}
            self.accept(self.shown(ticked=True, **several))

    def press_delete(self):
        self.tab.press("Delete")
        self.change({card["path"]: None for card in self.shown(selected=True)})

    def undo_or_redo(self):
        action, key, source, target = self.random.choice(
            [("undo", "z", self.done, self.undone), ("redo", "Shift+Z", self.undone, self.done)]
        )
        self.tab.page.evaluate("document.querySelector('#message').textContent = ''")
        if self.random.random() < 0.5:
            self.tab.press(key)
        else:
            assert (self.click(f"#{action}") is not None) == bool(source)
        if source and "what is left out" not in self.tab.seen()["message"]:
            target.append((self.labels, self.classes))
            self.labels, self.classes = source.pop()

    def edit_a_class(self):
        if len(self.classes) < 3:
            return
        old, new = self.random.choice(self.classes), self.random.choice([*NAMES, None, None])
        self.tab.press("Escape")
        if new:
            self.tab.rename(old, new)
        else:
            self.tab.edit(old)
            self.tab.click("#delete")
        if new == old or (new and new not in self.classes):
            classes = [new if name == old else name for name in self.classes]
        else:
            classes = [name for name in self.classes if name != old]
        self.change({path: new for path, name in self.labels.items() if name == old}, classes)

    def move(self):
        self.tab.press(self.random.choice(MOVES))

    def click_a_photo(self):
        self.click(self.random.choice(["#cards article > .name", "#cards .tick"]))

    def click_around(self):
        view = f"#views [data-view={self.random.choice(VIEWS)}]"
        self.click(self.random.choice([view, view, view, "#next", "#previous"]))

    def restart(self):
        self.server.restart()
        if self.random.random() < 0.5:
            self.tab.reload()


WEIGHTS = {
    User.press_a_number: 5,
    User.click_a_class: 2,
    User.type_names: 1.5,
    User.press_enter: 4,
    User.click_accept: 1.5,
    User.press_delete: 2,
    User.undo_or_redo: 4,
    User.edit_a_class: 1.5,
    User.move: 5,
    User.click_a_photo: 3,
    User.click_around: 3,
    User.restart: 0.6,
}


def test_the_page_the_file_and_what_the_user_asked_for_agree_after_every_step(open_tab):
    open_tab.context.add_init_script(WATCH)
    tab = open_tab()
    user = User(tab, open_tab.server, int(os.environ.get("FSLFAST_TEST_SEED", "0")))
    changes = Counter()
    for number, action in enumerate(user.random.choices(list(WEIGHTS), list(WEIGHTS.values()), k=STEPS)):
        before = user.labels
        action(user)
        changes[action] += user.labels != before
        seen, counts = tab.seen(), Counter(user.labels.values())
        step = f"step {number}: {action.__name__}. {seen['message']} {tab['#problem p'].text_content()}"
        assert saved_labels() == user.labels, step
        assert seen["count"] == f"{len(user.labels)} of 90 photos labelled", step
        assert seen["classes"] == [[name, counts[name]] for name in user.classes], step
        for card in seen["cards"]:
            assert (card["tag"] if card["kind"] == "given" else None) == user.labels.get(card["path"]), step
    assert len(+changes) >= 7  # of the eight actions that can change a label

"""The labels that have been given, with a way back. Every change is on disk before it counts."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PurePath

from fsl_fast._utils.errors import InputError
from fsl_fast.evaluation.report.text import counted
from fsl_fast.io.spellings import known_spellings
from fsl_fast.web.labelling.history import State, Step, with_classes
from fsl_fast.web.labelling.label_file import LabelFile, behind_link
from fsl_fast.web.labelling.notes import Notes

MAX_STEPS = 200  # that can be undone
MAX_NAME = 200  # characters in the name of a class
OUTSIDE = "the change that another program made to the file"  # its description in the history
# Control characters, and the surrogates that stand for no byte of a file's name.
UNWRITABLE = re.compile("[\x00-\x1f\x7f\ud800-\udc7f\udd00-\udfff]")


class Labels:
    """The labels, the classes and the history. Each method that changes them returns a sentence on what it did.

    A page names a class by its id, since what it shows may be from before a renaming.
    """

    multi_label = False

    def __init__(self, path: Path, key_of: Callable[[str], str]) -> None:
        """Read the file at `path`, if there is one. `key_of` gives one key for all spellings of a photo's path."""
        self.path = path
        self._file = LabelFile(behind_link(path), key_of, multi_label=self.multi_label)
        notes = Notes.beside(self._file.path, path)
        labels = self._file.read_if_changed()
        if labels is None:  # the user has deleted the file, to begin anew
            labels, notes = {}, Notes()
        accepted = frozenset(map(key_of, notes.accepted)).intersection(labels)
        self.state = State(labels, with_classes(notes.classes, self.names_in(labels.values())), accepted)
        self.done, self.undone = notes.done, notes.undone
        self._imported = list(map(key_of, notes.imported))

    def names_in(self, labels: Iterable[str]) -> list[str]:
        """Return the names of the classes in these photos' labels, once for each photo that has the class."""
        return list(labels)

    def knows(self, label: str) -> bool:
        """Return whether a label is of the classes as they are now."""
        return set(self.names_in([label])) <= set(self.state.classes.values())

    def follow_file(self) -> None:
        """Take in what another program has written to the file, which the next change would otherwise undo."""
        old, labels = self.state, self._file.read_if_changed()
        if labels is None or labels == old.labels:
            return
        accepted = frozenset(path for path in old.accepted if labels.get(path) == old.labels[path])
        classes = with_classes(self._classes_after_edit(old, labels), self.names_in(labels.values()))
        self.state = State(labels, classes, accepted)
        # A spreadsheet may have saved an old copy, so there is a way back.
        self.done, self.undone = self._with_step(Step.between(old, self.state, OUTSIDE)), []
        with suppress(OSError):
            self._notes(self.state, self.done, self.undone).write_beside(self._file.path)

    def start_from(self, labels: Mapping[str, str]) -> None:
        """Import the labels of a support set. Each path counts once, so that a label which was cleared stays so."""
        old, seen = self.state, set(self._imported)
        if seen.issuperset(labels):
            return
        new = {path: label for path, label in labels.items() if path not in seen and path not in old.labels}
        new = {path: self._checked_label(label) for path, label in new.items()}
        self._imported = list(seen.union(labels))
        classes = with_classes(old.classes, self.names_in(new.values()))
        self._write(State(old.labels | new, classes, old.accepted), self.done, [])

    def name_of(self, class_id: str) -> str:
        """Return the name that a class has now, or that of the class which it has joined."""
        found = self.current_id(class_id)
        if found is None:
            raise InputError("That class has just been deleted.")
        return self.state.classes[found]

    def current_id(self, class_id: str) -> str | None:
        """Return a class's id, or that of the class which it has joined, or None if it has been deleted."""
        for step in self.done:
            if class_id not in self.state.classes:
                class_id = step.merged.get(class_id, class_id)
        return class_id if class_id in self.state.classes else None

    def give(self, paths: Sequence[str], name: str) -> str:
        """Label these paths. A name that no class has makes a new one."""
        old, name = self.state, self._as_known(name)
        labels = self._with_labels(dict.fromkeys(paths, name))
        state = State(labels, with_classes(old.classes, [name], are_new=True), old.accepted.difference(paths))
        self._change(f"labelling {described(paths)} as {name}", state)
        sentence = f"Labelled {described(paths)} as {name}{'' if state.classes == old.classes else ', a new class'}."
        replaced = [old.labels[path] for path in paths if old.labels.get(path, name) != name]
        if replaced:
            sentence += f" It was {replaced[0]}." if len(paths) == 1 else f" {len(replaced):,} had another label."
        return sentence

    def accept(self, guesses: Mapping[str, str]) -> str:
        """Take predictions as labels. They never take the place of a label."""
        old = self.state
        new = {path: name for path, name in guesses.items() if path not in old.labels}
        if not new:
            return "No guess was accepted, since those photos have labels."
        counts = Counter(new.values())
        what = f"{described(list(new))} as {next(iter(counts))}"
        if len(counts) > 1:
            what = f"{described(list(new))}: " + ", ".join(f"{count} as {name}" for name, count in counts.most_common())
        self._change(f"accepting {what}", replace(old, labels=old.labels | new, accepted=old.accepted.union(new)))
        return f"Accepted {what}."

    def clear(self, paths: Iterable[str]) -> str:
        """Take the labels off these paths."""
        old = self.state
        cleared = set(paths).intersection(old.labels)
        if not cleared:
            return "There was no label to clear."
        labels = {path: name for path, name in old.labels.items() if path not in cleared}
        what = f"the label{'s' if len(cleared) > 1 else ''} of {described(list(cleared))}"
        self._change(f"clearing {what}", replace(old, labels=labels, accepted=old.accepted - cleared))
        return f"Cleared {what}."

    def add_class(self, name: str) -> str:
        old, name = self.state, self._as_known(name)
        if name in old.classes.values():
            return f"There is a class {name} already. Select photos to label them."
        self._change(f"adding the class {name}", replace(old, classes=with_classes(old.classes, [name], are_new=True)))
        return f"Added the class {name}."

    def rename(self, class_id: str, new: str) -> str:
        """Rename a class. If another class has the new name, the two are merged."""
        state, old, new = self.state, self._own_name(class_id), self._as_spelt(new)
        if new == old:
            return f"{old} keeps its name."
        known = self._as_known(new)
        if known not in (old, new):
            raise InputError(f"There is a class {known} already. To merge {old} into it, give that very name.")
        labels = {path: self._renamed(label, old, new) for path, label in state.labels.items()}
        count = counted(self._count(old), "label")
        other_id = next((key for key, name in state.classes.items() if name == new), None)
        if other_id is None:
            classes = state.classes | {class_id: new}
            self._change(f"renaming {old} to {new}", State(labels, classes, state.accepted))
            return f"Renamed {old} to {new}, with its {count}."
        classes = {key: name for key, name in state.classes.items() if key != class_id}
        description = f"merging {old}, with its {count}, into {new}"
        self._change(description, State(labels, classes, state.accepted), merged={class_id: other_id})
        return f"Merged {old}, with its {count}, into {new}."

    def delete_class(self, class_id: str, expected: int) -> str:
        """Delete a class and its labels, of which the user has been told that there are `expected`."""
        state, old = self.state, self._own_name(class_id)
        count = self._count(old)
        if count > expected:
            raise InputError(f"{old} was not deleted, since it has {counted(count, 'label')} by now.")
        labels = {path: name for path, name in state.labels.items() if name != old}
        classes = {key: name for key, name in state.classes.items() if key != class_id}
        what = f"the class {old} and its {counted(count, 'label')}"
        self._change(f"deleting {what}", State(labels, classes, state.accepted.intersection(labels)))
        return f"Deleted {what}. Undo brings them back."

    def undo(self) -> str:
        step = self.done[-1]
        self._write(step.undone(self.state, self.names_in), self.done[:-1], [*self.undone, step])
        return f"Undid {step.description}."

    def redo(self) -> str:
        step = self.undone[-1]
        self._write(step.redone(self.state, self.names_in), [*self.done, step], self.undone[:-1])
        return f"Redid {step.description}."

    def _checked_name(self, typed: str) -> str:
        return checked_name(typed)

    def _checked_label(self, label: str) -> str:
        return checked_name(label)

    def _renamed(self, label: str, old: str, new: str) -> str:
        """Return a photo's label after the class `old` has been renamed."""
        return new if label == old else label

    def _classes_after_edit(self, old: State, labels: Mapping[str, str]) -> dict[str, str]:
        """Return the classes after another program has written these labels to the file."""
        return _renamed_outside(old, labels)

    def _own_name(self, class_id: str) -> str:
        """Return a class's name. Unlike `name_of`, refuse one that has joined another."""
        if class_id not in self.state.classes:
            raise InputError("That class has just been merged or deleted, so nothing was changed.")
        return self.state.classes[class_id]

    def _as_spelt(self, typed: str) -> str:
        """Return a typed name, in a class's own spelling if only the Unicode form differs, which nobody can see."""
        if typed in self.state.classes.values():
            return typed
        name = unicodedata.normalize("NFC", self._checked_name(typed))
        return next((own for own in self.state.classes.values() if unicodedata.normalize("NFC", own) == name), name)

    def _as_known(self, typed: str) -> str:
        """Return a typed name, or that of the class for which `--support` would take it, as it takes Dent for dent."""
        name = self._as_spelt(typed)
        return known_spellings([name], self.state.classes.values()).get(name, name)

    def _count(self, name: str) -> int:
        return self.names_in(self.state.labels.values()).count(name)

    def _with_labels(self, new: dict[str, str]) -> dict[str, str]:
        return {path: name for path, name in self.state.labels.items() if path not in new} | new

    def _with_step(self, step: Step) -> list[Step]:
        return [*self.done[1 - MAX_STEPS :], step]

    def _change(self, description: str, state: State, merged: dict[str, str] | None = None) -> None:
        """Write the new state if it differs, as a step that can be undone."""
        if state != self.state:
            self._write(state, self._with_step(Step.between(self.state, state, description, merged)), [])

    def _notes(self, state: State, done: list[Step], undone: list[Step]) -> Notes:
        return Notes(state.classes, list(state.accepted), self._imported, done, undone, self.multi_label)

    def _write(self, state: State, done: list[Step], undone: list[Step]) -> None:
        # The way back is on disk before any label goes.
        self._notes(state, done, undone).write_beside(self._file.path)
        try:
            self._file.write(state.labels)
        except (OSError, InputError):
            with suppress(OSError):
                self._notes(self.state, self.done, self.undone).write_beside(self._file.path)
            raise
        self.state, self.done, self.undone = state, done, undone


def checked_name(name: str) -> str:
    """Return a class's name without the spaces around it, and refuse one that cannot be written."""
    name = name.strip()
    if not name or len(name) > MAX_NAME or UNWRITABLE.search(name):
        raise InputError(f"A class needs a name of 1 to {MAX_NAME} characters, on one line.")
    return name


def _renamed_outside(old: State, labels: Mapping[str, str]) -> dict[str, str]:
    """Return the classes, where one is renamed if another program has given all its photos one new name."""
    new_names: dict[str, set[str | None]] = {}
    for path, name in old.labels.items():
        new_names.setdefault(name, set()).add(labels.get(path))
    classes, in_use = dict(old.classes), set(labels.values())
    for key, name in old.classes.items():
        new, *others = new_names.get(name, [None])
        if new and not others and name not in in_use and new not in classes.values():
            classes[key] = new
    return classes


def described(paths: Sequence[str]) -> str:
    """Return how a message names these photos: one by its file's name, and more by their number."""
    return PurePath(paths[0]).name if len(paths) == 1 else f"{len(paths):,} photos"

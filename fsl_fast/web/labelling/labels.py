"""The labels that have been given, with a way back. Every change is on disk before it counts."""

import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from fsl_fast._utils.errors import InputError
from fsl_fast._utils.files import write_atomically
from fsl_fast.io.tables import as_typed, cell_at, notes_name, read_table, table_bytes

HEADER = ["path", "label"]
MAX_UNDONE = 200  # changes that can be undone
MAX_NAME = 200  # characters in the name of a class
OUTSIDE = "the change that another program made to the file"  # its description in the history
# Control characters, and the surrogates that stand for no byte of a file's name.
UNWRITABLE = re.compile("[\x00-\x1f\x7f\ud800-\udc7f\udd00-\udfff]")


@dataclass(frozen=True)
class State:
    """The labels and the classes at one moment."""

    labels: dict[str, str] = field(default_factory=dict)  # by the path as the file has it, the newest last
    classes: tuple[str, ...] = ()  # in the order of their keys; some may have no photo
    accepted: frozenset[str] = frozenset()  # the paths whose label is a prediction that was accepted


class Labels:
    """A CSV file of paths and labels. The rest of the `State` lies beside it, and losing that loses no label."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._notes_path = path.with_name(notes_name(path.name))
        self._history: list[tuple[str, State]] = []  # each change's description, and the state before it
        self._stamp: tuple[int, int] | None = None  # of the file, when it was last read or written
        self.state = State()
        self.revision = 0
        self._imported: list[str] = []  # the paths whose first label came from a support set
        self.follow_file()

    @property
    def last_change(self) -> str | None:
        """The description of the change that `undo` would take back."""
        return self._history[-1][0] if self._history else None

    def follow_file(self) -> None:
        """Take in what another program has written to the file, which the next change would otherwise undo."""
        stamp = self._file_stamp()
        if stamp is None or stamp == self._stamp:
            return
        labels = self._read()
        notes = self._read_notes()
        classes = tuple(dict.fromkeys([*notes["classes"], *labels.values()]))
        state = State(labels, classes, frozenset(notes["accepted"]).intersection(labels))
        if self._stamp and state != self.state:  # a spreadsheet may have saved an old copy, so there is a way back
            self._history.append((OUTSIDE, self.state))
        self.state = state
        self._stamp = stamp
        self._imported = notes["imported"]
        self.revision += 1

    def start_from(self, labels: Mapping[str, str]) -> None:
        """Import the labels of a support set. Each path counts once, so that a label which was cleared stays so."""
        seen = {*self._imported, *self.state.labels}
        self._imported = list({*self._imported, *labels})
        self.give({path: label for path, label in labels.items() if path not in seen})
        self._history.clear()

    def give(self, labels: Mapping[str, str], *, accepted: bool = False) -> None:
        """Label these paths. With `accepted` the labels are predictions, which never take the place of a label."""
        old = self.state
        if accepted:
            labels = {path: name for path, name in labels.items() if path not in old.labels}
        checked_names = {name: checked_name(name) for name in labels.values()}
        new_labels = {path: checked_names[name] for path, name in labels.items()}
        other_labels = {path: name for path, name in old.labels.items() if path not in new_labels}
        state = State(
            labels=other_labels | new_labels,
            classes=tuple(dict.fromkeys([*old.classes, *checked_names.values()])),
            accepted=old.accepted.union(new_labels) if accepted else old.accepted.difference(new_labels),
        )
        verb = "accepting" if accepted else "labelling"
        self._change(f"{verb} {_photos(len(new_labels))}", state)

    def take_back(self, paths: Iterable[str]) -> None:
        """Clear the labels of these paths."""
        old = self.state
        cleared = set(paths).intersection(old.labels)
        labels = {path: name for path, name in old.labels.items() if path not in cleared}
        self._change(f"clearing {_photos(len(cleared))}", replace(old, labels=labels, accepted=old.accepted - cleared))

    def add_class(self, name: str) -> None:
        classes = tuple(dict.fromkeys([*self.state.classes, checked_name(name)]))
        self._change("the new class", replace(self.state, classes=classes))

    def rename(self, old: str, new: str) -> None:
        """Rename a class. If another class has the new name, the two are merged."""
        new = checked_name(new)
        self._check_class(old)
        state = self.state
        if new != old and new in state.classes:
            description = "the merge"
            classes = tuple(name for name in state.classes if name != old)
        else:
            description = "the renaming"
            classes = tuple(new if name == old else name for name in state.classes)
        labels = {path: new if name == old else name for path, name in state.labels.items()}
        self._change(description, replace(state, labels=labels, classes=classes))

    def remove_class(self, old: str) -> None:
        """Delete a class, and clear the labels of its photos."""
        self._check_class(old)
        state = self.state
        labels = {path: name for path, name in state.labels.items() if name != old}
        classes = tuple(name for name in state.classes if name != old)
        self._change("deleting the class", State(labels, classes, state.accepted.intersection(labels)))

    def undo(self) -> None:
        """Take back the last change, if there is one."""
        if self._history:
            _, before = self._history[-1]
            self._write(before)
            self._history.pop()  # only once the write has succeeded

    def _check_class(self, name: str) -> None:
        if name not in self.state.classes:
            raise InputError(f"There is no class {name}.")

    def _change(self, description: str, state: State) -> None:
        """Write the new state if it differs, and keep the old one for `undo`."""
        before = self.state
        if state != before:
            self._write(state)
            self._history = [*self._history[1 - MAX_UNDONE :], (description, before)]

    def _write(self, state: State) -> None:
        write_atomically(self.path.resolve(), table_bytes([HEADER, *state.labels.items()]))
        self._stamp = self._file_stamp()
        self.state = state
        self.revision += 1
        with suppress(OSError):
            notes = {"classes": state.classes, "accepted": list(state.accepted), "imported": self._imported}
            write_atomically(self._notes_path, json.dumps(notes).encode())

    def _read_notes(self) -> dict[str, list[str]]:
        """Return what is kept beside the file. It is all empty if the notes are missing or damaged."""
        keys = ("classes", "accepted", "imported")
        try:
            stored = json.loads(self._notes_path.read_bytes())
            return {key: list(map(str, stored[key])) for key in keys}
        except (OSError, ValueError, KeyError, TypeError):
            return {key: [] for key in keys}

    def _read(self) -> dict[str, str]:
        """Return the file's labels by path, and refuse a file with columns that writing it would lose."""
        content = self.path.read_bytes()
        if content.strip() in (b"", b"path,label"):
            return {}
        header, *rows = read_table(content, str(self.path)).values()
        headings = [cell.lower() for cell in header if cell]
        has_more_cells = any(any(row[2:]) for row in rows)
        if headings != HEADER or has_more_cells:
            raise InputError(
                f"{self.path} has other columns than path and label, which would be lost. "
                "Give it as --support, and --labels another name."
            )
        cells = ((as_typed(row[0]), as_typed(cell_at(row, 1))) for row in rows)
        return {path: label for path, label in cells if path and label}

    def _file_stamp(self) -> tuple[int, int] | None:
        """Return the file's time of change and its size, or None if there is no file."""
        try:
            status = self.path.stat()
        except FileNotFoundError:
            return None
        return status.st_mtime_ns, status.st_size


def checked_name(name: str) -> str:
    """Return a class's name without the spaces around it, and refuse one that cannot be written."""
    name = name.strip()
    if not name or len(name) > MAX_NAME or UNWRITABLE.search(name):
        raise InputError(f"A class needs a name of 1 to {MAX_NAME} characters, on one line.")
    return name


def _photos(count: int) -> str:
    return "1 photo" if count == 1 else f"{count:,} photos"

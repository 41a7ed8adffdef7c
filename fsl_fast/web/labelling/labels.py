"""The labels that have been given, with a way back. Every change is on disk before it counts."""

import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from fsl_fast._utils.errors import InputError
from fsl_fast._utils.files import write_atomically
from fsl_fast.io.tables import as_typed, cell_at, read_table, table_bytes

HEADER = ["path", "label"]
MAX_UNDONE, MAX_NAME = 200, 200
OUTSIDE = "the change that another program made to the file"
UNWRITABLE = re.compile("[\x00-\x1f\x7f\ud800-\udc7f\udd00-\udfff]")


@dataclass(frozen=True)
class State:
    labels: dict[str, str] = field(default_factory=dict)  # by the path as the file has it, the newest last
    classes: tuple[str, ...] = ()  # in the order of their keys; some may have no photo
    accepted: frozenset[str] = frozenset()  # the paths whose label is a prediction that was accepted


class Labels:
    """A CSV file of paths and labels. The rest of the `State` lies beside it, and losing that loses no label."""

    def __init__(self, path: Path) -> None:
        self.path, self._notes = path, path.with_name(f".{path.name}.json")
        self._history: list[tuple[str, State]] = []
        self._stamp: tuple[int, int] | None = None
        self.state, self.revision = State(), 0
        self._imported: list[str] = []  # the paths whose first label came from a support set
        self.follow_file()

    @property
    def last_change(self) -> str | None:
        return self._history[-1][0] if self._history else None

    def follow_file(self) -> None:
        """Takes in what another program has written there, which the next change would otherwise undo."""
        if (stamp := self._file_stamp()) is None or stamp == self._stamp:
            return
        labels = self._read()
        notes: dict[str, list[str]] = {"classes": [], "accepted": [], "imported": []}
        with suppress(OSError, ValueError, KeyError, TypeError):
            notes = {key: list(map(str, json.loads(self._notes.read_bytes())[key])) for key in notes}
        classes = tuple(dict.fromkeys([*notes["classes"], *labels.values()]))
        state = State(labels, classes, frozenset(notes["accepted"]).intersection(labels))
        if self._stamp and state != self.state:  # a spreadsheet may have saved an old copy, so there is a way back
            self._history.append((OUTSIDE, self.state))
        self.state, self._stamp, self._imported, self.revision = state, stamp, notes["imported"], self.revision + 1

    def start_from(self, labels: Mapping[str, str]) -> None:
        """Each path counts once, so that a label which has since been cleared stays so."""
        seen, self._imported = {*self._imported, *self.state.labels}, list({*self._imported, *labels})
        self.give({path: label for path, label in labels.items() if path not in seen})
        self._history.clear()

    def give(self, labels: Mapping[str, str], *, accepted: bool = False) -> None:
        """A prediction never takes the place of a label."""
        labels = {path: name for path, name in labels.items() if not (accepted and path in self.state.labels)}
        names = {name: checked_name(name) for name in labels.values()}
        labels, old = {path: names[name] for path, name in labels.items()}, self.state
        rest = {path: name for path, name in old.labels.items() if path not in labels}
        state = State(
            rest | labels,
            tuple(dict.fromkeys([*old.classes, *names.values()])),
            old.accepted.union(labels) if accepted else old.accepted.difference(labels),
        )
        self._change(f"{'accepting' if accepted else 'labelling'} {_photos(len(labels))}", state)

    def take_back(self, paths: Iterable[str]) -> None:
        old, paths = self.state, set(paths).intersection(self.state.labels)
        labels = {path: name for path, name in old.labels.items() if path not in paths}
        self._change(f"clearing {_photos(len(paths))}", replace(old, labels=labels, accepted=old.accepted - paths))

    def add_class(self, name: str) -> None:
        classes = tuple(dict.fromkeys([*self.state.classes, checked_name(name)]))
        self._change("the new class", replace(self.state, classes=classes))

    def rename(self, old: str, new: str) -> None:
        """To a name that exists, it merges the two."""
        new, state = checked_name(new), self._with_class(old)
        is_merge = new != old and new in state.classes
        classes = tuple(new if name == old else name for name in state.classes if name != old or not is_merge)
        labels = {path: new if name == old else name for path, name in state.labels.items()}
        self._change("the merge" if is_merge else "the renaming", replace(state, labels=labels, classes=classes))

    def remove_class(self, old: str) -> None:
        state = self._with_class(old)
        labels = {path: name for path, name in state.labels.items() if name != old}
        classes = tuple(name for name in state.classes if name != old)
        self._change("deleting the class", State(labels, classes, state.accepted.intersection(labels)))

    def undo(self) -> None:
        if self._history:
            self._write(self._history[-1][1])
            self._history.pop()

    def _with_class(self, name: str) -> State:
        if name not in self.state.classes:
            raise InputError(f"There is no class {name}.")
        return self.state

    def _change(self, description: str, state: State) -> None:
        if state != (before := self.state):
            self._write(state)
            self._history = [*self._history[1 - MAX_UNDONE :], (description, before)]

    def _write(self, state: State) -> None:
        write_atomically(self.path.resolve(), table_bytes([HEADER, *state.labels.items()]))
        self.state, self._stamp, self.revision = state, self._file_stamp(), self.revision + 1
        with suppress(OSError):
            notes = {"classes": state.classes, "accepted": list(state.accepted), "imported": self._imported}
            write_atomically(self._notes, json.dumps(notes).encode())

    def _read(self) -> dict[str, str]:
        content = self.path.read_bytes()
        if content.strip() in (b"", b"path,label"):
            return {}
        header, *rows = read_table(content, str(self.path)).values()
        if [cell.lower() for cell in header if cell] != HEADER or any(any(row[2:]) for row in rows):
            raise InputError(
                f"{self.path} has other columns than path and label, which would be lost. "
                "Give it as --support, and --labels another name."
            )
        cells = ((as_typed(row[0]), as_typed(cell_at(row, 1))) for row in rows)
        return {path: label for path, label in cells if path and label}

    def _file_stamp(self) -> tuple[int, int] | None:
        with suppress(FileNotFoundError):
            return (status := self.path.stat()).st_mtime_ns, status.st_size
        return None


def checked_name(name: str) -> str:
    if not (name := name.strip()) or len(name) > MAX_NAME or UNWRITABLE.search(name):
        raise InputError(f"A class needs a name of 1 to {MAX_NAME} characters, on one line.")
    return name


def _photos(count: int) -> str:
    return f"{count:,} photo{'s' * (count != 1)}"

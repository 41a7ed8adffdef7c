"""The labels at one moment, and the steps between two moments, which can be undone and redone."""

import uuid
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self, TypeAlias

NamesIn: TypeAlias = Callable[[Iterable[str]], Iterable[str]]  # from labels to the names of their classes


@dataclass(frozen=True)
class State:
    """The labels and the classes at one moment."""

    labels: dict[str, str] = field(default_factory=dict)  # by the photo's path, the newest last
    # The names by their ids, in the order of their keys. A class keeps its id when it is renamed.
    classes: dict[str, str] = field(default_factory=dict)
    accepted: frozenset[str] = frozenset()  # the paths whose label is a prediction that was accepted


class Side(NamedTuple):
    """The part of a state that a step changes."""

    labels: dict[str, str]
    accepted: list[str]
    classes: dict[str, str] | None  # None if the step leaves them as they are


@dataclass(frozen=True)
class Step:
    """One change. It holds only what differs, so that it is small enough to be stored."""

    id: str
    description: str  # as in "Undid labelling 3 photos as dent"
    before: Side
    after: Side
    merged: dict[str, str]  # the id of a class that has joined another, with that one's id

    @classmethod
    def between(cls, old: State, new: State, description: str, merged: dict[str, str] | None = None) -> Self:
        paths = {path for path, _ in old.labels.items() ^ new.labels.items()} | (old.accepted ^ new.accepted)
        changes_classes = list(old.classes.items()) != list(new.classes.items())

        def side(state: State) -> Side:
            labels = {path: name for path, name in state.labels.items() if path in paths}
            return Side(labels, sorted(state.accepted & paths), state.classes if changes_classes else None)

        return cls(uuid.uuid4().hex, description, side(old), side(new), merged or {})

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        sides = []
        for labels, accepted, classes in (stored["before"], stored["after"]):
            sides.append(Side(dict(labels), list(accepted), None if classes is None else dict(classes)))
        return cls(stored["id"], stored["description"], sides[0], sides[1], dict(stored["merged"]))

    @property
    def paths(self) -> list[str]:
        """The paths of the photos whose labels the step changes."""
        return list(self.after.labels | self.before.labels)

    @property
    def moves_classes(self) -> bool:
        """Whether it renames, merges or deletes a class."""
        before, after = self.before.classes or {}, self.after.classes or {}
        return not before.items() <= after.items()

    def undone(self, state: State, names_in: NamesIn) -> State:
        return _after_step(state, self.after, self.before, names_in)

    def redone(self, state: State, names_in: NamesIn) -> State:
        return _after_step(state, self.before, self.after, names_in)


def with_classes(classes: dict[str, str], names: Iterable[str], *, are_new: bool = False) -> dict[str, str]:
    """Return the classes, followed by those of these names that they lack.

    A name from the file is its own id where that is free, so that it has the same one after a restart.
    """
    classes, known = dict(classes), set(classes.values())
    for name in dict.fromkeys(names):
        if name not in known:
            classes[uuid.uuid4().hex if are_new or name in classes else name] = name
    return classes


def _after_step(state: State, start: Side, end: Side, names_in: NamesIn) -> State:
    """Return the state after a step from one side to the other.

    The file may have been edited while fslfast was not running. A label that is not as the step left it stays as it is.
    """
    paths = {path for path in start.labels | end.labels if state.labels.get(path) == start.labels.get(path)}
    labels = {path: name for path, name in state.labels.items() if path not in paths or path in end.labels}
    labels.update((path, name) for path, name in end.labels.items() if path in paths)
    accepted = (state.accepted - paths) | paths.intersection(end.accepted)
    classes = state.classes
    if start.classes is not None and end.classes is not None:
        later = [name for key, name in classes.items() if key not in start.classes]
        classes = with_classes(end.classes, later)
    return State(labels, with_classes(classes, names_in(labels.values())), accepted)

"""The labels of a page on which a photo may have several. Each photo's are one cell, such as "miner, rust"."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from fsl_fast._utils.errors import InputError
from fsl_fast.evaluation.report.text import counted
from fsl_fast.io.label_sets import DOUBT, HAS, LACKS, NONE, LabelSet, fits_in_cell
from fsl_fast.web.labelling.history import State, with_classes
from fsl_fast.web.labelling.labels import Labels, checked_name, described

labels_in_cell = lru_cache(maxsize=4096)(LabelSet.of_cell)  # each request reads every cell


class LabelLists(Labels):
    """The labels where a photo may have several. Each class is one label, which is turned on or off for a photo."""

    multi_label = True

    def __init__(self, path: Path, key_of: Callable[[str], str]) -> None:
        super().__init__(path, key_of)
        classes = {key: name for key, name in self.state.classes.items() if fits_in_cell(name)}
        if classes != self.state.classes:  # the file had one class a photo, and "miner, rust" is none any more
            self.state, self.done, self.undone = replace(self.state, classes=classes), [], []

    def names_in(self, cells: Iterable[str]) -> list[str]:
        return [str(name) for cell in cells for name in labels_in_cell(cell).names]

    def give(self, paths: Sequence[str], name: str, is_on: bool = True) -> str:
        """Turn a label on or off for these paths. A name that no class has makes a new one."""
        old, name = self.state, self._as_known(name)
        cells = {path: _with_value(old.labels.get(path, NONE), name, HAS if is_on else LACKS) for path in paths}
        classes = with_classes(old.classes, [name], are_new=True)
        what = f"{name} {'on' if is_on else 'off'} for {described(paths)}"
        self._change(f"turning {what}", State(self._with_labels(cells), classes, old.accepted.difference(paths)))
        return f"Turned {what}." + ("" if classes == old.classes else " It is a new label.")

    def give_none(self, paths: Sequence[str]) -> str:
        """Mark these paths as having no label, which differs from not having been looked at."""
        old = self.state
        state = State(self._with_labels(dict.fromkeys(paths, NONE)), old.classes, old.accepted.difference(paths))
        self._change(f"marking {described(paths)} as having no label", state)
        return f"Marked {described(paths)} as having none of the labels."

    def delete_class(self, class_id: str, expected: int) -> str:
        state, name = self.state, self._own_name(class_id)
        count = self._count(name)
        if count > expected:
            raise InputError(f"{name} was not deleted, since {counted(count, 'photo')} have it by now.")
        labels = {path: _with_value(cell, name, LACKS) for path, cell in state.labels.items()}
        classes = {key: own for key, own in state.classes.items() if key != class_id}
        what = f"the label {name}, which {counted(count, 'photo')} had"
        self._change(f"deleting {what}", State(labels, classes, state.accepted))
        return f"Deleted {what}. Undo brings it back."

    def _checked_label(self, label: str) -> str:
        for name in labels_in_cell(label).values:
            self._checked_name(str(name))
        return label

    def _renamed(self, label: str, old: str, new: str) -> str:
        own = labels_in_cell(label)
        if old not in own.values:
            return label
        value = HAS if own.value(new) == HAS else own.value(old)
        return _with_value(_with_value(label, old, LACKS), new, value)

    def _classes_after_edit(self, old: State, labels: Mapping[str, str]) -> dict[str, str]:
        return old.classes

    def _checked_name(self, typed: str) -> str:
        name = checked_name(typed)
        if not fits_in_cell(name) or name.endswith(DOUBT):
            raise InputError(f"{name!r} cannot be one label, since commas part them and {NONE!r} stands for no label.")
        return name


def _with_value(cell: str, name: str, value: int) -> str:
    """Return the cell with that value for one label. It keeps its spelling if it says so already."""
    own = labels_in_cell(cell)
    if own.value(name) == value:
        return cell
    return own._replace(values={**own.values, name: value}).renamed(str).as_cell()

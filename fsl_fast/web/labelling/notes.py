"""What is kept in a hidden file beside the labels. Losing it loses no label."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from fsl_fast._utils.files import write_atomically
from fsl_fast.io.tables import notes_name
from fsl_fast.web.labelling.history import Step


@dataclass(frozen=True)
class Notes:
    """All that the page knows beyond the table: the classes, the history, and where the labels came from."""

    classes: dict[str, str] = field(default_factory=dict)  # as in `State`
    accepted: list[str] = field(default_factory=list)  # the paths whose label is an accepted prediction
    imported: list[str] = field(default_factory=list)  # the paths whose first label came from a support set
    done: list[Step] = field(default_factory=list)  # the last is the next to be undone
    undone: list[Step] = field(default_factory=list)  # the last is the next to be redone
    multi_label: bool = False  # a photo may have several labels

    @classmethod
    def beside(cls, *tables: Path) -> Self:
        """Read the notes of the first of these tables that has any. They are empty if they are missing or damaged."""
        for table in tables:
            try:
                stored = json.loads(table.with_name(notes_name(table.name)).read_bytes())
                names, accepted, imported = ([*map(str, stored[key])] for key in ("classes", "accepted", "imported"))
                done, undone = ([*map(Step.from_json, stored.get(key, []))] for key in ("done", "undone"))
                classes = dict(zip(stored.get("ids", names), names, strict=True))
                return cls(classes, accepted, imported, done, undone, stored.get("multi_label") is True)
            except (OSError, ValueError, KeyError, TypeError):
                continue
        return cls()

    def write_beside(self, table: Path) -> None:
        """Write the notes with the table's permissions, since the steps hold labels too."""
        stored = vars(self) | {"classes": list(self.classes.values()), "ids": list(self.classes)}
        content = json.dumps(stored, default=vars).encode()
        write_atomically(table.with_name(notes_name(table.name)), content, mode_of=table)

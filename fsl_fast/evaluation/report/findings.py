"""What was found in a job, as groups of its photos. A report counts each group, and offers it as a filter."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

# Where not all photos fit on a page, a finding that needs a look gets so many times the room of a class.
ROOM_FOR_A_LOOK = 10


class Finding(NamedTuple):
    """The photos that got one answer, or that have one mark.

    Each photo has exactly one answer: a "class", or an "exception" such as unknown. A "mark" comes on top of that.
    """

    name: str
    kind: Literal["class", "exception", "mark"]
    positions: Tensor  # of its photos in the job, ascending
    meaning: str = ""  # a phrase that explains the name

    @classmethod
    def where(cls, is_member: Tensor, name: str, kind: Literal["exception", "mark"], meaning: str) -> "Finding":
        return cls(name, kind, is_member.nonzero()[:, 0], meaning)

    @property
    def size(self) -> int:
        return len(self.positions)


def class_findings(names: Sequence[str], answers: Tensor) -> list[Finding]:
    """Return a finding for each class, the largest first. `answers` are indices into `names`, or −1 for none."""
    counts = (answers + 1).bincount(minlength=len(names) + 1)
    _, *members = answers.argsort(stable=True).split(counts.tolist())
    findings = [Finding(name, "class", positions) for name, positions in zip(names, members, strict=True)]
    return sorted(findings, key=lambda finding: -finding.size)


def wrong_answers(is_wrong: Tensor) -> Finding:
    """Return the mistakes in a test."""
    return Finding.where(is_wrong, "wrong", "mark", "not the true class; counted under the given answer too")


def choose_shown(findings: Sequence[Finding], total: int, limit: int) -> Tensor:
    """Return the positions of the photos to show, ascending.

    The findings take turns to add their next photo. So a small one is shown whole, however large the others are, and
    each has at least one photo, even if that passes the limit.
    """
    turns = torch.full((total,), torch.inf)
    for finding in findings:
        own_turns = torch.arange(finding.size) / (1 if finding.kind == "class" else ROOM_FOR_A_LOOK)
        turns[finding.positions] = turns[finding.positions].minimum(own_turns)
    count = max(limit, int((turns == 0).sum()))
    return turns.argsort(stable=True)[:count].sort().values

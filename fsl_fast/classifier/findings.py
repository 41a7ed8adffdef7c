"""Sorts a classifier's answers into what was found: each class, and the photos that need a look."""

import math

import torch
from torch import Tensor

from fsl_fast.classifier.answers import Answers
from fsl_fast.classifier.tasks.base import UNREADABLE, Task
from fsl_fast.evaluation.report.findings import Finding, class_findings


def findings_of(task: Task, answers: Answers, rows: Tensor) -> list[Finding]:
    """Return what was found in these rows of the answers. The classes come last.

    An answer that was possible is among them even if no photo got it, since "0 unknown" is a finding too.
    """
    is_unreadable = torch.isin(rows, torch.tensor(list(answers.queries.losses), dtype=torch.int64))
    is_turned_away = answers.is_unknown[rows] & ~is_unreadable
    has_class = ~is_turned_away & ~is_unreadable
    unreadable = []
    if is_unreadable.any():
        meaning = "no answer, since it could not be read as the examples were"
        unreadable.append(Finding.where(is_unreadable, UNREADABLE, "exception", meaning))
    of_task = task.findings(answers, rows, ~is_unreadable)
    if of_task is not None:
        return unreadable + of_task
    every_answer = torch.tensor([-1, *range(len(answers.classes))])
    turned_away, *classes = task.labels(every_answer, answers.classes, answers.threshold, may_reject=True).tolist()

    findings = []
    if math.isfinite(answers.threshold):
        meaning = "too unlike the examples"
        findings.append(Finding.where(is_turned_away, turned_away or "unknown", "exception", meaning))
    findings += unreadable
    if None in classes:
        meaning = "only a score, since there are too few examples to set a threshold"
        return [*findings, Finding.where(has_class, "no verdict", "exception", meaning)]
    if answers.min_confidence:
        meaning = f"less than {100 * answers.min_confidence:g}% sure; counted under its class too"
        findings.append(Finding.where(task.is_unsure(answers)[rows] & has_class, "for review", "mark", meaning))
    best = answers.indices[rows, 0].masked_fill(~has_class, -1)
    return findings + class_findings([str(label) for label in classes], best)


def are_photos(answers: Answers) -> bool:
    """Return whether the queries are photos, or stored embeddings that name theirs."""
    return any(part.paths.shape[1] for part in answers.queries.parts)


def noun_for(answers: Answers) -> str:
    """Return what a user would call one of the queries."""
    return "photo" if are_photos(answers) else "embedding"

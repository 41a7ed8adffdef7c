"""The report of the first episodes of a test."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import cache, partial

import torch
from PIL import Image
from torch import Tensor

from fsl_fast.datasets.images import ImageSet, as_float
from fsl_fast.evaluation.episodes import Evaluator
from fsl_fast.evaluation.metrics import Confusion, Reliability
from fsl_fast.evaluation.report.findings import class_findings, wrong_answers
from fsl_fast.evaluation.report.page import NEIGHBOURS, Measured, Page, Query, neighbours_of
from fsl_fast.evaluation.report.pictures import Shown
from fsl_fast.evaluation.report.text import counted

MAX_SHOWN_OF_EPISODES = 3000  # the most queries on a page


def episodes_page(evaluator: Evaluator, count: int, reliability: Reliability, results: Sequence[str]) -> Page:
    """Return the page of a test of `count` episodes, with the queries of as many of the first as fit.

    The first of the `results` is the accuracy, which goes at the top.
    """
    episodes = evaluator.episodes
    data = episodes.sampler.data
    queries_per_episode = episodes.sampler.way * episodes.sampler.query
    count = min(count, max(MAX_SHOWN_OF_EPISODES // queries_per_episode, 1))
    # The page holds each `Shown` once, so a row must always give the same one.
    shown = cache(partial(_shown, data, data.starts))

    cards = []
    targets = []
    answers = []
    for outcome in episodes.map(partial(_answer, evaluator), lambda outcome: outcome, count):
        targets.append(outcome["targets"].flatten())
        answers.append(outcome["answers"].flatten())
        cards += _cards(data, outcome, shown)
    all_targets, all_answers = torch.cat(targets).cpu(), torch.cat(answers).cpu()
    order = torch.tensor([card.probability for card in cards]).argsort(stable=True)
    classes = [finding for finding in class_findings(data.names, all_answers[order]) if finding.size]
    confusion = Confusion.of(data.names, all_targets, all_answers)
    accuracy, *protocol = results
    first = f"the first {counted(count, 'episode')}"
    return Page(
        title="Evaluation",
        summary=[accuracy, f"The counts below are of the answers in {first}."],
        findings=[wrong_answers((all_answers != all_targets)[order]), *classes],
        queries={position: cards[index] for position, index in enumerate(order.tolist())},
        diagnostics={"The test": [*protocol, f"The matrix is of {first}, and the curve of all."]},
        measured=Measured(confusion, reliability, "the episodes' queries"),
        noun="image" if _has_images(data) else "embedding",
    )


def _answer(evaluator: Evaluator, numbers: Tensor) -> dict[str, Tensor]:
    """Return the answers to the queries of these episodes, with rows and classes numbered as in the data set."""
    episodes = evaluator.episodes
    batch = episodes.batch(numbers)
    scorer = episodes.scorer(batch)
    query = episodes.queries(batch.query)
    labels, probabilities = evaluator.answers(scorer, batch, query)
    outcome = {
        "rows": batch.query,
        "answers": batch.classes.gather(1, labels),
        "probabilities": probabilities,
        "targets": batch.classes.gather(1, batch.targets.expand_as(labels)),
    }
    if episodes.sampler.data.metadata is None:  # a zero-shot episode has no support images
        cosines, positions = scorer.support.nearest(query, NEIGHBOURS)
        outcome["cosines"] = cosines
        outcome["neighbours"] = batch.support.gather(1, positions.flatten(1).clamp(min=0)).view_as(positions)
    return outcome


def _cards(data: ImageSet, outcome: dict[str, Tensor], shown: Callable[[int], Shown]) -> list[Query]:
    """Return a card for each query of what `_answer` gave."""
    rows = outcome["rows"].flatten().tolist()
    answers = outcome["answers"].flatten().tolist()
    mistakes = (outcome["answers"] != outcome["targets"]).flatten().tolist()
    probabilities = outcome["probabilities"].flatten().tolist()
    if data.metadata is None:
        neighbours = neighbours_of(outcome["cosines"], outcome["neighbours"], shown)
    else:
        neighbours = [[] for _ in rows]
    return [
        Query(shown(row), data.names[answer], probability, "", nearest, is_wrong=is_wrong)
        for row, answer, probability, nearest, is_wrong in zip(
            rows, answers, probabilities, neighbours, mistakes, strict=True
        )
    ]


def _shown(data: ImageSet, starts: Sequence[int], row: int) -> Shown:
    """Return a row of the data set as the page shows it. `starts` has the first row of each class."""
    class_index = bisect_right(starts, row) - 1
    label = data.names[class_index]
    name = f"{label}, image {row - starts[class_index]}"
    if not _has_images(data):
        return Shown(name, label, None)
    return Shown(name, label, lambda _side: _picture(data, row))


def _has_images(data: ImageSet) -> bool:
    return len(data.shape) == 3 and data.shape[0] in (1, 3)


def _picture(data: ImageSet, row: int) -> Image.Image:
    pixels = as_float(data.images.index_select(0, torch.tensor([row], device=data.images.device)))[0].cpu()
    if not 0 <= pixels.min() <= pixels.max() <= 1:  # a Dataset's own normalisation
        pixels = (pixels - pixels.min()) / (pixels.max() - pixels.min() + 1e-12)
    return Image.fromarray((255 * pixels).round().byte().expand(3, -1, -1).permute(1, 2, 0).numpy())

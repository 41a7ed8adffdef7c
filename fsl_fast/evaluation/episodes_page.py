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
from fsl_fast.evaluation.report.page import NEIGHBOURS, Measured, Page, Query, Shown, neighbours_of

MAX_SHOWN_OF_EPISODES = 3000  # the most queries on a page


def episodes_page(evaluator: Evaluator, count: int, reliability: Reliability, results: Sequence[str]) -> Page:
    """Return the page of a test of `count` episodes, with the queries of as many of the first as fit."""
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
    cards.sort(key=lambda card: card.probability)
    confusion = Confusion.of(data.names, torch.cat(targets), torch.cat(answers))
    note = f"The queries and the matrix are those of the first {count:,} episodes. The curve is of all."
    return Page("Evaluation", [*results, note], [], cards, Measured(confusion, reliability, "the episodes' queries"))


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
    probabilities = outcome["probabilities"].flatten().tolist()
    if data.metadata is None:
        neighbours = neighbours_of(outcome["cosines"], outcome["neighbours"], shown)
    else:
        neighbours = [[] for _ in rows]
    return [
        Query(shown(row), data.names[answer], probability, "", nearest)
        for row, answer, probability, nearest in zip(rows, answers, probabilities, neighbours, strict=True)
    ]


def _shown(data: ImageSet, starts: Sequence[int], row: int) -> Shown:
    """Return a row of the data set as the page shows it. `starts` has the first row of each class."""
    class_index = bisect_right(starts, row) - 1
    label = data.names[class_index]
    name = f"{label}, image {row - starts[class_index]}"
    is_image = len(data.shape) == 3 and data.shape[0] in (1, 3)
    if not is_image:
        return Shown(name, label, None)
    return Shown(name, label, lambda _side: _picture(data, row))


def _picture(data: ImageSet, row: int) -> Image.Image:
    pixels = as_float(data.images.index_select(0, torch.tensor([row], device=data.images.device)))[0].cpu()
    if not 0 <= pixels.min() <= pixels.max() <= 1:  # a Dataset's own normalisation
        pixels = (pixels - pixels.min()) / (pixels.max() - pixels.min() + 1e-12)
    return Image.fromarray((255 * pixels).round().byte().expand(3, -1, -1).permute(1, 2, 0).numpy())

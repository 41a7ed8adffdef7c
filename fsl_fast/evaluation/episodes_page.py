"""The report of the first episodes of a test."""

from bisect import bisect_right
from collections.abc import Sequence
from functools import cache

import torch
from PIL import Image
from torch import Tensor

from fsl_fast.datasets.images import ImageSet, as_float
from fsl_fast.evaluation.episodes import Evaluator
from fsl_fast.evaluation.metrics import Confusion, Reliability
from fsl_fast.evaluation.report.page import NEIGHBOURS, Measured, Page, Query, Shown, neighbours_of

MAX_SHOWN_OF_EPISODES = 3000  # queries


def episodes_page(evaluator: Evaluator, count: int, reliability: Reliability, results: Sequence[str]) -> Page:
    episodes, data = evaluator.episodes, evaluator.episodes.sampler.data
    count, starts = (
        min(count, max(MAX_SHOWN_OF_EPISODES // (episodes.sampler.way * episodes.sampler.query), 1)),
        data.starts,
    )

    @cache
    def shown(row: int) -> Shown:
        index, is_image = bisect_right(starts, row) - 1, len(data.shape) == 3 and data.shape[0] in (1, 3)
        name = data.names[index]
        return Shown(
            f"{name}, image {row - starts[index]}", name, (lambda _: _picture(data, row)) if is_image else None
        )

    def answered(numbers: Tensor) -> dict[str, Tensor]:
        batch = episodes.batch(numbers)
        scorer, query = episodes.scorer(batch), episodes.queries(batch.query)
        labels, probabilities = evaluator.answers(scorer, batch, query)
        found = {"rows": batch.query, "answers": batch.classes.gather(1, labels), "probabilities": probabilities}
        found["targets"] = batch.classes.gather(1, batch.targets.expand_as(labels))
        if data.metadata is None:
            found["cosines"], places = scorer.support.nearest(query, NEIGHBOURS)
            found["neighbours"] = batch.support.gather(1, places.flatten(1).clamp(min=0)).view_as(places)
        return found

    cards, targets, answers = [], [], []
    for found in episodes.map(answered, lambda found: found, count):
        targets.append(found["targets"].flatten())
        answers.append(found["answers"].flatten())
        beside: list[list[tuple[Shown, float]]] = [[]] * len(answers[-1])
        if data.metadata is None:
            beside = neighbours_of(found["cosines"], found["neighbours"], shown)
        columns = (found[key].flatten().tolist() for key in ("rows", "answers", "probabilities"))
        for row, best, probability, neighbours in zip(*columns, beside, strict=True):
            cards.append(Query(shown(row), data.names[best], probability, "", neighbours))
    cards.sort(key=lambda card: card.probability)
    confusion = Confusion.of(data.names, torch.cat(targets), torch.cat(answers))
    note = f"The queries and the matrix are those of the first {count:,} episodes. The curve is of all."
    return Page("Evaluation", [*results, note], [], cards, Measured(confusion, reliability, "the episodes' queries"))


def _picture(data: ImageSet, row: int) -> Image.Image:
    pixels = as_float(data.images.index_select(0, torch.tensor([row], device=data.images.device)))[0].cpu()
    if not 0 <= pixels.min() <= pixels.max() <= 1:  # a Dataset's own normalisation
        pixels = (pixels - pixels.min()) / (pixels.max() - pixels.min() + 1e-12)
    return Image.fromarray((255 * pixels).round().byte().expand(3, -1, -1).permute(1, 2, 0).numpy())

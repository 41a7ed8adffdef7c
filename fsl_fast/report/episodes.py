"""The first episodes of a test, as a report."""

from bisect import bisect_right
from functools import cache

import torch
from PIL import Image

from fsl_fast.confusion import Confusion
from fsl_fast.datasets.images import as_float
from fsl_fast.evaluation.measures import Examiner
from fsl_fast.methods.base import evaluating
from fsl_fast.metrics import Reliability
from fsl_fast.report.page import NEIGHBOURS, Page, Query, Shown
from fsl_kernels import ops

MAX_QUERIES = 3000


def episodes_page(examiner: Examiner, count: int, reliability: Reliability) -> Page:
    episodes, data = examiner.episodes, examiner.episodes.sampler.data
    count, starts = min(count, max(MAX_QUERIES // len(episodes.targets), 1)), data.starts

    @cache
    def shown(row: int) -> Shown:
        def picture(_: int) -> Image.Image:
            pixels = as_float(data.images.index_select(0, torch.tensor([row], device=data.images.device)))[0].cpu()
            if not 0 <= pixels.min() <= pixels.max() <= 1:  # a Dataset's own normalisation
                pixels = (pixels - pixels.min()) / (pixels.max() - pixels.min() + 1e-12)
            return Image.fromarray((255 * pixels).round().byte().expand(3, -1, -1).permute(1, 2, 0).numpy())

        place = bisect_right(starts, row) - 1
        is_image = len(data.shape) == 3 and data.shape[0] in (1, 3)
        return Shown(
            f"{data.names[place]}, image {row - starts[place]}", data.names[place], picture if is_image else None
        )

    queries, targets, answers = [], [], []
    for numbers in episodes.batches(count):
        support_rows, query_rows = episodes.rows(numbers)
        classes = episodes.sampler.indices(numbers)[1]
        with evaluating(episodes.model):
            labels, probabilities = examiner.answers(support_rows, query_rows)
        k = min(NEIGHBOURS, support_rows.shape[1])
        cosines, places = ops.nearest(
            episodes.query[query_rows], episodes.support[support_rows], k, backend=episodes.model.backend
        )
        neighbours = support_rows.gather(1, places.flatten(1)).view_as(places)
        targets.append(classes[:, episodes.targets])
        answers.append(classes.gather(1, labels))
        columns = (x.flatten(0, 1).tolist() for x in (query_rows, answers[-1], probabilities, neighbours, cosines))
        for row, answer, probability, others, own in zip(*columns, strict=True):
            beside = [(shown(x), cosine) for x, cosine in zip(others, own, strict=True) if data.metadata is None]
            queries.append(Query(shown(row), data.names[answer], probability, "", beside))
    queries.sort(key=lambda query: query.probability)
    confusion = Confusion.of(data.names, torch.cat(targets), torch.cat(answers))
    note = f"The queries and the matrix are those of the first {count:,} episodes. The curve is of all."
    return Page("Evaluation", [note], [], queries, confusion, reliability, "the episodes' queries")

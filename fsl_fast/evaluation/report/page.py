"""The page: each query beside its nearest support images, the confusion matrix and the reliability curve."""

import base64
import io
import math
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor

from fsl_fast._utils.errors import UnreadableImageError
from fsl_fast._utils.files import write_atomically
from fsl_fast.evaluation.metrics import Confusion, Reliability

SUFFIXES = (".html", ".htm")
MAX_CLASSES = 30
NEIGHBOURS = 3  # examples beside each query
THUMBNAIL, WITH_MAPS = 96, 256  # pixels


@dataclass(frozen=True, eq=False)
class Shown:
    name: str
    label: str | None  # the true one
    open: Callable[[int], Image.Image] | None  # takes the least size that will do


@dataclass(frozen=True)
class Query:
    image: Shown
    answer: str
    probability: float
    status: str  # "unknown", "review" or ""
    neighbours: Sequence[tuple[Shown, float]]  # with their cosines
    views: Sequence[tuple[Shown, str]] = ()  # of a heat map, with their captions
    score: str = ""  # in place of the probability
    is_wrong: bool | None = None  # if the labels alone cannot tell


class Measured(NamedTuple):
    confusion: Confusion
    reliability: Reliability
    on: str  # what those two are of


@dataclass(frozen=True)
class Page:
    title: str
    summary: Sequence[str]
    notes: Sequence[str]
    queries: Sequence[Query]  # least sure first
    measured: Measured | None
    has_one_class: bool = False

    @property
    def has_maps(self) -> bool:
        return any(query.views for query in self.queries)

    def write(self, path: Path) -> None:
        import jinja2

        template = files(__package__).joinpath("page.html").read_text("utf-8")
        environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
        text = environment.from_string(template).render(page=self, data=self._data(), matrix=self._matrix())
        write_atomically(path, text.encode(errors="replace"))

    def _data(self) -> dict[str, Any]:
        """Each image is held once, and the page's script builds only the cards that are in view."""
        shown = (x for query in self.queries for x in (query.image, *(x for x, _ in (*query.neighbours, *query.views))))
        indices = {image: index for index, image in enumerate(dict.fromkeys(shown))}
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            thumbnails = list(pool.map(partial(_thumbnail, side=WITH_MAPS if self.has_maps else THUMBNAIL), indices))
        return {
            "images": [[image.name, image.label, small] for image, small in zip(indices, thumbnails, strict=True)],
            "queries": [
                [
                    indices[query.image],
                    query.answer,
                    round(query.probability, 4),
                    query.status,
                    [[indices[image], round(cosine, 2)] for image, cosine in query.neighbours],
                    [[indices[image], caption] for image, caption in query.views],
                    query.score,
                    query.is_wrong,
                ]
                for query in self.queries
            ],
        }

    def _matrix(self) -> dict[str, Any] | None:
        """Of many classes, those with the most mistakes."""
        if self.measured is None:
            return None
        counts, totals = self.measured.confusion.counts, self.measured.confusion.totals
        mistakes = Counter(dict.fromkeys(sorted({name for pair in counts for name in pair}), 0))
        for (label, answer), count in counts.items():
            mistakes.update(dict.fromkeys((label, answer), count * (label != answer)))
        names = sorted(name for name, _ in mistakes.most_common(MAX_CLASSES))
        rows = [(label, totals[label], [counts[label, answer] for answer in names]) for label in names]
        return {"names": names, "rows": rows, "classes": len(mistakes)}


def neighbours_of(cosines: Tensor, rows: Tensor, shown: Callable[[int], Shown]) -> list[list[tuple[Shown, float]]]:
    """Return each query's nearest examples with their cosines, from `[E, Q, k]` cosines and rows."""
    neighbours = []
    for query_rows, query_cosines in zip(rows.flatten(0, 1).tolist(), cosines.flatten(0, 1).tolist(), strict=True):
        pairs = zip(query_rows, query_cosines, strict=True)
        neighbours.append([(shown(row), cosine) for row, cosine in pairs if cosine > -math.inf])
    return neighbours


def _thumbnail(image: Shown, side: int) -> str | None:
    try:
        picture = image.open(side) if image.open else None
    except UnreadableImageError:  # stored embeddings may have outlived their images
        picture = None
    if picture is None:
        return None
    picture.thumbnail((side, side) if side == THUMBNAIL else (2 * side, side))
    file = io.BytesIO()
    picture.save(file, "WEBP", quality=75, method=2)
    return base64.b64encode(file.getvalue()).decode()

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
MAX_CLASSES = 30  # in the confusion matrix
NEIGHBOURS = 3  # examples beside each query
THUMBNAIL = 96  # the side of an image, in pixels
WITH_MAPS = 256  # the height of an image on a page that has heat maps


@dataclass(frozen=True, eq=False)
class Shown:
    """An image on the page. It is opened only when the page is written."""

    name: str
    label: str | None  # the true one
    open: Callable[[int], Image.Image] | None  # takes the least size that will do


@dataclass(frozen=True)
class Query:
    """The card of a query: its image, the answer, and the examples or heat maps that explain it."""

    image: Shown
    answer: str
    probability: float
    status: str  # "unknown", "review" or ""
    neighbours: Sequence[tuple[Shown, float]]  # with their cosines
    views: Sequence[tuple[Shown, str]] = ()  # of a heat map, with their captions
    score: str = ""  # in place of the probability
    is_wrong: bool | None = None  # if the labels alone cannot tell


class Measured(NamedTuple):
    """What the page shows of queries whose labels are known."""

    confusion: Confusion
    reliability: Reliability
    on: str  # what they were measured on, in words


@dataclass(frozen=True)
class Page:
    """The content of a report."""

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
        """Write the page as one HTML file, with its images inside."""
        import jinja2

        template = files(__package__).joinpath("page.html").read_text("utf-8")
        environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
        text = environment.from_string(template).render(page=self, data=self._data(), matrix=self._matrix())
        write_atomically(path, text.encode(errors="replace"))

    def _data(self) -> dict[str, Any]:
        """Return the data for the page's script, which builds only the cards in view. Each image is held once."""
        images = []
        for query in self.queries:
            images.append(query.image)
            images += [image for image, _ in query.neighbours]
            images += [image for image, _ in query.views]
        indices = {image: index for index, image in enumerate(dict.fromkeys(images))}
        side = WITH_MAPS if self.has_maps else THUMBNAIL
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            thumbnails = list(pool.map(partial(_thumbnail, side=side), indices))
        return {
            "images": [[image.name, image.label, encoded] for image, encoded in zip(indices, thumbnails, strict=True)],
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
        """Return the confusion matrix. Of many classes, it has those with the most mistakes."""
        if self.measured is None:
            return None
        counts = self.measured.confusion.counts
        totals = self.measured.confusion.totals
        classes = sorted({name for pair in counts for name in pair})
        mistakes = Counter(dict.fromkeys(classes, 0))
        for (label, answer), count in counts.items():
            if label != answer:
                mistakes[label] += count
                mistakes[answer] += count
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
    """Return a small copy of the image as WebP in base 64, or None if there is no image."""
    if image.open is None:
        return None
    try:
        picture = image.open(side)
    except UnreadableImageError:  # stored embeddings may have outlived their images
        return None
    picture.thumbnail((side, side) if side == THUMBNAIL else (2 * side, side))
    file = io.BytesIO()
    picture.save(file, "WEBP", quality=75, method=2)
    return base64.b64encode(file.getvalue()).decode()

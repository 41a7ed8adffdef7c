"""A fitted classifier's answers to many queries, before its task has put them into words."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fsl_fast.classifier.region_tables import regions_record
from fsl_fast.inference.calibration import Calibration
from fsl_fast.inference.painting import Canvas
from fsl_fast.inference.regions import Found, RegionFinder
from fsl_fast.io.pixel_size import PixelSize
from fsl_fast.methods.scores import Scores
from fsl_fast.store.feature_set import FeatureSet, Label
from fsl_fast.store.features import Features, patch_centres

MAX_PASSES = 8  # beyond it, one sort is quicker than a pass for each of the best classes


class HeatMap(NamedTuple):
    values: Tensor  # [height, width]: one for each patch
    size: tuple[int, int]  # the photo's height and width in pixels
    example: int | None = None  # the support photo that the hottest patch matched, if the head says so
    example_spot: tuple[float, float] = (0.5, 0.5)  # where, as shares of that photo's height and width

    @property
    def spot(self) -> tuple[float, float]:
        """The hottest patch's centre, as shares of the photo's height and width."""
        height, width = self.values.shape
        y, x = patch_centres(self.values.argmax(), (height, width)).tolist()
        return y, x


@dataclass(frozen=True)
class Answers:
    queries: FeatureSet
    classes: Sequence[Label]
    indices: Tensor  # [N, top], among `classes`, best first
    probabilities: Tensor  # [N, top]
    similarity: Tensor  # [N]
    calibration: Calibration
    threshold: float  # on the similarity; −inf where there is none
    min_confidence: float
    maps: Sequence[HeatMap]  # empty if the head gives none
    found: Sequence[Found] = ()  # each photo's regions, if there is a `finder`
    finder: RegionFinder | None = None
    pixel_size: PixelSize | None = None
    good_classes: Sequence[str] = ()  # of an inspector's test set, if the user has named them

    @property
    def by_class(self) -> Tensor:
        """`[N, classes]`: the probabilities in the order of the classes, if all were asked for."""
        return self.probabilities.gather(1, self.indices.argsort(1))

    @property
    def is_unknown(self) -> Tensor:
        return self.similarity < self.threshold

    def only(self, is_kept: Tensor) -> "Answers":
        """Return the answers to the queries where `is_kept` is true."""
        return replace(self.at(is_kept.nonzero()[:, 0]), queries=self.queries.only(is_kept))

    def at(self, rows: Tensor) -> "Answers":
        """Return the answers in these rows. The queries' features may be large, and so stay as they are."""
        return replace(
            self,
            indices=self.indices[rows],
            probabilities=self.probabilities[rows],
            similarity=self.similarity[rows],
            maps=[self.maps[row] for row in rows.tolist()] if self.maps else [],
            found=[self.found[row] for row in rows.tolist()] if self.found else [],
        )

    @property
    def has_pictures(self) -> bool:
        """Whether there are heat maps or regions to lay on the photos."""
        return bool(self.maps or self.found)

    def regions_record(self, row: int) -> dict[str, Any]:
        """Return the keys that a photo's regions add to its record."""
        assert self.finder is not None
        return regions_record(self.found[row], self.finder.names, self.pixel_size)


def with_regions(
    scored: Iterable[tuple[Features, Scores]], finder: RegionFinder | None
) -> Iterator[tuple[Features, Scores, list[Found]]]:
    """Yield each batch with its regions. The windows of a photo give one result, with their mean similarity."""
    similarities: list[Tensor] = []
    for batch, scores in scored:
        if finder is None or scores.pixels is None:
            yield batch, scores, []
            continue
        assert scores.similarity is not None
        found, of_photos = [], []
        for window, probabilities, similarity in zip(batch.windows, scores.pixels, scores.similarity, strict=True):
            if window.is_first and window.is_last and finder.is_blank(probabilities):  # as most inspected parts are
                found.append(Found(window.photo, [], finder.legend.background or 0))
                of_photos.append(similarity)
                continue
            if window.is_first:
                canvas, similarities = Canvas(window.photo), []
            canvas.add(probabilities, window)
            similarities.append(similarity)
            if window.is_last:
                found.append(finder.found(canvas, window, batch.patch_grids.shape[1:3]))
                of_photos.append(torch.stack(similarities).mean())
                del canvas
        if found:
            yield batch, scores._replace(similarity=torch.stack(of_photos)), found


def heat_maps_of(scores: Scores, sizes: Sequence[tuple[int, int]]) -> list[HeatMap]:
    """Return the maps of one batch, whose photos have these sizes."""
    if scores.maps is None:
        return []
    maps = [HeatMap(values.float(), size) for values, size in zip(scores.maps, sizes, strict=True)]
    if scores.matches is None:
        return maps
    matches = zip(maps, scores.matches.tolist(), strict=True)
    return [heat._replace(example=int(example), example_spot=(y, x)) for heat, (example, y, x) in matches]


def best_first(probabilities: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return each row's `count` highest probabilities and their classes. Of equal ones, the earlier class leads.

    It overwrites the probabilities.
    """
    if count > MAX_PASSES:
        values, indices = probabilities.sort(dim=1, descending=True, stable=True)
        return values[:, :count].clone(), indices[:, :count].clone()
    passes = []
    for _ in range(count):
        best = probabilities.max(1)
        probabilities.scatter_(1, best.indices[:, None], -1)
        passes.append(best)
    return torch.stack([best.values for best in passes], 1), torch.stack([best.indices for best in passes], 1)

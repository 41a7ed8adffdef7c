"""Finds the few among good photos that show a defect, or something else. docs/methods.md states the rule.

Such a photo would set the threshold, and teach an inspector to pass its like. The patches are compared here, and not
by the method, so every method of patches gets the same photos.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fsl_fast._utils.transfers import to_device
from fsl_fast.methods.parts.patch_bank import nearest_distances, whitened, whitening_of
from fsl_fast.methods.parts.patch_head import top_count
from fsl_fast.store.features import Patches


class Limit(NamedTuple):
    """How far an outlier lies from the other photos."""

    factor: float  # times as far as any photo that stays
    margin: float  # and further than that one by this much
    min_score: float  # of its worst patches. A photo that is only lighter or darker than the others scores less


DEFECT = Limit(1.15, 0.1, 0.9)  # by its worst patches, where two patches at random are 1 apart
SUBJECT = Limit(1.5, 0.2, 1.0)  # by its mean patch, in units of the patches' spread within a photo
KIND = 5  # so many parts that are like each other are a kind of good part, and so are a fifth of all
MAX_OUTLIERS = 30  # parts
MAX_REFERENCES = 24  # photos that the others are compared with
MAX_REFERENCE_PATCHES = 1 << 16
FOLDS = 5
CANDIDATES = 10  # patches that are kept of a photo, for each one that enters its score

# From a mask of the references that count, and a rank k, to each photo's distance to its k-th nearest of those.
Distance = Callable[[Tensor, int], Tensor]


def find_outliers(
    photos: Sequence[Patches], parts: Tensor, device: torch.device, backend: str, examples: Sequence[Patches] = ()
) -> Tensor:
    """Return a mask of the photos that stand well apart from all the rest.

    `parts` gives the first photo of each one's part, whose shots stay or go together. The photos are compared with
    each other or, if there are any, with the `examples`.
    """
    firsts, parts = parts.unique(return_inverse=True)
    most = min(math.ceil(len(firsts) / KIND) - 1, MAX_OUTLIERS)
    is_out = torch.zeros(len(firsts), dtype=torch.bool)  # of each part
    if most < 1:
        return is_out[parts]
    if examples:
        references = [examples[row] for row in _sample(len(examples)).tolist()]
        owners = torch.full((len(references),), -1)
    else:
        owners = _sample(len(firsts))
        references = [photos[row] for row in firsts[owners].tolist()]
    is_own = parts[:, None] == owners
    # A few outliers may vouch for each other, but not for as many neighbours as this.
    rank = 1 if examples else min(most, KIND - 1)

    means = _means(photos)
    by_subject = _distance_of_means(means, references, is_own)
    by_defect = _distance_of_worst_patches(photos, references, is_own, device, backend)

    def part_scores(distance: Distance, is_left_out: Tensor, k: int) -> Tensor:
        scores = distance(~torch.isin(owners, is_left_out.nonzero()[:, 0]), k)
        return torch.zeros(len(firsts)).scatter_reduce(0, parts, scores, "amax")

    for distance, limit in ((by_subject, SUBJECT), (by_defect, DEFECT)):
        is_safe = ~is_out & (part_scores(by_defect, is_out, rank) < limit.min_score)
        ranking = part_scores(distance, is_out, rank).masked_fill(is_safe, 0).masked_fill(is_out, math.inf)
        worst_first = ranking.argsort(descending=True)
        # The worst parts are held out together. The largest number of them that all pass the limit are outliers.
        for count in range(min(most, int((~is_safe).sum())), int(is_out.sum()), -1):
            is_suspect = is_out.index_fill(0, worst_first[:count], True)
            scores = part_scores(distance, is_suspect, 1)
            highest = float(scores[~is_suspect].max())
            if scores[is_suspect & ~is_out].min() > max(limit.factor * highest, highest + limit.margin):
                is_out = is_suspect
                break
    return _without_kinds(is_out, means[firsts])[parts]


def _sample(total: int) -> Tensor:
    """Return the indices of the references, at even steps."""
    count = min(total, MAX_REFERENCES)
    return torch.arange(count) * total // count


def _means(photos: Sequence[Patches]) -> Tensor:
    return torch.stack([photo.rows.float().mean(0).cpu() for photo in photos]).double()


def _distance_of_means(means: Tensor, references: Sequence[Patches], is_own: Tensor) -> Distance:
    spreads = torch.stack([photo.rows.float().var(0, correction=0).sum().sqrt().cpu() for photo in references])
    distances = torch.cdist(means, _means(references)).float() / spreads.median().clamp(min=1e-6)
    return lambda is_counted, k: distances.masked_fill(is_own | ~is_counted, math.inf).kthvalue(k, 1).values


def _distance_of_worst_patches(
    photos: Sequence[Patches], references: Sequence[Patches], is_own: Tensor, device: torch.device, backend: str
) -> Distance:
    """Match every photo's patches in every reference once. The distance is the nearest patch's score."""
    step = math.ceil(sum(len(photo.rows) for photo in references) / MAX_REFERENCE_PATCHES)
    # A whitening discounts whatever it has seen, a defect too. So each fold's comes from the other references.
    folds = is_own.int().argmax(1).where(is_own.any(1), torch.arange(len(photos))) % FOLDS
    tables = {}  # for each photo, how many patches make its score, and the candidates' `[references, P]` distances
    for fold in folds.unique().tolist():
        others = [photo for number, photo in enumerate(references) if number % FOLDS != fold]
        whitening = whitening_of(others or references, device)
        banks = [whitened(to_device(photo.rows[::step], device), whitening) for photo in references]
        for row in (folds == fold).nonzero()[:, 0].tolist():
            query = whitened(to_device(photos[row].rows, device), whitening)
            table = torch.stack([nearest_distances(query, bank, backend) for bank in banks]).cpu()
            table = table.clamp(min=0).masked_fill(is_own[row, :, None], math.inf)
            count = top_count(photos[row])
            rarity = table.kthvalue(min(KIND - 1, max(len(banks) - 1, 1)), 0).values
            tables[row] = count, table[:, rarity.argsort(descending=True)[: CANDIDATES * count]]

    def distance(is_counted: Tensor, k: int) -> Tensor:
        scores = torch.empty(len(photos))
        for row, (count, table) in tables.items():
            nearest = table.masked_fill(~is_counted[:, None], math.inf).kthvalue(k, 0).values
            scores[row] = nearest.topk(count).values.mean().sqrt()
        return scores

    return distance


def _without_kinds(is_out: Tensor, means: Tensor) -> Tensor:
    """Spare the outliers of which enough are nearer to each other than to any part that stays."""
    distances = torch.cdist(means[is_out], means)
    is_nearer = distances < distances[:, ~is_out].amin(1, keepdim=True)
    return is_out & ~is_nearer[is_nearer.sum(1) >= KIND].any(0)

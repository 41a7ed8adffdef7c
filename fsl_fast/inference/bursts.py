"""Finds several shots of one part. Held out singly, each would match its twin, and set far too low a threshold.

Nearness alone cannot tell them, since two parts of one kind may be as near. In two shots of one part, the patches
also find their matches in the same arrangement.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fsl_fast._utils.transfers import to_device
from fsl_fast.inference.groups import first_connected
from fsl_fast.methods.parts.patch_bank import whitened, whitening_of
from fsl_fast.store.feature_set import FeatureSet, spread_indices
from fsl_fast.store.features import Patches
from fsl_kernels import ops


class Criterion(NamedTuple):
    """How alike two photos must be to count as shots of one part."""

    distance: float  # at most, as a share of the photo's usual distance to others
    in_place: float  # at least this share of the patches match at one and the same shift, give or take a patch


# A shot and its nearest twin have about 0.3 and 1, and a solar cell and the nearest other cell 0.65 and 0.7.
SURE = (Criterion(0.38, 0.7), Criterion(0.6, 0.96))  # either will do
# Shots that are half a patch apart are no more alike than the odd pair of parts, so this counts only if it is common.
LIKELY = Criterion(0.65, 0.82)
LIKELY_REACH = 1.5  # times the distance to the photo's nearest
USUAL_QUANTILE = 0.8  # of a photo's distances. The nearer ones may all be to its own twins
MIN_USUAL_DISTANCE = 0.3  # for where all the photos are of one part
NEIGHBOURS = 24  # of each photo, among which its twins are sought
REFERENCES = 12  # photos of each class, which give the usual distance
PROBES = 64  # patches of each photo


def same_part(photos: FeatureSet, device: torch.device, backend: str) -> Tensor:
    """Return, for each photo, the index of the first of its class that shows the same part. That is usually itself."""
    patches, embeddings = photos.patches, photos.vectors()
    whitening = whitening_of(patches, device)
    parts = torch.arange(len(photos))
    for label in photos.labels.unique():
        members = (photos.labels == label).nonzero()[:, 0]
        twins = _twins([patches[row] for row in members.tolist()], embeddings[members], whitening, backend)
        parts[members] = members[first_connected(twins, len(members))]
    return parts


def _twins(photos: Sequence[Patches], embeddings: Tensor, whitening: Tensor, backend: str) -> Tensor:
    """Return `[N, 2]`: pairs of photos that show one part. A long burst is a chain of such pairs."""
    count = len(photos)
    centred = embeddings - embeddings.mean(0)
    _, neighbours = ops.nearest(centred, centred, min(NEIGHBOURS, count), metric="sqeuclidean")
    others = torch.cat([neighbours, spread_indices(count, REFERENCES).expand(count, -1)], 1)
    distances, in_place = _compare(photos, others, whitening, backend)

    usual = distances[:, neighbours.shape[1] :].quantile(USUAL_QUANTILE, dim=1, keepdim=True)
    distances = distances / usual.clamp(min=MIN_USUAL_DISTANCE)
    own = torch.arange(count)[:, None].expand_as(others)
    distances = distances.masked_fill(others == own, torch.inf)

    def are_alike(criterion: Criterion) -> Tensor:
        return (distances <= criterion.distance) & (in_place >= criterion.in_place)

    is_twin = are_alike(SURE[0]) | are_alike(SURE[1])
    is_likely = are_alike(LIKELY) & (distances <= LIKELY_REACH * distances.amin(1, keepdim=True))
    if 2 * (is_twin | is_likely).any(1).sum() > count:
        is_twin |= is_likely
    return torch.stack([own[is_twin], others[is_twin]], 1)


def _compare(photos: Sequence[Patches], others: Tensor, whitening: Tensor, backend: str) -> tuple[Tensor, Tensor]:
    """Match a sample of each photo's patches in each of its `others`.

    Return the squared distance of the quarter that match worst, and the share that match at the usual shift.
    """
    device = whitening.device
    generator = torch.Generator().manual_seed(0)
    draw = torch.randperm(max(PROBES, *(len(photo.rows) for photo in photos)), generator=generator)
    samples = [photo.only(draw[draw < len(photo.rows)].repeat(PROBES)[:PROBES]) for photo in photos]
    probes = whitened(to_device(torch.stack([sample.rows for sample in samples]), device), whitening)
    probe_cells = torch.stack([_cells(sample) for sample in samples])

    distances, in_place = torch.zeros(others.shape), torch.zeros(others.shape)
    for index, photo in enumerate(photos):
        rows, columns = (others == index).nonzero().unbind(1)
        if not len(rows):
            continue
        sources, places = rows.unique(return_inverse=True)
        bank = whitened(to_device(photo.rows, device), whitening)
        query = probes[to_device(sources, device)].flatten(0, 1)
        scores, matches = ops.nearest(query, bank, 1, metric="sqeuclidean", backend=backend)
        worst = (-scores.cpu()).view(-1, PROBES).topk(PROBES // 4).values
        shifts = _cells(photo)[matches.cpu().view(-1, PROBES)] - probe_cells[sources]
        is_in_place = (shifts - shifts.median(1, keepdim=True).values).abs().amax(2) <= 1
        distances[rows, columns] = worst.mean(1)[places]
        in_place[rows, columns] = is_in_place.float().mean(1)[places]
    return distances, in_place


def _cells(photo: Patches) -> Tensor:
    """Return `[P, 2]`: each patch's row and column in the photo's grid."""
    places, width = photo.places.cpu(), photo.grid[1]
    return torch.stack([places // width, places % width], 1)

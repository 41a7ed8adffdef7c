"""Finds several shots of one part. Held out singly, each would match its twin, and set far too low a threshold."""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from fsl_fast.methods.parts.patch_bank import whitened, whitening_of
from fsl_fast.store.features import Patches
from fsl_kernels import ops

GAP = 0.5  # of the distance to the next photo. Shots that are shifted a little have about 0.3, and other parts 0.9
PROBED_PHOTOS = 12
PROBED_PATCHES = 48  # of each photo


def same_burst(photos: Sequence[Patches], labels: Tensor, others: Tensor) -> Tensor:
    """Return which of each photo's nearest `others` are shots of the same part.

    None are, unless most photos have the same number of such. A few pairs do no harm, and may be parts of a rare kind.
    A burst is at most half of its class. Otherwise a tight class, or all of it but one odd photo, would count as one.
    """
    whitening = whitening_of(photos, torch.device("cpu"))
    counts = labels.bincount()

    def distance(query: Tensor, other: int) -> Tensor:
        scores, _ = ops.nearest(query, whitened(photos[other].rows, whitening), 1, metric="sqeuclidean")
        return -scores.mean()

    def shots_like(photo: int) -> Tensor:
        near = others[photo]
        candidates = near[(near != photo) & (labels[near] == labels[photo])]
        most = int(counts[labels[photo]]) // 2 - 1
        if most < 1 or len(candidates) < 2:
            return torch.zeros_like(near, dtype=torch.bool)
        rows = photos[photo].rows
        query = whitened(rows[:: -(-len(rows) // PROBED_PATCHES)], whitening)
        distances, order = torch.stack([distance(query, other) for other in candidates.tolist()]).sort()
        is_before_a_gap = (distances[:-1] < GAP * distances[1:])[:most]
        last = max(is_before_a_gap.nonzero()[:, 0].tolist(), default=-1)
        return torch.isin(near, candidates[order[: last + 1]])

    probed = range(0, len(photos), -(-len(photos) // PROBED_PHOTOS))
    sizes = Counter(int(shots_like(photo).sum()) for photo in probed)
    if not any(size and 2 * count > len(probed) for size, count in sizes.items()):
        return torch.zeros_like(others, dtype=torch.bool)
    return torch.stack([shots_like(photo) for photo in range(len(photos))])

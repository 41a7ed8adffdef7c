"""Thins the patches of many photos to those that are least like each other, as PatchCore does (Roth et al., 2022).

Its greedy choice over all patches at once would take hours, so here a few photos at a time add their share.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from fsl_fast.encoders.tiles import projected
from fsl_fast.methods.parts.patch_bank import whitened
from fsl_fast.store.patches import Patches
from fsl_kernels import ops

MAX_PATCHES = 110_000  # of 384 values in float16, these and DINOv2 make a file of under 200 MB
GROUP, WIDTH = 4, 64  # photos; and the values by which patches are told apart here


def coreset(
    photos: Sequence[Patches],
    labels: Sequence[int],
    whitening: Tensor,
    backend: str,
    progress: Callable[[str, int, int], None] | None = None,
) -> list[Patches]:
    """Classes share `MAX_PATCHES` equally, and a small one stays whole."""
    members, kept, left, done = defaultdict(list), list(photos), MAX_PATCHES, 0
    for photo, label in enumerate(labels):
        members[label].append(photo)
    sizes = sorted((sum(len(photos[x].rows) for x in own), own) for own in members.values())
    for rank, (size, own) in enumerate(sizes):
        count = min(size, left // (len(sizes) - rank))
        left -= count
        if count == size:
            done += len(own)
            continue
        for photo, thinned in zip(
            own, _thinned([photos[x] for x in own], count / size, whitening, backend), strict=True
        ):
            kept[photo], done = thinned, done + 1
            if progress:
                progress("Thinning", done, len(photos))
    return kept


def _thinned(photos: Sequence[Patches], share: float, whitening: Tensor, backend: str) -> Iterator[Patches]:
    chosen = whitening.new_empty(0, min(WIDTH, whitening.shape[1]))
    for start in range(0, len(photos), GROUP):
        group = photos[start : start + GROUP]
        rows = projected(whitened(torch.cat([x.rows for x in group]).to(whitening.device), whitening), chosen.shape[1])
        gaps = rows.square().sum(1)
        if len(chosen):
            gaps = -ops.nearest(rows, chosen, 1, metric="sqeuclidean", backend=backend)[0][:, 0]
        is_kept = _farthest_first(rows.cpu(), gaps.cpu(), int(share * len(rows)))
        for photo, own in zip(group, is_kept.split([len(x.rows) for x in group]), strict=True):
            own[0] |= ~own.any()  # so that no class is empty when some of its photos are held out
            yield photo.only(own.nonzero()[:, 0])
        chosen = torch.cat([chosen, rows[is_kept.to(rows.device)]])


def _farthest_first(rows: Tensor, gaps: Tensor, count: int) -> Tensor:
    """`gaps` are the squared distances to what has been chosen before."""
    is_kept, lengths = torch.zeros(len(rows), dtype=torch.bool), rows.square().sum(1)
    for _ in range(count):
        best = int(gaps.argmax())
        gaps = torch.minimum(gaps, torch.addmv(lengths + lengths[best], rows, rows[best], alpha=-2))
        is_kept[best], gaps[best] = True, -torch.inf
    return is_kept

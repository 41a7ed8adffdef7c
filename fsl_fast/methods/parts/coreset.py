"""Thins the patches of many photos to those that are least like each other, as PatchCore does (Roth et al., 2022).

Its greedy choice over all patches at once would take hours, so here a few photos at a time add their share.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from fsl_fast.encoders.tiles import projected
from fsl_fast.methods.parts.patch_bank import nearest_distances, whitened
from fsl_fast.store.features import Patches

MAX_PATCHES = 110_000  # of 384 values in float16, these and DINOv2 make a file of under 200 MB
LAYOUT_SHARE = 0.1  # of that number, which a file holds beside a coreset as the regions of whole photos
GROUP = 4  # photos that are thinned together
WIDTH = 64  # the values by which patches are told apart here


def coreset(
    photos: Sequence[Patches],
    labels: Sequence[int],
    whitening: Tensor,
    backend: str,
    progress: Callable[[str, int, int], None] | None = None,
) -> list[Patches]:
    """Return each photo's patches, thinned so that the classes share `MAX_PATCHES` equally. A small one stays whole."""
    kept = list(photos)
    # A coreset may pass the limit by a patch a photo, and must not be thinned again when it is loaded.
    if sum(len(photo.rows) for photo in photos) <= MAX_PATCHES + len(photos):
        return kept
    members = defaultdict(list)
    for index, label in enumerate(labels):
        members[label].append(index)
    classes = sorted((sum(len(photos[index].rows) for index in indices), indices) for indices in members.values())
    left, done = MAX_PATCHES, 0
    for rank, (size, indices) in enumerate(classes):
        count = min(size, left // (len(classes) - rank))
        left -= count
        if count == size:
            done += len(indices)
            continue
        thinned = _thinned([photos[index] for index in indices], count / size, whitening, backend)
        for index, photo in zip(indices, thinned, strict=True):
            kept[index] = photo
            done += 1
            if progress:
                progress("Thinning", done, len(photos))
    return kept


def max_regions(kept: Sequence[Patches]) -> int:
    """Return how many regions the layout's references may have, beside these kept patches."""
    is_thinned = any(photo.kept is not None for photo in kept)
    return int(LAYOUT_SHARE * MAX_PATCHES) if is_thinned else MAX_PATCHES


def room_beside(photos: Sequence[Patches]) -> int:
    """Return how many further patches may be kept beside those of these photos and of their turned copies."""
    return MAX_PATCHES - sum(len(view.rows) for photo in photos for view in photo.views)


def least_alike(rows: Tensor, known: Tensor, count: int, whitening: Tensor, backend: str) -> Tensor:
    """Return a mask of the `count` rows that add most to the `known` ones."""
    width = min(WIDTH, whitening.shape[1])
    rows, known = (projected(whitened(each.to(whitening.device), whitening), width) for each in (rows, known))
    gaps = nearest_distances(rows, known, backend)
    return farthest_first(rows.cpu(), gaps.cpu(), count)


def _thinned(photos: Sequence[Patches], share: float, whitening: Tensor, backend: str) -> Iterator[Patches]:
    chosen = whitening.new_empty(0, min(WIDTH, whitening.shape[1]))
    for start in range(0, len(photos), GROUP):
        group = photos[start : start + GROUP]
        rows = torch.cat([photo.rows for photo in group]).to(whitening.device)
        rows = projected(whitened(rows, whitening), chosen.shape[1])
        gaps = nearest_distances(rows, chosen, backend) if len(chosen) else rows.square().sum(1)
        is_kept = farthest_first(rows.cpu(), gaps.cpu(), int(share * len(rows)))
        for photo, is_kept_here in zip(group, is_kept.split([len(photo.rows) for photo in group]), strict=True):
            if not is_kept_here.any():  # or a class might be empty when some of its photos are held out
                is_kept_here[0] = True
            # So many photos show enough angles themselves.
            yield replace(photo.only(is_kept_here.nonzero()[:, 0]), turned=None)
        chosen = torch.cat([chosen, rows[is_kept.to(rows.device)]])


def farthest_first(rows: Tensor, gaps: Tensor, count: int) -> Tensor:
    """Return a mask of `count` rows. `gaps` are their squared distances to what has been chosen before."""
    is_kept = torch.zeros(len(rows), dtype=torch.bool)
    lengths = rows.square().sum(1)
    for _ in range(count):
        best = int(gaps.argmax())
        gaps = torch.minimum(gaps, torch.addmv(lengths + lengths[best], rows, rows[best], alpha=-2))
        is_kept[best] = True
        gaps[best] = -torch.inf
    return is_kept

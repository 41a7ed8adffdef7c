"""Tells whether good parts lie at any angle, and chooses the patches of their turned copies that are worth keeping."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from fsl_fast._utils.transfers import to_device
from fsl_fast.methods.parts.coreset import least_alike
from fsl_fast.methods.parts.patch_bank import nearest_distances, whitened, whitening_of
from fsl_fast.store.features import Patches

TURNS = (1, 2, 3)  # right angles, which need no resampling and leave no empty corners
KEPT_SHARE = 0.75  # of a photo's own number of patches, so that a query takes little longer
# The share by which turned copies must lower other photos' squared distances. Upright parts gain about 0.01, and parts
# at any angle about 0.15.
MIN_GAIN = 0.06


def with_copies(photo: Patches, copies: Sequence[Patches], device: torch.device, backend: str) -> Patches:
    """Return the photo with those patches of its copies, one for each of `TURNS`, that are least like its own.

    No other photo has a say in that, or it could not be held out.
    """
    grid = torch.arange(len(photo.rows)).view(photo.grid)
    places = torch.cat([grid.rot90(turn).flatten() for turn in TURNS])
    rows = torch.cat([copy.rows for copy in copies])
    count = int(KEPT_SHARE * len(photo.rows))
    is_kept = least_alike(rows, photo.rows, count, whitening_of([photo], device), backend)
    return replace(photo, turned=Patches(rows[is_kept], photo.grid, photo.size, places[is_kept]))


def gain_of_turns(turned: Sequence[Patches], others: Sequence[Patches], device: torch.device, backend: str) -> float:
    """Return the share by which the `others` match the `turned` photos better, if those bring their copies."""
    whitening = whitening_of([*turned, *others], device)

    def points(photos: Sequence[Patches]) -> Tensor:
        return whitened(to_device(torch.cat([photo.rows for photo in photos]), device), whitening)

    copies = [photo.turned for photo in turned if photo.turned is not None]
    query = points(others)
    before = nearest_distances(query, points(turned), backend)
    after = torch.minimum(before, nearest_distances(query, points(copies), backend))
    return float((before - after).sum() / before.sum().clamp(min=1e-9))

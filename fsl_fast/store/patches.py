"""The patches of a photo, and what matching them gives. Photos of different shapes have different numbers."""

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import IO, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from fsl_fast.store.embeddings import MAX_IN_MEMORY, Embeddings
from fsl_kernels.cache import cache_dir


@dataclass(frozen=True)
class Patches:
    rows: Tensor  # [P, D], in float16 or wider
    grid: tuple[int, int]  # these two as (height, width)
    size: tuple[int, int]  # of the photo, in pixels
    kept: Tensor | None = None  # [P]: their places in the grid, if a coreset has left others out

    @property
    def places(self) -> Tensor:
        return torch.arange(len(self.rows)) if self.kept is None else self.kept

    def only(self, indices: Tensor) -> "Patches":
        return replace(self, rows=self.rows[indices], kept=self.places[indices])


def patch_centre(place: int, grid: tuple[int, int]) -> tuple[float, float]:
    """Return the centre of the patch at that place in a grid, as shares of the height and the width."""
    row, column = divmod(place, grid[1])
    return (row + 0.5) / grid[0], (column + 0.5) / grid[1]


class Match(NamedTuple):
    log_probs: Tensor  # [classes]
    score: float  # minus the anomaly score
    heat: Tensor  # [height, width] of the grid
    size: tuple[int, int]
    spot: tuple[float, float]  # the hottest patch's centre
    example: int  # the support photo that it matched, and where
    example_spot: tuple[float, float]


class Comparison(NamedTuple):
    """The part of a `Match` that is computed on the device."""

    log_probs: Tensor  # [classes]
    score: Tensor
    heat: Tensor  # [P]
    place: Tensor  # of the hottest patch
    row: Tensor  # of the support set's patches, which that one matched


class Matcher(Protocol):
    """A fitted patch head. It matches in two steps, so that a GPU need not be waited for in between."""

    def compare(self, features: Tensor, patches: Tensor) -> list[Comparison]:
        """Compare each of `[N, W]` and `[N, P, D]` with the support set, on the device."""

    def locate(self, found: Comparison, grid: tuple[int, int], size: tuple[int, int]) -> Match:
        """Complete a comparison that has reached the host."""


@dataclass(frozen=True)
class PatchEmbeddings(Embeddings):
    """A row of pooled features for each photo. Examples keep their patches, and queries only their match."""

    patches: Sequence[Patches] = ()
    matches: Sequence[Match] = ()


class PatchList:
    """Gathers patches, and past a size moves them to a temporary file."""

    def __init__(self) -> None:
        self._photos: list[Patches] = []
        self._moved: list[tuple[torch.Size, Patches]] = []
        self._values = 0
        self._file: IO[bytes] | None = None

    def append(self, photo: Patches) -> None:
        self._values += photo.rows.numel()
        if self._values <= 2 * MAX_IN_MEMORY:
            self._photos.append(photo)
            return
        if self._file is None:
            cache_dir().mkdir(parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=cache_dir())  # noqa: SIM115  # `finish` closes it
        self._file.write(photo.rows.numpy().tobytes())
        self._moved.append((photo.rows.shape, replace(photo, rows=torch.empty(0))))

    def finish(self) -> list[Patches]:
        if self._file is None:
            return self._photos
        with self._file as file:
            file.flush()
            values = torch.from_numpy(np.memmap(file, np.float16, "r+")).split([x.numel() for x, _ in self._moved])
        moved = zip(values, self._moved, strict=True)
        return self._photos + [replace(photo, rows=rows.view(shape)) for rows, (shape, photo) in moved]


def as_tensors(photos: Sequence[Patches]) -> dict[str, Tensor]:
    return {
        "rows": torch.cat([photo.rows for photo in photos]),
        "places": torch.cat([photo.places for photo in photos]).int(),
        "shapes": torch.tensor([[len(photo.rows), *photo.grid, *photo.size] for photo in photos]),
    }


def from_tensors(tensors: Mapping[str, Tensor]) -> list[Patches]:
    shapes = tensors["shapes"].tolist()
    rows, places = (tensors[key].split([shape[0] for shape in shapes]) for key in ("rows", "places"))
    return [
        Patches(own, (down, across), (height, width), None if count == down * across else kept.long())
        for own, kept, (count, down, across, height, width) in zip(rows, places, shapes, strict=True)
    ]

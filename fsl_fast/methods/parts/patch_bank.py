"""All the patches of a support set, and each query patch's nearest one in each class."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fsl_fast._utils.transfers import to_device
from fsl_fast.store.patches import Patches, patch_centre
from fsl_kernels import ops

MAX_SAMPLED = 1 << 15  # patches that give the covariance
GRAPH_BLOCK = 8192  # rows that an exported graph scores at once


class Nearest(NamedTuple):
    """Each is `[N, classes, P]`."""

    distances: Tensor  # squared, after whitening
    rows: Tensor  # of the bank, at those distances
    cosines: Tensor  # the largest, about the mean; all 0 with one class


class PatchBank:
    def __init__(
        self, photos: Sequence[Patches], labels: Sequence[int], num_classes: int, whitening: Tensor, backend: str
    ) -> None:
        """It lies on the device of `whitening`."""
        self.photos, self.whitening, self.backend = photos, whitening, backend
        self._order, counts = sorted(range(len(photos)), key=labels.__getitem__), [0] * num_classes
        for photo, label in zip(photos, labels, strict=True):
            counts[label] += len(photo.rows)
        self._spans = [slice(*ends) for ends in pairwise(accumulate(counts, initial=0))]
        self._starts = list(accumulate((len(photos[x].rows) for x in self._order), initial=0))
        self._whitened = whitening.new_empty(sum(counts), whitening.shape[1])
        self._centred = torch.empty_like(self._whitened) if num_classes > 1 else None
        for index, (start, end) in zip(self._order, pairwise(self._starts), strict=True):
            rows = to_device(photos[index].rows, whitening.device)
            self._whitened[start:end] = whitened(rows, whitening)
            if self._centred is not None:
                self._centred[start:end] = functional.normalize(rows - whitening[0])

    def nearest(self, query: Tensor) -> Nearest:
        """For `[N, P, D]` patches."""
        rows = whitened(query, self.whitening)
        scores, found = zip(*(self._best(rows, self._whitened[x], "sqeuclidean") for x in self._spans), strict=True)
        distances = -torch.stack(scores, 1)
        indices = torch.stack([own + span.start for own, span in zip(found, self._spans, strict=True)], 1)
        if self._centred is None:
            return Nearest(distances, indices, torch.zeros_like(distances))
        rows = functional.normalize(query - self.whitening[0], dim=-1)
        return Nearest(
            distances, indices, torch.stack([self._best(rows, self._centred[x], "dot")[0] for x in self._spans], 1)
        )

    def locate(self, row: int) -> tuple[int, tuple[float, float]]:
        """The photo that a row is from, and the patch's centre there."""
        rank = next(rank for rank, end in enumerate(self._starts[1:]) if row < end)
        photo = self.photos[self._order[rank]]
        return self._order[rank], patch_centre(int(photo.places[row - self._starts[rank]]), photo.grid)

    def _best(self, query: Tensor, rows: Tensor, metric: str) -> tuple[Tensor, Tensor]:
        if not torch.compiler.is_exporting():
            scores, indices = ops.nearest(query, rows, 1, metric=metric, backend=self.backend)
            return scores[..., 0], indices[..., 0]
        # ONNX has no fused operation, so blocks bound the memory. A graph gives no indices.
        best = torch.full_like(query[..., 0], -torch.inf)
        for block in rows.split(GRAPH_BLOCK):
            scores = query @ block.T
            best = torch.maximum(best, (scores if metric == "dot" else 2 * scores - block.square().sum(1)).amax(-1))
        return best if metric == "dot" else (best - query.square().sum(-1)).clamp(max=0), torch.zeros_like(best).long()


def whitening_of(photos: Sequence[Patches], device: torch.device) -> Tensor:
    """The patches' mean, and below it a matrix that discounts the directions in which they differ anyway.

    Their covariance is shrunk halfway to the identity. Afterwards two patches at random are about 1 apart.
    """
    step = -(-sum(len(photo.rows) for photo in photos) // MAX_SAMPLED)
    rows = torch.cat([x.rows[number % step :: step] for number, x in enumerate(photos)]).to(device).float()
    rows = rows - (mean := rows.mean(0, keepdim=True))
    variances, directions = torch.linalg.eigh((rows.T @ rows / len(rows)).double())
    shrunk = variances.clamp(min=0) + variances.mean().clamp(min=1e-9)
    return torch.cat([mean, (directions * (2 * shrunk * (variances / shrunk).sum().clamp(min=1)).rsqrt()).float()])


def whitened(rows: Tensor, whitening: Tensor) -> Tensor:
    return (rows - whitening[0]) @ whitening[1:]

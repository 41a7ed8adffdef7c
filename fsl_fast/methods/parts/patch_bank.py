"""All the patches of a support set, and each query patch's nearest one in each class."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fsl_fast._utils.caching import cached_property
from fsl_fast._utils.transfers import to_device
from fsl_fast.methods.parts.ignoring import seen_patches
from fsl_fast.store.features import Patches, patch_centres
from fsl_kernels import ops

MAX_SAMPLED = 1 << 15  # patches that give the covariance
GRAPH_BLOCK = 8192  # rows that an exported graph scores at once


class Nearest(NamedTuple):
    """For each patch of N queries, its nearest in each class. Each field is `[N, classes, P]`."""

    distances: Tensor  # squared, after whitening
    rows: Tensor  # of the bank, at those distances
    cosines: Tensor  # the largest, about the mean; all 0 with one class


class PatchBank:
    """The patches of the photos and of their turned copies, sorted by class. It lies on the device of `whitening`."""

    def __init__(
        self,
        photos: Sequence[Patches],
        labels: Sequence[int],
        num_classes: int,
        whitening: Tensor,
        backend: str,
        ignored: Tensor | None = None,
    ) -> None:
        self.photos = photos
        self.whitening = whitening
        self.backend = backend
        order = sorted(range(len(photos)), key=labels.__getitem__)
        self._views = [(index, seen_patches(view, ignored)) for index in order for view in photos[index].views]
        counts = [0] * num_classes
        for index, view in self._views:
            counts[labels[index]] += len(view.rows)
        self._class_spans = [slice(start, end) for start, end in pairwise(accumulate(counts, initial=0))]
        self._whitened = whitening.new_empty(sum(counts), whitening.shape[1])
        self._centred = torch.empty_like(self._whitened) if num_classes > 1 else None
        start = 0
        for _, view in self._views:
            rows = to_device(view.rows, whitening.device)
            span = slice(start, start + len(rows))
            self._whitened[span] = whitened(rows, whitening)
            if self._centred is not None:
                self._centred[span] = functional.normalize(rows - whitening[0])
            start = span.stop

    @cached_property
    def origins(self) -> Tensor:
        """`[rows, 3]`: the index of the photo that each row is from, and the patch's centre there."""
        origins = []
        for index, view in self._views:
            centres = patch_centres(view.places.cpu(), view.grid)
            origins.append(functional.pad(centres, (1, 0), value=index))
        return to_device(torch.cat(origins), self.whitening.device)

    def nearest(self, query: Tensor) -> Nearest:
        """Search for `[N, P, D]` patches."""
        points = whitened(query, self.whitening)
        scores, rows = [], []
        for span in self._class_spans:
            best, index = self._best(points, self._whitened[span], "sqeuclidean")
            scores.append(best)
            rows.append(index + span.start)
        distances = -torch.stack(scores, 1)
        if self._centred is None:
            return Nearest(distances, torch.stack(rows, 1), torch.zeros_like(distances))
        directions = functional.normalize(query - self.whitening[0], dim=-1)
        cosines = [self._best(directions, self._centred[span], "dot")[0] for span in self._class_spans]
        return Nearest(distances, torch.stack(rows, 1), torch.stack(cosines, 1))

    def _best(self, query: Tensor, rows: Tensor, metric: str) -> tuple[Tensor, Tensor]:
        """Return each query's best score among the rows, and that row's index."""
        if not torch.compiler.is_exporting():
            scores, indices = ops.nearest(query, rows, 1, metric=metric, backend=self.backend)
            return scores[..., 0], indices[..., 0]
        # ONNX has no fused operation, so blocks bound the memory. A graph gives no indices.
        best = torch.full_like(query[..., 0], -torch.inf)
        for block in rows.split(GRAPH_BLOCK):
            scores = query @ block.T
            if metric == "sqeuclidean":
                scores = 2 * scores - block.square().sum(1)
            best = torch.maximum(best, scores.amax(-1))
        if metric == "sqeuclidean":
            best = (best - query.square().sum(-1)).clamp(max=0)
        return best, torch.zeros_like(best).long()


def whitening_of(photos: Sequence[Patches], device: torch.device) -> Tensor:
    """Return the patches' mean, and below it a matrix that discounts the directions in which they differ anyway.

    Their covariance is shrunk halfway to the identity. Afterwards two patches at random are about 1 apart.
    """
    rows = sample_patches(photos, MAX_SAMPLED).to(device).float()
    mean = rows.mean(0, keepdim=True)
    rows = rows - mean
    variances, directions = torch.linalg.eigh((rows.T @ rows / len(rows)).double())
    shrunk = variances.clamp(min=0) + variances.mean().clamp(min=1e-9)
    total_variance = (variances / shrunk).sum().clamp(min=1)
    return torch.cat([mean, (directions * (2 * shrunk * total_variance).rsqrt()).float()])


def whitened(rows: Tensor, whitening: Tensor) -> Tensor:
    return (rows - whitening[0]) @ whitening[1:]


def sample_patches(photos: Sequence[Patches], count: int) -> Tensor:
    """Return about that many of the photos' patches at most. Each photo gives them from other places than the last."""
    step = math.ceil(sum(len(photo.rows) for photo in photos) / count)
    return torch.cat([photo.rows[number % step :: step] for number, photo in enumerate(photos)])


def nearest_distances(rows: Tensor, others: Tensor, backend: str) -> Tensor:
    """Return each row's squared distance to the nearest of the others."""
    scores, _ = ops.nearest(rows, others, 1, metric="sqeuclidean", backend=backend)
    return -scores[:, 0]

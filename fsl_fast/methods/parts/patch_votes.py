"""A Matching Network on marked patches: each patch of a query takes the classes of the patches that it is like."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fsl_fast._utils.randomness import random_uniform, stream_key
from fsl_fast._utils.transfers import to_device
from fsl_fast.methods.parts.patch_bank import whitened
from fsl_kernels import ops

SCALE = 20.0  # of the cosines
SCALE_OF_STROKES = 14.0  # which mark so few patches that more of them must have a say
BALANCE = 0.4  # a class's votes are divided by its size to this power, so that a small one is not outvoted
MAX_ROWS = 5000  # so that a query's time does not grow with the examples
MIN_SHARE = 0.03  # of a patch's pixels, below which a class gets no row from it


class MarkedPatches(NamedTuple):
    rows: Tensor  # [P, D]
    shares: Tensor  # [P, classes]: of the patch's pixels. They add up to less than 1 where some are unmarked


class PatchVotes(NamedTuple):
    """The marked patches that vote. A patch with several classes has a row for each, weighted by its share."""

    whitening: Tensor
    rows: Tensor  # [S, D + 1]: as long as the scale, and then the logarithm of the weight
    labels: Tensor  # [S]. The last row is the same for any query, and has a label of its own
    sizes: Tensor  # [classes]: how many patches each class has

    @classmethod
    def of(cls, photos: Sequence[MarkedPatches], whitening: Tensor, true_sizes: Tensor | None = None) -> "PatchVotes":
        """Gather the photos' patches. `true_sizes` are the classes' sizes, if the marks are strokes and cannot tell."""
        shares = torch.cat([photo.shares for photo in photos])
        shares = functional.normalize(shares * (shares >= MIN_SHARE), p=1)
        patches, labels = shares.nonzero().unbind(1)
        sizes = shares.sum(0)
        kept, weights = _sample(labels, shares[patches, labels], len(sizes))
        scale = SCALE_OF_STROKES
        if true_sizes is None:
            scale, true_sizes = SCALE, sizes
        weights = weights * (true_sizes / sizes / (true_sizes + 1) ** BALANCE)[labels[kept]]
        weights = weights / weights.sum()

        device = whitening.device
        rows = to_device(_rows_at(photos, patches[kept]), device)
        rows = scale * functional.normalize(whitened(rows, whitening))
        rows = torch.cat([rows, to_device(weights.log(), device)[:, None]], 1)
        labels = functional.pad(labels[kept], (0, 1), value=len(sizes))
        return cls(whitening, functional.pad(rows, (0, 0, 0, 1)), to_device(labels, device), to_device(sizes, device))

    def __call__(self, grids: Tensor, backend: str) -> tuple[Tensor, Tensor]:
        """Return the probabilities `[N, classes, height, width]` of `[N, height, width, D]` patches.

        The second result says how like the examples each patch is: it is a soft maximum of its cosines.
        """
        query = functional.normalize(whitened(grids.flatten(0, 2), self.whitening), dim=-1)
        query = functional.pad(query, (0, 1), value=1.0)
        count = self.sizes.shape[0]
        log_probs = ops.matching_log_probs(query, self.rows, self.labels, count + 1, metric="dot", backend=backend)
        # The last row scores 0, so its probability tells the sum over the others.
        similarity = (log_probs[:, :count].logsumexp(1) - log_probs[:, count]) / SCALE
        probabilities = log_probs[:, :count].softmax(1).unflatten(0, grids.shape[:3])
        return probabilities.permute(0, 3, 1, 2), similarity.unflatten(0, grids.shape[:3])


def _sample(labels: Tensor, weights: Tensor, num_classes: int) -> tuple[Tensor, Tensor]:
    """Return at most MAX_ROWS of the rows, with weights that stand for the others too. Small classes stay whole."""
    counts = labels.bincount(minlength=num_classes)
    draws = random_uniform(stream_key("patch votes", 0), torch.tensor(0), len(labels))
    kept, kept_weights, left = [], [], MAX_ROWS
    for rank, label in enumerate(counts.argsort(stable=True).tolist()):
        members = (labels == label).nonzero()[:, 0]
        chosen = members[draws[members].argsort(stable=True)[: left // (num_classes - rank)]]
        left -= len(chosen)
        kept.append(chosen)
        kept_weights.append(weights[chosen] * weights[members].sum() / weights[chosen].sum())
    return torch.cat(kept), torch.cat(kept_weights)


def _rows_at(photos: Sequence[MarkedPatches], indices: Tensor) -> Tensor:
    """Return these of all the photos' rows, without joining them all first."""
    rows = torch.empty(len(indices), photos[0].rows.shape[1])
    start = 0
    for photo in photos:
        is_here = (indices >= start) & (indices < start + len(photo.rows))
        rows[is_here] = photo.rows[indices[is_here] - start].float()
        start += len(photo.rows)
    return rows

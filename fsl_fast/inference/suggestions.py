"""Which photos to label next: a greedy cover of the collection, weighed by the head's doubt."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from fsl_fast._utils.randomness import stream_key
from fsl_fast.encoders.backbones.pooling import PRIOR
from fsl_fast.store.embeddings import Embeddings
from fsl_kernels import in_blocks, ops

CANDIDATES, LANDMARKS = 768, 256  # of each of three kinds, in a large collection; and rows that stand for the whole
NEW_EVERY, NEW_GROUP, NEW_SHARPNESS = 4, 8, 3.0  # every fourth pick seeks a group of eight, far from all labels
MAX_COMPARED = 1024  # labelled rows, the nearest to the candidates
LEAST_DOUBT = 1e-4
TYPICAL, UNSURE, NEW = "typical", "unsure", "unlike the examples"


@dataclass(frozen=True)
class Doubt:
    """Of each photo, `[N]`."""

    margins: Tensor  # between its two most probable classes
    rarity: Tensor  # one over the number of examples of its likely class

    @classmethod
    def of(cls, probabilities: Tensor, counts: Tensor) -> "Doubt":
        best = functional.pad(probabilities, (0, 1)).topk(2)[0]
        return cls(best[:, 0] - best[:, 1], probabilities @ (1 / counts.clamp(min=1)))

    @property
    def worth(self) -> Tensor:
        return (1 - self.margins).clamp(min=LEAST_DOUBT).sqrt() * self.rarity.square()


def suggest(
    photos: Embeddings,
    is_open: Tensor,
    labelled: Embeddings | None,
    doubt: Doubt | None,
    count: int,
    *,
    seed: int = 0,
    backend: str = "auto",
) -> list[tuple[int, str]]:
    """Indices of `photos` among those where `is_open`, the best first, each with its reason."""
    if not (count := min(count, int(is_open.sum()))):
        return []
    worth = torch.ones(len(photos)) if doubt is None else doubt.worth
    indices, usual = _candidates(photos, is_open, labelled, None if doubt is None else worth, count, seed, backend)
    rows, others = photos.take(indices), None
    if labelled is not None:
        others = labelled.take(_nearest_rows(labelled, rows[:, : photos.embedding_width], backend))
    rows, others = _comparable(rows, others, photos.embedding_width, usual)
    covered = torch.full((len(rows),), -torch.inf)
    if others is not None:
        covered = ops.nearest(rows, others, 1, metric="dot", backend=backend)[0][:, 0]
    cosines = rows @ rows.T
    near, neighbours = cosines.topk(min(NEW_GROUP, len(rows)))
    kernel, near = (cosines[:, :usual] - 1).exp(), (NEW_SHARPNESS * (near - 1)).exp()
    picks: list[tuple[int, str]] = []
    is_taken, worth = torch.zeros(len(rows), dtype=torch.bool), worth[indices]
    for number in range(1, count + 1):
        if number % NEW_EVERY == 0:
            gains = (near - (NEW_SHARPNESS * (covered - 1)).exp()[neighbours]).clamp_(min=0).sum(1)
        else:
            # A candidate counts for itself too, since only the usual ones stand for the collection.
            gains = (kernel - (covered[:usual] - 1).exp()).clamp_(min=0).sum(1)
            gains[usual:] += (1 - (covered[usual:] - 1).exp()).clamp(min=0)
            gains *= worth
        best = int(gains.masked_fill(is_taken, -1).argmax())
        is_taken[best], covered = True, torch.maximum(covered, cosines[best])
        reason = TYPICAL if labelled is None else NEW if number % NEW_EVERY == 0 or doubt is None else UNSURE
        picks.append((int(indices[best]), reason))
    return picks


def _candidates(
    photos: Embeddings,
    is_open: Tensor,
    labelled: Embeddings | None,
    worth: Tensor | None,
    count: int,
    seed: int,
    backend: str,
) -> tuple[Tensor, int]:
    """All, or else a random sample, the most doubtful, and the farthest from the rest. Also that sample's size."""
    indices, size = is_open.nonzero()[:, 0], max(CANDIDATES, count)
    if len(indices) <= 3 * size:
        return indices, len(indices)
    generator = torch.Generator().manual_seed(stream_key("suggest", seed))
    sample, width = indices[torch.randperm(len(indices), generator=generator)[:size]], photos.embedding_width
    landmarks = photos.take(sample[:LANDMARKS])[:, :width]
    if labelled is not None:
        landmarks = torch.cat([landmarks, labelled.take(torch.arange(len(labelled))[-LANDMARKS:])[:, :width]])
    likeness = [ops.nearest(x[:, :width], landmarks, 1, backend=backend)[0][:, 0] for _, x in photos.blocks()]
    chosen, is_left = [sample], is_open.index_fill(0, sample, False)
    for scores in (-torch.cat(likeness), *([] if worth is None else [worth])):
        chosen.append(scores.masked_fill(~is_left, -torch.inf).topk(size)[1])
        is_left[chosen[-1]] = False
    return torch.cat(chosen), size


def _nearest_rows(labelled: Embeddings, rows: Tensor, backend: str) -> Tensor:
    if len(labelled) <= MAX_COMPARED:
        return torch.arange(len(labelled))
    blocks = ((block, labelled.labels[span]) for span, block in labelled.without_layers().blocks())
    return in_blocks.nearest(rows, blocks, 1, metric="cosine", backend=backend)[1].unique()


def _comparable(rows: Tensor, others: Tensor | None, width: int, usual: int) -> tuple[Tensor, Tensor | None]:
    """Rows of unit length about the collection's centre, in which each layer's feature has its usual weight."""
    count = len(rows)
    if others is not None:
        shared = min(rows.shape[1], others.shape[1])
        rows = torch.cat([rows[:, :shared], others[:, :shared]])
    features = functional.normalize(rows.unflatten(1, (-1, width)), dim=2)
    features -= features[:usual].mean(0)
    variances = features[:usual].square().sum(2).mean(0).clamp(min=1e-9)
    features *= (torch.tensor([*PRIOR.values()][: len(variances)]) / variances).sqrt()[:, None]
    rows = functional.normalize(features.flatten(1))
    return rows[:count], None if others is None else rows[count:]

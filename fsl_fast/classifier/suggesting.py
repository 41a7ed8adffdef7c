"""What `suggest` gives."""

from typing import Any

import torch

from fsl_fast.inference.answers import class_probabilities
from fsl_fast.inference.fitted import Fitted
from fsl_fast.inference.suggestions import Doubt, suggest
from fsl_fast.store.embeddings import Embeddings, are_same
from fsl_kernels import in_blocks


def suggestions(
    photos: Embeddings, labelled: Embeddings | None, fitted: Fitted | None, count: int, seed: int, backend: str
) -> list[dict[str, Any]]:
    is_open, doubt, probabilities = torch.ones(len(photos), dtype=torch.bool), None, None
    if labelled is not None:
        is_open = ~_are_among(photos.without_layers(), labelled.without_layers(), backend)
    if fitted is not None:
        probabilities = class_probabilities(fitted, photos)
        doubt = Doubt.of(probabilities, fitted.support.counts)
    found = []
    for row, reason in suggest(photos, is_open, labelled, doubt, count, seed=seed, backend=backend):
        guess: dict[str, Any] = {"label": None, "probability": None}
        if fitted is not None and probabilities is not None:
            probability, best = probabilities[row].max(0)
            guess = {"label": str(fitted.support.classes[int(best)]), "probability": float(probability)}
        found.append({"path": photos.path(row), "index": row, "reason": reason, **guess})
    return found


def _are_among(photos: Embeddings, labelled: Embeddings, backend: str) -> torch.Tensor:
    """By content, since the examples are often copies in other folders."""
    found = []
    for span, rows in photos.blocks():
        blocks = ((block, labelled.labels[span]) for span, block in labelled.blocks())
        nearest = in_blocks.nearest(rows, blocks, 1, metric="sqeuclidean", backend=backend)[1][:, 0]
        found.append(are_same(photos, torch.arange(span.start, span.stop), labelled, nearest))
    return torch.cat(found)

"""What `suggest` gives."""

from typing import Any

import torch
from torch import Tensor

from fsl_fast.inference.suggestions import Doubt, suggest
from fsl_fast.store.feature_set import FeatureSet, are_same


def suggestions(
    photos: FeatureSet,
    count: int,
    labelled: FeatureSet | None = None,
    guesses: tuple[Tensor, FeatureSet] | None = None,
    *,
    seed: int,
    backend: str,
) -> list[dict[str, Any]]:
    """Return the photos to label next. `guesses` are their probabilities, and the support set that gave those."""
    is_open = torch.ones(len(photos), dtype=torch.bool)
    if labelled is not None:
        is_open = ~_are_among(photos, labelled, backend)
    is_open[list(photos.losses)] = False
    doubt = Doubt.of(guesses[0], guesses[1].counts) if guesses else None
    picks = []
    for row, reason in suggest(photos, is_open, labelled, doubt, count, seed=seed, backend=backend):
        pick: dict[str, Any] = {"path": photos.path(row), "index": row, "reason": reason}
        pick |= {"label": None, "probability": None}
        if guesses:
            probabilities, support = guesses
            probability, best = probabilities[row].max(0)
            pick |= {"label": str(support.classes[int(best)]), "probability": float(probability)}
        picks.append(pick)
    return picks


def _are_among(photos: FeatureSet, labelled: FeatureSet, backend: str) -> Tensor:
    """Return which photos are labelled already. It goes by content, since examples are often copies."""
    are_among = []
    for span, block in photos.without_patches().without_layers().blocks():
        nearest = labelled.nearest(block.vectors, "sqeuclidean", backend)
        are_among.append(are_same(photos, torch.arange(span.start, span.stop), labelled, nearest))
    return torch.cat(are_among)

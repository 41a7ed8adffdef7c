"""What `suggest` gives."""

from typing import Any

import torch

from fsl_fast.classifier.overlap import rows_among
from fsl_fast.classifier.tasks.base import Guesses
from fsl_fast.inference.suggestions import suggest
from fsl_fast.store.feature_set import FeatureSet


def suggestions(
    photos: FeatureSet,
    count: int,
    labelled: FeatureSet | None = None,
    guesses: Guesses | None = None,
    *,
    seed: int,
    backend: str,
) -> list[dict[str, Any]]:
    """Return the photos to label next."""
    is_open = torch.ones(len(photos), dtype=torch.bool)
    if labelled is not None:
        is_open = rows_among(photos, labelled, torch.device("cpu"), backend) < 0
    is_open[list(photos.losses)] = False
    doubt = guesses.doubt if guesses else None
    picks = []
    for row, reason in suggest(photos, is_open, labelled, doubt, count, seed=seed, backend=backend):
        pick: dict[str, Any] = {"path": photos.path(row), "index": row, "reason": reason}
        pick |= {"label": None, "probability": None}
        if guesses:
            pick |= {"label": guesses.label_of(row), "probability": float(guesses.probabilities[row])}
        picks.append(pick)
    return picks

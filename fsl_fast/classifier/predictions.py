"""A classifier's answers, and the files that hold them."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fsl_fast._utils.errors import InputError, check_count
from fsl_fast._utils.files import write_atomically
from fsl_fast.classifier.sorting import sort_into
from fsl_fast.inference.fitted import Fitted
from fsl_fast.io.tables import table_bytes
from fsl_fast.store.embeddings import Embeddings, Label, numbered

SUFFIXES = (".csv", ".json")


@dataclass(frozen=True)
class Predictions:
    queries: Embeddings
    classes: Sequence[Label]
    places: Tensor  # [N, top], among `classes`, best first
    probabilities: Tensor  # [N, top]
    similarity: Tensor  # [N]
    is_unknown: Tensor
    is_unsure: Tensor

    def __iter__(self) -> Iterator[dict[str, Any]]:
        columns = (self.places, self.probabilities, self.is_unknown, self.is_unsure)
        for row, (places, probabilities, is_unknown, is_unsure) in enumerate(
            zip(*(x.tolist() for x in columns), strict=True)
        ):
            top = [
                {"label": str(self.classes[c]), "probability": p} for c, p in zip(places, probabilities, strict=True)
            ]
            yield {
                "path": self.queries.path(row),
                "label": None if is_unknown else top[0]["label"],
                "probability": probabilities[0],
                "status": "unknown" if is_unknown else "review" if is_unsure else "ok",
                "top": top,
            }

    def sort_into(self, folder: Path) -> dict[str, int]:
        photos = [
            (self.queries.picture(row), x["label"] if x["status"] == "ok" else None) for row, x in enumerate(self)
        ]
        are_stored = not all(part.pictures for part in self.queries.parts)
        for picture, _ in photos:
            if not picture.is_file or (are_stored and not Path(picture.path).is_file()):
                raise InputError(f"--sort-into copies image files, and {picture.path} is none.")
        return dict(sort_into(folder, photos))

    def write(self, path: Path) -> None:
        if path.suffix.lower() == ".json":
            write_atomically(path, (json.dumps({"predictions": list(self)}, indent=1) + "\n").encode())
            return
        ranks = range(1, self.places.shape[1] + 1)
        header = [
            "path",
            "label",
            "probability",
            "status",
            *(f"top_{n}{end}" for n in ranks for end in ("", "_probability")),
        ]
        cells = ([*list(x.values())[:4], *(cell for entry in x["top"] for cell in entry.values())] for x in self)
        rows = ([round(cell, 6) if isinstance(cell, float) else cell for cell in row] for row in cells)
        write_atomically(path, table_bytes([header, *rows]))


def probabilities(fitted: Fitted, queries: Embeddings) -> Iterator[tuple[Tensor, Tensor]]:
    """Block by block, with the queries' similarity."""
    for _, rows in queries.blocks(most=fitted.scorer.batch):
        log_probs, similarity = fitted.scorer.score(rows)
        yield fitted.calibration.probabilities(log_probs), similarity


def predict(
    fitted: Fitted, queries: Embeddings, *, top: int = 1, min_confidence: float | None = None, parent: bool = False
) -> Predictions:
    """With `parent`, the classes of one folder count as one, with the sum of their probabilities."""
    check_count("top", top)
    if not 0 <= (min_confidence or 0) <= 1:
        raise InputError(f"min_confidence must be a fraction from 0 to 1, such as 0.9, not {min_confidence}.")
    classes, merged = fitted.support.classes, None
    if parent:
        merged, classes = numbered([str(label).rpartition("/")[0] or str(label) for label in classes])
    parts = []
    for shares, similarity in probabilities(fitted, queries):
        if merged is not None:
            shares = shares.new_zeros(len(shares), len(classes)).index_add_(1, merged, shares).clamp_(max=1)
        best, places = shares.sort(dim=1, descending=True, stable=True)
        parts.append((places[:, :top].clone(), best[:, :top].clone(), similarity))
    places, best, similarity = (torch.cat(part) for part in zip(*parts, strict=True))
    is_unknown, is_unsure = similarity < fitted.threshold, best[:, 0] < (min_confidence or 0)
    return Predictions(queries, classes, places, best, similarity, is_unknown, is_unsure)

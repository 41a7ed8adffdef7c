"""What `classify` returns."""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fsl_fast._utils.errors import InputError
from fsl_fast._utils.files import check_destination, write_atomically, writing_atomically
from fsl_fast.classifier.sorting import sort_into
from fsl_fast.evaluation.pages import prediction_page
from fsl_fast.evaluation.report.heat_maps import overlay, upsampled
from fsl_fast.inference.answers import Answers
from fsl_fast.inference.fitted import Fitted
from fsl_fast.inference.patches import PatchFitted
from fsl_fast.io.inspection import ANOMALOUS
from fsl_fast.io.load_options import ValueMapping
from fsl_fast.io.tables import table_bytes
from fsl_fast.store.patches import PatchEmbeddings

SUFFIXES = (".csv", ".json")
MAP_SIDE = 1600  # the most, in pixels
NO_MAPS = "Heat maps come from patches. Fit with --method patches, or with --good."


class Predictions:
    """An answer for each query: its `path`, `label`, `probability`, `status` and `score`, and the best as `top`.

    An inspector's has an `anomaly_score`, and no probability.
    """

    def __init__(self, fitted: Fitted, answers: Answers, progress: Callable[[str, int, int], None] | None) -> None:
        self._fitted, self._answers, self._progress = fitted, answers, progress

    def __len__(self) -> int:
        return len(self._answers.queries)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        answers = self._answers
        columns = (
            answers.indices.tolist(),
            answers.probabilities.tolist(),
            answers.statuses(),
            answers.similarity.tolist(),
        )
        for row, (indices, probabilities, status, score) in enumerate(zip(*columns, strict=True)):
            labels = [str(answers.classes[index]) for index in indices]
            found = {
                "path": answers.queries.path(row),
                "label": None if status == "unknown" else labels[0],
                "probability": probabilities[0],
                "status": status,
                "top": [{"label": label, "probability": p} for label, p in zip(labels, probabilities, strict=True)],
                "score": score,
            }
            if self._fitted.is_inspector:
                label, status = {"ok": (labels[0], "ok"), "unknown": (ANOMALOUS, ANOMALOUS)}.get(status, (None, status))
                found |= {"label": label, "probability": None, "status": status, "top": [], "anomaly_score": -score}
            yield found

    def save(self, path: str | Path) -> None:
        """As CSV or JSON, by the name's ending."""
        check_destination(path := Path(path).expanduser(), "path", SUFFIXES, overwrite=True)
        if path.suffix.lower() == ".json":
            result = {"predictions": list(self), "transductive": self._fitted.method.transductive}
            write_atomically(path, (json.dumps(result, indent=1) + "\n").encode())
            return
        count = 0 if self._fitted.is_inspector else self._answers.indices.shape[1]
        ranks = [f"top_{n + 1}{end}" for n in range(count) for end in ("", "_probability")]
        marks, scores = [True] * self._fitted.method.transductive, ["anomaly_score"] * (not count) + ["score"]

        def cells(answer: dict[str, Any]) -> list[Any]:
            top = (cell for entry in answer["top"] for cell in entry.values())
            row = [*list(answer.values())[:4], *top, *map(answer.get, scores), *marks]
            return [round(cell, 6) if isinstance(cell, float) else cell for cell in row]

        header = ["path", "label", "probability", "status", *ranks, *scores, *["transductive"] * len(marks)]
        write_atomically(path, table_bytes([header, *map(cells, self)]))

    def report(self, path: str | Path) -> None:
        prediction_page(self._fitted, self._answers).write(Path(path).expanduser())

    def heat_maps(self) -> Iterator[np.ndarray]:
        """For each query, an array of its photo's height and width."""
        return (upsampled(match.heat, match.size) for match in self._matched()[1].matches)

    def save_maps(self, folder: str | Path) -> None:
        """For each photo, `NAME_map.png` with the heat map laid on it, and `NAME_map.npy` with a value a patch."""
        fitted, queries = self._matched()
        value_mapping, folder = ValueMapping.of((queries.encoder or {}).get("decoding")), Path(folder).expanduser()
        names = _distinct_names([queries.path(row) for row in range(len(queries))])
        for row, (name, match) in enumerate(zip(names, queries.matches, strict=True)):
            picture = overlay(
                queries.file(row).open(MAP_SIDE, value_mapping), match.heat, fitted.colour_scale(match), MAP_SIDE
            )
            with writing_atomically(folder / f"{name}_map.png") as file:
                picture.save(file, "PNG", compress_level=3)
            with writing_atomically(folder / f"{name}_map.npy") as file:
                np.save(file, match.heat.numpy())
            if self._progress:
                self._progress("Drawing", row + 1, len(names))

    def sort_into(self, folder: str | Path) -> dict[str, int]:
        """Copies each image file into a folder for its label, or into `_review`."""
        queries = self._answers.queries
        photos = [(queries.file(row), None if x["status"] == "review" else x["label"]) for row, x in enumerate(self)]
        are_stored = not all(part.files for part in queries.parts)
        for file, _ in photos:
            if not file.is_file or (are_stored and not Path(file.path).is_file()):
                raise InputError(f"--sort-into copies image files, and {file.path} is none.")
        return dict(sort_into(Path(folder).expanduser(), photos, self._progress))

    def _matched(self) -> tuple[PatchFitted, PatchEmbeddings]:
        if not (isinstance(self._fitted, PatchFitted) and isinstance(self._answers.queries, PatchEmbeddings)):
            raise InputError(NO_MAPS)
        return self._fitted, self._answers.queries


def _distinct_names(paths: Sequence[str]) -> list[str]:
    """Each photo's path below the folder that holds them all. It loses its extension, and may get a number."""
    whole = [Path(os.path.abspath(path)) for path in paths]  # noqa: PTH100  # links stay links
    root, taken = os.path.commonpath([path.parent for path in whole]), dict[str, str]()
    for path in whole:
        stem = str(path.relative_to(root).with_suffix(""))
        name = next(x for n in range(1, len(paths) + 1) if (x := stem + f" ({n})" * (n > 1)).casefold() not in taken)
        taken[name.casefold()] = name
    return list(taken.values())

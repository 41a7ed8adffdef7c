"""What `classify` returns."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fsl_fast._utils.errors import InputError
from fsl_fast._utils.files import check_destination, write_atomically
from fsl_fast.classifier.sorting import sort_into
from fsl_fast.evaluation.pages import prediction_page
from fsl_fast.inference.answers import Answers
from fsl_fast.inference.fitted import Fitted
from fsl_fast.io.tables import table_bytes

SUFFIXES = (".csv", ".json")


class Predictions:
    """An answer for each query: its `path`, `label`, `probability` and `status`, and the best classes as `top`."""

    def __init__(self, fitted: Fitted, answers: Answers) -> None:
        self._fitted, self._answers = fitted, answers

    def __len__(self) -> int:
        return len(self._answers.queries)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        answers = self._answers
        columns = answers.indices.tolist(), answers.probabilities.tolist(), answers.statuses()
        for row, (indices, probabilities, status) in enumerate(zip(*columns, strict=True)):
            labels = [str(answers.classes[index]) for index in indices]
            yield {
                "path": answers.queries.path(row),
                "label": None if status == "unknown" else labels[0],
                "probability": probabilities[0],
                "status": status,
                "top": [{"label": label, "probability": p} for label, p in zip(labels, probabilities, strict=True)],
            }

    def save(self, path: str | Path) -> None:
        """As CSV or JSON, by the name's ending."""
        check_destination(path := Path(path).expanduser(), "path", SUFFIXES, overwrite=True)
        if path.suffix.lower() == ".json":
            result = {"predictions": list(self), "transductive": self._fitted.method.transductive}
            write_atomically(path, (json.dumps(result, indent=1) + "\n").encode())
            return
        ranks = [f"top_{n + 1}{end}" for n in range(self._answers.indices.shape[1]) for end in ("", "_probability")]
        cells = ([*list(x.values())[:4], *(cell for entry in x["top"] for cell in entry.values())] for x in self)
        rows = ([round(cell, 6) if isinstance(cell, float) else cell for cell in row] for row in cells)
        marks = [True] * self._fitted.method.transductive
        header = ["path", "label", "probability", "status", *ranks, *["transductive"] * len(marks)]
        write_atomically(path, table_bytes([header, *(row + marks for row in rows)]))

    def report(self, path: str | Path) -> None:
        prediction_page(self._fitted, self._answers).write(Path(path).expanduser())

    def sort_into(self, folder: str | Path) -> dict[str, int]:
        """Copies each image file into a folder for its label, or into `_review`."""
        queries = self._answers.queries
        photos = [(queries.file(row), x["label"] if x["status"] == "ok" else None) for row, x in enumerate(self)]
        are_stored = not all(part.files for part in queries.parts)
        for file, _ in photos:
            if not file.is_file or (are_stored and not Path(file.path).is_file()):
                raise InputError(f"--sort-into copies image files, and {file.path} is none.")
        return dict(sort_into(Path(folder).expanduser(), photos))

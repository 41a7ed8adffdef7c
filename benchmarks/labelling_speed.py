"""Times the labelling page's answer to a label, and `suggest`, on made-up embeddings of the default encoder's shape."""

import argparse
import json
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from fastapi.testclient import TestClient

from fsl_cli.process import tune_process
from fsl_fast import FewShotClassifier
from fsl_fast.bench.machine import describe_machine
from fsl_fast.store.embeddings import Embeddings, Part
from fsl_fast.web.labelling.app import make_app
from fsl_fast.web.labelling.session import Session

CLASSES, FEATURES, WIDTH, CLICKS = 10, 8, 384, 30


def made_up(numbers: torch.Tensor) -> torch.Tensor:
    centres = torch.randn(CLASSES, FEATURES * WIDTH, generator=torch.Generator().manual_seed(0))
    return torch.randn(len(numbers), FEATURES * WIDTH).mul_(4).add_(centres[numbers % CLASSES])


def seconds(call: Callable[[], object]) -> float:
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def page(count: int, folder: Path) -> dict[str, float]:
    """Milliseconds from a label to its predictions, with a label every 0.7 s and the checks running between them."""
    for number in range(count):
        (folder / f"{number:06}.jpg").touch()

    def embed(_: object, files: list, *__: object, **___: object) -> tuple[torch.Tensor, dict]:
        return made_up(torch.tensor([int(Path(file.path).stem) for file in files])), {}

    session, result = Session(FewShotClassifier(), [folder], [], folder / "labels.csv"), {}
    client = TestClient(make_app(session), "http://127.0.0.1")
    with mock.patch("fsl_fast.web.labelling.collection.embed_files", embed), session.running(), client:

        def send(**command: object) -> None:
            client.post("/api/command", json={"session": session.id, **command}).raise_for_status()

        while not session.collection.is_complete:
            time.sleep(0.1)
        for labelled in (50, 500, 5000):
            send(action="accept", photos=[*range(labelled)], names=[str(x % CLASSES) for x in range(labelled)])
            times = []
            for photo in range(labelled, labelled + CLICKS):
                time.sleep(0.7)
                command = {"photos": [photo], "names": [str(photo % CLASSES)], "shown": [*range(photo, photo + 20)]}
                times.append(1000 * seconds(partial(send, action="label", **command)))
            result[f"{labelled} labels"] = {"median": statistics.median(times), "slowest": max(times)}
            result[f"{labelled} labels"]["next suggestions"] = 1000 * seconds(partial(send, view="suggested"))
    return result


def suggest(count: int) -> dict[str, float]:
    record = {"name": "made up", "identity": "", "features": FEATURES}
    photos = [Embeddings.of(Part.of(made_up(torch.arange(count))), None, record)]
    support = [Embeddings.of(Part.of(made_up(torch.arange(100))), torch.arange(100) % CLASSES, record)]
    calls = {"no labels": None, "100 labels": support}
    return {name: seconds(partial(FewShotClassifier().suggest, photos, support=x)) for name, x in calls.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--page", type=int, default=10_000, help="photos")
    parser.add_argument("--suggest", type=int, default=100_000, help="photos")
    options = parser.parse_args()
    tune_process()
    warnings.filterwarnings("ignore", "The probabilities are a guess")
    with tempfile.TemporaryDirectory() as folder:
        result = {"page_photos": options.page, "page_ms": page(options.page, Path(folder))}
    result |= {"suggest_photos": options.suggest, "suggest_seconds": suggest(options.suggest)}
    print(json.dumps(describe_machine(torch.device("cpu")) | result))


if __name__ == "__main__":
    main()

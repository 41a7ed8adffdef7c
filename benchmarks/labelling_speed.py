"""Times the labelling page's answer to a label, and `suggest`, on made-up embeddings of the default encoder's shape."""

import argparse
import json
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from fastapi.testclient import TestClient

from fsl_cli.process import tune_process
from fsl_fast import FewShotClassifier
from fsl_fast.bench.machine import describe_machine
from fsl_fast.store.encoder_record import EncoderRecord
from fsl_fast.store.feature_set import FeatureSet, Part
from fsl_fast.store.features import RowLayout
from fsl_fast.web.labelling.app import make_app
from fsl_fast.web.labelling.session import Session

CLASSES = 10
LAYERS = 8  # of the default encoder's features
WIDTH = 384  # of each layer
CLICKS = 30  # that are timed at each number of labels
ENCODER = EncoderRecord(name="made up", identity="", layout=RowLayout(layers=LAYERS))


def made_up(numbers: torch.Tensor, labels: torch.Tensor | None = None) -> FeatureSet:
    """Return noisy features for the photos with these numbers. The classes take turns."""
    centres = torch.randn(CLASSES, LAYERS * WIDTH, generator=torch.Generator().manual_seed(0))
    rows = torch.randn(len(numbers), LAYERS * WIDTH).mul_(4).add_(centres[numbers % CLASSES])
    return FeatureSet.of(Part.of(ENCODER.layout.features(rows)), labels, ENCODER)


class MadeUpClassifier(FewShotClassifier):
    """A classifier that makes a photo's features up from the number in its name, so that no encoding is timed."""

    def encode(self, examples: Any) -> FeatureSet:
        return made_up(torch.tensor([int(Path(file.path).stem) for file in examples]))


def seconds(call: Callable[[], object]) -> float:
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def summary(times: list[float]) -> dict[str, float]:
    return {"median": 1000 * statistics.median(times), "slowest": 1000 * max(times)}


def page(count: int, folder: Path) -> dict[str, dict[str, Any]]:
    """Return the milliseconds from a label to the new guesses for a page of photos, beside those of a whole fit."""
    for number in range(count):
        (folder / f"{number:06}.jpg").touch()

    session = Session(MadeUpClassifier(), [folder], [], folder / "labels.csv")
    client = TestClient(make_app(session), "http://127.0.0.1")
    unlabelled = iter(range(count))

    def send(**command: object) -> None:
        client.post("/api/command", json={"session": session.id, **command}).raise_for_status()

    def label_after(pause: float) -> float:
        time.sleep(pause)
        photo = next(unlabelled)
        command = {"photos": [photo], "name": str(photo % CLASSES), "shown": [*range(photo, photo + 20)]}
        return seconds(partial(send, action="label", **command))

    def label_during_check() -> float:
        """Time the label of a user who comes back from a pause, just after the background has begun to check."""
        while not (session.is_checking or session.is_checked):
            time.sleep(0.01)
        return label_after(0.1)

    def fit_anew() -> None:
        labels = session.examples()
        examples = session.collection.examples(list(labels), list(labels.values()))
        FewShotClassifier().with_examples(examples, scale=1.0).predict_proba(session.collection.features(20))

    result = {}
    with session.running(), client:
        while not session.collection.is_complete:
            time.sleep(0.1)
        for labelled in (50, 500, 5000):
            photos = list(islice(unlabelled, max(labelled - len(session.by_photo()), CLASSES)))
            for name in range(CLASSES):
                send(action="label", photos=[photo for photo in photos if photo % CLASSES == name], name=str(name))
            send(view="suspects")  # which waits for a check
            result[f"{labelled} labels"] = {
                "a fit on all labels": summary([seconds(fit_anew) for _ in range(5)]),
                "a label every 0.7 s": summary([label_after(0.7) for _ in range(CLICKS)]),
                "a label during a check": summary([label_during_check() for _ in range(CLICKS // 5)]),
                "likely mislabelled": 1000 * seconds(partial(send, view="suspects")),
                "next suggestions": 1000 * seconds(partial(send, view="suggested")),
            }
    return result


def suggest(count: int) -> dict[str, float]:
    """Return the seconds that `suggest` takes on that many photos."""
    photos = made_up(torch.arange(count))
    support = made_up(torch.arange(100), labels=torch.arange(100) % CLASSES)
    return {
        "no labels": seconds(partial(FewShotClassifier().suggest, photos)),
        "100 labels": seconds(partial(FewShotClassifier().suggest, photos, support=support)),
    }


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

"""One job of labelling: its photos, its labels, and the work that follows them in the background."""

import logging
import os
import threading
import time
import uuid
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from fsl_fast._utils.errors import InputError, listed
from fsl_fast._utils.files import check_destination, write_atomically
from fsl_fast.classifier.base import BaseFewShotClassifier
from fsl_fast.classifier.examples import Examples, ImageList, read_labelled, read_unlabelled
from fsl_fast.classifier.fitting import head_on, wants_layers
from fsl_fast.classifier.saving import save_classifier
from fsl_fast.io.image_files import ImageFile, warn_of_skipped
from fsl_fast.io.listings import path_from
from fsl_fast.io.tables import table_bytes
from fsl_fast.methods import method_class
from fsl_fast.web.labelling.collection import Collection
from fsl_fast.web.labelling.fits import Check, Guesses, quick_fit
from fsl_fast.web.labelling.labels import Labels, State

FIRST_BATCH, BATCH_SECONDS, MAX_BATCH = 16, 1.0, 128
PAUSE = 0.4  # seconds without a change before a check begins, which would slow the next answer

logger = logging.getLogger(__name__)


class Session:
    """Read or change it within `current`."""

    def __init__(
        self, settings: BaseFewShotClassifier, photos: Sequence[Path], support: Sequence[Path], path: Path
    ) -> None:
        """`settings` choose the encoder and the head. `path` is that of the labels."""
        embedder, backend = settings._new_embedder(), settings.backend
        if embedder.request.method and method_class(embedder.request.method).takes_patches:
            raise InputError("patches is too slow to follow each label. Label first, then fit with --method patches.")
        check_destination(path, "--labels", (".csv",), overwrite=True)
        self.id, self.lock, self.backend, self.seed = (
            uuid.uuid4().hex,
            threading.RLock(),
            backend,
            embedder.request.seed,
        )
        files, given = _files(
            read_unlabelled(photos, settings._reading), read_labelled(support, (), settings._reading), path.parent
        )
        self.labels, self.paths = Labels(path), list(files)
        self._by_place = {os.path.realpath(file.path): photo for photo, file in enumerate(files.values())}
        self._by_path: dict[str, int | None] = {}
        if not (encoder := embedder.encoder_for([ImageList(list(files.values()))])) or encoder.network.zero_shot:
            raise InputError("A zeroshot run takes no labelled photos. Leave out --model.")
        embedder.warn_of_crop([ImageList(list(files.values()))], encoder.record)
        layers = wants_layers(embedder.request) and encoder.record["features"] > 1
        self.collection = Collection(list(files.values()), encoder, layers=layers, seed=self.seed)
        self._fit = head_on(embedder, encoder.width, backend, prefers_lda=layers)
        self._fit.args[0].eval()  # for good, since threads that set and reset the mode would do so under each other
        encoder.network.eval()
        self._given = given
        self.passed: set[int] = set()  # suggested, and left without a label
        self.check: Check | None = None
        self.failure: str | None = None
        self._guesses: tuple[object, Guesses | None] = (None, None)
        self._by_photo: tuple[State | None, dict[int, str]] = (None, {})
        self._saved: dict[str, Path] = {}
        self._changed_at, self._stopped = 0.0, threading.Event()

    @contextmanager
    def running(self) -> Iterator[None]:
        path = self.labels.path
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            held = FileLock(path.resolve().with_name(f".{path.name}.lock"), timeout=0).acquire()
        except Timeout:
            raise InputError(f"Another 'fslfast label' is writing {path}. Use its page, or stop it.") from None
        with held:
            self._start_from_support()
            threads = [threading.Thread(target=self._guarded, args=(x,)) for x in (self._embed, self._keep_checking)]
            for thread in threads:
                thread.start()
            try:
                yield
            finally:
                self._stopped.set()
                for thread in threads:
                    thread.join()

    @contextmanager
    def current(self) -> Iterator[None]:
        """Locked, and with the labels as the file has them."""
        with self.lock:
            self.labels.follow_file()
            self.by_photo()  # which takes over the file's spelling of each path
            yield

    @contextmanager
    def changing(self) -> Iterator[Labels]:
        yield self.labels
        self._changed_at = time.monotonic()

    def by_photo(self) -> dict[int, str]:
        """The labels, the newest last."""
        if (state := self.labels.state) is not self._by_photo[0]:
            pairs = ((self.photo_at(path), label) for path, label in state.labels.items())
            self._by_photo = state, {photo: label for photo, label in pairs if photo is not None}
        return self._by_photo[1]

    def examples(self) -> dict[int, str]:
        """The labels of the photos that have been embedded."""
        places, labels = self.collection.places, self.by_photo()
        if self.collection.count == len(places):
            return labels
        return {photo: label for photo, label in labels.items() if places[photo] >= 0}

    def photo_at(self, path: str) -> int | None:
        """The file may spell a path in its own way, which is then kept."""
        if path not in self._by_path:
            place = os.path.realpath(self.labels.path.parent / path)
            other = os.path.realpath(self.labels.path.parent / path.replace("\\", "/"))
            self._by_path[path] = photo = self._by_place.get(place, self._by_place.get(other))
            if photo is not None:
                self.paths[photo] = path
        return self._by_path[path]

    def guesses(self) -> Guesses | None:
        """None until two classes have an example."""
        examples, check = self.examples(), self.check
        is_checked = check is not None and check.labels == examples
        if (key := (examples, self.collection.count, is_checked)) != self._guesses[0]:
            guesses = None
            if len(set(examples.values())) > 1:
                fitted = (
                    check.fitted if check and is_checked else quick_fit(self._fit, self.collection, examples, check)
                )
                guesses = Guesses(fitted, self.collection.embedded())
            self._guesses = key, guesses
        return self._guesses[1]

    @property
    def is_checked(self) -> bool:
        return (self.check.labels if self.check else None) == self._to_check()

    def save_classifier(self) -> Path:
        fitted = self._checked_now().fitted
        save_classifier(self.collection.encoder, fitted, path := self._destination(".fsl"))
        return path

    def save_predictions(self) -> Path:
        """A photo that has a label keeps it."""
        collection, labels = self.collection, self.by_photo()
        if not collection.is_complete:
            raise InputError("Not all photos have been embedded yet. Save the predictions when they have.")
        guesses = Guesses(self._checked_now().fitted, collection.embedded())
        best, confidence = guesses.best.tolist(), guesses.confidence.tolist()
        rows: list[list[object]] = [["path", "label", "probability", "status"]]
        for photo, (path, row) in enumerate(zip(self.paths, collection.places, strict=True)):
            if photo in labels or row < 0:
                rows.append([path, labels.get(photo, ""), "", "unreadable" if row < 0 else "labelled"])
            else:
                rows.append([path, guesses.classes[best[row]], round(confidence[row], 6), "ok"])
        write_atomically(destination := self._destination("-predictions.csv"), table_bytes(rows))
        return destination

    def _destination(self, ending: str) -> Path:
        """Beside the labels. It replaces no file but one that it has written itself."""
        stem = self.labels.path.stem.removesuffix("-labels")
        names = (self.labels.path.with_name(stem + f"-{number}" * (number > 1) + ending) for number in count(1))
        return self._saved.setdefault(ending, next(path for path in names if not os.path.lexists(path)))

    def _checked_now(self) -> Check:
        if any(map(self.collection.is_waiting, self.by_photo())):
            raise InputError("Some labelled photos have not been embedded yet. Try again in a moment.")
        if (examples := self._to_check()) is None:
            raise InputError("Label photos of two classes first.")
        if self.check is None or self.check.labels != examples:
            self.check = Check.of(self._fit, self.collection, examples)
        return self.check

    def _to_check(self) -> dict[int, str] | None:
        return examples if len(set((examples := self.examples()).values())) > 1 else None

    def _start_from_support(self) -> None:
        self.labels.follow_file()
        if foreign := [path for path in self.labels.state.labels if self.photo_at(path) is None]:
            message = f"{self.labels.path} also lists other photos, which are kept but not used: {listed(foreign, 3)}."
            warnings.warn(message, stacklevel=2)
        self.labels.start_from({self.paths[photo]: label for photo, label in self._given.items()})

    def _embed(self) -> None:
        size = FIRST_BATCH
        while not (self.collection.is_complete or self._stopped.is_set()):
            with self.lock:
                urgent, started = list(self.by_photo()), time.monotonic()
            self.collection.embed_some(size, urgent)
            # Cached photos come far faster. A batch stays short, so that a labelled photo never waits long.
            is_fast = time.monotonic() - started < BATCH_SECONDS / 8
            size = min(2 * size, MAX_BATCH) if is_fast else FIRST_BATCH
        warn_of_skipped(list(self.collection.faults.values()))

    def _keep_checking(self) -> None:
        while not self._stopped.wait(PAUSE / 4):
            with self.lock:
                if time.monotonic() - self._changed_at < PAUSE or self.is_checked:
                    continue
                examples = self._to_check()
            check = examples and Check.of(self._fit, self.collection, examples)
            with self.lock:
                self.check = self.check if self.is_checked else check or None

    def _guarded(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:
            self.failure = f"The work in the background has stopped: {error} Your labels are saved."
            logger.error(self.failure)


def _files(
    photos: Sequence[Examples], support: Sequence[Examples], folder: Path
) -> tuple[dict[str, ImageFile], dict[int, str]]:
    """Each photo once, by its path in a list in that `folder`; and the labels that `support` gives them."""
    found: dict[str, tuple[int, str, ImageFile]] = {}
    given: dict[int, str] = {}
    for some in (*photos, *support):
        if not isinstance(some, ImageList) or not any(Path(file.path).is_file() for file in some.files):
            raise InputError("Labelling takes image files, and neither a zip nor embeddings. Give their folder.")
        for number, file in enumerate(some.files):
            photo = found.setdefault(os.path.realpath(file.path), (len(found), path_from(folder, file.path), file))[0]
            given |= {photo: str(some.labels[number])} if some.labels else {}
    return {path: file for _, path, file in found.values()}, given

"""One job of labelling: its photos, its labels, and the work that follows them in the background."""

import logging
import os
import threading
import time
import uuid
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from fsl_fast._utils.errors import InputError, listed
from fsl_fast._utils.files import check_destination, write_atomically
from fsl_fast.classifier.base import BaseFewShotClassifier
from fsl_fast.classifier.examples import Examples, ImageList, read_labelled, read_unlabelled
from fsl_fast.io.image_files import ImageFile, warn_of_skipped
from fsl_fast.io.listings import path_from
from fsl_fast.io.tables import table_bytes
from fsl_fast.web.labelling.fits import Check, Fitter, Guesses
from fsl_fast.web.labelling.labels import Labels, State

# The numbers of photos that are encoded at a time. A batch stays short, so that a labelled photo never waits long.
FIRST_BATCH = 16
MAX_BATCH = 128
FAST_BATCH_SECONDS = 0.125
PAUSE = 0.4  # seconds without a change before a check begins, which would slow the next answer

logger = logging.getLogger(__name__)


class Session:
    """The state behind the page. Read or change it within `current`."""

    def __init__(
        self, classifier: BaseFewShotClassifier, photos: Sequence[Path], support: Sequence[Path], path: Path
    ) -> None:
        """Load the encoder of a `classifier` that has not been fitted. `path` is that of the labels."""
        check_destination(path, "--labels", (".csv",), overwrite=True)
        options = classifier.load_options
        files, self._given = _files(read_unlabelled(photos, options), read_labelled(support, (), options), path.parent)
        self.id = uuid.uuid4().hex
        self.lock = threading.RLock()
        self.backend = classifier.backend
        self.seed = classifier.seed
        self.labels = Labels(path)
        self.paths = list(files)  # of each photo, as the labels' file spells it
        self.fitter = Fitter(classifier, list(files.values()))
        self.collection = self.fitter.collection
        self.device = classifier.device_
        self.passed: set[int] = set()  # suggested, and left without a label
        self.check: Check | None = None
        self.failure: str | None = None
        self._by_real_path = {os.path.realpath(file.path): photo for photo, file in enumerate(files.values())}
        self._by_listed_path: dict[str, int | None] = {}
        # Each of these two is kept with what it was computed from.
        self._guesses: tuple[object, Guesses | None] = (None, None)
        self._by_photo: tuple[State | None, dict[int, str]] = (None, {})
        self._saved: dict[str, Path] = {}
        self._changed_at = 0.0
        self._stopped = threading.Event()

    @contextmanager
    def running(self) -> Iterator[None]:
        """Hold the labels' file, and do the background work, until the block ends."""
        path = self.labels.path
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            held = FileLock(path.resolve().with_name(f".{path.name}.lock"), timeout=0).acquire()
        except Timeout:
            raise InputError(f"Another 'fslfast label' is writing {path}. Use its page, or stop it.") from None
        with held:
            self._start_from_support()
            jobs = self._keep_encoding, self._keep_checking
            threads = [threading.Thread(target=self._guarded, args=(job,)) for job in jobs]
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
        """Lock the session, and bring the labels up to what the file holds."""
        with self.lock:
            self.labels.follow_file()
            self.by_photo()  # which takes over the file's spelling of each path
            yield

    @contextmanager
    def changing(self) -> Iterator[Labels]:
        """Give the labels for a change, which puts off the next check."""
        yield self.labels
        self._changed_at = time.monotonic()

    def by_photo(self) -> dict[int, str]:
        """Return the labels, with the newest last."""
        state = self.labels.state
        if state is not self._by_photo[0]:
            pairs = ((self.photo_at(path), label) for path, label in state.labels.items())
            self._by_photo = state, {photo: label for photo, label in pairs if photo is not None}
        return self._by_photo[1]

    def examples(self) -> dict[int, str]:
        """Return the labels of the photos that have been encoded."""
        rows, labels = self.collection.row_of_photo, self.by_photo()
        if self.collection.count == len(rows):
            return labels
        return {photo: label for photo, label in labels.items() if rows[photo] >= 0}

    def photo_at(self, path: str) -> int | None:
        """Return the photo that a path of the labels' file names. The file's way to spell it is then kept."""
        if path not in self._by_listed_path:
            folder = self.labels.path.parent
            photo = self._by_real_path.get(os.path.realpath(folder / path))
            if photo is None:  # the file may be from Windows
                photo = self._by_real_path.get(os.path.realpath(folder / path.replace("\\", "/")))
            self._by_listed_path[path] = photo
            if photo is not None:
                self.paths[photo] = path
        return self._by_listed_path[path]

    def guesses(self) -> Guesses | None:
        """Return the answers for the photos that have been encoded, or None until two classes have an example."""
        examples, check = self.examples(), self.check
        is_checked = check is not None and check.labels == examples
        key = examples, self.collection.count, is_checked
        if key != self._guesses[0]:
            guesses = None
            if len(set(examples.values())) > 1:
                classifier = check.quick if check and is_checked else self.fitter.quick_fit(examples, check)
                guesses = Guesses(classifier, self.collection.features())
            self._guesses = key, guesses
        return self._guesses[1]

    @property
    def is_checked(self) -> bool:
        """Whether the last check is of the labels as they are now."""
        return (self.check.labels if self.check else None) == self._to_check()

    def save_classifier(self) -> Path:
        """Write the classifier on all the labels, and return its path."""
        classifier = self._checked_now().chosen
        path = self._destination(".fsl")
        classifier.save(path)
        return path

    def save_predictions(self) -> Path:
        """Write a label for each photo, and return the table's path. A photo that has a label keeps it."""
        collection, labels = self.collection, self.by_photo()
        if not collection.is_complete:
            raise InputError("Not all photos have been embedded yet. Save the predictions when they have.")
        guesses = self.fitter.final_guesses(self._checked_now())
        best, confidence = guesses.best.tolist(), guesses.confidence.tolist()
        table: list[list[object]] = [["path", "label", "probability", "status"]]
        for photo, (path, row) in enumerate(zip(self.paths, collection.row_of_photo, strict=True)):
            if row < 0:
                table.append([path, labels.get(photo, ""), "", "unreadable"])
            elif photo in labels:
                table.append([path, labels[photo], "", "labelled"])
            else:
                table.append([path, guesses.classes[best[row]], round(confidence[row], 6), "ok"])
        destination = self._destination("-predictions.csv")
        write_atomically(destination, table_bytes(table))
        return destination

    def _destination(self, ending: str) -> Path:
        """Return a path beside the labels. It is that of no file but one that this session has written."""
        if ending not in self._saved:
            stem = self.labels.path.stem.removesuffix("-labels")
            path, number = self.labels.path.with_name(stem + ending), 1
            while os.path.lexists(path):
                number += 1
                path = path.with_name(f"{stem}-{number}{ending}")
            self._saved[ending] = path
        return self._saved[ending]

    def _checked_now(self) -> Check:
        """Return the check of the labels as they are now, without waiting for the background."""
        if any(map(self.collection.is_waiting, self.by_photo())):
            raise InputError("Some labelled photos have not been embedded yet. Try again in a moment.")
        examples = self._to_check()
        if examples is None:
            raise InputError("Label photos of two classes first.")
        if self.check is None or self.check.labels != examples:
            self.check = self.fitter.check(examples)
        return self.check

    def _to_check(self) -> dict[int, str] | None:
        examples = self.examples()
        return examples if len(set(examples.values())) > 1 else None

    def _start_from_support(self) -> None:
        self.labels.follow_file()
        foreign = [path for path in self.labels.state.labels if self.photo_at(path) is None]
        if foreign:
            message = f"{self.labels.path} also lists other photos, which are kept but not used: {listed(foreign, 3)}."
            warnings.warn(message, stacklevel=2)
        self.labels.start_from({self.paths[photo]: label for photo, label in self._given.items()})

    def _keep_encoding(self) -> None:
        size = FIRST_BATCH
        while not (self.collection.is_complete or self._stopped.is_set()):
            with self.lock:
                labelled = list(self.by_photo())
            started = time.monotonic()
            self.collection.encode_some(size, urgent=labelled)
            is_fast = time.monotonic() - started < FAST_BATCH_SECONDS  # as photos from the cache are
            size = min(2 * size, MAX_BATCH) if is_fast else FIRST_BATCH
        warn_of_skipped(list(self.collection.faults.values()))

    def _keep_checking(self) -> None:
        while not self._stopped.wait(PAUSE / 4):
            with self.lock:
                if time.monotonic() - self._changed_at < PAUSE or self.is_checked:
                    continue
                examples = self._to_check()
            check = self.fitter.check(examples) if examples else None
            with self.lock:
                if not self.is_checked:  # saving may have made a newer one meanwhile
                    self.check = check

    def _guarded(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:
            self.failure = f"The work in the background has stopped: {error} Your labels are saved."
            logger.error(self.failure)


def _files(photos: Examples, support: Examples, folder: Path) -> tuple[dict[str, ImageFile], dict[int, str]]:
    """Return each photo once, by its path in a list in that `folder`, and the labels that `support` gives them."""
    files: dict[str, ImageFile] = {}
    photo_at: dict[str, int] = {}
    labels: dict[int, str] = {}
    for source in (*photos.sources, *support.sources):
        if not isinstance(source, ImageList) or not any(Path(file.path).is_file() for file in source.files):
            raise InputError("Labelling takes image files, and neither a zip nor embeddings. Give their folder.")
        for index, file in enumerate(source.files):
            real_path = os.path.realpath(file.path)
            if real_path not in photo_at:
                photo_at[real_path] = len(files)
                files[path_from(folder, file.path)] = file
            if source.labels:
                labels[photo_at[real_path]] = str(source.labels[index])
    return files, labels

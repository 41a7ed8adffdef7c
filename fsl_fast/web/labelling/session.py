"""One job of labelling: its photos, its labels, and the work that follows them in the background."""

import hashlib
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

from fsl_fast._utils.errors import InputError, SeveralLabelsError, listed
from fsl_fast._utils.files import check_destination
from fsl_fast.classifier.base import BaseFewShotClassifier
from fsl_fast.classifier.examples import Examples, ImageList, read_labelled, read_unlabelled
from fsl_fast.classifier.groups import read_grouped
from fsl_fast.classifier.tasks.labelled_photos import read_with_label_sets
from fsl_fast.io.image_files import ImageFile, warn_of_skipped
from fsl_fast.io.label_sets import in_words
from fsl_fast.io.listings import path_from
from fsl_fast.io.load_options import LoadOptions
from fsl_fast.io.several_labels import Row, check_is_one_class_a_photo
from fsl_fast.methods import check_takes_labels
from fsl_fast.web.labelling.fits import Check, Fitter, Guesses
from fsl_fast.web.labelling.history import State
from fsl_fast.web.labelling.label_file import LabelFile, behind_link
from fsl_fast.web.labelling.label_fits import LabelFitter
from fsl_fast.web.labelling.label_lists import LabelLists
from fsl_fast.web.labelling.labels import Labels
from fsl_fast.web.labelling.notes import Notes
from fsl_kernels import dispatch

# The numbers of photos that are encoded at a time. A batch stays short, so that a labelled photo never waits long.
FIRST_BATCH = 16
MAX_BATCH = 128
FAST_BATCH_SECONDS = 0.125
# A check would slow the next answer. So it begins after a pause of twice the last one's time, within these seconds.
MIN_PAUSE = 0.4
MAX_PAUSE = 4.0

logger = logging.getLogger(__name__)


class Session:
    """The state behind the page. Read or change it within `current`."""

    def __init__(
        self,
        classifier: BaseFewShotClassifier,
        photos: Sequence[Path],
        support: Sequence[Path],
        path: Path,
        groups: str | None = None,
    ) -> None:
        """Load the encoder of a `classifier` that has not been fitted. `path` is that of the labels."""
        check_destination(path, "--labels", (".csv",), overwrite=True)
        if classifier.method is not None:
            check_takes_labels(classifier.method)
        options = classifier.load_options
        # The paths in the file are from its own folder, by whichever link it is opened.
        self._folders = behind_link(path).parent, path.parent
        photos_given = read_grouped(lambda options: read_unlabelled(photos, options), photos, groups, options)
        if path.exists() and _has_several_labels(path, options, is_asked=bool(classifier.multi_label)):
            classifier.multi_label = True
        support_given = _read_support(classifier, support, groups)
        files, self._support_labels = _files(photos_given, support_given, self._folders[0])
        self.paths = list(files)  # of each photo, as the labels know it
        self.photo_at = {own: photo for photo, own in enumerate(self.paths)}
        self._keys = {os.path.realpath(file.path): own for own, file in files.items()}
        # The same command gets the same id, so that a page which is open goes on after a restart.
        self.id = hashlib.sha256(ascii([path.resolve(), *self._keys]).encode()).hexdigest()[:32]
        self.run = uuid.uuid4().hex
        self.lock = threading.RLock()
        self.backend = classifier.backend
        self.seed = classifier.seed
        labels_type, fitter_type = (LabelLists, LabelFitter) if classifier.multi_label else (Labels, Fitter)
        self.labels: Labels = labels_type(path, self._key_of)  # so that a broken file is refused before the long work
        self.fitter: Fitter = fitter_type(classifier, list(files.values()))
        self.collection = self.fitter.collection
        self.device = classifier.device_
        dispatch.resolve(self.backend, self.device)  # which may compile, for longer than the page waits for a label
        self.check: Check | None = None
        self.failure: str | None = None
        # These two caches each hold what the result was computed from, and the result.
        self._guesses: tuple[object, Guesses | None] = (None, None)
        self._by_photo: tuple[State | None, dict[int, str]] = (None, {})
        self._checking = threading.Lock()
        self._changed_at = 0.0
        self._pause = MIN_PAUSE
        self._stopped = threading.Event()

    @contextmanager
    def running(self) -> Iterator[None]:
        """Hold the labels' file, and do the background work, until the block ends."""
        path, real_path = self.labels.path, self.labels.path.resolve()
        real_path.parent.mkdir(parents=True, exist_ok=True)
        try:
            held = FileLock(real_path.with_name(f".{real_path.name}.lock"), timeout=0).acquire()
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
            yield

    def put_off_check(self) -> None:
        """Make the next cross-validation wait, since the user is still labelling."""
        self._changed_at = time.monotonic()

    def by_photo(self) -> dict[int, str]:
        """Return the labels, with the newest last."""
        state, photo_at = self.labels.state, self.photo_at
        if state is not self._by_photo[0]:
            self._by_photo = state, {photo_at[path]: label for path, label in state.labels.items() if path in photo_at}
        return self._by_photo[1]

    def examples(self) -> dict[int, str]:
        """Return the labels of the photos that have been encoded."""
        rows, labels = self.collection.row_of_photo, self.by_photo()
        if self.collection.count == len(rows):
            return labels
        return {photo: label for photo, label in labels.items() if rows[photo] >= 0}

    def guesses(self) -> Guesses | None:
        """Return the answers for the photos that have been encoded, or None until two classes have an example."""
        examples, check = self._to_check(), self.check
        key = examples, self.collection.count, check
        if key != self._guesses[0]:
            self._guesses = key, self.fitter.quick_guesses(examples, check) if examples else None
        return self._guesses[1]

    @property
    def is_checked(self) -> bool:
        """Whether the last check is of the labels as they are now."""
        return (self.check.labels if self.check else None) == self._to_check()

    @property
    def is_checking(self) -> bool:
        return self._checking.locked()

    def checked_now(self) -> Check | None:
        """Return the check of the labels as they are now, and wait for it. There is none without two classes."""
        return self._check(self._to_check())

    def _check(self, examples: dict[int, str] | None) -> Check | None:
        with self._checking:
            if examples != (self.check.labels if self.check else None):
                started = time.monotonic()
                self.check = self.fitter.check(examples) if examples else None
                self._pause = min(max(2 * (time.monotonic() - started), MIN_PAUSE), MAX_PAUSE)
            return self.check

    def _key_of(self, listed_path: str) -> str:
        """Return the path by which the labels know the photo that a row of their file names."""
        if listed_path in self.photo_at:
            return listed_path
        for spelling in (listed_path, listed_path.replace("\\", "/")):  # the file may be from Windows
            for folder in self._folders:
                key = self._keys.get(os.path.realpath(folder / spelling))
                if key:
                    return key
        return listed_path

    def _to_check(self) -> dict[int, str] | None:
        """Return the examples, or None if they are too few to fit a classifier."""
        examples = self.examples()
        return examples if self.fitter.can_fit(examples) else None

    def _start_from_support(self) -> None:
        self.labels = type(self.labels)(self.labels.path, self._key_of)  # another run may have written until now
        foreign = [path for path in self.labels.state.labels if path not in self.photo_at]
        if foreign:
            message = f"{self.labels.path} also lists other photos, which are kept but not used: {listed(foreign, 3)}."
            warnings.warn(message, stacklevel=2)
        self.labels.start_from({self.paths[photo]: label for photo, label in self._support_labels.items()})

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
        while not self._stopped.wait(MIN_PAUSE / 4):
            with self.lock:
                if time.monotonic() - self._changed_at < self._pause or self.is_checked:
                    continue
                examples = self._to_check()
            self._check(examples)

    def _guarded(self, work: Callable[[], None]) -> None:
        """Run a thread's work, and keep any failure for the page to show."""
        try:
            work()
        except Exception as error:
            self.failure = f"The work in the background has stopped: {error} Your labels are saved."
            logger.error(self.failure)


def _has_several_labels(path: Path, options: LoadOptions, *, is_asked: bool) -> bool:
    """Return whether a file of labels gives a photo several. Its notes say so, or else its cells."""
    notes = Notes.beside(behind_link(path), path)
    if notes.multi_label and options.multi_label is False:
        raise InputError(f"{path} gives a photo several labels. Leave out --no-multi-label, or give other --labels.")
    if is_asked or notes != Notes():
        return is_asked or notes.multi_label
    rows = LabelFile(behind_link(path), os.path.normpath).labelled_rows()
    try:
        check_is_one_class_a_photo([Row(*row) for row in rows], str(path), options)
    except SeveralLabelsError as error:
        if error.is_meant:
            return True
    # In this file, a photo's last row corrects the earlier ones, so a few such rows raise no doubt.
    check_is_one_class_a_photo([Row(*row) for row in dict(rows).items()], str(path), options)
    return False


def _read_support(classifier: BaseFewShotClassifier, support: Sequence[Path], groups: str | None) -> Examples:
    """Read the labels to start from. If they are clearly several a photo, the classifier is set to that."""
    options = classifier.load_options
    if not (classifier.multi_label and support):
        try:
            return read_grouped(lambda options: read_labelled(support, (), options), support, groups, options)
        except SeveralLabelsError as error:
            if not error.is_meant or options.multi_label is False:
                raise
    classifier.multi_label = True
    return read_grouped(lambda options: read_with_label_sets(support, None, options, (), ()), support, groups, options)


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
                labels[photo_at[real_path]] = in_words(source.labels[index])
    return files, labels

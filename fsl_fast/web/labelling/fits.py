"""What the labels say about the collection: quickly after each change, and then in full."""

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fsl_fast._utils.caching import cached_property
from fsl_fast._utils.tensors import ranks_in_class
from fsl_fast.classifier.base import BaseFewShotClassifier
from fsl_fast.inference.groups import effective_count
from fsl_fast.inference.quantiles import NORMAL_QUANTILE
from fsl_fast.inference.suggestions import Doubt
from fsl_fast.io.image_files import ImageFile
from fsl_fast.store.feature_set import FeatureSet, numbered
from fsl_fast.web.labelling.collection import Collection

MAX_QUICK = 320  # examples that are fitted anew after each label
UNKNOWN_SHARE = 0.05
MIN_FOR_UNKNOWN = 19  # held-out examples, which that share needs
QUICK_METHODS = (None, "lda")  # the default, unless that is a run's own method of patches


class Guesses:
    """A classifier's answers for some photos. Each is computed when it is first needed."""

    def __init__(
        self, classifier: BaseFewShotClassifier, queries: FeatureSet | Sequence[ImageFile], threshold: float | None
    ) -> None:
        self.classes = [str(label) for label in classifier.classes_]
        self.count = len(queries)
        self.threshold = threshold  # the similarity below which a photo is unknown, if the labels can tell
        self._classifier = classifier
        self._queries = queries

    def of(self, queries: FeatureSet) -> "Guesses":
        """Return the same classifier's answers for other photos."""
        return type(self)(self._classifier, queries, self.threshold)

    @cached_property
    def probabilities(self) -> Tensor:
        return torch.from_numpy(self._classifier.predict_proba(self._queries)).float()

    @cached_property
    def best(self) -> Tensor:
        return self.probabilities.argmax(1)

    @property
    def labels(self) -> list[str]:
        return [self.classes[best] for best in self.best.tolist()]

    def are_of(self, name: str | None) -> Tensor:
        """Return whether each photo is taken to be of that class."""
        if name not in self.classes:
            return torch.zeros(self.count, dtype=torch.bool)
        return self.best == self.classes.index(name)

    def doubt(self, counts: Mapping[str, int]) -> Doubt:
        """Return how unsure it is, where the classes have these numbers of examples."""
        return Doubt.of(self.probabilities, torch.tensor([counts[name] for name in self.classes]))

    @property
    def confidence(self) -> Tensor:
        return self.probabilities.amax(1)

    @cached_property
    def similarity(self) -> Tensor:
        return torch.from_numpy(self._classifier.score_samples(self._queries))

    @cached_property
    def is_unknown(self) -> Tensor:
        if self.threshold is None:
            return torch.zeros(self.count, dtype=torch.bool)
        return self.similarity < self.threshold


@dataclass(frozen=True, eq=False)
class Check:
    """A cross-validation: the classifiers on all the labels, and how the chosen one does on those that it holds out."""

    labels: Mapping[int, str]  # by photo
    chosen: BaseFewShotClassifier  # by the method that the user has chosen
    quick: BaseFewShotClassifier  # the same one, unless that method is too slow to follow each label
    held_out: dict[int, dict[str, Any]]  # by photo: what `held_out_answers` gives
    threshold: float | None  # the quick one's similarity below which a photo is unknown; None with too few labels

    def estimate(self, accepted: set[int]) -> dict[str, Any] | None:
        """Return the held-out accuracy with Wilson's interval.

        Accepted predictions would only agree with themselves, so they are not counted.
        """
        counted = [photo for photo in self.held_out if photo not in accepted]
        if not counted:
            return None
        is_right = [self.held_out[photo]["label"] == self.labels[photo] for photo in counted]
        accuracy, count = sum(is_right) / len(counted), len(counted)
        groups = self.chosen.groups_[[self.held_out[photo]["index"] for photo in counted]]
        if groups[0]:  # then all have one
            count = effective_count(torch.tensor(is_right), numbered(groups)[0])
        weight = NORMAL_QUANTILE**2 / count
        middle = (accuracy + weight / 2) / (1 + weight)
        half_width = math.sqrt(weight * accuracy * (1 - accuracy) + weight**2 / 4) / (1 + weight)
        return {
            "accuracy": accuracy,
            "tested": len(counted),
            "accepted": len(self.held_out) - len(counted),
            "low": max(middle - half_width, 0),
            "high": min(middle + half_width, 1),
        }


class Update(NamedTuple):
    """The quick classifier of a check, brought up to later labels."""

    check: Check
    classifier: BaseFewShotClassifier
    labels: Mapping[int, str]  # by photo
    ids: Mapping[int, int]  # by photo: that of its example in the classifier


class Fitter:
    """Fits classifiers on a collection's labels.

    The patches of a whole collection would fill a disk, and matching them takes too long to follow each label. So with
    such a method, the collection holds the features of a quick one, which makes the guesses.
    """

    def __init__(self, chosen: BaseFewShotClassifier, files: Sequence[ImageFile]) -> None:
        self.unfitted = copy.copy(chosen)  # with no encoder, so that its parameters may still be changed
        self._chosen = self._quick = chosen
        for method in QUICK_METHODS:
            if self._quick.load_encoder(files).patch_side is not None:
                self._quick = with_method(self.unfitted, method, image_size=None)
        self.collection = Collection(files, self._quick)
        self._update: Update | None = None

    def can_fit(self, labels: Mapping[int, str]) -> bool:
        return len(set(labels.values())) > 1

    def check(self, labels: Mapping[int, str]) -> Check:
        """Fit on all the labels, and cross-validate."""
        photos, names = list(labels), list(labels.values())
        chosen = quick = self._quick.with_examples(self.collection.examples(photos, names))
        if self._chosen is not self._quick:
            chosen = self._chosen.with_examples([self.collection.files[photo] for photo in photos], names)
        answers = chosen.held_out_answers()
        threshold = None
        if len(answers if quick is chosen else quick.held_out_answers()) >= MIN_FOR_UNKNOWN:
            with_unknown = copy.copy(quick)
            with_unknown.unknown = UNKNOWN_SHARE
            threshold = with_unknown.threshold_
        # What the next label needs is computed now, in the background.
        _ = quick.scale_
        if quick.can_update_ and len(labels) >= MAX_QUICK:
            quick.updated()
        return Check(labels, chosen, quick, {photos[answer["index"]]: answer for answer in answers}, threshold)

    def quick_guesses(self, labels: Mapping[int, str], check: Check | None) -> Guesses | None:
        """Return the answers for the collection's rows, in a time that does not grow with the labels."""
        if check and check.labels == labels:
            classifier = check.quick
        elif check and check.quick.can_update_ and len(labels) > MAX_QUICK:
            classifier = self._updated(labels, check)
        else:
            classifier = self._on_newest(labels, check)
        return Guesses(classifier, self.collection.features(), check.threshold if check else None)

    def to_save(self, check: Check) -> BaseFewShotClassifier:
        """Return the classifier that the user takes away."""
        return check.chosen

    def final_guesses(self, check: Check) -> Guesses:
        """Return the chosen method's answers for every row. Those are unknown that the page calls so."""
        guesses = self.quick_guesses(check.labels, check)
        assert guesses is not None
        if check.chosen is check.quick:
            return guesses
        photos = self.collection.photo_of_row[: guesses.count].tolist()
        final = Guesses(check.chosen, [self.collection.files[photo] for photo in photos], None)
        final.is_unknown = guesses.is_unknown
        return final

    def _updated(self, labels: Mapping[int, str], check: Check) -> BaseFewShotClassifier:
        """Return the classifier on all the labels, from the last one and the labels that have changed since."""
        last = self._update
        if last is None or last.check is not check:
            last = Update(check, check.quick, check.labels, _ids_by_photo(check.quick, list(check.labels)))
        gone = {photo for photo, name in last.labels.items() if labels.get(photo) != name}
        new = {photo: name for photo, name in labels.items() if last.labels.get(photo) != name}
        examples = self.collection.examples(list(new), list(new.values())) if new else None
        classifier = last.classifier.updated(examples, without=[last.ids[photo] for photo in gone])
        photos = [*(photo for photo in last.ids if photo not in gone), *new]
        self._update = Update(check, classifier, labels, _ids_by_photo(classifier, photos))
        return classifier

    def _on_newest(self, labels: Mapping[int, str], check: Check | None) -> BaseFewShotClassifier:
        """Fit on each class's newest examples, and with the scale of the last check."""
        photos, names = list(labels), list(labels.values())
        indices, classes = numbered(names)
        ages = ranks_in_class(indices.flip(0))  # within a class, and in the order of the newest first
        newest = ages.argsort(stable=True)[: max(MAX_QUICK, len(classes))]
        kept = (len(photos) - 1 - newest).sort().values.tolist()
        examples = self.collection.examples([photos[row] for row in kept], [names[row] for row in kept])
        return self._quick.with_examples(examples, scale=check.quick.scale_ if check else None)


def _ids_by_photo(classifier: BaseFewShotClassifier, photos: Sequence[int]) -> dict[int, int]:
    return dict(zip(photos, classifier.ids_.tolist(), strict=True))


def with_method(
    unfitted: BaseFewShotClassifier, method: str | None, *, image_size: int | None
) -> BaseFewShotClassifier:
    """Return a classifier on the same network, with another method and none of the first one's options."""
    classifier = copy.copy(unfitted)
    classifier.method = method
    classifier.method_options = classifier.metric = classifier.k = classifier.prototypes = None
    classifier.image_size = image_size
    return classifier

"""What the labels say about the collection: quickly after each change, and then in full."""

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from fsl_fast._utils.tensors import ranks_in_class
from fsl_fast.classifier.base import BaseFewShotClassifier
from fsl_fast.io.image_files import ImageFile
from fsl_fast.store.feature_set import FeatureSet, numbered
from fsl_fast.web.labelling.collection import Collection

MAX_QUICK = 320  # examples
UNKNOWN_SHARE = 0.05
MIN_FOR_UNKNOWN = 19  # held-out examples, which that share needs
QUICK_METHODS = (None, "lda")  # the default, unless that is a run's own method of patches
Z_95 = 1.96


class Guesses:
    """A classifier's answers for the rows that the collection had."""

    def __init__(self, classifier: BaseFewShotClassifier, queries: FeatureSet | Sequence[ImageFile]) -> None:
        self._queries = queries
        self.classes = [str(label) for label in classifier.classes_]
        self.probabilities = torch.from_numpy(classifier.predict_proba(queries)).float()
        self.confidence, self.best = self.probabilities.max(1)
        self._classifier = classifier

    @cached_property
    def similarity(self) -> Tensor:
        return torch.from_numpy(self._classifier.score_samples(self._queries))


@dataclass(frozen=True)
class Check:
    """The classifiers on all the labels, and how the chosen one does on those that it holds out."""

    labels: Mapping[int, str]  # by photo
    chosen: BaseFewShotClassifier  # by the method that the user has chosen
    quick: BaseFewShotClassifier  # the same one, unless that method is too slow to follow each label
    held_out: dict[int, dict[str, Any]]  # by photo: what `held_out_answers` gives

    @cached_property
    def threshold(self) -> float | None:
        """The quick classifier's similarity below which a photo is unknown, or None if there are too few labels."""
        if len(self.quick.held_out_answers()) < MIN_FOR_UNKNOWN:
            return None
        classifier = copy.copy(self.quick)
        classifier.unknown = UNKNOWN_SHARE
        return classifier.threshold_

    def estimate(self, accepted: set[int]) -> dict[str, Any] | None:
        """Return the held-out accuracy with Wilson's interval.

        Accepted predictions would only agree with themselves, so they are not counted.
        """
        counted = [photo for photo in self.held_out if photo not in accepted]
        if not counted:
            return None
        accuracy = sum(self.held_out[photo]["label"] == self.labels[photo] for photo in counted) / len(counted)
        weight = Z_95**2 / len(counted)
        middle = (accuracy + weight / 2) / (1 + weight)
        half_width = math.sqrt(weight * accuracy * (1 - accuracy) + weight**2 / 4) / (1 + weight)
        return {
            "accuracy": accuracy,
            "tested": len(counted),
            "accepted": len(self.held_out) - len(counted),
            "low": max(middle - half_width, 0),
            "high": min(middle + half_width, 1),
        }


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

    def check(self, labels: Mapping[int, str]) -> Check:
        """Fit on all the labels, and cross-validate."""
        photos, names = list(labels), list(labels.values())
        chosen = quick = self._quick.with_examples(self.collection.examples(photos, names))
        if self._chosen is not self._quick:
            chosen = self._chosen.with_examples([self.collection.files[photo] for photo in photos], names)
        held_out = {photos[answer["index"]]: answer for answer in chosen.held_out_answers()}
        _ = quick.scale_  # it is fitted now, in the background
        return Check(labels, chosen, quick, held_out)

    def quick_fit(self, labels: Mapping[int, str], check: Check | None) -> BaseFewShotClassifier:
        """Fit on each class's newest examples, and with the scale of the last check, so that the time has a bound."""
        photos, names = list(labels), list(labels.values())
        indices, classes = numbered(names)
        ages = ranks_in_class(indices.flip(0))  # within a class, and in the order of the newest first
        newest = ages.argsort(stable=True)[: max(MAX_QUICK, len(classes))]
        kept = (len(photos) - 1 - newest).sort().values.tolist()
        examples = self.collection.examples([photos[row] for row in kept], [names[row] for row in kept])
        return self._quick.with_examples(examples, scale=check.quick.scale_ if check else None)

    def final_guesses(self, check: Check) -> Guesses:
        """Return the chosen method's answers for every row of the collection."""
        if check.chosen is check.quick:
            return Guesses(check.chosen, self.collection.features())
        photos = self.collection.photo_of_row[: self.collection.count].tolist()
        return Guesses(check.chosen, [self.collection.files[photo] for photo in photos])


def with_method(
    unfitted: BaseFewShotClassifier, method: str | None, *, image_size: int | None
) -> BaseFewShotClassifier:
    """Return a classifier on the same network, with another method and none of the first one's options."""
    classifier = copy.copy(unfitted)
    classifier.method = method
    classifier.method_options = classifier.metric = classifier.k = classifier.prototypes = None
    classifier.image_size = image_size
    return classifier

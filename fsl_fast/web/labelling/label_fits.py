"""What the labels say about the collection, where a photo may have several."""

from collections.abc import Mapping

import torch
from torch import Tensor

from fsl_fast._utils.caching import cached_property
from fsl_fast.classifier.base import BaseFewShotClassifier
from fsl_fast.inference.suggestions import Doubt
from fsl_fast.io.label_sets import LACKS, cell_of
from fsl_fast.web.labelling.fits import Check, Fitter, Guesses
from fsl_fast.web.labelling.label_lists import labels_in_cell


class LabelGuesses(Guesses):
    """The answers where a photo may have several labels. Its guess is all those that it would get, as one cell."""

    @cached_property
    def is_given(self) -> Tensor:
        return self.probabilities >= torch.tensor(self._classifier.thresholds_)

    @cached_property
    def labels(self) -> list[str]:
        rows = self.is_given.tolist()
        return [cell_of([name for name, given in zip(self.classes, row, strict=True) if given]) for row in rows]

    @property
    def confidence(self) -> Tensor:
        return self.probabilities.where(self.is_given, 1 - self.probabilities).amin(1)

    def are_of(self, name: str | None) -> Tensor:
        return self.is_given[:, self.classes.index(name)] if name in self.classes else super().are_of(name)

    def doubt(self, counts: Mapping[str, int]) -> Doubt:
        return Doubt.of_labels(self.probabilities)


class LabelFitter(Fitter):
    """Fits classifiers of several labels a photo.

    A label's threshold takes a cross-validation, so the guesses are those of the last check.
    The checks go by the collection's pooled features. Patches are matched only for what is saved.
    """

    _saved: tuple[Check, BaseFewShotClassifier] | None = None

    def can_fit(self, labels: Mapping[int, str]) -> bool:
        """Return whether there is a label that one photo has and another lacks."""
        sets = [labels_in_cell(cell) for cell in set(labels.values())]
        names = {name for own in sets for name in own.names}
        return any(own.value(name) == LACKS for name in names for own in sets)

    def check(self, labels: Mapping[int, str]) -> Check:
        photos = list(labels)
        quick = self._quick.with_examples(self.collection.examples(photos, _texts(labels)))
        held_out = {}
        for answer in quick.held_out_answers():
            photo = photos[answer["index"]]
            is_right = answer["margin"] >= 0  # it then takes the user's spelling, with which it is compared
            held_out[photo] = answer | {"label": labels[photo]} if is_right else answer
        _ = quick.thresholds_  # they are computed now, in the background
        return Check(labels, quick, quick, held_out, None)

    def quick_guesses(self, labels: Mapping[int, str], check: Check | None) -> Guesses | None:
        return None if check is None else LabelGuesses(check.quick, self.collection.features(), None)

    def to_save(self, check: Check) -> BaseFewShotClassifier:
        if self._saved is None or self._saved[0] is not check:
            files = [self.collection.files[photo] for photo in check.labels]
            self._saved = check, self._chosen.with_examples(files, _texts(check.labels))
        return self._saved[1]

    def final_guesses(self, check: Check) -> Guesses:
        photos = self.collection.photo_of_row[: self.collection.count].tolist()
        return LabelGuesses(self.to_save(check), [self.collection.files[photo] for photo in photos], None)


def _texts(labels: Mapping[int, str]) -> list[str]:
    """Return the photos' cells in the form in which a classifier takes sets of labels."""
    return [labels_in_cell(cell).as_text() for cell in labels.values()]

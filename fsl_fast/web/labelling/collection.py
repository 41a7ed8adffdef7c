"""The photos to label, and their features as far as they have been computed."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain, islice

import torch
from torch import Tensor

from fsl_fast._utils.errors import UnreadableImageError
from fsl_fast._utils.randomness import stream_key
from fsl_fast.classifier.base import BaseFewShotClassifier
from fsl_fast.io.image_files import ImageFile, groups_of
from fsl_fast.store.buffer import FeatureBuffer
from fsl_fast.store.feature_set import FeatureSet, Label, Part


class Collection:
    """The photos of a session with their features. One thread calls `encode_some`, while others read.

    A photo is known by its index in `files`. Its features take the next row when it is encoded.
    """

    def __init__(self, files: Sequence[ImageFile], classifier: BaseFewShotClassifier) -> None:
        self.files = files
        self.encoder = classifier.load_encoder(files)
        self.faults: dict[int, str] = {}  # why a photo cannot be read
        self.count = 0  # of rows
        self.photo_of_row = torch.zeros(len(files), dtype=torch.int64)
        self.row_of_photo = [-1] * len(files)
        # The photos are encoded in a random order, so that the first ones stand for all.
        generator = torch.Generator().manual_seed(stream_key("collection", classifier.seed))
        self.order: list[int] = torch.randperm(len(files), generator=generator).tolist()
        self._classifier = classifier
        self._buffer = FeatureBuffer(len(files))
        self._waiting = iter(self.order)

    @property
    def is_complete(self) -> bool:
        return self.count + len(self.faults) == len(self.files)

    def is_waiting(self, photo: int) -> bool:
        return self.row_of_photo[photo] < 0 and photo not in self.faults

    def encode_some(self, count: int, urgent: Iterable[int]) -> None:
        """Encode up to that many more photos, and the urgent ones first."""
        waiting = filter(self.is_waiting, chain(urgent, self._waiting))
        self._encode(list(dict.fromkeys(islice(waiting, count))))

    def features(self, count: int | None = None) -> FeatureSet:
        """Return the first `count` rows, or all so far, and not a copy. There must be one."""
        rows = slice(count or self.count)
        return FeatureSet.of(Part.of(self._buffer.features[rows]), None, self.encoder)

    def embeddings(self, photos: Sequence[int]) -> Tensor:
        """Return the embeddings of these photos, as `[photos, width]`."""
        return self._buffer.features.without_layers()[self._rows(photos)].vectors

    def examples(self, photos: Sequence[int], labels: Sequence[Label] | None = None) -> FeatureSet:
        """Return the features of these photos, which with labels are a support set."""
        paths = [self.files[photo].path for photo in photos]
        part = Part.of(self._buffer.features[self._rows(photos)], paths, "the images")
        groups = groups_of(self.files[photo] for photo in photos)
        return replace(FeatureSet.of(part, labels, self.encoder), groups=groups)

    def _rows(self, photos: Sequence[int]) -> Tensor:
        return torch.tensor([self.row_of_photo[photo] for photo in photos])

    def _encode(self, photos: list[int]) -> None:
        if not photos:
            return
        try:
            features = self._classifier.encode([self.files[photo] for photo in photos])
        except UnreadableImageError as error:
            if len(photos) == 1:  # a new dict, since another thread may be going over the old one
                self.faults = self.faults | {photos[0]: str(error.__cause__ or error)}
            else:  # the error does not say which it was
                for photo in photos:
                    self._encode([photo])
            return
        self._buffer.append(features.take())
        self.photo_of_row[self.count : self.count + len(photos)] = torch.tensor(photos)
        for row, photo in enumerate(photos, self.count):
            self.row_of_photo[photo] = row
        self.count += len(photos)  # last, since readers go by it

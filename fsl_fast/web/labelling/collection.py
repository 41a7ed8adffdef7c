"""The photos to label, and their embeddings as far as they have been computed."""

from collections.abc import Iterable, Sequence
from itertools import chain, islice

import torch
from torch import Tensor

from fsl_fast._utils.randomness import stream_key
from fsl_fast.encoders.encoder import Encoder
from fsl_fast.encoders.pipeline import embed_files
from fsl_fast.io.image_files import ImageFile
from fsl_fast.store.embeddings import Embeddings, Label, Part, empty_rows


class Collection:
    """One thread calls `embed_some`, while others read. A photo is known by its index in `files`."""

    def __init__(self, files: Sequence[ImageFile], encoder: Encoder, *, layers: bool, seed: int) -> None:
        self.files, self.encoder = files, encoder
        self.faults: dict[int, str] = {}
        self.count = 0  # of rows
        self._record = encoder.record if layers else encoder.record | {"features": 1}
        self._rows = empty_rows(len(files), encoder.width * self._record["features"])
        self.photos = torch.zeros(len(files), dtype=torch.int64)  # of each row
        self.places = [-1] * len(files)  # each photo's row
        # At random, so that the first ones stand for all.
        generator = torch.Generator().manual_seed(stream_key("collection", seed))
        self.order: list[int] = torch.randperm(len(files), generator=generator).tolist()
        self._waiting = iter(self.order)

    @property
    def is_complete(self) -> bool:
        return self.count + len(self.faults) == len(self.files)

    def is_waiting(self, photo: int) -> bool:
        return self.places[photo] < 0 and photo not in self.faults

    def embed_some(self, count: int, urgent: Iterable[int]) -> None:
        photos = list(dict.fromkeys(islice(filter(self.is_waiting, chain(urgent, self._waiting)), count)))
        files = [self.files[photo] for photo in photos]
        rows, faults = embed_files(self.encoder, files, self._rows.shape[1], skip_broken=True, progress=None)
        whole, end = [photo for number, photo in enumerate(photos) if number not in faults], self.count + len(rows)
        self._rows[self.count : end], self.photos[self.count : end] = rows, torch.tensor(whole, dtype=torch.int64)
        for row, photo in enumerate(whole, self.count):
            self.places[photo] = row
        self.count = end
        self.faults = self.faults | {photos[number]: fault for number, fault in faults.items()}

    def embedded(self) -> Embeddings:
        """Not a copy."""
        return Embeddings.of(Part.of(self._rows[: self.count]), None, self._record)

    def rows(self, photos: Sequence[int], width: int | None = None) -> Tensor:
        return self._rows[:, :width].index_select(0, torch.tensor([self.places[photo] for photo in photos]))

    def examples(self, photos: Sequence[int], labels: Sequence[Label]) -> Embeddings:
        part = Part.of(self.rows(photos), [self.files[photo].path for photo in photos], "the images")
        return Embeddings.of(part, labels, self._record)

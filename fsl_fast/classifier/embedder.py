"""Brings images and stored embeddings into one encoder's space, and refuses what belongs to another's."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from fsl_fast._utils.errors import InputError
from fsl_fast.classifier.examples import Examples, ImageList
from fsl_fast.encoders.encoder import Encoder
from fsl_fast.encoders.network import embed_images
from fsl_fast.encoders.pipeline import embed_files
from fsl_fast.io.image_files import ImageFile, warn_of_skipped
from fsl_fast.io.metadata import read_metadata
from fsl_fast.methods.base import Method
from fsl_fast.models.encoders import EncoderRequest, choose_encoder
from fsl_fast.store.embeddings import Embeddings, Part, check_comparable, check_same_encoder, empty_rows


@dataclass
class Embedder:
    request: EncoderRequest
    encoder: Encoder | None = None  # loaded when it is first needed, which stored embeddings alone never do
    skip_broken: bool = False
    progress: Callable[[str, int, int], None] | None = None  # of what is being done, how much, and of how much
    _inputs: dict[str, Any] | None = None  # the maker of the rows that a run on embeddings was given

    def embed(
        self, several: Sequence[Examples], like: Embeddings | None = None, *, may_skip: bool = True
    ) -> Embeddings:
        """`like` is what they will be compared with."""
        self.encoder_for([*several] if like is None else [like, *several])
        skips = may_skip and self.skip_broken
        found = [self._of_images(x, skips) if isinstance(x, ImageList) else self._of_rows(x) for x in several]
        if not (parts := [part for part in found if part is not None]):
            raise InputError("None of the images can be read.")
        embeddings = Embeddings.joined(parts)
        if like is not None:
            check_comparable(like, embeddings)
        return embeddings

    def encoder_for(self, several: Sequence[Examples]) -> Encoder | None:
        """The one that these need, if any."""
        files = [file for some in several if isinstance(some, ImageList) for file in some.files]
        if files or self.request.names_encoder:
            self._load(files, [some for some in several if isinstance(some, Embeddings)])
        return self.encoder

    def encoder_of(self, support: Embeddings) -> Encoder | None:
        """To keep in a file. That of stored embeddings may not have been needed so far."""
        if self.encoder is None and support.encoder:
            try:
                self._load([], [support])
            except InputError as error:
                warnings.warn(f"The classifier takes only embeddings. {error}", stacklevel=3)
        return self.encoder

    def of_metadata(self, path: Path) -> Embeddings:
        """A zero-shot model's support set."""
        assert self.encoder is not None and isinstance(self.encoder.network, Method)
        model = self.encoder.network
        names, vectors = zip(*read_metadata(path), strict=True)
        if len(vectors[0]) != model.info.metadata_width:
            raise InputError(
                f"The run takes {model.info.metadata_width} values a class, and {path} has {len(vectors[0])}."
            )
        rows = embed_images(model, torch.tensor(vectors, device=self.encoder.device), "support").cpu()
        return Embeddings.of(Part.of(rows, source=str(path)), names, self.encoder.record)

    def _load(self, files: Sequence[ImageFile], stored: Sequence[Embeddings]) -> None:
        if (encoder := self.encoder) is None:
            record = next((some.encoder for some in stored if some.encoder), None)
            if stored and not (record or self.request.names_encoder):
                raise InputError(
                    f"Nothing says which encoder made {stored[0].parts[0].source}, so images cannot be compared with "
                    "it. Name that encoder with --backbone or --model."
                )
            encoder = choose_encoder(self.request, files, record)
        for some in stored if encoder.decoding else []:
            check_same_encoder(some.encoder, some.parts[0].source, encoder.record, "the images")
            _check_width(some, encoder.width, f"{encoder.name} gives")
        self.encoder = encoder

    def _of_images(self, images: ImageList, skip_broken: bool) -> Embeddings | None:
        """None if none can be read."""
        assert self.encoder is not None
        rows, faults = embed_files(self.encoder, images.files, skip_broken=skip_broken, progress=self.progress)
        warn_of_skipped(list(faults.values()))
        if not (kept := [index for index in range(len(images.files)) if index not in faults]):
            return None
        files = [images.files[index] for index in kept]
        labels = None if images.labels is None else [images.labels[index] for index in kept]
        if images.labels is not None and (lost := set(images.labels) - set(labels or ())):
            warnings.warn(f"These classes have no image left: {', '.join(sorted(map(str, lost)))}.", stacklevel=2)
        part = Part.of(rows, [file.path for file in files], "the images")._replace(files=files)
        return Embeddings.of(part, labels, self.encoder.record)

    def _of_rows(self, some: Embeddings) -> Embeddings:
        """A run that was trained on stored embeddings takes them as others take images."""
        encoder, source = self.encoder, some.parts[0].source
        if not encoder or encoder.decoding or (some.encoder or {}).get("identity") == encoder.record["identity"]:
            return some
        _check_width(some, encoder.image_shape[0], f"{encoder.name} takes")
        check_same_encoder(self._inputs, "the support set", some.encoder, source)
        self._inputs = self._inputs or some.encoder
        rows = empty_rows(len(some), encoder.width)
        for span, block in some.blocks():
            rows[span] = encoder.embed(block)
        split = rows.split([len(part.rows) for part in some.parts])
        parts = tuple(part._replace(rows=own) for part, own in zip(some.parts, split, strict=True))
        return Embeddings(parts, some.labels, some.classes, encoder.record)


def _check_width(some: Embeddings, width: int, whose: str) -> None:
    if some.width != width:
        raise InputError(f"The rows of {some.parts[0].source} have {some.width} values, and {whose} {width}.")

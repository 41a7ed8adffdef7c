"""Brings images and stored embeddings into one encoder's space, and refuses what belongs to another's."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from fsl_fast._utils.errors import InputError
from fsl_fast.classifier.examples import Examples, Photos
from fsl_fast.encoders.encoder import Choices, Encoder, choose_encoder
from fsl_fast.encoders.pipeline import embed_files
from fsl_fast.io.image_files import ImageFile, warn_of_skipped
from fsl_fast.io.metadata import read_metadata
from fsl_fast.methods.base import evaluating
from fsl_fast.methods.zeroshot import ZeroShot
from fsl_fast.store.embeddings import Embeddings, Part, check_comparable, check_same_encoder, empty_rows


@dataclass
class Embedder:
    choices: Choices
    encoder: Encoder | None = None  # loaded when it is first needed, which stored embeddings alone never do
    _inputs: dict[str, Any] | None = None  # the maker of the rows that a run on embeddings was given

    def embed(
        self, several: Sequence[Examples], like: Embeddings | None = None, *, skip_broken: bool = True
    ) -> Embeddings:
        """`like` is what they will be compared with. An image is skipped only if the choices say so too."""
        stored = [some for some in (like, *several) if isinstance(some, Embeddings)]
        pictures = [picture for some in several if isinstance(some, Photos) for picture in some.pictures]
        if pictures or self.choices.names_encoder:
            self.load_encoder(pictures, stored)
        skips = skip_broken and self.choices.skip_broken
        found = [self._of_photos(x, skips) if isinstance(x, Photos) else self._of_rows(x) for x in several]
        if not (parts := [part for part in found if part is not None]):
            raise InputError("None of the images can be read.")
        embeddings = Embeddings.joined(parts)
        if like is not None:
            check_comparable(like, embeddings)
        return embeddings

    def load_encoder(self, pictures: Sequence[ImageFile], stored: Sequence[Embeddings]) -> Encoder:
        encoder = self.encoder
        if encoder is None:
            record = next((some.encoder for some in stored if some.encoder), None)
            if stored and not (record or self.choices.names_encoder):
                raise InputError(
                    f"Nothing says which encoder made {stored[0].parts[0].source}, so images cannot be compared with "
                    "it. Name that encoder with --backbone or --model."
                )
            encoder = choose_encoder(self.choices, pictures, record)
        for some in stored if encoder.decoding else []:
            check_same_encoder(some.encoder, some.parts[0].source, encoder.record, "the images")
            _check_width(some, encoder.width, f"{encoder.name} gives")
        self.encoder = encoder
        return encoder

    def _of_photos(self, photos: Photos, skip_broken: bool) -> Embeddings | None:
        """None if none can be read."""
        assert self.encoder is not None
        rows, faults = embed_files(
            self.encoder, photos.pictures, skip_broken=skip_broken, progress=self.choices.progress
        )
        warn_of_skipped(list(faults.values()))
        kept = [place for place in range(len(photos.pictures)) if place not in faults]
        if not kept:
            return None
        pictures = [photos.pictures[place] for place in kept]
        labels = None if photos.labels is None else [photos.labels[place] for place in kept]
        if photos.labels is not None and (lost := set(photos.labels) - set(labels or ())):
            warnings.warn(f"These classes have no image left: {', '.join(sorted(map(str, lost)))}.", stacklevel=2)
        part = Part.of(rows, [picture.path for picture in pictures], "the images")._replace(pictures=pictures)
        return Embeddings.of(part, labels, self.encoder.record)

    def of_metadata(self, path: Path) -> Embeddings:
        """A zero-shot model's support set."""
        encoder = self.load_encoder([], []) if self.choices.model is not None or self.encoder else None
        if encoder is None or not isinstance(encoder.model, ZeroShot):
            raise InputError("--metadata is for a zeroshot run. Give that as --model.")
        names, vectors = zip(*read_metadata(path), strict=True)
        if len(vectors[0]) != (width := encoder.model.info.metadata_width):
            raise InputError(f"The run takes {width} values a class, and {path} has {len(vectors[0])}.")
        with evaluating(encoder.model):
            rows = encoder.model.embed(torch.tensor(vectors, device=encoder.device), "support").cpu()
        return Embeddings.of(Part.of(rows, source=str(path)), names, encoder.record)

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

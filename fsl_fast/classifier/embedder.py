"""Brings images and stored embeddings into one encoder's space, and refuses what belongs to another's."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fsl_fast._utils.errors import InputError
from fsl_fast.classifier.encoder_choice import EncoderRequest, announce, choose_encoder
from fsl_fast.classifier.examples import Examples, ImageList, images_of
from fsl_fast.encoders.encoder import Encoder
from fsl_fast.encoders.network import embed_images, image_runner
from fsl_fast.encoders.patch_encoder import PatchEncoder
from fsl_fast.encoders.pipeline import cached_rows, embed_files
from fsl_fast.encoders.text import embed_names
from fsl_fast.io.decoding import Decoding, warn_of_crop
from fsl_fast.io.image_files import ImageFile, warn_of_skipped
from fsl_fast.io.metadata import read_metadata
from fsl_fast.methods.base import Method
from fsl_fast.store.embeddings import Embeddings, Label, Part, check_comparable, check_same_encoder, empty_rows
from fsl_fast.store.patches import Matcher, PatchEmbeddings, PatchList


@dataclass
class Embedder:
    request: EncoderRequest
    encoder: Encoder | None = None  # loaded when it is first needed, which stored embeddings alone never do
    skip_broken: bool = False
    progress: Callable[[str, int, int], None] | None = None  # of what is being done, how much, and of how much
    _inputs: dict[str, Any] | None = None  # the maker of the rows that a run on embeddings was given
    _cached: tuple[dict[str, Any], str] | None = None  # the record and the cache's key of an encoder that is not loaded
    _has_levels: bool = False
    _has_said_crop: bool = False
    _patch_encoder: tuple[int, PatchEncoder] | None = None
    _maker: dict[str, Any] | None = None  # the record of the stored embeddings by which that one was chosen

    def embed(
        self,
        several: Sequence[Examples],
        like: Embeddings | None = None,
        *,
        layers: bool = False,
        may_skip: bool = True,
    ) -> Embeddings:
        """`like` is what they will be compared with. They get the features of other layers if that has them."""
        layers, given = layers if like is None else like.has_layers, several
        several = self.from_cache(several, like, layers=layers)
        self.encoder_for([*several] if like is None else [like, *several])
        skips = may_skip and self.skip_broken
        found = [self._of_images(x, layers, skips) if isinstance(x, ImageList) else self._of_rows(x) for x in several]
        if not (parts := [part if layers else part.without_layers() for part in found if part is not None]):
            raise InputError("None of the images can be read.")
        embeddings = Embeddings.joined(parts)
        if like is not None:
            check_comparable(like, embeddings)
        self.warn_of_crop(given, embeddings.encoder)
        return embeddings

    def patch_encoder(self, side: int) -> PatchEncoder:
        assert self.encoder is not None
        if not (known := self._patch_encoder) or known[0] != side or known[1].encoder is not self.encoder:
            known = self._patch_encoder = side, PatchEncoder(self.encoder, side)
        return known[1]

    def patches_of(
        self,
        several: Sequence[Examples],
        side: int,
        matcher: Matcher | None = None,
        *,
        may_skip: bool = True,
    ) -> PatchEmbeddings:
        """With a `matcher`, only a photo's match is kept of its patches."""
        images, encoder = images_of(several), self.patch_encoder(side)
        faults: dict[int, str] = {}
        skipped, rows, patches, matches = faults if may_skip and self.skip_broken else None, [], PatchList(), []
        for features, photo in encoder.embed(images.files, matcher, faults=skipped, progress=self.progress):
            rows.append(features)
            if matcher:
                matches.append(photo)
            else:
                patches.append(photo)
        if not (found := _readable(images, faults)):
            raise InputError("None of the images can be read.")
        plain = _labelled(torch.stack(rows), found.files, found.labels, encoder.record)
        return PatchEmbeddings(**vars(plain), patches=patches.finish(), matches=matches)

    def warn_of_crop(self, several: Sequence[Examples], record: dict[str, Any] | None) -> None:
        """Once."""
        files = [file for some in several if isinstance(some, ImageList) for file in some.files]
        if files and record and record["decoding"] and not self._has_said_crop:
            left_out = Decoding.of(record["decoding"]).left_out(files)
            self._has_said_crop = warn_of_crop(left_out, "fit with --method patches or --pad")

    def from_cache(
        self, several: Sequence[Examples], like: Embeddings | None = None, *, layers: bool
    ) -> Sequence[Examples]:
        """With embeddings in place of the images, if that saves loading the encoder. Otherwise as they are."""
        if self.encoder or not any(isinstance(some, ImageList) for some in several):
            return several
        stored = [some for some in (like, *several) if isinstance(some, Embeddings)]
        if not all(some.encoder for some in stored):
            return several
        maker = stored[0].encoder if stored else None
        self._settle_levels([file for some in several if isinstance(some, ImageList) for file in some.files], maker)
        cached = self._cached or ((found := self.request.cached_record(maker)) and found.read())
        if not cached:
            return several
        record, key = cached
        converted = []
        for some in several:
            if isinstance(some, ImageList):
                if (rows := cached_rows(key, some.files, _width(record, layers))) is None:
                    return several
                some = _labelled(rows, some.files, some.labels, record)
            converted.append(some)
        if not self._cached:
            announce(record, is_default=not (self.request.names_encoder or stored))
            self._cached, self._maker = cached, maker
        for some in stored:
            check_same_encoder(some.encoder, some.parts[0].source, record, "the images")
        self.warn_of_crop(several, record)
        return converted

    def encoder_for(self, several: Sequence[Examples], *, quiet: bool = False) -> Encoder | None:
        """The one that these need, if any."""
        files = [file for some in several if isinstance(some, ImageList) for file in some.files]
        if files or (self.request.names_encoder and not self._cached):
            self._load(files, [some for some in several if isinstance(some, Embeddings)], quiet)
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
        return Embeddings.of(Part.of(rows, source=str(path)), names, self.encoder.record | {"features": 1})

    def of_names(self, names: Sequence[Label], record: dict[str, Any] | None) -> Embeddings:
        """For the encoder of that `record`."""
        part = Part.of(embed_names(record, names), list(map(str, names)), "the class names")
        return Embeddings.of(part, names, record)

    def _settle_levels(self, files: Sequence[ImageFile], record: dict[str, Any] | None) -> None:
        """By the first images that it meets, which are the support set's."""
        if not self._has_levels:
            self.request, self._has_levels = self.request.with_value_mapping(files, record), True

    def _load(self, files: Sequence[ImageFile], stored: Sequence[Embeddings], quiet: bool = False) -> None:
        if (encoder := self.encoder) is None:
            record = next((some.encoder for some in stored if some.encoder), None)
            if stored and not (record or self.request.names_encoder):
                raise InputError(
                    f"Nothing says which encoder made {stored[0].parts[0].source}, so images cannot be compared with "
                    "it. Name that encoder with --backbone or --model."
                )
            self._settle_levels(files, record)
            # What came from the cache was made as the request says, and must not change how it is read.
            encoder = choose_encoder(self.request, files, self._maker if self._cached else record)
            if not (self._cached or quiet):
                announce(encoder.record, is_default=not (self.request.names_encoder or record))
        for some in stored if encoder.decoding else []:
            check_same_encoder(some.encoder, some.parts[0].source, encoder.record, "the images")
            _check_width(some, encoder.width, f"{encoder.name} gives")
        self.encoder = encoder

    def _of_images(self, images: ImageList, layers: bool, skip_broken: bool) -> Embeddings | None:
        """None if none can be read."""
        assert self.encoder is not None
        record = self.encoder.record
        rows, faults = embed_files(
            self.encoder, images.files, _width(record, layers), skip_broken=skip_broken, progress=self.progress
        )
        found = _readable(images, faults)
        return _labelled(rows, found.files, found.labels, record) if found else None

    def _of_rows(self, some: Embeddings) -> Embeddings:
        """A run that was trained on stored embeddings takes them as others take images."""
        encoder, source = self.encoder, some.parts[0].source
        if not encoder or encoder.decoding or (some.encoder or {}).get("identity") == encoder.record["identity"]:
            return some
        _check_width(some := some.without_layers(), encoder.image_shape[0], f"{encoder.name} takes")
        check_same_encoder(self._inputs, "the support set", some.encoder, source)
        self._inputs = self._inputs or some.encoder
        rows, runner = empty_rows(len(some), encoder.width), image_runner(encoder.image_shape, encoder.device)
        start = 0
        for _, embedded in runner.map(encoder.embed, (block for _, block in some.blocks())):
            rows[start : start + len(embedded)] = embedded
            start += len(embedded)
        split = rows.split([len(part.rows) for part in some.parts])
        parts = tuple(part._replace(rows=own) for part, own in zip(some.parts, split, strict=True))
        return Embeddings(parts, some.labels, some.classes, encoder.record)


def _readable(images: ImageList, faults: dict[int, str]) -> ImageList | None:
    warn_of_skipped(list(faults.values()))
    if not (kept := [index for index in range(len(images.files)) if index not in faults]):
        return None
    labels = None if images.labels is None else [images.labels[index] for index in kept]
    if images.labels is not None and (lost := set(images.labels) - set(labels or ())):
        warnings.warn(f"These classes have no image left: {', '.join(sorted(map(str, lost)))}.", stacklevel=2)
    return ImageList([images.files[index] for index in kept], labels)


def _width(record: dict[str, Any], layers: bool) -> int:
    return record["width"] * (record["features"] if layers else 1)


def _labelled(rows: Tensor, files: Sequence[ImageFile], labels: Any, record: dict[str, Any]) -> Embeddings:
    part = Part.of(rows, [file.path for file in files], "the images")._replace(files=files)
    return Embeddings.of(part, labels, record | {"features": rows.shape[1] // record["width"]})


def _check_width(some: Embeddings, width: int, whose: str) -> None:
    if (own := some.embedding_width) != width:
        raise InputError(f"The rows of {some.parts[0].source} have {own} values, and {whose} {width}.")

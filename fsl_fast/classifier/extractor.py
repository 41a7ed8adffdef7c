"""Brings images and stored features into one encoder's space, and refuses what belongs to another's."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from fsl_fast._utils.caching import cached_property
from fsl_fast._utils.devices import choose_device
from fsl_fast._utils.errors import InputError
from fsl_fast.classifier.encoder_choice import EncoderRequest, announce, choose_encoder, method_on
from fsl_fast.classifier.examples import Examples, ImageList
from fsl_fast.encoders.encoder import Encoder
from fsl_fast.encoders.network import embed_images, image_runner, is_built_in
from fsl_fast.encoders.pipeline import ProgressCallback, cached_features, encode
from fsl_fast.encoders.records import CachedEncoder
from fsl_fast.encoders.text import embed_names
from fsl_fast.io.image_files import ImageFile, groups_of, value_mapping_of, warn_of_losses, warn_of_skipped
from fsl_fast.io.load_options import ValueMapping
from fsl_fast.io.metadata import read_metadata
from fsl_fast.io.opening import NO_MAPPING
from fsl_fast.methods import MethodSource
from fsl_fast.methods.base import Method
from fsl_fast.store.buffer import FeatureBuffer
from fsl_fast.store.encoder_record import EncoderRecord, check_read_alike, check_same_encoder
from fsl_fast.store.feature_set import NO_PATCHES, FeatureSet, Label, Part
from fsl_fast.store.features import PATCH_PIXELS, Features, Patches
from fsl_fast.store.marks import KeptMarks

IMAGES = "the images"  # in messages
IS_A_MASK = "{} is the mask of a photo that is given with it. Leave it out, or give it alone."


class ImageStream:
    """Images that are encoded while their batches are taken, which can be done once."""

    def __init__(
        self,
        encoder: Encoder,
        images: ImageList,
        skip_broken: bool,
        progress: ProgressCallback | None,
        *,
        keeps_layers: bool = True,
        keeps_patches: bool = True,
        allows_losses: bool = False,
    ) -> None:
        self._encoder = encoder
        self._images = images
        self._keeps_layers = keeps_layers
        self._keeps_patches = keeps_patches
        self._faults: dict[int, str] = {}
        self._buffer = FeatureBuffer(len(images.files))
        self._losses: dict[int, str] = {}
        self._batches = encode(
            encoder,
            images.files,
            streaming=not keeps_patches,
            faults=self._faults if skip_broken else None,
            losses=self._losses if allows_losses else None,
            progress=progress,
        )

    def batches(self, max_rows: int | None = None) -> Iterator[Features]:
        """Yield the features in order. A batch is one of the encoder's, and so small whatever `max_rows` is."""
        for features in self._batches:
            kept = features if self._keeps_layers else features.without_layers()
            self._buffer.append(kept if self._keeps_patches else kept.without_patches())
            yield features
        if not self._buffer.count:
            self._warn_of_skipped()
            raise UnreadableImagesError("None of the images can be read.")

    def file(self, row: int) -> ImageFile:
        """Return the image of a row that has been yielded."""
        for index in sorted(self._faults):
            row += index <= row
        return self._images.files[row]

    def collected(self) -> FeatureSet:
        """Encode the images that are left, and return what is kept of all."""
        return self._collected

    @cached_property
    def _collected(self) -> FeatureSet:
        for _ in self.batches():
            pass
        warn_of_losses(list(self._losses.values()))
        features = _feature_set(self._buffer.features, self._warn_of_skipped(), self._encoder.record, self._losses)
        return replace(features, parts=(features.parts[0]._replace(skipped=list(self._faults.values())),))

    def _warn_of_skipped(self) -> ImageList:
        """Warn of the images that could not be read, and return the others."""
        if not self._faults:
            return self._images
        warn_of_skipped(list(self._faults.values()))
        return self._images.only([row for row in range(len(self._images.files)) if row not in self._faults])


class UnreadableImagesError(InputError):
    """Every image of a list was skipped."""


@dataclass
class FeatureExtractor:
    """Gives the features of examples. It loads its encoder when that is first needed, which may be never."""

    request: EncoderRequest
    encoder: Encoder | None = None
    skip_broken: bool = False
    progress: ProgressCallback | None = None
    _cached: CachedEncoder | None = None  # an encoder that is not loaded, since the cache had all its features
    _cached_beside: EncoderRecord | None = None  # the stored features by which that one was chosen
    _input_record: EncoderRecord | None = None  # the maker of the rows that a run on embeddings was given
    _last_method: tuple[tuple[object, ...], Method] | None = None  # with what it was built for
    _has_value_mapping: bool = False
    given_mapping: ValueMapping = NO_MAPPING  # what the user has set, without what was found from the images

    def extract(
        self,
        examples: Examples,
        like: FeatureSet | None = None,
        *,
        layers: bool = False,
        may_skip: bool = True,
        allows_losses: bool = False,
    ) -> FeatureSet:
        """Return the examples' features. If they will be compared with a set `like` them, they get what that has.

        An image of which much is lost in reading counts as broken, unless the caller will look at the set's `losses`.
        """
        if like is not None:
            layers = like.has_layers
        stored = examples.stored if like is None else [like, *examples.stored]
        check_read_alike([(features.encoder, features.source) for features in stored], self.given_mapping)
        sources = self.from_cache(examples, like, layers=layers)
        encoder = self.encoder_for(sources, like)
        sets = []
        for source in sources.sources:
            if isinstance(source, FeatureSet):
                sets.append(self._of_stored(source) if layers else self._of_stored(source).without_layers())
                continue
            assert encoder is not None
            skips = may_skip and self.skip_broken
            stream = ImageStream(
                encoder, source, skips, self.progress, keeps_layers=layers, allows_losses=allows_losses
            )
            try:
                sets.append(stream.collected())
            except UnreadableImagesError:
                if source is sources.sources[-1] and not sets:
                    raise
        features = FeatureSet.joined(sets)
        if like is not None:
            features = features.comparable_with(like)
        return features

    def queries(
        self, examples: Examples, like: FeatureSet, *, may_skip: bool, allows_losses: bool
    ) -> FeatureSet | ImageStream:
        """Return the features of queries. Patches would pile up, so photos that have them come as a stream."""
        encoder = self.encoder_for(examples, like) if like.has_patches else None
        if encoder is None or examples.stored:
            return self.extract(examples, like, may_skip=may_skip, allows_losses=allows_losses)
        images, skips = examples.as_images(), may_skip and self.skip_broken
        return ImageStream(encoder, images, skips, self.progress, keeps_patches=False, allows_losses=allows_losses)

    def without_patches(self) -> "FeatureExtractor":
        """Return an extractor of the usual embeddings. It is this one, if that gives them."""
        plain = self.encoder.without_patches() if self.encoder else None
        return self if plain is self.encoder else replace(self, encoder=plain)

    def from_cache(self, examples: Examples, like: FeatureSet | None = None, *, layers: bool) -> Examples:
        """Return the examples with features in place of their images, if that saves loading the encoder."""
        stored = examples.stored if like is None else [like, *examples.stored]
        if self.encoder or not examples.files or not all(features.encoder for features in stored):
            return examples
        beside = stored[0].encoder if stored else None
        self._settle_value_mapping(examples.files, beside)
        entry = self.request.cached_record(beside)
        cached = self._cached or (entry.read() if entry else None)
        if cached is None:
            return examples
        sources = []
        for source in examples.sources:
            if isinstance(source, ImageList):
                features = cached_features(cached.record, cached.cache_key, source.files, layers)
                if features is None:
                    return examples
                source = _feature_set(features, source, cached.record)
            sources.append(source)
        if self._cached is None:
            announce(cached.record, is_default=not (self.request.names_encoder or stored))
            self._cached, self._cached_beside = cached, beside
        for feature_set in stored:
            check_same_encoder(feature_set.encoder, feature_set.source, cached.record, IMAGES)
        return Examples(sources)

    def encoder_for(self, examples: Examples, like: FeatureSet | None = None) -> Encoder | None:
        """Return the encoder, and load it first if these examples need it."""
        if examples.files or (self.request.names_encoder and not self._cached):
            self._load(examples.files, examples.stored if like is None else [like, *examples.stored])
        return self.encoder

    def encoder_of(self, support: FeatureSet) -> Encoder | None:
        """Return the encoder to keep in a file. That of stored features may not have been needed so far."""
        if self.encoder is None and support.encoder:
            try:
                self._load([], [support])
            except InputError as error:
                warnings.warn(f"The classifier takes only embeddings. {error}", stacklevel=3)
        return self.encoder

    def follow(self, support: FeatureSet) -> None:
        """Load the encoder that made a stored support set, so that images are embedded as its own were."""
        if support.encoder and not (self.encoder or self._cached):
            self._load([], [support])

    def method(self, asked: MethodSource | None, width: int) -> Method:
        """Return a method for its features, on the device. It is kept, since building one walks the whole network."""
        request = self.request
        key = asked, width, self.encoder.network if self.encoder else None
        if self._last_method is not None and self._last_method[0] == key:
            return self._last_method[1]
        method = method_on(self.encoder, width, asked, request.options, request.seed).to(choose_device(request.device))
        if is_built_in(method):  # a user's own may keep its fit in itself
            self._last_method = key, method
        return method

    def set_value_mapping(self, value_mapping: ValueMapping) -> None:
        """Read deep images in this way from now on, as far as it says how."""
        self.given_mapping = value_mapping
        decoding = self._cached.record.decoding if self._cached else None
        if self.encoder:
            decoding = self.encoder.decoding
        elif not self._cached:  # it was fitted on stored features, and loads its encoder for the first image
            self.request = replace(self.request, value_mapping=value_mapping | self.request.value_mapping)
        if decoding is None or decoding.with_value_mapping(value_mapping) == decoding:
            return
        self._load([], [])
        assert self.encoder is not None
        self.encoder = replace(self.encoder, decoding=decoding.with_value_mapping(value_mapping))

    def check_range_is_set(self, examples: Examples) -> None:
        """Refuse deep images that would choose their own range, where their embeddings cannot keep a record of it."""
        if self.encoder or self._cached or self.request.value_mapping.value_range or not examples.files:
            return
        if self.request.model is None:
            found = value_mapping_of(examples.files, self.request.value_mapping).value_range
        else:
            encoder = self.encoder_for(examples)
            assert encoder is not None and isinstance(encoder.network, Method) and encoder.network.run_config
            if ValueMapping.of(encoder.network.run_config.decoding).value_range:
                return
            found = encoder.record.value_mapping.value_range
        if found:
            raise InputError(
                "These images have over 8 bits, and their embeddings can be compared only with others of the same "
                f"range. Give value_range=({found[0]:.8g}, {found[1]:.8g}), which suits them, or fit on images first."
            )

    def of_metadata(self, path: Path) -> FeatureSet:
        """Return a zero-shot model's support set, from a file with a vector for each class."""
        assert self.encoder is not None and isinstance(self.encoder.network, Method)
        model = self.encoder.network
        run_columns = model.run_config.metadata_columns if model.run_config else None
        names, vectors = zip(*read_metadata(path, run_columns).vectors, strict=True)
        width = model.info.metadata_width
        if len(vectors[0]) != width:
            raise InputError(f"The run takes {width} values a class, and {path} has {len(vectors[0])}.")
        rows = embed_images(model, torch.tensor(vectors, device=self.encoder.device), "support").cpu()
        return FeatureSet.of(Part.of(Features(rows), source=str(path)), names, self.encoder.record)

    def of_names(self, names: Sequence[Label], record: EncoderRecord | None) -> FeatureSet:
        """Return the class names as features of the encoder of that record."""
        part = Part.of(Features(embed_names(record, names)), [str(name) for name in names], "the class names")
        return FeatureSet.of(part, names, record)

    def _settle_value_mapping(self, files: Sequence[ImageFile], stored: EncoderRecord | None) -> None:
        """Choose how deep images are read, by the first that it meets, which are the support set's."""
        if not self._has_value_mapping:
            self.request = self.request.with_value_mapping(files, stored)
            self._has_value_mapping = True

    def _load(self, files: Sequence[ImageFile], stored: Sequence[FeatureSet]) -> None:
        """Load the encoder if it is not loaded, and refuse stored features that another has made."""
        encoder = self.encoder
        if encoder is None:
            record = next((features.encoder for features in stored if features.encoder), None)
            if stored and not (record or self.request.names_encoder):
                raise InputError(
                    f"Nothing says which encoder made {stored[0].source}, so images cannot be compared with it. "
                    "Name that encoder with --backbone or --model."
                )
            self._settle_value_mapping(files, record)
            # What came from the cache was made as the request says, and must not change how that is read.
            encoder = choose_encoder(self.request, files, self._cached_beside if self._cached else record)
            if not self._cached:
                announce(encoder.record, is_default=not (self.request.names_encoder or record))
        if encoder.decoding:
            for features in stored:
                if encoder.record.needs_images_for(features.encoder):
                    raise InputError(NO_PATCHES.format(features.source))
                check_same_encoder(features.encoder, features.source, encoder.record, IMAGES)
                _check_width(features, encoder.width, f"{encoder.name} gives")
        self.encoder = encoder

    def _of_stored(self, features: FeatureSet) -> FeatureSet:
        """Return stored features in the encoder's layout. A run on stored embeddings takes them as its input."""
        encoder = self.encoder
        if encoder is None:
            return features
        if encoder.decoding or (features.encoder and features.encoder.identity == encoder.record.identity):
            return features.in_layout(encoder.record.layout)
        features = features.without_layers()
        _check_width(features, encoder.image_shape[0], f"{encoder.name} takes")
        check_same_encoder(self._input_record, "the support set", features.encoder, features.source)
        self._input_record = self._input_record or features.encoder
        buffer = FeatureBuffer(len(features))
        runner = image_runner(encoder.image_shape, encoder.device)
        for _, encoded in runner.map(encoder.encode, (block.vectors for _, block in features.blocks())):
            buffer.append(encoded)
        parts, start = [], 0
        for part in features.parts:
            parts.append(part._replace(features=buffer.features[start : start + part.size]))
            start += part.size
        return FeatureSet(tuple(parts), features.labels, features.classes, encoder.record, groups=features.groups)


def _feature_set(
    features: Features, images: ImageList, record: EncoderRecord, losses: dict[int, str] | None = None
) -> FeatureSet:
    if any(file.marks for file in images.files):
        features = replace(features, patches=list(map(_with_marks, features.patches or (), images.files)))
    masks = {row: IS_A_MASK.format(file.path) for row, file in enumerate(images.files) if file.is_mask}
    losses = (losses or {}) | masks
    part = Part.of(features, [file.path for file in images.files], IMAGES)._replace(files=images.files, losses=losses)
    return replace(FeatureSet.of(part, images.labels, record), groups=groups_of(images.files))


def _with_marks(photo: Patches, file: ImageFile) -> Patches:
    if file.marks is None:
        return photo
    size = PATCH_PIXELS * photo.grid[0], PATCH_PIXELS * photo.grid[1]
    return replace(photo, marks=KeptMarks.of(file.marks.read(), file.marks.legend, size, photo.pixels))


def _check_width(features: FeatureSet, width: int, whose: str) -> None:
    if features.width != width:
        raise InputError(f"The rows of {features.source} have {features.width} values, and {whose} {width}.")

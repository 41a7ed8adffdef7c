"""Which encoder the user asked for."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import nn

from fsl_fast._utils.devices import choose_device
from fsl_fast._utils.errors import InputError, UnreadableImageError
from fsl_fast._utils.randomness import seeded_torch
from fsl_fast.encoders.backbones import DEFAULT_ENCODER, backbone_name, build_backbone, from_library, warn_if_random
from fsl_fast.encoders.backbones.library import LibraryModel
from fsl_fast.encoders.backbones.plain import Pixels
from fsl_fast.encoders.encoder import Encoder
from fsl_fast.encoders.network import Network
from fsl_fast.encoders.records import CachedRecord
from fsl_fast.io.decoding import Decoding, check_image_size, sample_of, suited_decoding
from fsl_fast.io.image_files import ImageFile, spread_sample, value_mapping_of
from fsl_fast.io.load_options import ValueMapping
from fsl_fast.methods import MethodSource, method_class
from fsl_fast.methods.base import Info, Method
from fsl_fast.methods.models import choose_method
from fsl_fast.training.runs import load_run_for

DEFAULT_METHOD, DEFAULT_WITH_LAYERS = "whitened", "lda"  # the best that were measured

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class EncoderRequest:
    model: str | Path | Method | None = None
    backbone: str | nn.Module | None = None
    image_size: int | None = None
    pad: bool = False
    seed: int = 0
    device: str | torch.device = "auto"
    method: MethodSource | None = None  # which may embed in its own way
    options: dict[str, Any] = field(default_factory=dict)
    precision: str = "auto"
    value_mapping: ValueMapping = ValueMapping()  # noqa: RUF009  # it is frozen

    @property
    def names_encoder(self) -> bool:
        return self.model is not None or self.backbone is not None

    def precision_beside(self, record: dict[str, Any] | None) -> str:
        """Images that will be compared with exact embeddings are embedded exactly too."""
        is_exact = record is not None and record.get("precision", "float32") == "float32"
        return "float32" if self.precision == "auto" and is_exact else self.precision

    def with_value_mapping(self, files: Sequence[ImageFile], record: dict[str, Any] | None) -> "EncoderRequest":
        """Those that were given, or else the stored embeddings', or else those of these images. A run has its own."""
        if self.model is not None:
            return self
        return replace(
            self,
            value_mapping=self.value_mapping | ValueMapping.of(record["decoding"])
            if record
            else value_mapping_of(files, self.value_mapping),
        )

    def cached_record(self, record: dict[str, Any] | None) -> CachedRecord | None:
        """None unless it asks for a backbone by name, which embeds in the usual way."""
        backbone = self.backbone if self.names_encoder else record.get("backbone") if record else DEFAULT_ENCODER
        has_own_embed = self.method is not None and method_class(self.method).embed is not Network.embed
        if self.model is not None or not isinstance(backbone, str) or has_own_embed:
            return None
        stored = record["decoding"] if record and not (self.names_encoder or self.image_size) else None
        settings = [self.image_size, self.pad, stored, self.precision_beside(record), self.value_mapping.as_json()]
        return CachedRecord(backbone, settings, choose_device(self.device))


def choose_encoder(request: EncoderRequest, files: Sequence[ImageFile], record: dict[str, Any] | None) -> Encoder:
    """The one that was named; else the maker of the stored embeddings, which `record` describes; else the default."""
    model, backbone, size, device = request.model, request.backbone, request.image_size, choose_device(request.device)
    if model is not None and (backbone is not None or size is not None):
        raise InputError("A run has its own backbone and image size. Leave out --model, or those flags.")
    check_image_size(size)
    stored = Decoding.of(record["decoding"]) if record and record["decoding"] else None
    if record and not request.names_encoder:
        model, backbone = record.get("model"), record.get("backbone")
        if not Path(model).exists() if model else str(backbone).startswith("custom:"):
            raise InputError(
                f"The embeddings were made by {record['name']}, which is not here. Give it as --model or --backbone."
            )
    with seeded_torch(request.seed, device):
        if model is None:
            encoder = _of_backbone(DEFAULT_ENCODER if backbone is None else backbone, request, files, stored)
        else:
            encoder = _of_run(model, request.method, device)
    if stored and not (request.names_encoder or size):
        encoder.decoding, encoder.image_shape = stored, list(stored.shape)
    if request.pad and encoder.decoding:
        encoder.decoding = replace(encoder.decoding, fit="pad", crop=1.0)
    if encoder.decoding:
        run, value_mapping = (
            getattr(encoder.network, "run_config", None),
            request.value_mapping | encoder.decoding.value_mapping,
        )
        # A run from before value ranges were found has learnt on images that were read without one.
        is_open = request.model is not None and record is None and run is not None and run.reading is not None
        encoder.decoding = encoder.decoding.with_value_mapping(
            value_mapping_of(files, value_mapping)
            if is_open
            else value_mapping | ValueMapping.of(record and record["decoding"])
        )
    embeds = {type(encoder.network).embed, method_class(request.method).embed} if request.method else set()
    name = f"custom:{method_class(request.method or DEFAULT_METHOD).__name__} on {encoder.name}"
    # As on episodes, the method that was asked for embeds the images, unless the stored rows were made without it.
    if len(embeds) > 1 and (record is None or record.get("backbone") == name):
        network = method_on(encoder, encoder.width, request.method, request.options, request.seed)
        encoder = replace(encoder, network=network, name=name, is_run=False)
    encoder = replace(encoder, precision=request.precision_beside(record))
    if cached := request.cached_record(record):
        cached.write(encoder)
    return encoder


def announce(record: dict[str, Any], *, is_default: bool) -> None:
    logger.info("Encoder: %s%s", record["name"], " (the default)" * is_default)


def method_on(
    encoder: Encoder | None, width: int, method: MethodSource | None, options: dict[str, Any], seed: int
) -> Method:
    """With no `encoder`, on stored embeddings."""
    with seeded_torch(seed, torch.device("cpu")):
        network = encoder.network if encoder else Network(Pixels([width]))
        return choose_method(network, Info(width, 1), method, options, DEFAULT_METHOD)


def _of_run(run: str | Path | Method, method: MethodSource | None, device: torch.device) -> Encoder:
    model = load_run_for(run, [method], device) if isinstance(run, str | Path) else run
    if not isinstance(model, Method) or (config := model.run_config) is None:
        raise InputError("model must be a run folder, or what train or load_run returns. Give a network as backbone=.")
    name = str(Path(run).resolve()) if isinstance(run, str | Path) else f"a trained {config.method}"
    return Encoder(model, name, config.image_decoding(), config.image_shape, device, is_run=True)


def _of_backbone(
    backbone: str | nn.Module, request: EncoderRequest, files: Sequence[ImageFile], stored: Decoding | None
) -> Encoder:
    warn_if_random(backbone)
    source = from_library(backbone)
    if isinstance(source, LibraryModel):
        decoding = source.decoding
    elif stored or files:
        decoding = stored or suited_decoding(_readable_sample(files, request.value_mapping))
    else:
        raise InputError("Embeddings are used as they are. Leave out --backbone, or give images.")
    decoding = replace(decoding, size=request.image_size or decoding.size)
    with seeded_torch(request.seed, torch.device("cpu")):
        network = Network(build_backbone(source, decoding.shape))
    return Encoder(network, backbone_name(network.backbone), decoding, [*decoding.shape], choose_device(request.device))


def _readable_sample(files: Sequence[ImageFile], value_mapping: ValueMapping) -> list[Image.Image]:
    images = []
    for file in spread_sample(files):
        with suppress(UnreadableImageError):  # embedding names it
            images.append(sample_of(file.open(value_mapping=value_mapping)))
    return images or [files[0].open(value_mapping=value_mapping)]

"""Which network turns the user's images into embeddings, and how it reads them."""

import hashlib
import json
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from fsl_fast._utils.devices import choose_device
from fsl_fast._utils.errors import InputError, UnreadableImageError
from fsl_fast._utils.randomness import seeded_torch
from fsl_fast.datasets.from_folder import spread_sample
from fsl_fast.datasets.images import ImageSet, as_float
from fsl_fast.encoders.backbones import DEFAULT_ENCODER, backbone_name, from_library, warn_if_random
from fsl_fast.encoders.backbones.library import LibraryModel
from fsl_fast.inference.episodes import check_embeddings
from fsl_fast.io.decoding import Decoding, check_image_size, suited_decoding
from fsl_fast.io.image_files import ImageFile
from fsl_fast.io.tensor_files import checksum
from fsl_fast.methods import MethodSource, method_name
from fsl_fast.methods.base import Method, evaluating
from fsl_fast.methods.zeroshot import ZeroShot
from fsl_fast.models.building import build_model
from fsl_fast.runs.reading import load_run

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Choices:
    """The flags that say how to classify."""

    model: str | Path | Method | None = None
    backbone: str | nn.Module | None = None
    method: MethodSource | None = None
    options: dict[str, Any] = field(default_factory=dict)  # the method's
    image_size: int | None = None
    pad: bool = False
    skip_broken: bool = False
    seed: int = 0
    device: str | torch.device = "auto"
    backend: str = "auto"
    progress: Callable[[str, int, int], None] | None = None  # of what is being done, how much, and of how much

    @property
    def names_encoder(self) -> bool:
        return self.model is not None or self.backbone is not None


@dataclass
class Encoder:
    model: Method
    name: str  # a backbone's, or a run's path
    decoding: Decoding | None  # None if it takes stored embeddings
    image_shape: list[int]
    device: torch.device
    is_run: bool  # then its head was trained with it
    is_tuned: bool = False  # on the support set, which can then no longer judge it

    def __post_init__(self) -> None:
        self.model.to(self.device)

    @property
    def has_own_code(self) -> bool:
        return "custom:" in method_name(self.model) + backbone_name(self.model.backbone)

    @cached_property
    def width(self) -> int:
        if self.model.has_one_encoder:
            return self.model.info.width
        return self.embed(torch.zeros(1, *self.image_shape)).shape[1]

    @cached_property
    def record(self) -> dict[str, Any]:
        """What embeddings keep of their maker. Its identity ignores the weights' names, which libraries change."""
        state = (self.model.backbone if self.model.has_one_encoder else self.model).state_dict()
        decoding = asdict(self.decoding) if self.decoding else None
        sums = sorted(checksum(x) for x in state.values() if x.is_floating_point() and x.numel())
        details = [f"{self.decoding.size} px", *["padded"] * (self.decoding.fit == "pad")] if self.decoding else []
        return {
            "name": ", ".join([self.name, *details, *["fine-tuned"] * self.is_tuned]),
            "identity": hashlib.sha256(json.dumps([sums, decoding]).encode()).hexdigest(),
            "model" if self.is_run else "backbone": self.name,
            "decoding": decoding,
            "roles": 2 if has_two_roles(self.model) else 1,
        }

    def embed(self, images: Tensor) -> Tensor:
        """Where support images and queries are embedded differently, a row holds both embeddings."""
        images = as_float(images.to(self.device))
        with evaluating(self.model):
            rows = self.model.embed(images, "query")
            if has_two_roles(self.model):
                rows = torch.cat([self.model.embed(images, "support"), rows], 1)
        return check_embeddings(rows).float().cpu()


def has_two_roles(model: Method) -> bool:
    return not model.has_one_encoder and not isinstance(model, ZeroShot)


def choose_encoder(choices: Choices, pictures: Sequence[ImageFile], record: dict[str, Any] | None) -> Encoder:
    """The one that was named; else the maker of the stored embeddings, which `record` describes; else the default."""
    if choices.model is not None and (choices.backbone is not None or choices.image_size is not None):
        raise InputError("A run has its own backbone and image size. Leave out --model, or those flags.")
    check_image_size(choices.image_size)
    model, backbone, device = choices.model, choices.backbone, choose_device(choices.device)
    stored = Decoding(**record["decoding"]) if record and record["decoding"] else None
    if record and not choices.names_encoder:
        model, backbone = record.get("model"), record.get("backbone")
        if not Path(model).exists() if model else str(backbone).startswith("custom:"):
            raise InputError(
                f"The embeddings were made by {record['name']}, which is not here. Give it as --model or --backbone."
            )
    with seeded_torch(choices.seed, device):
        if model is None:
            encoder = _of_backbone(DEFAULT_ENCODER if backbone is None else backbone, choices, pictures, stored)
        else:
            encoder = _of_run(load_run(model, device=device) if isinstance(model, str | Path) else model, model, device)
    if stored and not (choices.names_encoder or choices.image_size):
        encoder.decoding, encoder.image_shape = stored, list(stored.shape)
    if choices.pad and encoder.decoding:
        encoder.decoding = replace(encoder.decoding, fit="pad", crop=1.0)
    logger.info("Encoder: %s%s", encoder.record["name"], " (the default)" * (model is None and backbone is None))
    return encoder


def _of_run(model: Method, given: object, device: torch.device) -> Encoder:
    if not isinstance(model, Method) or model.run_config is None:
        raise InputError("model must be a run folder, or what train or load_run returns. Give a network as backbone=.")
    config = model.run_config
    name = str(Path(given).resolve()) if isinstance(given, str | Path) else f"a trained {config.method}"
    return Encoder(model, name, config.image_decoding(), config.image_shape, device, is_run=True)


def _of_backbone(
    backbone: str | nn.Module, choices: Choices, pictures: Sequence[ImageFile], stored: Decoding | None
) -> Encoder:
    warn_if_random(backbone)
    network = from_library(backbone)
    if isinstance(network, LibraryModel):
        decoding = network.decoding
    elif stored or pictures:
        decoding = stored or suited_decoding(_readable_sample(pictures))
    else:
        raise InputError("Embeddings are used as they are. Leave out --backbone, or give images.")
    decoding, device = replace(decoding, size=choices.image_size or decoding.size), choose_device(choices.device)
    blank = ImageSet(torch.zeros(1, *decoding.shape, device=device), [""], [1])
    model = build_model("proto", blank, backbone=network, seed=choices.seed, normalise=True)
    return Encoder(model, backbone_name(model.backbone), decoding, list(decoding.shape), device, is_run=False)


def _readable_sample(pictures: Sequence[ImageFile]) -> list[Image.Image]:
    images = []
    for picture in spread_sample(pictures):
        with suppress(UnreadableImageError):  # embedding names it
            images.append(picture.open())
    return images or [pictures[0].open()]

"""An encoder: a network, how it reads images, and what tells its features from another's."""

import hashlib
import json
import math
import warnings
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from fsl_fast._utils.caching import cached_property
from fsl_fast._utils.errors import DivergedError, InputError
from fsl_fast._utils.randomness import random_uniform, seeded_torch, stream_key
from fsl_fast._utils.tensors import evaluating, in_float32
from fsl_fast._utils.transfers import require, to_device
from fsl_fast.encoders.backbones import backbone_name
from fsl_fast.encoders.backbones.library import LibraryModel, naming_a_bad_size
from fsl_fast.encoders.backbones.linear_layers import Precision
from fsl_fast.encoders.backbones.pooling import PRIOR
from fsl_fast.encoders.network import (
    NOT_FINITE,
    Network,
    as_input,
    embed_images,
    image_roles,
    is_built_in,
    num_layers,
    overrides_embed,
)
from fsl_fast.encoders.precision import resolve_precision
from fsl_fast.encoders.tiles import TiledNetwork
from fsl_fast.io.decoding import Decoded, DecodedFile, Decoding
from fsl_fast.io.image_files import ImageFile
from fsl_fast.io.opening import LOSS, stored_size
from fsl_fast.io.tensor_files import checksum
from fsl_fast.store.encoder_record import EncoderRecord
from fsl_fast.store.features import Features, PatchBatch, Role, RowLayout

FINGERPRINT_SIZE = 16
OVERSAMPLING = 1.4  # of a JPEG that is decoded at a reduced size, which leaves the last scaling to the encoder's filter


@dataclass
class Encoder:
    """Turns images into features. With a `patch_side` it sees each photo whole, and gives its patches too."""

    network: Network
    name: str  # a backbone's name, or a run's path
    decoding: Decoding | None  # None if it takes no files
    image_shape: list[int]  # of what the network takes at once
    device: torch.device
    is_run: bool = False
    is_tuned: bool = False  # on the support set, which can then no longer judge it
    precision: str = "float32"  # "auto" is replaced by what it stands for on this device
    decodes_exactly: bool = True  # otherwise a large JPEG is decoded at a reduced size, which is faster
    patch_side: int | None = None  # a photo's shorter side in pixels
    gives_pixels: bool = False  # with the patches

    def __post_init__(self) -> None:
        self.network.to(self.device)
        self.precision = resolve_precision(self.network.backbone, self.precision, self.device)
        self._linear_precision = Precision(self.precision)
        self.tiles: TiledNetwork | None = None
        if self.patch_side is not None:
            if len(self.image_shape) != 3 or self.network.zero_shot:
                raise InputError(f"Patches are taken from images, and {self.name} has no patches: it takes embeddings.")
            self.tiles = TiledNetwork(self.network.backbone, tuple(self.image_shape), self.patch_side, self.device)
            self.patch_side = self.tiles.side

    @classmethod
    def for_data(
        cls,
        network: Network,
        shape: tuple[int, ...],
        device: torch.device,
        decoding: Decoding | None = None,
        precision: str = "float32",
    ) -> "Encoder":
        """Return the encoder that gives a method the features that it asks for, from a data set's rows of one shape."""
        name = backbone_name(network.backbone)
        if not network.takes_patches:
            return cls(network, name, decoding, list(shape), device, precision=precision)
        tile_shape = list(shape)
        if isinstance(network.backbone, LibraryModel):
            tile_shape[1:] = network.backbone.decoding.shape[1:]
        # With no decoding it takes the data set's squares, so that all photos share one grid.
        return cls(network, name, None, tile_shape, device, precision=precision, patch_side=shape[-1])

    def encode(self, images: Tensor) -> Features:
        """Return the features of one batch, on the encoder's device. Their patches are in float16."""
        images = to_device(images, self.device)
        with evaluating(self.network), self._linear_precision.applied():
            features, *as_query = [self.forward(as_input(images), role) for role in image_roles(self.network)]
        if as_query:
            features = replace(features, query_embedding=as_query[0].embedding)
        features = features.map_tensors(_finite).map_pooled(Tensor.float)
        if isinstance(features.patches, PatchBatch):
            pixels = features.pixels.byte() if self.gives_pixels else None
            features = replace(features, patches=PatchBatch(features.patches.grids.half(), pixels=pixels))
        return features

    def forward(self, images: Tensor, role: Role, *, layers: bool = True) -> Features:
        """Return the features of float images in one role, with no checks. An exported graph holds this."""
        if self.tiles is not None:
            pooled, grids = self.tiles(images)
            patches = PatchBatch(grids, pixels=self.tiles.pixels(images) if self.gives_pixels else None)
            return Features.of_layers(pooled.unflatten(1, (len(PRIOR), -1)), patches)
        backbone, count = self.network.backbone, num_layers(self.network)
        if layers and count > 1 and isinstance(backbone, LibraryModel):
            return Features.of_layers(backbone.pooled_layers(images).unflatten(1, (count, -1)))
        return Features(self.network.embed(images, role))

    def decode(self, file: ImageFile, content: bytes) -> Decoded:
        """Return the pixels that `encode` takes for a file with this content."""
        if isinstance(file, DecodedFile) and file.decoder_key == self.decoder_key:
            return file.decoded
        decoding = self.input_decoding
        assert decoding is not None
        if self.tiles is None:
            pixels, loss = decoding.read(file, content, self._min_decoded_size)
            return Decoded(pixels, loss)
        image = replace(file, read=lambda: content).open(self._min_decoded_size, decoding.value_mapping)
        full_size = stored_size(content) if self._min_decoded_size else None
        shorter, longer = sorted(full_size or image.size)
        size = (longer, shorter) if image.height > image.width else (shorter, longer)
        return Decoded(decoding.stretched(image, *self.tiles.shape_for(*size)), image.info.get(LOSS), size)

    def without_patches(self) -> "Encoder":
        """Return the encoder that gives the network's usual embeddings."""
        return self if self.tiles is None else replace(self, patch_side=None, gives_pixels=False)

    @property
    def input_decoding(self) -> Decoding | None:
        """How a photo is resized for `encode`."""
        if self.tiles is None or self.decoding is None:
            return self.decoding
        side = self.tiles.side
        return replace(self.decoding, size=side, fit="squash", crop=1.0, interpolation="bicubic", floor=False)

    @property
    def decoder_key(self) -> object:
        """A value that is equal for two encoders that decode every file alike."""
        tiling = (self.tiles.tile, self.tiles.cells) if self.tiles else None
        return self.input_decoding, tiling, self._min_decoded_size

    @property
    def width(self) -> int:
        """The number of values in an image's embedding."""
        return self._probe.vectors.shape[1] if self.tiles is None else self.tiles.width

    @cached_property
    def record(self) -> EncoderRecord:
        """The description that is stored with its features, so that they are never compared with another's."""
        identity = digest(sorted(self._checksums.values()), self.decoding.shaping() if self.decoding else None)
        layout = replace(RowLayout.of(self._probe), layers=num_layers(self.network))
        if self.tiles is not None:
            identity += f" patches {self.patch_side}"
            layout = RowLayout(layers=len(PRIOR))
        return EncoderRecord(
            name=self._description(),
            identity=identity,
            backbone=None if self.is_run else self.name,
            model=self.name if self.is_run else None,
            decoding=self.decoding,
            precision=self.precision,
            decodes_exactly=self.decodes_exactly,
            layers_digest=digest(repr(self.network if overrides_embed(self.network) else self.network.backbone)),
            fingerprint=self._fingerprint(),
            width=self.width,
            patch_side=self.patch_side,
            layout=layout,
        )

    @cached_property
    def cache_key(self) -> str | None:
        """The name of its features in the cache.

        It is None where nothing is to be cached: there is no work to save, or a change in the user's code could hide.
        """
        if self._has_users_code or not self._checksums:
            return None
        backbone = self.network.backbone
        return digest(
            self._checksums,
            self.record.layers_digest,
            backbone_name(backbone),
            backbone.config if isinstance(backbone, LibraryModel) else None,
            self.decoding.as_json() if self.decoding else None,
            self._min_decoded_size,
            self.precision,
            self.record.layout.as_json(),
            [self.patch_side, "with pixels"] if self.gives_pixels else self.patch_side,
        )

    @property
    def _min_decoded_size(self) -> int | None:
        """The shorter side down to which a large JPEG may be decoded, if it need not be decoded exactly."""
        decoding = self.input_decoding
        if decoding is None or self.decodes_exactly or not isinstance(self.network.backbone, LibraryModel):
            return None
        return round(OVERSAMPLING * decoding.size / decoding.crop)

    @property
    def _has_users_code(self) -> bool:
        # Patches come from the backbone alone, whichever method holds it.
        parts = [self.network.backbone] if self.tiles is not None else [self.network, self.network.backbone]
        return not all(map(is_built_in, parts))

    @cached_property
    def _checksums(self) -> dict[str, int]:
        weights = (self.network.backbone if self.network.has_one_encoder else self.network).state_dict()
        return {
            name: checksum(weight) for name, weight in weights.items() if weight.is_floating_point() and weight.numel()
        }

    @cached_property
    def _probe(self) -> Features:
        """The network's own embedding of one fixed image, in float32."""
        noise = random_uniform(stream_key("probe", 0), torch.tensor(0), math.prod(self.image_shape))
        count = 2 if self._has_users_code else 1  # a `squeeze` would take a batch of one apart
        image = noise.abs().view(self.image_shape).expand(count, *self.image_shape).to(self.device)
        with seeded_torch(0, self.device), in_float32(image), naming_a_bad_size(self.network.backbone, image):
            random_state = torch.get_rng_state()
            embedding, *as_query = [embed_images(self.network, image, role)[:1] for role in image_roles(self.network)]
            # Some networks draw a number for a dropout that is off, so the result is compared too.
            has_drawn = not random_state.equal(torch.get_rng_state())
            if has_drawn and not embedding.allclose(embed_images(self.network, image)[:1]):
                message = f"{self.name} draws random numbers, so one image gets different embeddings."
                warnings.warn(message, stacklevel=2)
        features = Features(embedding, query_embedding=as_query[0] if as_query else None)
        return features.map_pooled(lambda tensor: tensor.float().cpu())

    def _fingerprint(self) -> list[float]:
        """Return a short random projection of the probe's embedding."""
        (vector,) = self._probe.vectors
        signed = vector * random_uniform(stream_key("fingerprint", 0), torch.tensor(0), len(vector))
        padded = functional.pad(signed, (0, -len(vector) % FINGERPRINT_SIZE))
        return padded.view(-1, FINGERPRINT_SIZE).sum(0).tolist()

    def _description(self) -> str:
        words = [self.name]
        if self.tiles is not None:
            words.append(f"the whole photo at {self.patch_side} px")
        elif self.decoding:
            words.append(f"{self.decoding.size} px")
            if self.decoding.fit == "pad":
                words.append("padded")
            elif self.decoding.crops:
                words.append("cropped")
        if self.decoding and self.decoding.value_mapping:
            words.append(str(self.decoding.value_mapping))
        if self.is_tuned:
            words.append("fine-tuned")
        return ", ".join(words)


def _finite(values: Tensor) -> Tensor:
    require(values.isfinite().all(), DivergedError(NOT_FINITE))
    return values


def digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()

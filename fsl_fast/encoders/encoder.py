"""An encoder: a network, how it reads images, and what tells its embeddings from another's."""

import hashlib
import json
import math
import warnings
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fsl_fast._utils.randomness import random_uniform, seeded_torch, stream_key
from fsl_fast._utils.tensors import in_float32
from fsl_fast._utils.transfers import to_device
from fsl_fast.encoders.backbones import backbone_name
from fsl_fast.encoders.backbones.library import LibraryModel, naming_a_bad_size
from fsl_fast.encoders.network import Network, embed_batch, embed_images, image_roles, num_features, overrides_embed
from fsl_fast.encoders.precision import precision_for
from fsl_fast.io.decoding import Decoded, Decoding
from fsl_fast.io.image_files import ImageFile
from fsl_fast.io.load_options import ValueMapping
from fsl_fast.io.tensor_files import checksum

FINGERPRINT_SIZE = 16
OVERSAMPLING = 1.4  # leaves the last of the scaling to the encoder's own filter


@dataclass
class Encoder:
    network: Network
    name: str  # a backbone's, or a run's path
    decoding: Decoding | None  # None if it takes stored embeddings
    image_shape: list[int]
    device: torch.device
    is_run: bool = False
    is_tuned: bool = False  # on the support set, which can then no longer judge it
    precision: str = "float32"  # as it was asked for

    def __post_init__(self) -> None:
        self.network.to(self.device)
        self._precision = precision_for(self.network.backbone, self.precision, self.device)

    def embed(self, images: Tensor) -> Tensor:
        """Embed one batch, and return a row for each image on the encoder's device.

        A row holds all patches or features, and both roles where those differ.
        """
        network, images = self.network, to_device(images, self.device)
        with self.in_precision():
            rows = [embed_batch(network, images, role, layers=True).flatten(1) for role in image_roles(network)]
        return torch.cat(rows, 1).float()

    def decode(self, file: ImageFile, content: bytes) -> Decoded:
        assert self.decoding is not None
        return Decoded(*self.decoding.read(file, content, self.min_size))

    def in_precision(self) -> AbstractContextManager[None]:
        return self._precision.applied()

    @property
    def width(self) -> int:
        """Without the features of other layers."""
        return self._probe.numel()

    @property
    def min_size(self) -> int | None:
        """The shorter side down to which a large JPEG may be decoded, if it need not be decoded exactly."""
        if self.decoding is None or self.precision == "float32" or not isinstance(self.network.backbone, LibraryModel):
            return None
        return round(OVERSAMPLING * self.decoding.size / self.decoding.crop)

    @cached_property
    def record(self) -> dict[str, Any]:
        """What embeddings keep of their maker.

        It must survive a library's upgrade, which renames weights and layers. So `identity` is of the weights' values,
        and two that differ in `layers` are still the same if their `fingerprint`s, of one image, agree.
        """
        decoding = self.decoding.as_json() if self.decoding else None
        value_mapping, shaping = ValueMapping.of(decoding), self.decoding and self.decoding.shaping()
        details = [f"{self.decoding.size} px", *["padded"] * (self.decoding.fit == "pad")] if self.decoding else []
        signed = self._probe.flatten() * random_uniform(stream_key("fingerprint", 0), torch.tensor(0), self.width)
        sketch = functional.pad(signed, (0, -self.width % FINGERPRINT_SIZE)).view(-1, FINGERPRINT_SIZE).sum(0)
        return {
            "name": ", ".join(
                [self.name, *details, *filter(None, [str(value_mapping)]), *["fine-tuned"] * self.is_tuned]
            ),
            "identity": _digest(sorted(self._checksums.values()), shaping),
            "layers": _digest(repr(self.network if overrides_embed(self.network) else self.network.backbone)),
            "fingerprint": sketch.tolist(),
            "model" if self.is_run else "backbone": self.name,
            "decoding": decoding,
            "width": self.width,
            "precision": self.precision,
            "features": num_features(self.network),
            "roles": len(self._probe),
            "patches": self._probe.shape[1] if self._probe.ndim == 3 else None,
            "shape": list(self._probe.shape[1:]) if self._probe.ndim > 3 else None,
        }

    @cached_property
    def cache_key(self) -> str | None:
        """None where nothing is to be cached: there is no work to save, or a change in the user's code could hide."""
        backbone = self.network.backbone
        if self._has_users_code or not self._checksums:
            return None
        config = backbone.config if isinstance(backbone, LibraryModel) else None
        reading = self.record["decoding"], self.min_size, self._precision.name, self.record["features"]
        return _digest(self._checksums, reading, self.record["layers"], backbone_name(backbone), config)

    @property
    def _has_users_code(self) -> bool:
        return any(
            type(part).__module__.partition(".")[0] != "fsl_fast" for part in (self.network, self.network.backbone)
        )

    @cached_property
    def _checksums(self) -> dict[str, int]:
        state = (self.network.backbone if self.network.has_one_encoder else self.network).state_dict()
        return {key: checksum(x) for key, x in state.items() if x.is_floating_point() and x.numel()}

    @cached_property
    def _probe(self) -> Tensor:
        """`[roles, D]` or `[roles, P, D]`: the embeddings of one fixed image."""
        noise = random_uniform(stream_key("probe", 0), torch.tensor(0), math.prod(self.image_shape))
        count = 2 if self._has_users_code else 1  # a `squeeze` would take a batch of one apart
        image = noise.abs().view(self.image_shape).expand(count, *self.image_shape).to(self.device)
        with seeded_torch(0, self.device), in_float32(image), naming_a_bad_size(self.network.backbone, image):
            before = torch.get_rng_state()
            rows = torch.cat([embed_images(self.network, image, x)[:1] for x in image_roles(self.network)])
            # Some draw a number for a dropout that is off.
            if not before.equal(torch.get_rng_state()) and not rows[:1].allclose(embed_images(self.network, image)[:1]):
                warnings.warn(
                    f"{self.name} draws random numbers, so one image gets different embeddings.", stacklevel=2
                )
        return rows.float().cpu()


def _digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()

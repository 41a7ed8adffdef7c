"""An encoder: a network, how it reads images, and what tells its embeddings from another's."""

import hashlib
import json
import math
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fsl_fast._utils.randomness import random_uniform, seeded_torch, stream_key
from fsl_fast._utils.tensors import in_float32
from fsl_fast.encoders.backbones import backbone_name
from fsl_fast.encoders.backbones.library import LibraryModel, naming_a_bad_size
from fsl_fast.encoders.network import Network, embed_images, image_roles, overrides_embed
from fsl_fast.io.decoding import Decoding
from fsl_fast.io.tensor_files import checksum

FINGERPRINT_SIZE = 16


@dataclass
class Encoder:
    network: Network
    name: str  # a backbone's, or a run's path
    decoding: Decoding | None  # None if it takes stored embeddings
    image_shape: list[int]
    device: torch.device
    is_run: bool = False
    is_tuned: bool = False  # on the support set, which can then no longer judge it

    def __post_init__(self) -> None:
        self.network.to(self.device)

    def embed(self, images: Tensor) -> Tensor:
        """A row for each image, on the CPU. It holds all patches, and both roles where those differ."""
        images = images.to(self.device)
        rows = [embed_images(self.network, images, role).flatten(1) for role in image_roles(self.network)]
        return torch.cat(rows, 1).float().cpu()

    @property
    def width(self) -> int:
        return self._probe.numel()

    @cached_property
    def record(self) -> dict[str, Any]:
        """What embeddings keep of their maker.

        It must survive a library's upgrade, which renames weights and layers. So `identity` is of the weights' values,
        and two that differ in `layers` are still the same if their `fingerprint`s, of one image, agree.
        """
        decoding = asdict(self.decoding) if self.decoding else None
        details = [f"{self.decoding.size} px", *["padded"] * (self.decoding.fit == "pad")] if self.decoding else []
        signed = self._probe.flatten() * random_uniform(stream_key("fingerprint", 0), torch.tensor(0), self.width)
        sketch = functional.pad(signed, (0, -self.width % FINGERPRINT_SIZE)).view(-1, FINGERPRINT_SIZE).sum(0)
        return {
            "name": ", ".join([self.name, *details, *["fine-tuned"] * self.is_tuned]),
            "identity": _digest(sorted(self._checksums.values()), decoding),
            "layers": _digest(repr(self.network if overrides_embed(self.network) else self.network.backbone)),
            "fingerprint": sketch.tolist(),
            "model" if self.is_run else "backbone": self.name,
            "decoding": decoding,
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
        return _digest(self._checksums, self.record["decoding"], self.record["layers"], backbone_name(backbone), config)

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
            return (
                torch.cat([embed_images(self.network, image, x)[:1] for x in image_roles(self.network)]).float().cpu()
            )


def _digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()

"""The network of an encoder, and the one function through which images pass it outside training."""

from collections.abc import Sequence
from typing import Any, ClassVar, Literal, TypeAlias

import torch
from torch import Tensor, nn

from fsl_fast._utils.errors import DivergedError
from fsl_fast._utils.process_group import SINGLE_PROCESS, ProcessGroup
from fsl_fast._utils.tensors import evaluating
from fsl_fast.datasets.images import as_float
from fsl_fast.datasets.mapped import MappedImages
from fsl_fast.encoders.backbones.library import LibraryModel

Role: TypeAlias = Literal["support", "query"]

# A CPU is fastest while the pixels of a call stay in its cache; a GPU needs many to be full.
PIXELS_PER_CALL = {"cpu": 2**16, "cuda": 2**22}


class Network(nn.Module):
    """A backbone with no head. A `Method` adds one."""

    zero_shot: ClassVar[bool] = False  # its support set is a vector of metadata for each class

    def __init__(self, backbone: nn.Module) -> None:
        super().__init__()
        self.backbone = backbone
        self.query_backbone: nn.Module | None = None

    def embed(self, images: Tensor, role: Role) -> Tensor:
        """`[N, ...]` images to `[N, D]` embeddings. An override may give `[N, P, D]`, one for each patch."""
        backbone = self.backbone if role == "support" or self.query_backbone is None else self.query_backbone
        return backbone(images).flatten(1).float()

    @property
    def has_one_encoder(self) -> bool:
        """Whether `embed` ignores the role. A subclass with its own `embed` is assumed not to."""
        return self.query_backbone is None and not overrides_embed(self)


def overrides_embed(network: Network) -> bool:
    return type(network).embed is not Network.embed


def image_roles(network: Network) -> tuple[Role, ...]:
    """Those in which an image must be embedded to serve as support and as a query."""
    return ("query",) if network.has_one_encoder or network.zero_shot else ("support", "query")


def batch_size(shape: Sequence[int], device: torch.device) -> int:
    """How many rows of this shape to embed in a call."""
    return max(8, PIXELS_PER_CALL[device.type] // (shape[-2] * shape[-1])) if len(shape) > 1 else 1024


def num_features(network: Network) -> int:
    """That `embed_with_layers` gives, each as wide as the embedding."""
    is_plain = network.query_backbone is None and not overrides_embed(network)
    return network.backbone.num_features if is_plain and isinstance(network.backbone, LibraryModel) else 1


def embed_with_layers(network: Network, images: Tensor, role: Role) -> Tensor:
    """The embedding, and after it the pooled features of other layers if the backbone has any."""
    backbone: Any = network.backbone
    return backbone.pooled_layers(images) if num_features(network) > 1 else network.embed(images, role)


def embed_images(
    network: Network,
    images: Tensor | MappedImages,
    role: Role = "support",
    group: ProcessGroup = SINGLE_PROCESS,
    *,
    layers: bool = False,
) -> Tensor:
    """They are computed in float32 unless a `Precision` is applied, whatever precision trained the network."""

    def embed(indices: Tensor) -> Tensor:
        some = as_float(images.index_select(0, indices))
        features = embed_with_layers(network, some, role) if layers else network.embed(some, role)
        return features.cpu() if group.size > 1 else features

    # Any number of processes cuts the same batches, and so gets the same bits.
    batches = torch.arange(images.shape[0], device=images.device).split(batch_size(images.shape[1:], images.device))
    with evaluating(network):
        features = torch.cat(group.map(embed, batches)).to(images.device)
    if not features.isfinite().all():
        raise DivergedError("The model's embeddings are not finite. Train it again with a lower --lr.")
    return features

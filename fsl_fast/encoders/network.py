"""The network of an encoder, and the one function through which images pass it outside training."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from typing import Any, ClassVar, Literal, TypeAlias

import torch
from torch import Tensor, nn

from fsl_fast._utils.batches import BYTES_PER_VALUE, BatchRunner
from fsl_fast._utils.errors import DivergedError
from fsl_fast._utils.prefetch import ahead
from fsl_fast._utils.process_group import SINGLE_PROCESS, ProcessGroup
from fsl_fast._utils.tensors import evaluating
from fsl_fast._utils.transfers import require, to_device
from fsl_fast.datasets.images import as_float
from fsl_fast.datasets.mapped import MappedImages
from fsl_fast.encoders.backbones.library import LibraryModel

Role: TypeAlias = Literal["support", "query"]

# A CPU is fastest while the pixels of a call stay in its cache; a GPU needs many to be full.
PIXELS_PER_CALL = {"cpu": 2**16, "cuda": 2**22}
BYTES_PER_PIXEL = 1024  # of an encoder's activations: four maps of 64 channels at full size, as in ResNet-12
NOT_FINITE = "The model's embeddings are not finite. Train it again with a lower --lr."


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
    """How many rows of this shape to embed in a call, if the memory allows."""
    return max(8, PIXELS_PER_CALL[device.type] // (shape[-2] * shape[-1])) if len(shape) > 1 else 1024


def image_runner(shape: Sequence[int], device: torch.device, most: int | None = None) -> BatchRunner:
    """Return the runner for an encoder's inputs of this shape: images, or stored embeddings."""
    most = most or batch_size(shape, device)
    if len(shape) == 1:
        return BatchRunner(device, most, BYTES_PER_VALUE * shape[0], item="row", fix="take a smaller model")
    fix = "lower --image-size, take a smaller --backbone"
    return BatchRunner(device, most, BYTES_PER_PIXEL * shape[-2] * shape[-1], item="image", fix=fix)


def num_features(network: Network) -> int:
    """That `embed_with_layers` gives, each as wide as the embedding."""
    is_plain = network.query_backbone is None and not overrides_embed(network)
    return network.backbone.num_features if is_plain and isinstance(network.backbone, LibraryModel) else 1


def embed_with_layers(network: Network, images: Tensor, role: Role) -> Tensor:
    """The embedding, and after it the pooled features of other layers if the backbone has any."""
    backbone: Any = network.backbone
    return backbone.pooled_layers(images) if num_features(network) > 1 else network.embed(images, role)


def embed_batch(network: Network, images: Tensor, role: Role, *, layers: bool) -> Tensor:
    """Embed images that are on the network's device, in one call.

    They are computed in float32 unless a `Precision` is applied, whatever precision trained the network.
    """
    images = as_float(images.clone(memory_format=torch.contiguous_format))  # a network may write into its input
    with evaluating(network):
        features = embed_with_layers(network, images, role) if layers else network.embed(images, role)
    require(features.isfinite().all(), DivergedError(NOT_FINITE))
    return features


def embed_images(
    network: Network,
    images: Tensor | MappedImages,
    role: Role = "support",
    group: ProcessGroup = SINGLE_PROCESS,
    *,
    layers: bool = False,
) -> Tensor:
    """Embed any number of images, and return the embeddings on the device of the images."""
    device, shape = images.device, images.shape[1:]
    runner = image_runner(shape, device)

    def embed(batch: Tensor) -> Tensor:
        return embed_batch(network, to_device(batch, device), role, layers=layers)

    def embed_shard(spans: Sequence[slice]) -> Iterator[Tensor]:
        with closing(_read_blocks(images, spans)) as blocks:
            for _, features in runner.map(embed, blocks, download=group.size > 1):
                yield features

    # The processes must cut the same blocks, so these do not depend on the memory that each has free.
    size = batch_size(shape, device)
    spans = [slice(start, start + size) for start in range(0, images.shape[0], size)]
    with evaluating(network):
        return torch.cat(group.map_shards(embed_shard, spans)).to(device)


def _read_blocks(images: Tensor | MappedImages, spans: Sequence[slice]) -> Generator[Tensor, None, None]:
    """Yield these parts of the images. Those that must be read for a GPU are read while it works on the last."""
    if isinstance(images, Tensor):
        yield from (images[span] for span in spans)
        return
    rows = torch.arange(images.shape[0])
    if images.device.type != "cuda":
        yield from (images.read(rows[span]) for span in spans)
        return
    with closing(ahead(lambda span: images.read(rows[span]), spans, lead=1, threads=1)) as reading:
        yield from (future.result() for future in reading)

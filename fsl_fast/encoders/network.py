"""The network of an encoder, and how a tensor of images passes it in blocks."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from typing import ClassVar, TypeVar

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
from fsl_fast.store.features import Role

Result = TypeVar("Result")

# A CPU is fastest while the pixels of a call stay in its cache; a GPU needs many to be full.
PIXELS_PER_CALL = {"cpu": 2**16, "cuda": 2**22}
BYTES_PER_PIXEL = 1024  # of an encoder's activations: four maps of 64 channels at full size, as in ResNet-12
NOT_FINITE = "The model's embeddings are not finite. Train it again with a lower --lr."


class Network(nn.Module):
    """A backbone with no head. A `Method` adds one."""

    zero_shot: ClassVar[bool] = False  # its support set is a vector of metadata for each class
    takes_patches: ClassVar[bool] = False  # it asks its encoder for the patches of whole photos
    takes_pixels: ClassVar[bool] = False  # and for the pixels of those patches

    def __init__(self, backbone: nn.Module) -> None:
        super().__init__()
        self.backbone = backbone
        self.query_backbone: nn.Module | None = None

    def embed(self, images: Tensor, role: Role) -> Tensor:
        """Return the embeddings of a batch of images.

        Parameters
        ----------
        images : Tensor of shape [N, ...]
            Floats from 0 to 1.
        role : "support" or "query"
            What the images serve as.

        Returns
        -------
        Tensor of shape [N, D]
            An override may give `[N, P, D]`, with several embeddings for each image.

        Examples
        --------
        >>> model.embed(torch.rand(8, 1, 28, 28), "query").shape
        torch.Size([8, 64])
        """
        backbone = self.backbone
        if role != "support" and self.query_backbone is not None:
            backbone = self.query_backbone
        return backbone(images).flatten(1).float()

    @property
    def has_one_encoder(self) -> bool:
        """Whether `embed` ignores the role. A subclass with its own `embed` is assumed not to."""
        return self.query_backbone is None and not overrides_embed(self)

    @classmethod
    def takes_plain_features(cls) -> bool:
        """Return whether its features are those that its backbone gives with no method."""
        return cls.embed is Network.embed


def is_built_in(module: nn.Module) -> bool:
    """Return whether a method or a backbone is fslfast's own, and not the user's code."""
    return type(module).__module__.startswith("fsl_fast.")


def overrides_embed(network: Network) -> bool:
    return type(network).embed is not Network.embed


def image_roles(network: Network) -> tuple[Role, ...]:
    """Return the roles in which an image must be embedded to serve as support and as a query."""
    return ("query",) if network.has_one_encoder or network.zero_shot else ("support", "query")


def batch_size(shape: Sequence[int], device: torch.device) -> int:
    """Return how many rows of this shape to embed in a call, if the memory allows."""
    if len(shape) == 1:
        return 1024
    return max(8, PIXELS_PER_CALL[device.type] // (shape[-2] * shape[-1]))


def image_runner(shape: Sequence[int], device: torch.device, most: int | None = None) -> BatchRunner:
    """Return the runner for an encoder's inputs of this shape: images, or stored embeddings."""
    most = most or batch_size(shape, device)
    if len(shape) == 1:
        return BatchRunner(device, most, BYTES_PER_VALUE * shape[0], item="row", fix="take a smaller model")
    fix = "lower --image-size, take a smaller --backbone"
    return BatchRunner(device, most, BYTES_PER_PIXEL * shape[-2] * shape[-1], item="image", fix=fix)


def num_layers(network: Network) -> int:
    """Return how many features the network pools from its layers, counting the embedding."""
    is_plain = network.query_backbone is None and not overrides_embed(network)
    return network.backbone.num_features if is_plain and isinstance(network.backbone, LibraryModel) else 1


def as_input(images: Tensor) -> Tensor:
    """Return the images as floats from 0 to 1. It is a copy, since a network may write into its input."""
    return as_float(images.clone(memory_format=torch.contiguous_format))


def embed_images(
    network: Network, images: Tensor | MappedImages, role: Role = "support", group: ProcessGroup = SINGLE_PROCESS
) -> Tensor:
    """Return the network's embeddings of any number of images, in float32 and on the device of the images."""

    def embed(batch: Tensor) -> Tensor:
        embeddings = network.embed(as_input(to_device(batch, images.device)), role)
        require(embeddings.isfinite().all(), DivergedError(NOT_FINITE))
        return embeddings

    with evaluating(network):
        batches = map_images(embed, images, group, image_runner(images.shape[1:], images.device))
    return torch.cat(batches).to(images.device)


def map_images(
    function: Callable[[Tensor], Result], images: Tensor | MappedImages, group: ProcessGroup, runner: BatchRunner
) -> list[Result]:
    """Apply a function to the images in batches. Each process takes a share, and gets all the results."""

    def map_shard(spans: Sequence[slice]) -> Iterator[Result]:
        with closing(_read_blocks(images, spans)) as blocks:
            for _, result in runner.map(function, blocks, download=group.size > 1):
                yield result

    # The processes must cut the same blocks, so these do not depend on the memory that each has free.
    size = batch_size(images.shape[1:], images.device)
    return group.map_shards(map_shard, [slice(start, start + size) for start in range(0, images.shape[0], size)])


def _read_blocks(images: Tensor | MappedImages, spans: Sequence[slice]) -> Generator[Tensor, None, None]:
    """Yield these parts of the images. Those that must be read for a GPU are read while it works on the last."""
    if isinstance(images, Tensor):
        yield from (images[span] for span in spans)
        return
    rows = torch.arange(images.shape[0])
    if images.device.type != "cuda":
        yield from (images.read(rows[span]) for span in spans)
        return
    with closing(ahead(lambda span: images.read(rows[span]), spans, lead=1, threads=1)) as futures:
        yield from (future.result() for future in futures)

"""The accuracy of episodes: embed each image once, then score many episodes a call."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from fsl_fast._utils.errors import DivergedError, InputError, check_count
from fsl_fast._utils.process_group import SINGLE_PROCESS, ProcessGroup
from fsl_fast.datasets.episodes import EpisodeSampler, episode_labels, fitting_way
from fsl_fast.datasets.images import ImageSet, as_float
from fsl_fast.datasets.mapped import MappedImages
from fsl_fast.methods.base import Method, Role, evaluating
from fsl_kernels.native.selection import gather

DEFAULT_WAY, DEFAULT_QUERY = 5, 15

# How many values to take at a time. A CPU is fastest while they stay in its cache; a GPU needs many to be full.
PIXELS_PER_CALL = {"cpu": 2**16, "cuda": 2**22}
VALUES_PER_CALL = {"cpu": 2**22, "cuda": 2**26}
COPIED_VALUES = 2**13  # the least that is assumed for a query's own copy of the support set


def evaluation_sampler(
    images: ImageSet,
    *,
    way: int | None = None,
    shot: int | None = None,
    query: int | None = None,
    seed: int = 0,
    default_way: int = DEFAULT_WAY,
) -> EpisodeSampler:
    """A `way` or `query` that is not given shrinks to what the classes allow."""
    is_zero_shot = images.metadata is not None
    shot = int(not is_zero_shot) if shot is None else shot
    check_count("shot", shot, minimum=int(not is_zero_shot))
    if is_zero_shot and shot:
        raise InputError("A zero-shot model takes no support images. Leave --shot out.")
    if query is None:
        query = min(DEFAULT_QUERY, min((count - shot for count in images.counts if count > shot), default=1))
    if way is None:
        way = fitting_way(images.counts, default_way, shot + query)
    return EpisodeSampler(images, way, shot, query, seed=seed)


def batch_size(shape: Sequence[int], device: torch.device) -> int:
    """How many rows of this shape to embed in a call."""
    return max(8, PIXELS_PER_CALL[device.type] // (shape[-2] * shape[-1])) if len(shape) > 1 else 1024


def embed_images(
    model: Method, images: Tensor | MappedImages, role: Role = "support", group: ProcessGroup = SINGLE_PROCESS
) -> Tensor:
    """`[N, D]` embeddings. They are computed in float32, whatever precision trained the model."""

    def embed(rows: Tensor) -> Tensor:
        features = model.embed(as_float(images.index_select(0, rows)), role)
        return features.cpu() if group.size > 1 else features

    # Any group cuts the same batches, and so gets the same bits.
    batches = torch.arange(images.shape[0], device=images.device).split(batch_size(images.shape[1:], images.device))
    with evaluating(model):
        return check_embeddings(torch.cat(group.map(embed, batches)).to(images.device))


def check_embeddings(features: Tensor) -> Tensor:
    if not features.isfinite().all():
        raise DivergedError("The model's embeddings are not finite. Train it again with a lower --lr.")
    return features


@dataclass
class EmbeddedEpisodes:
    """A sampler's episodes over `[N, D]` embeddings in each role. At zero shots, `support` has a row a class."""

    model: Method
    sampler: EpisodeSampler
    support: Tensor
    query: Tensor

    @classmethod
    def of(cls, model: Method, sampler: EpisodeSampler, group: ProcessGroup = SINGLE_PROCESS) -> "EmbeddedEpisodes":
        data = sampler.data
        support = embed_images(model, data.images if data.metadata is None else data.metadata, "support", group)
        query = support if model.has_one_encoder else embed_images(model, data.images, "query", group)
        return cls(model, sampler, support, query)

    @cached_property
    def labels(self) -> Tensor:
        return episode_labels(self.sampler.way, max(self.sampler.shot, 1), self.sampler.device)

    @cached_property
    def targets(self) -> Tensor:
        return episode_labels(self.sampler.way, self.sampler.query, self.sampler.device)

    def batches(self, episodes: int) -> Sequence[Tensor]:
        """The numbers of the first `episodes` episodes, as many at a time as suit the device."""
        rows, queries, width, device = len(self.labels), len(self.targets), self.support.shape[1], self.sampler.device
        counts = self.sampler.data.counts  # the sampler draws a number for each class, and each image of those chosen
        values = len(counts) + self.sampler.way * max(counts) + (rows + queries) * (width + self.sampler.way)
        if self.model.copies_support:
            values += queries * max(rows * width, COPIED_VALUES)
        return torch.arange(episodes, device=device).split(max(1, VALUES_PER_CALL[device.type] // values))

    def rows(self, numbers: Tensor) -> tuple[Tensor, Tensor]:
        """Those of `support`, `[E, S]`, and those of `query`, `[E, Q]`."""
        rows, classes = self.sampler.indices(numbers)
        shot = self.sampler.shot
        return rows[..., :shot].flatten(1) if shot else classes, rows[..., shot:].flatten(1)

    def log_probs(self, support_rows: Tensor, query_rows: Tensor, labels: Tensor | None = None) -> Tensor:
        support, query = gather(self.support, support_rows), gather(self.query, query_rows)
        return self.model.condition(support, self.labels if labels is None else labels, self.sampler.way)(query)

    def accuracies(self, episodes: int, group: ProcessGroup = SINGLE_PROCESS) -> Tensor:
        def correct(numbers: Tensor) -> Tensor:
            return (self.log_probs(*self.rows(numbers)).argmax(-1) == self.targets).sum(-1).cpu()

        with evaluating(self.model):
            return torch.cat(group.map(correct, self.batches(episodes))).double() / len(self.targets)

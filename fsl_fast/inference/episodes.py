"""Episodes over embeddings: each image is embedded once, and many episodes are scored in a call."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from fsl_fast._utils.errors import InputError, check_count
from fsl_fast._utils.process_group import SINGLE_PROCESS, ProcessGroup
from fsl_fast._utils.tensors import evaluating
from fsl_fast.datasets.episodes import EpisodeSampler, episode_labels, fitting_way
from fsl_fast.datasets.images import ImageSet
from fsl_fast.encoders.network import embed_images
from fsl_fast.inference.scorer import Scorer, values_per_query
from fsl_fast.inference.support import InMemory
from fsl_fast.methods.base import Method
from fsl_kernels.native.selection import gather

DEFAULT_WAY, DEFAULT_QUERY = 5, 15

# A CPU is fastest while the values of a call stay in its cache; a GPU needs many to be full.
VALUES_PER_CALL = {"cpu": 2**22, "cuda": 2**26}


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


@dataclass
class EmbeddedEpisodes:
    """A sampler's episodes over embeddings in each role. At zero shots, `support` has a row a class."""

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
        rows, queries, device = len(self.labels), len(self.targets), self.sampler.device
        width, way = self.support.shape[1:].numel(), self.sampler.way
        counts = self.sampler.data.counts  # the sampler draws a number for each class, and each image of those chosen
        values = len(counts) + way * max(counts) + (rows + queries) * (width + way)
        if self.model.copies_support:
            values += queries * values_per_query(self.model, rows, width, way)
        return torch.arange(episodes, device=device).split(max(1, VALUES_PER_CALL[device.type] // values))

    def rows(self, numbers: Tensor) -> tuple[Tensor, Tensor]:
        """Those of `support`, `[E, S]`, and those of `query`, `[E, Q]`."""
        rows, classes = self.sampler.indices(numbers)
        shot = self.sampler.shot
        return rows[..., :shot].flatten(1) if shot else classes, rows[..., shot:].flatten(1)

    def scorer(self, support_rows: Tensor) -> Scorer:
        support = InMemory(_gather(self.support, support_rows), self.labels, self.sampler.way, self.model.backend)
        return Scorer(self.model, support)

    def queries(self, rows: Tensor) -> Tensor:
        return _gather(self.query, rows)

    def accuracies(self, episodes: int, group: ProcessGroup = SINGLE_PROCESS) -> Tensor:
        def correct(numbers: Tensor) -> Tensor:
            support_rows, query_rows = self.rows(numbers)
            log_probs = self.scorer(support_rows).log_probs(self.queries(query_rows))
            return (log_probs.argmax(-1) == self.targets).sum(-1).cpu()

        with evaluating(self.model):
            return torch.cat(group.map(correct, self.batches(episodes))).double() / len(self.targets)


def _gather(embeddings: Tensor, rows: Tensor) -> Tensor:
    return gather(embeddings.flatten(1), rows).unflatten(-1, embeddings.shape[1:])

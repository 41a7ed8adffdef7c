"""Episodes over embeddings: each image is embedded once, and many episodes are scored in a call."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from fsl_fast._utils.batches import BYTES_PER_VALUE, BatchRunner
from fsl_fast._utils.process_group import SINGLE_PROCESS, ProcessGroup
from fsl_fast._utils.tensors import evaluating
from fsl_fast.datasets.evaluation_sampler import Batch, EvaluationSampler
from fsl_fast.datasets.images import ImageSet
from fsl_fast.encoders.network import Network, embed_images
from fsl_fast.inference.scorer import Scorer, values_per_query
from fsl_fast.inference.support import InMemory
from fsl_fast.methods.base import Method
from fsl_kernels.native.selection import gather

# A CPU is fastest while the values of a call stay in its cache; a GPU needs many to be full.
VALUES_PER_CALL = {"cpu": 2**22, "cuda": 2**26}
Result = TypeVar("Result")
Summary = TypeVar("Summary")


@dataclass
class EmbeddedEpisodes:
    """A sampler's episodes over embeddings in each role. At zero shots, `support` has a row a class."""

    model: Method
    sampler: EvaluationSampler
    support: Tensor
    query: Tensor

    @classmethod
    def of(cls, model: Method, sampler: EvaluationSampler, group: ProcessGroup = SINGLE_PROCESS) -> "EmbeddedEpisodes":
        return cls(model, sampler, *embed_data(model, sampler.data, group))

    def map(
        self,
        work: Callable[[Tensor], Result],
        summarise: Callable[[Result], Summary],
        count: int,
        group: ProcessGroup = SINGLE_PROCESS,
        *,
        singly: bool = False,
    ) -> list[Summary]:
        """Go through the first `count` episodes, as many at a time as suit the device, in the order of `by_way`.

        `work` takes a batch's numbers and computes on the device. `summarise` takes its result on the CPU.
        `singly` deals the episodes out one by one, for when each is slow.
        """
        device, values = self.sampler.device, self._values_per_episode
        size = 1 if singly or self.is_unpadded else max(1, VALUES_PER_CALL[device.type] // values)
        fix = "lower --way, --shot or --query"
        runner = BatchRunner(device, size, BYTES_PER_VALUE * values, item="episode", fix=fix)

        def summaries(shard: Sequence[Tensor]) -> list[Summary]:
            return [summarise(result) for _, result in runner.map(work, shard)]

        # The processes must cut the same batches, so these do not depend on the memory that each has free.
        batches = [numbers for same_way in self.sampler.by_way(count) for numbers in same_way.split(size)]
        with evaluating(self.model):
            return group.map_shards(summaries, batches)

    def batch(self, numbers: Tensor) -> Batch:
        batch = self.sampler.batch(numbers)
        return batch.without_padding() if self.is_unpadded else batch

    def scorer(self, batch: Batch) -> Scorer:
        model, rows = self.model, _gather(self.support, batch.support)
        width = model.info.width if model.takes_layers else None
        return Scorer(model, InMemory(rows, batch.labels, batch.classes.shape[1], model.backend, width))

    def queries(self, rows: Tensor) -> Tensor:
        return _gather(self.query, rows)

    def accuracies(self, count: int, group: ProcessGroup = SINGLE_PROCESS) -> Tensor:
        def is_correct(numbers: Tensor) -> Tensor:
            batch = self.batch(numbers)
            return self.scorer(batch).log_probs(self.queries(batch.query)).argmax(-1) == batch.targets

        return torch.cat(self.map(is_correct, lambda correct: correct.double().mean(-1), count, group))

    @property
    def _values_per_episode(self) -> int:
        sampler, width = self.sampler, self.support.shape[1:].numel()
        rows, queries = sampler.way * max(sampler.shot, 1), sampler.way * sampler.query
        counts = sampler.data.counts  # the sampler draws a number for each class, and each image of those chosen
        values = len(counts) + sampler.way * max(counts) + (rows + queries) * (width + sampler.way)
        if self.model.copies_support:
            values += queries * values_per_query(self.model, rows, width, sampler.way)
        return values

    @property
    def is_unpadded(self) -> bool:
        """Then each episode of uneven shots goes alone."""
        return self.sampler.min_shot < self.sampler.shot and not self.model.takes_padding


def embed_data(model: Network, data: ImageSet, group: ProcessGroup, *, layers: bool = False) -> tuple[Tensor, Tensor]:
    """As support and as queries."""
    rows = data.images if data.metadata is None else data.metadata
    support = embed_images(model, rows, "support", group, layers=layers)
    return support, support if model.has_one_encoder else embed_images(model, data.images, "query", group)


def _gather(embeddings: Tensor, rows: Tensor) -> Tensor:
    return gather(embeddings.flatten(1), rows).unflatten(-1, embeddings.shape[1:])

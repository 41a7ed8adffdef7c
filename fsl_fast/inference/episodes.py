"""Episodes over embeddings: each image is embedded once, and many episodes are scored in a call."""

from dataclasses import dataclass

import torch
from torch import Tensor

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

    def batches(self, count: int) -> list[Tensor]:
        """The numbers of the first `count` episodes, as many at a time as suit the device."""
        sampler, width = self.sampler, self.support.shape[1:].numel()
        rows, queries = sampler.way * max(sampler.shot, 1), sampler.way * sampler.query
        counts = sampler.data.counts  # the sampler draws a number for each class, and each image of those chosen
        values = len(counts) + sampler.way * max(counts) + (rows + queries) * (width + sampler.way)
        if self.model.copies_support:
            values += queries * values_per_query(self.model, rows, width, sampler.way)
        size = 1 if self._is_unpadded else max(1, VALUES_PER_CALL[sampler.device.type] // values)
        return [numbers for group in sampler.by_way(count) for numbers in group.split(size)]

    def batch(self, numbers: Tensor) -> Batch:
        batch = self.sampler.batch(numbers)
        return batch.without_padding() if self._is_unpadded else batch

    def scorer(self, batch: Batch) -> Scorer:
        model, rows = self.model, _gather(self.support, batch.support)
        width = model.info.width if model.takes_layers else None
        return Scorer(model, InMemory(rows, batch.labels, batch.classes.shape[1], model.backend, width))

    def queries(self, rows: Tensor) -> Tensor:
        return _gather(self.query, rows)

    def accuracies(self, count: int, group: ProcessGroup = SINGLE_PROCESS) -> Tensor:
        def accuracy(numbers: Tensor) -> Tensor:
            batch = self.batch(numbers)
            correct = self.scorer(batch).log_probs(self.queries(batch.query)).argmax(-1) == batch.targets
            return correct.cpu().double().mean(-1)

        with evaluating(self.model):
            return torch.cat(group.map(accuracy, self.batches(count)))

    @property
    def _is_unpadded(self) -> bool:
        """Then each episode of uneven shots goes alone."""
        return self.sampler.min_shot < self.sampler.shot and not self.model.takes_padding


def embed_data(model: Network, data: ImageSet, group: ProcessGroup, *, layers: bool = False) -> tuple[Tensor, Tensor]:
    """As support and as queries."""
    rows = data.images if data.metadata is None else data.metadata
    support = embed_images(model, rows, "support", group, layers=layers)
    return support, support if model.has_one_encoder else embed_images(model, data.images, "query", group)


def _gather(embeddings: Tensor, rows: Tensor) -> Tensor:
    return gather(embeddings.flatten(1), rows).unflatten(-1, embeddings.shape[1:])

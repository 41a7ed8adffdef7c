"""Episodes over features: each image is encoded once, and many episodes are scored in a call."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

import torch
from torch import Tensor

from fsl_fast._utils.batches import BYTES_PER_VALUE, BatchRunner
from fsl_fast._utils.process_group import SINGLE_PROCESS, ProcessGroup
from fsl_fast._utils.tensors import evaluating
from fsl_fast.datasets.evaluation_sampler import Batch, EvaluationSampler
from fsl_fast.datasets.whole_test import WholeTestSampler
from fsl_fast.encoders.encoder import Encoder
from fsl_fast.encoders.network import embed_images
from fsl_fast.encoders.pipeline import encode_data
from fsl_fast.inference.calibration import Prior
from fsl_fast.inference.names import WithNames
from fsl_fast.inference.scorer import Scorer, values_per_query
from fsl_fast.inference.support import InMemory
from fsl_fast.methods.base import Method
from fsl_fast.store.features import Features, Role
from fsl_kernels.native.selection import gather

# A CPU is fastest while the values of a call stay in its cache; a GPU needs many to be full.
VALUES_PER_CALL = {"cpu": 2**22, "cuda": 2**26}
Result = TypeVar("Result")
Summary = TypeVar("Summary")
Sampler: TypeAlias = EvaluationSampler | WholeTestSampler


@dataclass
class EmbeddedEpisodes:
    """A sampler's episodes over the features in each role. At zero shots, `support` has a row for each class."""

    model: Method
    sampler: Sampler
    support: Features
    query: Features
    names: Tensor | None = None  # [classes, D]: the vectors of the classes' names, which then join the examples

    @classmethod
    def of(cls, model: Method, sampler: EvaluationSampler, group: ProcessGroup = SINGLE_PROCESS) -> "EmbeddedEpisodes":
        """Encode the sampler's images with the model as it is now."""
        encoder = Encoder.for_data(model, sampler.data.shape, sampler.device)
        return cls.of_features(model, sampler, encode_data(encoder, sampler.data.images, group))

    @classmethod
    def of_features(
        cls,
        model: Method,
        sampler: Sampler,
        features: Features,
        test_features: Features | None = None,
        names: Tensor | None = None,
    ) -> "EmbeddedEpisodes":
        """Take the features of the sampler's images from the caller, and those of its separate test set."""

        def in_role(of_images: Features, role: Role) -> Features:
            return model.select_features(of_images, role).map_pooled(Tensor.contiguous)

        query = in_role(features if test_features is None else test_features, "query")
        if sampler.data.metadata is not None:
            support = Features(embed_images(model, sampler.data.metadata, "support"))
        elif names is not None and not sampler.shot:
            support = Features(names)
        elif test_features is None and features.query_embedding is None:
            support = query
        else:
            support = in_role(features, "support")
        return cls(model, sampler, support, query, names)

    @property
    def is_unpadded(self) -> bool:
        """Whether the episodes have uneven shots and the method takes no padding, so that each goes alone."""
        takes_padding = self.model.takes_padding and self.names is None
        return self.sampler.min_shot < self.sampler.shot and not takes_padding

    def map(
        self,
        work: Callable[[Tensor], Result],
        summarise: Callable[[Result], Summary],
        count: int,
        group: ProcessGroup = SINGLE_PROCESS,
    ) -> list[Summary]:
        """Go through the first `count` episodes, as many at a time as suit the device, in the order of `by_way`.

        `work` takes a batch's numbers and computes on the device. `summarise` takes its result on the CPU.
        """
        device, values = self.sampler.device, self._values_per_episode
        differ = self.is_unpadded or self.names is not None or isinstance(self.sampler, WholeTestSampler)
        size = 1 if self.model.is_slow or differ else max(1, VALUES_PER_CALL[device.type] // values)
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
        episodes, way = batch.classes.shape
        features = _gather(self.support, batch.support)
        model = self.model
        if self.names is not None:
            prior = Prior.of(model, is_trained=False)
            model = WithNames(model, prior, self.names[batch.classes[0]], has_examples=self.sampler.shot > 0)
        max_queries = None
        if isinstance(self.sampler, WholeTestSampler) and not model.transductive:  # a test set may be large
            values = values_per_query(model, len(features), features[:1].as_rows().shape[1], way)
            max_queries = max(VALUES_PER_CALL[self.sampler.device.type] // values, 1)
        return Scorer(model, InMemory(features, batch.labels, way, model.backend, episodes), max_queries)

    def queries(self, rows: Tensor) -> Features:
        """Return the features of these `[E, Q]` images as queries."""
        return _gather(self.query, rows)

    def accuracies(self, count: int, group: ProcessGroup = SINGLE_PROCESS) -> Tensor:
        def is_correct(numbers: Tensor) -> Tensor:
            batch = self.batch(numbers)
            return self.scorer(batch).log_probs(self.queries(batch.query)).argmax(-1) == batch.targets

        return torch.cat(self.map(is_correct, lambda correct: correct.double().mean(-1), count, group))

    @property
    def _values_per_episode(self) -> int:
        sampler = self.sampler
        width = self.support[:1].as_rows().shape[1]
        rows = sampler.way * max(sampler.shot, 1)
        queries = sampler.way * sampler.query
        counts = sampler.data.counts  # the sampler draws a number for each class, and each image of those chosen
        values = len(counts) + sampler.way * max(counts) + (rows + queries) * (width + sampler.way)
        if self.model.copies_support:
            values += queries * values_per_query(self.model, rows, width, sampler.way)
        return values


def _gather(features: Features, rows: Tensor) -> Features:
    """Return the features of these `[E, N]` images, one episode after another."""

    def gathered(tensor: Tensor) -> Tensor:
        return gather(tensor.flatten(1), rows).view(-1, *tensor.shape[1:])

    return features.map_pooled(gathered).with_patches_of(features, rows.flatten())

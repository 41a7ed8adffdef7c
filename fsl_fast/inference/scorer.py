"""A head fitted to a support set, or to each of a batch of episodes. Every answer comes from one."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from fsl_fast._utils.caching import cached_property
from fsl_fast._utils.errors import DivergedError
from fsl_fast._utils.randomness import seeded_torch
from fsl_fast._utils.tensors import evaluating, own_tensors, set_tensors
from fsl_fast._utils.transfers import require
from fsl_fast.inference.support import FittedHead, InBlocks, InMemory, Support
from fsl_fast.methods.base import Method, ValidatedHead, Validation
from fsl_fast.methods.scores import Scores
from fsl_fast.store.features import Features

PROBES = 16  # queries on which a restored head is compared with the fitted one
COPIED_VALUES = 2**13  # the least that is assumed for a query's own copy of the support set
NOT_NUMBERS = "The method's answers are not numbers. Try options nearer to their defaults."


@dataclass
class Scorer:
    """Turns the features of queries into scores. Its head is fitted when it is first needed."""

    method: Method
    support: Support
    max_queries: int | None = None  # in a call of the head
    seed: int | None = None  # for a method that draws random numbers as it is fitted
    state: dict[str, Tensor] = field(default_factory=dict)  # what `head_state` gave, which then saves the fit
    validation: Validation | None = None  # for a method that validates itself

    @cached_property
    def head(self) -> FittedHead:
        if self.validated is not None:
            return self.validated
        restored = self._restored(self.state) if self.state else None
        return self._fit(self.support) if restored is None else restored

    @cached_property
    def validated(self) -> ValidatedHead | None:
        """The head, if its fit holds out examples."""
        if self.validation is None:
            return None
        support = self.support.whole()
        validation = replace(self.validation, state=self.state)
        with evaluating(self.method):
            return self.method.condition_validated(support.features, support.labels, support.num_classes, validation)

    @cached_property
    def unit_means(self) -> Tensor:
        return self.support.unit_means

    def scores(self, query: Features, *, with_similarity: bool = True) -> Scores:
        """Return the scores of queries that are of one episode after another."""
        head = self.head
        with evaluating(self.method):
            batches = [self.forward(head, batch, with_similarity) for batch in query.batches(self.max_queries)]
        scores = Scores.cat(batches)
        require(~scores.log_probs.isnan().any(), DivergedError(NOT_NUMBERS))
        return scores

    def forward(self, head: FittedHead, query: Features, with_similarity: bool = True) -> Scores:
        """Return the scores of one batch, with no checks. An exported graph holds this."""
        scores = self.method.apply_head(head, query, self.support.num_classes, self.support.episodes)
        if with_similarity and scores.similarity is None:
            return scores._replace(similarity=self._cosine_to_means(query))
        return scores

    def log_probs(self, query: Features) -> Tensor:
        """Return `[E, Q, classes]`, before any calibration."""
        return self.scores(query, with_similarity=False).log_probs.unflatten(0, (self.support.episodes, -1))

    def similarity(self, query: Features) -> Tensor:
        """Return the score behind "unknown" for each query. A softmax cannot tell that every class is far."""
        if not self.method.takes_patches:  # its head gives none, and so need not run
            return torch.cat([self._cosine_to_means(batch) for batch in query.batches(self.max_queries)])
        similarity = self.scores(query).similarity
        assert similarity is not None
        return similarity

    def without(self, indices: Tensor) -> Self:
        self._drop_head()
        support = self.support
        if isinstance(support, InBlocks) and support.moments is not None:
            return replace(self, support=support.with_moments_without(indices, self.method), state={})
        return replace(self, support=support.without(indices), state={})

    def head_state(self) -> dict[str, Tensor]:
        """Return the head's tensors, or none where it must be fitted again.

        That is so if it is a function, if it holds the support set itself, or if it keeps more than its tensors.
        """
        if self.validated is not None:
            return self.validated.state()
        state = own_tensors(self.head, self.method) if isinstance(self.head, nn.Module) else {}
        if not state or any(self._is_support(tensor) for tensor in state.values()):
            return {}
        state = {name: tensor.detach().clone() for name, tensor in state.items()}
        # Two heads differ most between classes, so each probe is the mean of two examples.
        probes = self.support.sample(PROBES).map_pooled(lambda rows: (rows + rows.roll(PROBES // 3, 0)) / 2)
        expected = self.log_probs(probes)
        self._drop_head()
        restored = replace(self, state={})
        head = self._restored(state)
        if head is not None:
            restored.head = head
            self.state = state if torch.allclose(restored.log_probs(probes), expected, rtol=1e-5, atol=1e-5) else {}
        return self.state

    def _cosine_to_means(self, query: Features) -> Tensor:
        rows = query.pooled
        rows = rows[None] if self.support.episodes == 1 else rows.unflatten(0, (self.support.episodes, -1))
        return max_cosine(rows, self.unit_means).flatten()

    def _is_support(self, tensor: Tensor) -> bool:
        if not isinstance(self.support, InMemory):
            return False
        return tensor.untyped_storage().data_ptr() == self.support.features.embedding.untyped_storage().data_ptr()

    def _fit(self, support: Support) -> FittedHead:
        seeded: AbstractContextManager = nullcontext()
        if self.seed is not None:
            seeded = seeded_torch(self.seed, support.sample(1).embedding.device)
        with evaluating(self.method), seeded:
            return support.condition(self.method)

    def _restored(self, state: dict[str, Tensor]) -> nn.Module | None:
        """Return a head that has this state, or None if none can take it.

        A fit to noise, with one example a class, gives the modules that then take the state.
        """
        num_classes = self.support.num_classes
        generator = torch.Generator().manual_seed(0)
        like = self.support.sample(num_classes)
        device = like.embedding.device
        noise = like.map_pooled(lambda rows: torch.rand(rows.shape, generator=generator).to(device))
        try:
            head = self._fit(InMemory(noise, torch.arange(num_classes).to(device), num_classes, self.support.backend))
        except Exception:  # a user's method may need more examples, and say so in any way
            return None
        if not isinstance(head, nn.Module) or own_tensors(head, self.method).keys() != state.keys():
            return None
        set_tensors(head, state)
        with torch.no_grad():
            return head.to(device)

    def _drop_head(self) -> None:
        """Forget the head before the method is fitted again. It may keep its fit in itself, and so spoil this one."""
        vars(self).pop("head", None)


def max_cosine(query: Tensor, means: Tensor) -> Tensor:
    """Return `[E, Q]`: each query's largest cosine to its episode's `[E, classes, D]` means."""
    cosines = functional.normalize(query, dim=-1) @ functional.normalize(means, dim=-1).mT
    return cosines.amax(-1)


def values_per_query(method: Method, rows: int, width: int, num_classes: int) -> int:
    """Return about how many values the method's head holds for each query of a call."""
    if method.copies_support:
        return max(rows * width, COPIED_VALUES)
    return num_classes + width if method.is_fused else rows

"""A head fitted to a support set, or to each of a batch of episodes. Every answer comes from one."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from fsl_fast._utils.errors import DivergedError
from fsl_fast._utils.randomness import seeded_torch
from fsl_fast._utils.tensors import evaluating, own_tensors, set_tensors
from fsl_fast._utils.transfers import require
from fsl_fast.inference.support import InMemory, Support, pooled
from fsl_fast.methods import check_log_probs
from fsl_fast.methods.base import Method
from fsl_fast.methods.parts.head import Classifier

PROBES = 16
COPIED_VALUES = 2**13  # the least that is assumed for a query's own copy of the support set
NOT_NUMBERS = "The head's answers are not numbers. Try options nearer to their defaults."


@dataclass
class Scorer:
    method: Method
    support: Support
    max_queries: int | None = None  # in a call of the head
    seed: int | None = None  # for a method that draws random numbers as it is fitted
    state: dict[str, Tensor] = field(default_factory=dict)  # what `head_state` gave, which then saves the fit

    @cached_property
    def head(self) -> Classifier:
        restored = self._restored(self.state) if self.state else None
        return self._fit(self.support) if restored is None else restored

    @cached_property
    def unit_means(self) -> Tensor:
        return self.support.unit_means

    def log_probs(self, query: Tensor) -> Tensor:
        """`[E, Q, classes]`, before any calibration."""
        head = self.head
        with evaluating(self.method):
            parts = [head(some) for some in self._batches(query)]
        check_log_probs(self.method, parts[0], self._batches(query)[0], self.support.num_classes)
        log_probs = parts[0] if len(parts) == 1 else torch.cat(parts, 1)
        require(~log_probs.isnan().any(), DivergedError(NOT_NUMBERS))
        return log_probs

    def similarity(self, query: Tensor) -> Tensor:
        """`[E, Q]`: the score behind "unknown". A softmax cannot tell that every class is far."""
        return torch.cat([max_cosine(some, self.unit_means) for some in self._batches(query)], 1)

    def without(self, indices: Tensor) -> Self:
        self._drop_head()
        return replace(self, support=self.support.without(indices), state={})

    def head_state(self) -> dict[str, Tensor]:
        """The head's tensors, or none where it must be fitted again: if it is a function, if it holds the support
        rows themselves, or if it is seen to keep more than its tensors."""
        state = own_tensors(self.head, self.method) if isinstance(self.head, nn.Module) else {}
        if not state or any(x is getattr(self.support, "rows", None) for x in state.values()):
            return {}
        some = self.support.sample(PROBES)
        probe = (some + some.roll(PROBES // 3, 1)) / 2  # between classes, two heads differ most
        state, expected = {key: x.detach().clone() for key, x in state.items()}, self.log_probs(probe)
        self._drop_head()
        if (restored := self._restored(state)) is not None:
            with evaluating(self.method):
                self.state = state if torch.allclose(restored(probe), expected, rtol=1e-5, atol=1e-5) else {}
        return self.state

    def _fit(self, support: Support) -> Classifier:
        seeded = nullcontext() if self.seed is None else seeded_torch(self.seed, support.sample(1).device)
        with evaluating(self.method), seeded:
            return support.condition(self.method)

    def _restored(self, state: dict[str, Tensor]) -> nn.Module | None:
        """A fit to noise, one row a class, gives the modules that then take `state`. None if they cannot."""
        like, num_classes = self.support.sample(1), self.support.num_classes
        noise = torch.rand(1, num_classes, *like.shape[2:], generator=torch.Generator().manual_seed(0)).to(like.device)
        try:
            head = self._fit(
                InMemory(noise, torch.arange(num_classes).to(like.device), num_classes, self.support.backend)
            )
        except Exception:  # a user's method may need more examples, and say so in any way
            return None
        if not isinstance(head, nn.Module) or own_tensors(head, self.method).keys() != state.keys():
            return None
        set_tensors(head, state)
        with torch.no_grad():
            return head.to(like.device)

    def _drop_head(self) -> None:
        """Before the method is fitted to something else: it may keep its fit in itself, and so spoil this head."""
        vars(self).pop("head", None)

    def _batches(self, query: Tensor) -> Sequence[Tensor]:
        return query.split(self.max_queries, 1) if self.max_queries else [query]


def max_cosine(query: Tensor, means: Tensor) -> Tensor:
    return (functional.normalize(pooled(query, means.shape[-1]), dim=-1) @ functional.normalize(means, dim=-1).mT).amax(
        -1
    )


def values_per_query(method: Method, rows: int, width: int, num_classes: int) -> int:
    """About what its head holds for each query of a call."""
    if method.copies_support:
        return max(rows * width, COPIED_VALUES)
    return num_classes + width if method.is_fused else rows

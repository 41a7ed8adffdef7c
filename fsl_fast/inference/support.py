"""A support set as a head is fitted to it: whole, or block by block where it does not fit in memory.

An image has one embedding, `[D]`, or one for each patch, `[P, D]`. Cosines between images are of their patches' means,
and leave out any features of other layers, which lie beyond `width`.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from fsl_fast._utils.transfers import to_device
from fsl_fast.methods.base import Method
from fsl_fast.methods.parts.head import Classifier, one_hot
from fsl_fast.store.embeddings import Embeddings
from fsl_kernels import in_blocks, ops


@dataclass(frozen=True)
class InMemory:
    rows: Tensor  # [E, S, ...]
    labels: Tensor  # [S], which the episodes share; or [E, S], with −1 for padding
    num_classes: int
    backend: str
    width: int | None = None

    def without(self, indices: Tensor) -> Self:
        """Leave out these examples, none of which may be named twice."""
        is_out = self.labels.new_zeros(self.rows.shape[1], dtype=torch.bool).index_fill(
            0, indices.to(self.labels.device), True
        )
        if self.labels.ndim == 2:  # a class keeps its only example
            counts = one_hot(self.labels, self.num_classes).sum(1).gather(1, self.labels.clamp(min=0))
            return replace(self, labels=self.labels.masked_fill(is_out & (counts > 1), -1))
        # The number that is kept is known. With `nonzero`, the host would wait for a GPU to count them.
        kept = is_out.argsort(stable=True)[: len(is_out) - len(indices)]
        return replace(self, rows=self.rows.index_select(1, kept), labels=self.labels[kept])

    def sample(self, count: int) -> Tensor:
        return self.rows[:, _spread(self.rows.shape[1], count)]

    def condition(self, method: Method) -> Classifier:
        return method.condition(self.rows, self.labels, self.num_classes)

    @cached_property
    def unit_means(self) -> Tensor:
        """`[E, classes, D]`: the class means of the rows at unit length."""
        rows = functional.normalize(pooled(self.rows, self.width), dim=-1)
        return ops.prototypes(rows, self.labels, self.num_classes, backend=self.backend)

    def nearest(self, query: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """The cosines and the indices of each query's k nearest rows, `[E, Q, k]`."""
        rows, query, k = pooled(self.rows, self.width), pooled(query, self.width), min(k, self.rows.shape[1])
        if self.labels.ndim == 2:
            return ops.prepare(rows, self.labels, self.num_classes, backend=self.backend).nearest(query, k)
        return ops.nearest(query, rows, k, backend=self.backend)


@dataclass(frozen=True)
class InBlocks:
    """One episode, with the members of `InMemory`. It is what a method gets as `Blocks`."""

    stored: Embeddings
    unpack: Callable[[Tensor], Tensor]  # from stored rows to support embeddings on the device
    labels: Tensor
    num_classes: int
    backend: str
    width: int | None = None

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        for span, stored in self.stored.blocks(keep_half=True):
            rows = self.unpack(stored)
            yield rows if rows.is_cpu else rows.float(), to_device(self.labels[span], rows.device)

    def prototypes(self, *, normalise: bool) -> Tensor:
        if normalise and self.width is None:
            return self.unit_means[0]
        return in_blocks.prototypes(self, self.num_classes, normalise=normalise, backend=self.backend)

    def without(self, indices: Tensor) -> Self:
        return replace(self, labels=self.labels.index_fill(0, indices, -1))

    def sample(self, count: int) -> Tensor:
        return self.unpack(self.stored.take(_spread(len(self.labels), count)))[None]

    def condition(self, method: Method) -> Classifier:
        # A parent's `condition_on_blocks` would fit another head than the one that a subclass has defined since.
        own = next(x for x in type(method).mro() if vars(x).keys() & {"condition", "classifier", "condition_on_blocks"})
        if "condition_on_blocks" in vars(own) and (head := method.condition_on_blocks(self, self.num_classes)):
            return head
        kept = (self.labels >= 0).nonzero()[:, 0]
        rows = self.unpack(self.stored.take(kept))
        return method.condition(rows[None], self.labels[kept].to(rows.device), self.num_classes)

    @cached_property
    def unit_means(self) -> Tensor:
        return in_blocks.prototypes(self._pooled(), self.num_classes, normalise=True, backend=self.backend)[None]

    def nearest(self, query: Tensor, k: int) -> tuple[Tensor, Tensor]:
        k, query = min(k, len(self.labels)), pooled(query, self.width)[0]
        cosines, indices = in_blocks.nearest(query, self._pooled(), k, metric="cosine", backend=self.backend)
        return cosines[None], indices[None]

    def _pooled(self) -> Iterator[tuple[Tensor, Tensor]]:
        return ((pooled(rows[None], self.width)[0], labels) for rows, labels in self)


Support: TypeAlias = InMemory | InBlocks


def pooled(rows: Tensor, width: int | None) -> Tensor:
    """`[E, N, D]`: one embedding for each image. MAML's rows are the images themselves."""
    return rows.mean(2) if rows.ndim == 4 else rows.flatten(2)[..., :width]


def _spread(total: int, count: int) -> Tensor:
    return torch.arange(count) * total // count

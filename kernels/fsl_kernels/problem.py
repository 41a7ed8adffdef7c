"""What the public functions hand to a backend, and what comes back."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Task(NamedTuple):
    """What is asked for, with the labels as the caller gave them."""

    labels: Tensor  # an integer for each row; for attention a vector of floats, its values
    targets: Tensor | None  # None unless it is a loss
    metric: str
    reduction: str = "none"
    num_classes: int = 0  # 0 where labels may have any value; for attention, the length of a row's values
    prototypes: bool = False  # whether to score the class means
    leave_out_self: bool = False
    terms: Tensor | None = None  # a prepared support set's, as are the groups
    groups: Sequence[Tensor] = ()

    @property
    def values(self) -> Tensor | None:
        """Attention's values, or None for any other operation."""
        return self.labels if self.labels.is_floating_point() else None


class Problem(NamedTuple):
    """A batch of episodes, with its arguments checked.

    A backend's primitive is `class_lse(problem)`: for each query, the log-sum-exp of its scores in each class, not
    normalised. With `targets` there are two classes a query, its target and the rest. Results for parts of a support
    set merge by `logaddexp`, provided that the parts share one `centre`.

    With `values` it is attention. All rows are then in class 0, and `num_classes` is the length of a row's values.
    """

    query: Tensor  # [E, Q, D]
    support: Tensor  # [E, S, D]
    labels: Tensor  # [E, S], int64; negative for padding
    targets: Tensor | None = None  # [E, Q], int64; negative to ignore
    centre: Tensor | None = None  # [E, D]: the origin for squared distances
    learned_scale: Tensor | None = None  # 0-d; takes the place of fixed_scale
    terms: Tensor | None = None  # a prepared support set's factor or bias for each row, in its backend's own form
    values: Tensor | None = None  # [E, S, V]
    groups: Sequence[Tensor] = ()  # a prepared support set's grouping by class, in its backend's own form
    fixed_scale: float = 1.0
    metric: str = "cosine"
    backend: str = "blocked"
    num_classes: int = 0  # not needed, and 0, for the matching loss
    rows_are_classes: bool = False  # row j is the only one of class j: prototypes
    leave_out_self: bool = False  # query i skips row i, and is not counted if it has no partner: NCA

    @property
    def scale(self) -> Tensor | float:
        return self.fixed_scale if self.learned_scale is None else self.learned_scale

    def task(self, reduction: str) -> Task:
        return Task(
            labels=self.labels if self.values is None else self.values,
            targets=self.targets,
            metric=self.metric,
            reduction=reduction,
            num_classes=self.num_classes,
            leave_out_self=self.leave_out_self,
            terms=self.terms,
            groups=self.groups,
        )

    @property
    def result_dtype(self) -> torch.dtype:
        return result_dtype(self.query, self.support)

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        """Episodes, queries, support rows and dimensions."""
        return self.query.shape[0], self.query.shape[1], self.support.shape[1], self.query.shape[2]


class Saved(NamedTuple):
    """All that the backward pass is given, since it computes the scores again. None reaches it as an empty tensor."""

    # [E, Q, classes]. Unless the backend has `kept` them, a loss has [E, Q, 2], and attention has [E, Q, V + 2]: its
    # result, the largest score, and the sum of exp(score − that).
    lse: Tensor | None = None
    divisor: Tensor | None = None  # 0-d: what a loss was divided by
    kept: Tensor | None = None  # whatever else the backend needs, in its own form


class Needs(NamedTuple):
    """Which gradients are wanted."""

    query: bool
    support: bool
    scale: bool
    values: bool


Gradients = tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None]  # in the order of Needs


class Prototypes(NamedTuple):
    means: Tensor  # [E, C, D], less the origin if one was given
    counts: Tensor  # [E, C]
    labels: Tensor  # [E, C]: an empty class is padding


class Prepared(NamedTuple):
    """A support set sorted by class. `shift` has been taken off its rows, and must be taken off each query."""

    rows: Tensor
    labels: Tensor
    order: Tensor  # [E, S]: where each row stood before sorting
    shift: Tensor | None
    centre: Tensor | None
    terms: Tensor | None
    groups: Sequence[Tensor]


def result_dtype(*tensors: Tensor) -> torch.dtype:
    for tensor in tensors:  # a generator would cost a twentieth of an episode
        if tensor.dtype is torch.float64:
            return torch.float64
    return torch.float32


def sum_dtype(rows: Tensor, terms: int) -> torch.dtype:
    """Return the dtype in which to add up to `terms` rows.

    A running float32 sum of 100,000 loses three digits, but Apple's GPUs lack float64.
    """
    return torch.float64 if terms > 256 and rows.device.type != "mps" else result_dtype(rows)


def slices(length: int, step: int) -> Iterator[slice]:
    step = max(step, 1)
    for start in range(0, length, step):
        yield slice(start, min(start + step, length))


def chunks(episodes: int, rows: int, max_rows: int) -> Iterator[tuple[slice, slice]]:
    """Cut `[episodes, rows]` into contiguous chunks: several whole episodes, or a part of one."""
    for some_episodes in slices(episodes, max_rows // max(rows, 1)):
        for some_rows in slices(rows, max_rows):
            yield some_episodes, some_rows


def flat_index(index: Tensor, count: int) -> Tensor:
    """Turn `[e, n]` indices below `count` into indices of the episodes laid end to end."""
    if len(index) == 1:
        return index[0]
    return (index + torch.arange(len(index), device=index.device)[:, None] * count).flatten()


def take_rows(rows: Tensor, positions: Tensor) -> Tensor:
    """Return `rows[e, positions[e]]` for each episode. It copies whole rows, where `gather` goes value by value."""
    _, count, width = rows.shape
    return rows.reshape(-1, width).index_select(0, flat_index(positions, count)).view(*positions.shape, width)

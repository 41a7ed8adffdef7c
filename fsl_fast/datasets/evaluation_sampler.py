"""The episodes of a test. They may differ in way and shots, and their classes in the number of queries."""

import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, TypeAlias

import torch
from torch import Tensor

from fsl_fast._utils.errors import InputError, check_count, check_positive
from fsl_fast._utils.randomness import random_bits, stream_key
from fsl_fast._utils.transfers import to_device
from fsl_fast.datasets.episodes import EpisodeSampler, episode_labels, fitting_way
from fsl_fast.datasets.images import ImageSet

Size: TypeAlias = int | str | range | tuple[int, int]  # one number, or the least and the most: (5, 20) or "5-20"
DEFAULT_WAY, DEFAULT_QUERY = 5, 15
MAX_CAPPED = 0.05  # the share of episodes in which a class may run out of queries, with no word of it


@dataclass(frozen=True)
class Batch:
    """Episodes of one way, as rows of the data set. Labels and targets lack the first axis where all share them."""

    classes: Tensor  # [E, way]: the data set's class ids
    support: Tensor  # [E, S]; at zero shots, the class ids
    labels: Tensor  # [E, S], with −1 for padding
    query: Tensor  # [E, Q]
    targets: Tensor  # [E, Q]

    def without_padding(self) -> "Batch":
        """Of one episode."""
        kept = self.labels.flatten() >= 0
        return replace(self, support=self.support[:, kept], labels=self.labels.flatten()[kept])


class EvaluationSampler(EpisodeSampler):
    """`way` and `shot` are the most that an episode has. A `way` or `query` that is not given shrinks to the data.

    An episode's classes and support images come from the same draw whatever is varied, so results pair up.
    """

    def __init__(
        self,
        images: ImageSet,
        *,
        way: Size | None = None,
        shot: Size | None = None,
        query: int | None = None,
        imbalance: float | None = None,
        seed: int = 0,
        default_way: int = DEFAULT_WAY,
    ) -> None:
        is_zero_shot = images.metadata is not None
        self.min_shot, shot = _bounds("shot", int(not is_zero_shot) if shot is None else shot, int(not is_zero_shot))
        if is_zero_shot and shot:
            raise InputError("A zero-shot model takes no support images. Leave --shot out.")
        usual = min(DEFAULT_QUERY, min((count - shot for count in images.counts if count > shot), default=1))
        check_count("query", usual if query is None else query)
        way = fitting_way(images.counts, default_way, shot + (query or usual)) if way is None else way
        self.min_way, way = _bounds("way", way, 2)
        share = 0.0
        if imbalance is not None:
            check_positive("imbalance", imbalance)
            capped = partial(_share_capped, [count - shot for count in images.counts], way, imbalance)
            query = query or next((x for x in range(usual, 1, -1) if capped(x) <= MAX_CAPPED), 1)
            share = capped(query)
        super().__init__(images, way, shot, query or usual, seed=seed)
        self.imbalance, self.is_capped = imbalance, share > MAX_CAPPED
        if self.is_capped:
            warnings.warn(
                f"In about {share:.0%} of the episodes a class has fewer images than --imbalance asks of it, "
                "so they are more even than they should be. Lower --query, or raise --imbalance.",
                stacklevel=1,
            )

    @property
    def is_varied(self) -> bool:
        return (self.min_way, self.min_shot, self.imbalance) != (self.way, self.shot, None)

    def by_way(self, count: int) -> list[Tensor]:
        """The numbers of the first `count` episodes, on the CPU, in groups that can share a batch."""
        numbers = torch.arange(count)
        if self.min_way == self.way:
            return [numbers]
        ways = self._uniform("ways", numbers, 1, self.min_way, self.way)[:, 0]
        return [numbers[ways == way] for way in ways.unique()]

    def batch(self, numbers: Tensor) -> Batch:
        """Draw episodes of one group. Given their numbers on the CPU, it never waits for the device."""
        on_device = to_device(numbers, self.device)
        if not self.is_varied:
            rows, classes = self.indices(on_device)
            support = rows[..., : self.shot].flatten(1) if self.shot else classes
            return Batch(classes, support, self._labels, rows[..., self.shot :].flatten(1), self._targets)
        way = int(self._uniform("ways", numbers[:1], 1, self.min_way, self.way))
        most_queries = way * self.query if self.imbalance else self.query
        rows, classes = (x[:, :way] for x in self._draw(on_device, min(self.shot + most_queries, self._largest)))
        support, queries = rows.tensor_split([self.shot], 2)
        labels, targets = self._labels[: way * max(self.shot, 1)], self._targets[: way * self.query]
        if self.min_shot < self.shot:
            shots = self._uniform("shots", on_device, way, self.min_shot, self.shot)
            labels = labels.where((torch.arange(self.shot, device=self.device) < shots[..., None]).flatten(1), -1)
        if self.imbalance:
            counts = self._query_counts(numbers, self._counts[classes] - self.shot)
            # Each class's first `counts` queries follow one another.
            ends = counts.cumsum(1)
            places = torch.arange(way * self.query, device=self.device).repeat(len(numbers), 1)
            targets = torch.searchsorted(ends, places, right=True)
            ranks = places - (ends - counts).gather(1, targets)
            queries = queries.flatten(1).gather(1, targets * queries.shape[2] + ranks)
        return Batch(
            classes, support.flatten(1) if self.shot else classes, labels, queries.reshape(len(numbers), -1), targets
        )

    @cached_property
    def _labels(self) -> Tensor:
        return episode_labels(self.way, max(self.shot, 1), self.device)

    @cached_property
    def _targets(self) -> Tensor:
        return episode_labels(self.way, self.query, self.device)

    def _uniform(self, purpose: str, numbers: Tensor, count: int, least: int, most: int) -> Tensor:
        return random_bits(stream_key(purpose, self.seed), numbers, count) % (most - least + 1) + least

    def _query_counts(self, numbers: Tensor, available: Tensor) -> Tensor:
        """`[E, way]`, in proportions from a Dirichlet distribution. What a class lacks, the others make up."""
        from scipy.special import gammaincinv  # slow to import

        assert self.imbalance is not None
        way = available.shape[1]
        bits = random_bits(stream_key("imbalance", self.seed), numbers.cpu(), 2 * way)
        first, second = ((bits >> 11).double() / 2**53 + 0.5).chunk(2, 1)
        # Gamma(a) is Gamma(a + 1) · U^(1/a), whose logarithm does not underflow for a small a.
        log_gammas = (
            torch.from_numpy(gammaincinv(self.imbalance + 1, first.numpy())).log() + second.log() / self.imbalance
        )
        # Sainte-Laguë's rounding: a class's nth query has the priority gamma / (n − ½), and the highest are taken.
        seats = torch.arange(way * self.query)
        # A GPU's logarithm may round differently, and every device must draw the same episodes.
        priorities = to_device(log_gammas, self.device)[..., None] - to_device((seats + 0.5).log(), self.device)
        priorities.masked_fill_(to_device(seats, self.device) >= available[..., None], -torch.inf)
        winners = priorities.flatten(1).topk(len(seats)).indices // len(seats)
        return winners.new_zeros(len(winners), way).scatter_add_(1, winners, torch.ones_like(winners))


def _share_capped(available: Sequence[int], way: int, imbalance: float, query: int) -> float:
    """About how many episodes would ask a class for more queries than it has. One class's share is Beta-distributed."""
    from scipy.special import betaincc  # slow to import

    limits = [min((count + 0.5) / (way * query), 1) for count in available if count >= query] or [1]
    return min(way * float(betaincc(imbalance, (way - 1) * imbalance, limits).mean()), 1.0)


def _bounds(name: str, size: Any, minimum: int) -> tuple[int, int]:
    if isinstance(size, str):
        if not (match := re.fullmatch(r"\s*(\d+)\s*(?:(?:-|–|\.\.|:)\s*(\d+)\s*)?", size)):
            raise InputError(f"{name} must be a number or a range such as 5-20, not {size!r}.")
        size = int(match[1]), int(match[2] or match[1])
    if isinstance(size, range) and size and size.step == 1:
        size = size[0], size[-1]
    least, most = size if isinstance(size, tuple) and len(size) == 2 else (size, size)
    check_count(name, least, minimum)
    check_count(name, most, 0)
    if most < least:
        raise InputError(f"{name} must be a range from the least to the most, not {least}-{most}.")
    return least, most

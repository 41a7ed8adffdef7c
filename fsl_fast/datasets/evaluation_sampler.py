"""The episodes of a test. They may differ in way and shots, and their classes in the number of queries."""

import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import torch
from torch import Tensor

from fsl_fast._utils.caching import cached_property
from fsl_fast._utils.errors import InputError, check_count, check_positive
from fsl_fast._utils.randomness import random_bits, stream_key
from fsl_fast._utils.transfers import to_device
from fsl_fast.datasets.deals import fitting_shape, usable_counts
from fsl_fast.datasets.episodes import EpisodeSampler, episode_labels, fitting_way
from fsl_fast.datasets.images import ImageSet

Size: TypeAlias = int | str | range | tuple[int, int]  # one number, or the least and the most: (5, 20) or "5-20"
DEFAULT_WAY = 5
DEFAULT_QUERY = 15
MAX_CAPPED = 0.05  # the share of episodes in which a class may run out of queries without a warning


@dataclass(frozen=True)
class Batch:
    """Episodes of one way, as rows of the data set. Labels and targets lack the first axis where all share them."""

    classes: Tensor  # [E, way]: the data set's class ids
    support: Tensor  # [E, S]; at zero shots, the class ids
    labels: Tensor  # [E, S], with −1 for padding
    query: Tensor  # [E, Q]
    targets: Tensor  # [E, Q]

    def without_padding(self) -> "Batch":
        """Return a batch of one episode without the support rows that are padding."""
        kept = self.labels.flatten() >= 0
        return replace(self, support=self.support[:, kept], labels=self.labels.flatten()[kept])


class EvaluationSampler(EpisodeSampler):
    """A sampler whose episodes may vary in their way, their shots and the balance of their queries.

    The attributes `way` and `shot` are the most that an episode has. A `way` or `query` that is not given shrinks to
    fit the data. `imbalance` is the concentration of the Dirichlet distribution of the queries' classes.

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
        fewest_shots = 0 if is_zero_shot else 1
        self.min_shot, shot = _bounds("shot", fewest_shots if shot is None else shot, fewest_shots)
        if is_zero_shot and shot:
            raise InputError("A zero-shot model takes no support images. Leave --shot out.")

        counts = usable_counts(images, shot)
        spare_counts = [count - shot for count in counts]  # what each class has left for queries
        fewest_spare = min((count for count in spare_counts if count > 0), default=1)
        default_query = min(DEFAULT_QUERY, fewest_spare)
        if query is not None:
            check_count("query", query)
        has_way, has_query = way is not None, query is not None
        if way is None:
            way = fitting_way(counts, default_way, shot + (query or default_query))
        self.min_way, way = _bounds("way", way, 2)

        share = 0.0
        if imbalance is not None:
            check_positive("imbalance", imbalance)
            if query is None:
                query = _most_uncapped_queries(spare_counts, way, imbalance, default_query)
            share = _share_capped(spare_counts, way, imbalance, query)
        way, query = fitting_shape(
            images, way, shot, query or default_query, seed, keeps_way=has_way, keeps_query=has_query
        )
        self.min_way = min(self.min_way, way)
        super().__init__(images, way, shot, query, seed=seed)
        self.imbalance = imbalance
        self.is_capped = share > MAX_CAPPED
        if self.is_capped:
            warnings.warn(
                f"In about {share:.0%} of the episodes a class has fewer images than --imbalance asks of it, "
                "so they are more even than they should be. Lower --query, or raise --imbalance.",
                stacklevel=1,
            )

    @property
    def is_varied(self) -> bool:
        return self.min_way != self.way or self.min_shot != self.shot or self.imbalance is not None

    def by_way(self, count: int) -> list[Tensor]:
        """Return the numbers of the first `count` episodes, on the CPU, in groups that can share a batch."""
        numbers = torch.arange(count)
        if self.min_way == self.way:
            return [numbers]
        ways = self._uniform("ways", numbers, 1, self.min_way, self.way)[:, 0]
        return [numbers[ways == way] for way in ways.unique()]

    def batch(self, numbers: Tensor) -> Batch:
        """Draw episodes of one group. Given their numbers on the CPU, it never waits for the device."""
        on_device = to_device(numbers, self.device)
        if self.is_varied:
            return self._varied_batch(numbers, on_device)
        rows, classes = self.indices(on_device)
        support = rows[..., : self.shot].flatten(1) if self.shot else classes
        return Batch(classes, support, self._labels, rows[..., self.shot :].flatten(1), self._targets)

    def _varied_batch(self, numbers: Tensor, on_device: Tensor) -> Batch:
        """Draw the largest episodes that there can be, and cut them down. `on_device` is a copy of `numbers`."""
        way = int(self._uniform("ways", numbers[:1], 1, self.min_way, self.way))
        most_queries = way * self.query if self.imbalance else self.query
        rows, classes = self._draw(on_device, min(self.shot + most_queries, self._largest_count))
        rows, classes = rows[:, :way], classes[:, :way]
        support, queries = rows.tensor_split([self.shot], 2)
        labels = self._labels[: way * max(self.shot, 1)]
        targets = self._targets[: way * self.query]
        if self.min_shot < self.shot:
            shots = self._uniform("shots", on_device, way, self.min_shot, self.shot)
            is_kept = torch.arange(self.shot, device=self.device) < shots[..., None]
            labels = labels.where(is_kept.flatten(1), -1)
        if self.imbalance:
            spare = self._counts[classes] - self.shot if self.deals is None else self.deals.spare(on_device, classes)
            counts = self._query_counts(numbers, spare)
            # Each class's first `counts` queries follow one another.
            ends = counts.cumsum(1)
            places = torch.arange(way * self.query, device=self.device).repeat(len(numbers), 1)
            targets = torch.searchsorted(ends, places, right=True)
            ranks = places - (ends - counts).gather(1, targets)
            queries = queries.flatten(1).gather(1, targets * queries.shape[2] + ranks)
        support = support.flatten(1) if self.shot else classes
        return Batch(classes, support, labels, queries.reshape(len(numbers), -1), targets)

    @cached_property
    def _labels(self) -> Tensor:
        return episode_labels(self.way, max(self.shot, 1), self.device)

    @cached_property
    def _targets(self) -> Tensor:
        return episode_labels(self.way, self.query, self.device)

    def _uniform(self, purpose: str, numbers: Tensor, count: int, least: int, most: int) -> Tensor:
        """Return `count` whole numbers from `least` to `most` for each episode."""
        return random_bits(stream_key(purpose, self.seed), numbers, count) % (most - least + 1) + least

    def _query_counts(self, numbers: Tensor, available: Tensor) -> Tensor:
        """Return each class's number of queries, `[E, way]`, in proportions from a Dirichlet distribution.

        No class gives more than it has `available`. What it lacks, the others make up.
        """
        from scipy.special import gammaincinv  # slow to import

        assert self.imbalance is not None
        way = available.shape[1]
        bits = random_bits(stream_key("imbalance", self.seed), numbers.cpu(), 2 * way)
        quantiles, uniforms = ((bits >> 11).double() / 2**53 + 0.5).chunk(2, 1)
        # Gamma(a) is Gamma(a + 1) · U^(1/a), whose logarithm does not underflow for a small a.
        larger_gammas = torch.from_numpy(gammaincinv(self.imbalance + 1, quantiles.numpy()))
        log_gammas = larger_gammas.log() + uniforms.log() / self.imbalance
        # Sainte-Laguë's rounding: a class's nth query has the priority gamma / (n − ½), and the highest are taken.
        seats = torch.arange(way * self.query)
        # A GPU's logarithm may round differently, and every device must draw the same episodes.
        priorities = to_device(log_gammas, self.device)[..., None] - to_device((seats + 0.5).log(), self.device)
        priorities.masked_fill_(to_device(seats, self.device) >= available[..., None], -torch.inf)
        winners = priorities.flatten(1).topk(len(seats)).indices // len(seats)
        return winners.new_zeros(len(winners), way).scatter_add_(1, winners, torch.ones_like(winners))


def _most_uncapped_queries(available: Sequence[int], way: int, imbalance: float, limit: int) -> int:
    """Return the most queries a class, up to `limit`, with which a class seldom runs out of images."""
    for query in range(limit, 1, -1):
        if _share_capped(available, way, imbalance, query) <= MAX_CAPPED:
            return query
    return 1


def _share_capped(available: Sequence[int], way: int, imbalance: float, query: int) -> float:
    """Estimate the share of episodes that would ask a class for more queries than it has.

    Under a Dirichlet distribution, one class's share of the queries is Beta-distributed.
    """
    from scipy.special import betaincc  # slow to import

    limits = [min((count + 0.5) / (way * query), 1) for count in available if count >= query] or [1]
    return min(way * float(betaincc(imbalance, (way - 1) * imbalance, limits).mean()), 1.0)


def _bounds(name: str, size: Any, minimum: int) -> tuple[int, int]:
    """Return the least and the most that a `Size` allows."""
    if isinstance(size, str):
        match = re.fullmatch(r"\s*(\d+)\s*(?:(?:-|–|\.\.|:)\s*(\d+)\s*)?", size)
        if not match:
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

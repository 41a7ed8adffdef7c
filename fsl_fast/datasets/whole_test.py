"""Episodes that are tested on all the images that are left, or on a test set of their own."""

import numpy as np
import torch
from torch import Tensor

from fsl_fast._utils.errors import InputError, check_count, listed
from fsl_fast._utils.randomness import random_bits, stream_key
from fsl_fast._utils.tensors import ranks_in_class
from fsl_fast.datasets.episodes import EpisodeSampler, episode_labels
from fsl_fast.datasets.evaluation_sampler import Batch
from fsl_fast.datasets.images import ImageSet, row_classes


class WholeTestSampler:
    """A sampler with the attributes of `EvaluationSampler`. Its episodes differ in size, so a batch holds one.

    `test_classes` has the class of each image of a separate test set. Without one, the queries are the images that are
    not in the support set. A `query` of None takes all of them. `embedded_rows` are the rows of `images` that have
    features, if not all do, and a batch's support set counts among those.

    An episode's support set holds that of the same episode at fewer shots. That is not so where the images have groups
    and give the queries too. Those are then the images of the groups that the support set lacks.
    """

    imbalance = None
    is_capped = False

    def __init__(
        self,
        images: ImageSet,
        *,
        way: int,
        shot: int,
        query: int | None,
        seed: int,
        test_classes: Tensor | None = None,
        embedded_rows: Tensor | None = None,
    ) -> None:
        check_count("way", way, minimum=2)
        check_count("shot", shot, minimum=0)
        if query is not None:
            check_count("query", query)
        self.data = images
        self.device = images.images.device
        self.way = self.min_way = way
        self.shot = self.min_shot = shot
        self.seed = seed
        self._max_query = query
        self._row_classes = row_classes(images)
        self._test_classes = test_classes
        self._embedded_rows = embedded_rows

        counts = torch.tensor(images.counts)
        # A class with no queries is still a wrong answer, and leaving out a small one would make the test easier.
        small = [f"{name} ({count})" for name, count in zip(images.names, images.counts, strict=True) if count < shot]
        if small:
            raise InputError(f"These classes have fewer than {shot} images: {listed(small)}. Lower --shot.")
        available = counts - shot if test_classes is None else test_classes.bincount(minlength=len(counts))  # queries
        if not available.any():
            raise InputError(f"With --shot {shot}, no image is left to test on. Lower --shot, or give --test.")
        self._classes = torch.arange(len(counts)) if way == len(counts) else available.nonzero()[:, 0]
        if len(self._classes) < way:
            raise InputError(f"{way}-way episodes need {way} classes to test, and there are {len(self._classes)}.")
        queries = available[self._classes].clamp(max=query or int(available.max()))
        self.query = max(round(queries.double().mean().item()), 1)  # of a class, on average

        self._grouped = None
        if images.groups is not None and test_classes is None and shot:
            self._grouped = EpisodeSampler(images, way, shot, 1, seed=seed)
            self._groups = torch.from_numpy(np.unique(images.groups, return_inverse=True)[1])
            self.query = max(round(self.batch(torch.tensor([0])).query.numel() / way), 1)

    def by_way(self, count: int) -> list[Tensor]:
        """Return the numbers of the first `count` episodes, which all have one way."""
        return [torch.arange(count)]

    def batch(self, numbers: Tensor) -> Batch:
        """Draw the one episode of these numbers."""
        (number,) = numbers.cpu()
        if self._grouped is None:
            classes, ranks = self._draw(number)
        else:
            classes, ranks = self._draw_by_group(self._grouped, number)
        label_of_class = torch.full((len(self.data.counts),), -1)
        label_of_class[classes] = torch.arange(self.way)

        labels = label_of_class[self._row_classes]
        support = ((labels >= 0) & (ranks >= 0) & (ranks < self.shot)).nonzero()[:, 0]
        if self._embedded_rows is not None:
            support = torch.searchsorted(self._embedded_rows, support)

        if self._test_classes is None:
            targets, query_ranks = labels, ranks - self.shot
        else:
            targets = label_of_class[self._test_classes]
            query_ranks = _random_ranks(self._test_classes, "queries", self.seed, number)
        is_query = (targets >= 0) & (query_ranks >= 0) & (query_ranks < (self._max_query or len(targets)))
        query = is_query.nonzero()[:, 0]

        return Batch(
            classes=classes[None].to(self.device),
            support=(support if self.shot else classes)[None].to(self.device),
            labels=episode_labels(self.way, max(self.shot, 1), self.device),
            query=query[None].to(self.device),
            targets=targets[query].to(self.device),
        )

    def _draw(self, number: Tensor) -> tuple[Tensor, Tensor]:
        """Return the episode's classes, and each row's place in its class. The first `shot` are the examples."""
        order = random_bits(stream_key("classes", self.seed), number, len(self._classes)).argsort()
        classes = self._classes[order[: self.way]].sort().values
        return classes, _random_ranks(self._row_classes, "support", self.seed, number)

    def _draw_by_group(self, sampler: EpisodeSampler, number: Tensor) -> tuple[Tensor, Tensor]:
        """Return classes and places as `_draw` does. The other rows of an example's group have the place −1."""
        rows, classes = sampler.indices(number)
        support = rows[0, :, : self.shot].cpu()
        is_query = ~torch.isin(self._groups, self._groups[support])
        ranks = torch.full_like(self._groups, -1)
        ranks[is_query] = self.shot + _random_ranks(self._row_classes[is_query], "queries", self.seed, number)
        ranks[support] = torch.arange(self.shot)
        return classes[0].cpu().sort().values, ranks


def support_rows(images: ImageSet, shot: int, episodes: int, seed: int) -> Tensor:
    """Return the rows that any of the first episodes may take into its support set, at up to that many shots."""
    classes = row_classes(images)
    is_taken = torch.zeros_like(classes, dtype=torch.bool)
    for number in torch.arange(episodes):
        is_taken |= _random_ranks(classes, "support", seed, number) < shot
        if is_taken.all():
            break
    return is_taken.nonzero()[:, 0]


def _random_ranks(classes: Tensor, purpose: str, seed: int, number: Tensor) -> Tensor:
    """Return each row's place in a random order of its class, which the episode's number decides."""
    order = random_bits(stream_key(purpose, seed), number, len(classes)).argsort()
    return torch.empty_like(classes).scatter_(0, order, ranks_in_class(classes[order]))

"""Drawing episodes, on the device that holds the images."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fsl_fast._utils.arguments import as_python
from fsl_fast._utils.errors import InputError, check_count, listed
from fsl_fast._utils.randomness import INCREMENT, draw, random_bits, stream_key, stream_starts
from fsl_fast.datasets.deals import Deals
from fsl_fast.datasets.images import ImageSet, as_float
from fsl_fast.datasets.sources import DataSource, load_data

FEW_IMAGES_HINT = "For a few images of your own, there are 'fslfast predict' and 'fslfast eval --support'."


@dataclass(frozen=True)
class Episodes:
    """A batch of episodes, as `EpisodeSampler.sample` returns it and a method's `loss` takes it.

    Attributes
    ----------
    images : Tensor of shape [episodes, way, shot + query, ...]
        The images, in float32. The first `shot` of a class are its support, and the rest its queries.
    classes : Tensor of shape [episodes, way]
        The data set's id of each class.
    shot : int
        The number of support images of each class.
    seeds : Tensor of shape [episodes]
        An int64 for each episode, for a method's own random choices.
    metadata : Tensor of shape [episodes, way, width], or None
        At zero shots, the vector that is each class's one support row.
    way : int
        The number of classes in an episode.
    labels : Tensor of shape [way * shot]
        The class of each support row, from 0 to way − 1. It is the same for every episode.
    targets : Tensor of shape [way * query]
        The class of each query, likewise.

    Examples
    --------
    >>> from fsl_fast import EpisodeSampler
    >>> episodes = EpisodeSampler("glyphs", way=3, shot=1, query=2).sample(range(8))
    >>> episodes.images.shape
    torch.Size([8, 3, 3, 1, 28, 28])
    >>> episodes.targets
    tensor([0, 0, 1, 1, 2, 2])
    """

    images: Tensor
    classes: Tensor
    shot: int
    seeds: Tensor
    metadata: Tensor | None = None

    @property
    def way(self) -> int:
        return self.images.shape[1]

    @property
    def labels(self) -> Tensor:
        """The class of each support row within its episode, as `[way * shot]`."""
        return episode_labels(self.way, max(self.shot, 1), self.images.device)

    @property
    def targets(self) -> Tensor:
        """The class of each query within its episode, as `[way * query]`."""
        return episode_labels(self.way, self.images.shape[2] - self.shot, self.images.device)


class EpisodeSampler:
    """A source of random episodes, for a training loop of your own.

    An episode has `way` different classes and `shot + query` different images of each, all equally likely. The sampler
    has no state: episode number n depends on the data, the shape, `seed`, `rank` and n alone.

    Parameters
    ----------
    data : str, Path or Dataset
        A data set's name or path, or a Dataset of (image, label) pairs. Classes with too few images are left out, with
        a warning.
    way : int
        The number of classes in an episode.
    shot : int
        The number of support images of each class.
    query : int
        The number of queries of each class.
    split : {"train", "val", "test", "trainval", "all"}, optional
        The classes to draw from. The default is "train", or "all" for a Dataset, which has no splits.
    groups : sequence or str, optional
        The part, patient or slide that each image shows, as for `evaluate`. No group is then in both the support set
        and the queries of an episode.
    seed : int, default=0
        It decides the sequence of episodes.
    rank : int, default=0
        The rank of this process. Each rank has its own sequence.
    device : str or torch.device, optional
        Where the images are kept and the episodes are drawn. The default is the CPU.

    Attributes
    ----------
    data : ImageSet
        The split's images, in `data.images`, and the names of its classes, in `data.names`.

    Examples
    --------
    >>> from fsl_fast import EpisodeSampler
    >>> sampler = EpisodeSampler("glyphs", way=5, shot=1, query=15)
    >>> sampler.sample(range(32)).images.shape
    torch.Size([32, 5, 16, 1, 28, 28])
    """

    def __init__(
        self,
        data: DataSource | ImageSet,
        way: int,
        shot: int,
        query: int,
        *,
        split: str | None = None,
        groups: Any = None,
        seed: int = 0,
        rank: int = 0,
        device: str | torch.device | None = None,
    ) -> None:
        way, shot, query = as_python(way), as_python(shot), as_python(query)
        check_count("way", way, minimum=2)
        is_zero_shot = isinstance(data, ImageSet) and data.metadata is not None
        check_count("shot", shot, minimum=0 if is_zero_shot else 1)
        check_count("query", query)
        if not isinstance(data, ImageSet):
            dataset = load_data(data, groups=groups)
            default_split = "train" if dataset.class_splits else "all"
            data = dataset.split(split or default_split)
        usable = _usable_classes(data, way, shot + query)
        self.data = data if device is None else data.to(torch.device(device))
        self.deals: Deals | None = None
        if data.groups is not None and shot:
            self.deals = _deals(self.data, way, shot, query, seed, rank)
        self.way = way
        self.shot = shot
        self.query = query
        self.seed = seed
        self.rank = rank
        self.device = self.data.images.device
        self._key = stream_key("episodes", seed, rank)
        self._seeds_key = stream_key("methods", seed, rank)
        self._largest_count = max(data.counts)
        # An episode's random numbers: one for each class, and then as many for each class chosen as the largest has.
        self._skips = (len(usable) + torch.arange(way, device=self.device) * self._largest_count) * INCREMENT
        self._num_classes = torch.tensor(len(usable), device=self.device)
        self._classes = torch.tensor(usable, device=self.device)
        self._starts = torch.tensor(data.starts, device=self.device)
        self._counts = torch.tensor(data.counts, device=self.device)

    def sample(self, numbers: int | range | Tensor) -> Episodes:
        """Return the episodes with these numbers.

        Parameters
        ----------
        numbers : int, range or Tensor
            The numbers of the episodes. Given a tensor on the sampler's device, the call never waits for the host.

        Returns
        -------
        Episodes
            One episode for each number. The same number always gives the same episode.

        Examples
        --------
        >>> from fsl_fast import EpisodeSampler
        >>> sampler = EpisodeSampler("glyphs", way=5, shot=1, query=15)
        >>> sampler.sample(7).classes.shape
        torch.Size([1, 5])
        """
        numbers = torch.as_tensor(numbers, dtype=torch.int64, device=self.device).reshape(-1)
        rows, classes = self.indices(numbers)
        images = self.data.images.index_select(0, rows.flatten()).unflatten(0, rows.shape)
        metadata = None if self.data.metadata is None else self.data.metadata[classes]
        return Episodes(
            images=as_float(images),
            classes=classes,
            shot=self.shot,
            seeds=random_bits(self._seeds_key, numbers, 1)[:, 0],
            metadata=metadata,
        )

    def indices(self, numbers: int | range | Tensor) -> tuple[Tensor, Tensor]:
        """Return which images and classes the episodes with these numbers hold, without gathering the images.

        Parameters
        ----------
        numbers : int, range or Tensor
            The numbers of the episodes, as for `sample`.

        Returns
        -------
        rows : Tensor of shape [episodes, way, shot + query]
            The index of each image in `data.images`.
        classes : Tensor of shape [episodes, way]
            The index of each class in `data.names`.

        Examples
        --------
        >>> from fsl_fast import EpisodeSampler
        >>> sampler = EpisodeSampler("glyphs", way=5, shot=1, query=15)
        >>> rows, classes = sampler.indices(range(32))
        >>> rows.shape, classes.shape
        (torch.Size([32, 5, 16]), torch.Size([32, 5]))
        """
        numbers = torch.as_tensor(numbers, dtype=torch.int64, device=self.device).reshape(-1)
        return self._draw(numbers, self.shot + self.query)

    def _draw(self, numbers: Tensor, per_class: int) -> tuple[Tensor, Tensor]:
        """Return rows and classes as `indices` does, with `per_class` rows of each class.

        A larger `per_class` only adds rows at the end. Those beyond the size of a class are not its own.
        """
        if self.deals is not None:
            return self.deals.draw(numbers, self.way, per_class)
        streams = stream_starts(self._key, numbers)
        classes = self._classes.take(draw(streams, self._num_classes, len(self._classes), self.way))
        counts = self._counts.take(classes)
        may_lack = per_class > self.shot + self.query
        members = draw(streams.unsqueeze(-1) + self._skips, counts, self._largest_count, per_class, may_lack=may_lack)
        return members.add_(self._starts.take(classes).unsqueeze(-1)), classes


def episode_labels(way: int, each: int, device: torch.device) -> Tensor:
    """Return the labels of `way` classes with `each` rows, in the order of the classes."""
    return torch.arange(way * each, device=device) // each


def fitting_way(counts: Sequence[int], way: int, each: int) -> int:
    """Shrink a default `way` to the number of classes that have `each` images, but not below two."""
    usable = sum(count >= each for count in counts)
    return max(2, min(way, usable))


def _deals(images: ImageSet, way: int, shot: int, query: int, seed: int, rank: int) -> Deals:
    """Deal out the groups. Warn of the classes that they do not suit, and refuse fewer than `way` that they do."""
    deals = Deals(images, way, shot, query, seed, rank)
    if deals.max_way < way:
        fix = f"Use --way {deals.max_way}, or lower" if deals.max_way > 1 else "A class needs two groups. Lower"
        raise InputError(
            f"{way}-way episodes need {way} classes that have --shot {shot} and, in other groups, --query {query}. "
            f"There are {deals.max_way}. {fix} --shot or --query, or check --groups."
        )
    classes = zip(images.names, images.counts, deals.is_drawn, strict=True)
    unused = [name for name, count, is_drawn in classes if count >= shot + query and not is_drawn]
    if unused:
        message = (
            f"Classes that lack --shot {shot} and, in other groups, --query {query} are left out: {listed(unused)}."
        )
        warnings.warn(message, stacklevel=3)
    return deals


def _usable_classes(images: ImageSet, way: int, each: int) -> list[int]:
    """Return the classes that have `each` images, and warn of the others. Fewer than `way` are refused."""
    usable = [index for index, count in enumerate(images.counts) if count >= each]
    if len(usable) < 2 <= len(images.counts):
        limit = sorted(images.counts)[-2]
        fix = f"Keep --shot plus --query at {limit} or less." if limit > 1 else "An episode needs two images a class."
        raise InputError(
            f"Fewer than two classes have the {each} images that shot + query asks for. {fix} {FEW_IMAGES_HINT}"
        )
    if len(usable) < way:
        if len(usable) > 1:
            fix = f"Use --way {len(usable)} or less."
        else:
            fix = f"An episode needs two classes. {FEW_IMAGES_HINT}"
        raise InputError(f"{way}-way episodes need {way} classes of {each} images, and there are {len(usable)}. {fix}")
    small = [f"{name} ({count})" for name, count in zip(images.names, images.counts, strict=True) if count < each]
    if small:
        warnings.warn(f"Classes with fewer than {each} images are left out: {listed(small)}.", stacklevel=3)
    return usable

"""Drawing episodes, on the device that holds the images."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fsl_fast._utils.errors import InputError, check_count, listed
from fsl_fast._utils.randomness import INCREMENT, draw, random_bits, stream_key, stream_starts
from fsl_fast.datasets.images import ImageSet, as_float
from fsl_fast.datasets.sources import DataSource, load_data

INSTEAD = "For a few images of your own, there are 'fslfast predict' and 'fslfast eval --support'."


@dataclass(frozen=True)
class Episodes:
    """A batch of episodes. The first `shot` images of a class are its support, and the rest its queries."""

    images: Tensor  # [episodes, way, shot + query, ...], float32
    classes: Tensor  # [episodes, way], the data set's class ids
    shot: int
    seeds: Tensor  # [episodes], int64: for a method's own random choices
    metadata: Tensor | None = None  # [episodes, way, width]: at zero shots, each class's one support row

    @property
    def way(self) -> int:
        return self.images.shape[1]

    @property
    def labels(self) -> Tensor:
        """`[way · shot]`: the class within its episode of each support row."""
        return episode_labels(self.way, max(self.shot, 1), self.images.device)

    @property
    def targets(self) -> Tensor:
        """`[way · query]`: the class within its episode of each query."""
        return episode_labels(self.way, self.images.shape[2] - self.shot, self.images.device)


class EpisodeSampler:
    """Draws `way` different classes, and `shot + query` different images of each, all equally likely.

    It has no state: episode number n depends on the data, the shape, `seed`, `rank` and n alone.
    `data` is a data set's name or path (then `split` defaults to "train"), or a Dataset.
    """

    def __init__(
        self,
        data: DataSource | ImageSet,
        way: int,
        shot: int,
        query: int,
        *,
        split: str | None = None,
        seed: int = 0,
        rank: int = 0,
        device: str | torch.device | None = None,
    ) -> None:
        check_count("way", way, minimum=2)
        check_count("shot", shot, minimum=0 if isinstance(data, ImageSet) and data.metadata is not None else 1)
        check_count("query", query)
        if not isinstance(data, ImageSet):
            whole = load_data(data)
            data = whole.split(split or ("train" if whole.class_splits else "all"))
        usable = _usable_classes(data, way, shot + query)
        self.data = data if device is None else data.to(torch.device(device))
        self.way, self.shot, self.query, self.seed, self.rank = way, shot, query, seed, rank
        self.device = self.data.images.device
        self._key = stream_key("episodes", seed, rank)
        self._seeds_key = stream_key("methods", seed, rank)
        self._largest = max(data.counts)
        # An episode's random numbers: one for each class, and then as many for each class chosen as the largest has.
        self._skips = (len(usable) + torch.arange(way, device=self.device) * self._largest) * INCREMENT
        self._usable = torch.tensor(len(usable), device=self.device)
        self._classes = torch.tensor(usable, device=self.device)
        self._starts = torch.tensor(data.starts, device=self.device)
        self._counts = torch.tensor(data.counts, device=self.device)

    def sample(self, numbers: int | range | Tensor) -> Episodes:
        """The episodes with these numbers. Given a tensor on the device, it never waits for the host."""
        numbers = torch.as_tensor(numbers, dtype=torch.int64, device=self.device).reshape(-1)
        rows, classes = self.indices(numbers)
        images = self.data.images.index_select(0, rows.flatten()).unflatten(0, rows.shape)
        metadata = None if self.data.metadata is None else self.data.metadata[classes]
        return Episodes(as_float(images), classes, self.shot, random_bits(self._seeds_key, numbers, 1)[:, 0], metadata)

    def indices(self, numbers: int | range | Tensor) -> tuple[Tensor, Tensor]:
        """Rows of `data.images`, `[episodes, way, shot + query]`, and class ids, `[episodes, way]`."""
        numbers = torch.as_tensor(numbers, dtype=torch.int64, device=self.device).reshape(-1)
        return self._draw(numbers, self.shot + self.query)

    def _draw(self, numbers: Tensor, each: int) -> tuple[Tensor, Tensor]:
        """A larger `each` adds rows at the end. Those beyond a class's size are not its own."""
        starts, usable = stream_starts(self._key, numbers), len(self._classes)
        classes = self._classes.take(draw(starts, self._usable, usable, self.way))
        counts, may_lack = self._counts.take(classes), each > self.shot + self.query
        members = draw(starts.unsqueeze(-1) + self._skips, counts, self._largest, each, may_lack=may_lack)
        return members.add_(self._starts.take(classes).unsqueeze(-1)), classes


def episode_labels(way: int, each: int, device: torch.device) -> Tensor:
    return torch.arange(way * each, device=device) // each


def fitting_way(counts: Sequence[int], way: int, each: int) -> int:
    """A default `way`, shrunk to the classes that have `each` images."""
    return max(2, min(way, sum(count >= each for count in counts)))


def _usable_classes(images: ImageSet, way: int, each: int) -> list[int]:
    usable = [index for index, count in enumerate(images.counts) if count >= each]
    if len(usable) < 2 <= len(images.counts):
        limit = sorted(images.counts)[-2]
        fix = f"Keep --shot plus --query at {limit} or less." if limit > 1 else "An episode needs two images a class."
        raise InputError(f"Fewer than two classes have the {each} images that shot + query asks for. {fix} {INSTEAD}")
    if len(usable) < way:
        fix = f"Use --way {len(usable)} or less." if len(usable) > 1 else f"An episode needs two classes. {INSTEAD}"
        raise InputError(f"{way}-way episodes need {way} classes of {each} images, and there are {len(usable)}. {fix}")
    small = [f"{name} ({count})" for name, count in zip(images.names, images.counts, strict=True) if count < each]
    if small:
        warnings.warn(f"Classes with fewer than {each} images are left out: {listed(small)}.", stacklevel=3)
    return usable

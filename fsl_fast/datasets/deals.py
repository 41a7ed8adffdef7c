"""Episodes of images that come in groups. No group is in both the support set and the queries of an episode.

A group may span classes, so an episode cannot decide class by class. All groups are dealt to the two sides beforehand,
in many ways, and each episode takes one of those deals. Drawing it then has static shapes, as a CUDA graph needs.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fsl_fast._utils.randomness import random_bits, stream_key
from fsl_fast._utils.tensors import ranks_in_class
from fsl_fast.datasets.images import ImageSet, row_classes

MAX_DEALS = 1024
MIN_DEALS = 32
MAX_VALUES = 1 << 20  # deals times cells, beyond which there are fewer deals
REPAIRS = 3  # rounds in which groups that span classes may change sides
ENOUGH_DEALS = 1 / 8  # the share that must suit a default shape, or its episodes would be much alike
LOW_BITS = 2**31 - 1
LAST = torch.iinfo(torch.int64).max  # as a key to sort by


class Cells(NamedTuple):
    """The images of one group in one class are a cell. The cells are in the order of their classes."""

    classes: Tensor
    groups: Tensor
    sizes: Tensor
    of_rows: Tensor  # each image's cell

    @classmethod
    def of(cls, images: ImageSet) -> "Cells":
        assert images.groups is not None
        names, groups = np.unique(images.groups, return_inverse=True)
        keys = row_classes(images) * len(names) + torch.from_numpy(groups)
        cells, of_rows, sizes = keys.unique(return_inverse=True, return_counts=True)
        return cls(cells // len(names), cells % len(names), sizes, of_rows)

    def sum_by_class(self, values: Tensor) -> Tensor:
        """Add up `[..., cells]` values."""
        return values.new_zeros(*values.shape[:-1], int(self.classes[-1]) + 1).index_add_(-1, self.classes, values)


def usable_counts(images: ImageSet, shot: int) -> list[int]:
    """Return how many images each class can give an episode for certain: its shots, and what those leave to ask.

    Without groups, that is all of its images.
    """
    if images.groups is None or not shot:
        return list(images.counts)
    cells = Cells.of(images)
    counts = []
    for sizes in cells.sizes.split(cells.classes.bincount().tolist()):
        largest = sizes.sort(descending=True).values[: min(shot, len(sizes) - 1)]
        taken = int(largest.sum())
        left_for_queries = int(sizes.sum()) - taken
        counts.append(taken if taken < shot else shot + left_for_queries)
    return counts


def fitting_shape(
    images: ImageSet, way: int, shot: int, query: int, seed: int, *, keeps_way: bool, keeps_query: bool
) -> tuple[int, int]:
    """Shrink a default `query`, and then a default `way`, until groups that span classes allow them."""
    if images.groups is None or not shot or (keeps_way and keeps_query):
        return way, query
    cells = Cells.of(images)
    while True:
        _, is_usable = _deal(cells, shot, query, seed)
        possible_way = int(is_usable.sum(1).double().quantile(1 - ENOUGH_DEALS))
        if possible_way >= way:
            return way, query
        if keeps_query or query == 1:
            if not keeps_way:
                way = max(possible_way, 2)
            return way, query
        query = query * 2 // 3


class Deals:
    """Those deals of the groups in which at least `way` classes have their shots and their queries."""

    def __init__(self, images: ImageSet, way: int, shot: int, query: int, seed: int, rank: int = 0) -> None:
        cells = Cells.of(images)
        is_support, is_usable = _deal(cells, shot, query, seed)
        class_counts = is_usable.sum(1)
        is_kept = class_counts >= way
        self.shot = shot
        self.max_way = int(class_counts.max())  # that any deal allows
        self.is_drawn: list[bool] = is_usable[is_kept].any(0).tolist()  # for each class
        self._classes_key = stream_key("classes of groups", seed, rank)
        self._rows_key = stream_key("rows of groups", seed, rank)

        device = images.images.device
        is_support = is_support[is_kept]
        self._is_support = is_support.to(device)  # [deals, groups]
        self._is_usable = is_usable[is_kept].to(device)  # [deals, classes]
        self._spare = cells.sum_by_class(cells.sizes * ~is_support[:, cells.groups]).to(device)  # images for queries
        self._starts = torch.tensor(images.starts, device=device)
        self._counts = torch.tensor(images.counts, device=device)
        self._slots = torch.arange(max(images.counts), device=device)
        # These are of each image.
        self._groups = cells.groups[cells.of_rows].to(device)
        self._cell_sizes = cells.sizes[cells.of_rows].to(device)
        self._places_in_cell = ranks_in_class(cells.of_rows).to(device)
        self._cell_slots = ranks_in_class(cells.classes)[cells.of_rows].to(device)

    def draw(self, numbers: Tensor, way: int, per_class: int) -> tuple[Tensor, Tensor]:
        """Return `[E, way, per_class]` rows and their `[E, way]` classes. Rows beyond `spare` are not to be used.

        A larger `way` only adds classes at the end.
        """
        deals = numbers % len(self._is_usable)
        keys = random_bits(self._classes_key, numbers, len(self._counts)).masked_fill(~self._is_usable[deals], LAST)
        classes = keys.topk(way, largest=False).indices

        is_own = self._slots < self._counts[classes, None]
        rows = self._starts[classes, None] + self._slots * is_own
        bits = random_bits(self._rows_key, numbers, way * len(self._slots)).view(rows.shape)
        # A class's groups take turns, so that the images are of as many as can be. Each starts at a random image.
        first_places = (bits.gather(2, self._cell_slots[rows]) >> 32) & LOW_BITS
        turns = (self._places_in_cell[rows] + first_places) % self._cell_sizes[rows]
        keys = (turns << 31) | (bits & LOW_BITS)

        is_support = self._is_support[deals[:, None, None], self._groups[rows]]
        support = keys.masked_fill(~(is_own & is_support), LAST).topk(self.shot, largest=False).indices
        queries = keys.masked_fill(~is_own | is_support, LAST).topk(per_class - self.shot, largest=False).indices
        return rows.gather(2, torch.cat([support, queries], 2)), classes

    def spare(self, numbers: Tensor, classes: Tensor) -> Tensor:
        """Return how many queries each of the episodes' `[E, way]` classes could give."""
        return self._spare[(numbers % len(self._spare))[:, None], classes]


def _deal(cells: Cells, shot: int, query: int, seed: int) -> tuple[Tensor, Tensor]:
    """Return which groups each deal gives to the support set, and which classes then have enough on both sides."""
    num_groups = int(cells.groups.max()) + 1
    num_deals = min(max(MAX_VALUES // len(cells.sizes), MIN_DEALS), MAX_DEALS)
    places = random_bits(stream_key("deals", seed), torch.arange(num_deals), num_groups).argsort()[:, cells.groups]

    def lacking(is_support: Tensor) -> tuple[Tensor, Tensor]:
        """Return which classes lack shots, and which lack queries, if these cells are the support set's."""
        shots = cells.sum_by_class(cells.sizes * is_support)
        queries = cells.sum_by_class(cells.sizes * ~is_support)
        return shots < shot, queries < query

    def lacks_either(is_support: Tensor) -> Tensor:
        lacks_shots, lacks_queries = lacking(is_support)
        return lacks_shots | lacks_queries

    preferred = _preferred_support(cells, places, shot, query)
    # Where its groups differ much in size, a random order may not suit a class. It then goes by their sizes.
    for size_places in (cells.sizes.max() - cells.sizes, cells.sizes):
        is_stuck = lacks_either(preferred)[:, cells.classes]
        if is_stuck.any():
            by_size = _preferred_support(cells, size_places * num_groups + places, shot, query)
            preferred = torch.where(is_stuck, by_size, preferred)

    # A group that spans classes goes where the one with the fewest groups wants it.
    by_need = cells.classes.bincount()[cells.classes].argsort(stable=True)
    deciding = by_need[ranks_in_class(cells.groups[by_need]) == 0]
    is_support = preferred[:, deciding[cells.groups[deciding].argsort()]]
    can_be_met = ~lacks_either(preferred)
    groups_span_classes = len(deciding) < len(cells.groups)
    for _ in range(REPAIRS if groups_span_classes else 0):
        for side in (True, False):  # a class that is left short of shots, or of queries, gets the cells that it prefers
            lacks_shots, lacks_queries = lacking(is_support[:, cells.groups])
            is_short = (lacks_shots if side else lacks_queries) & can_be_met
            deals, moved = (is_short[:, cells.classes] & (preferred == side)).nonzero().unbind(1)
            is_support[deals, cells.groups[moved]] = side
    return is_support, ~lacks_either(is_support[:, cells.groups])


def _preferred_support(cells: Cells, places: Tensor, shot: int, query: int) -> Tensor:
    """Return which cells each class would give to the support set, if it takes them in the order of their `places`.

    It gives those that its shots need. While enough queries remain, it gives one for each shot, or the shots' share.
    """
    order = (cells.classes * (places.max() + 1) + places).argsort()
    counts = cells.sum_by_class(cells.sizes)
    sizes = cells.sizes[order]
    taken = sizes.cumsum(1) - (counts.cumsum(0) - counts)[cells.classes]  # of its class, up to and with each cell
    wanted = (cells.classes.bincount() * shot // (shot + query)).clamp(min=shot)[cells.classes]
    is_needed = taken - sizes < shot
    is_wanted = (ranks_in_class(cells.classes) < wanted) & (counts[cells.classes] - taken >= query)
    return torch.empty_like(is_needed).scatter_(1, order, is_needed | is_wanted)

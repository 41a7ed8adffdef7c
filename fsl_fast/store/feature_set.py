"""Features with their labels and paths. They may lie in many files, and need not fit in memory."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fsl_fast._utils.errors import InputError, listed
from fsl_fast._utils.tensors import ranks_in_class
from fsl_fast.io.image_files import ImageFile
from fsl_fast.io.load_options import ValueMapping
from fsl_fast.io.marks.legend import Legend
from fsl_fast.store.buffer import empty_tensor, fits_in_memory
from fsl_fast.store.encoder_record import EncoderRecord, check_same_encoder
from fsl_fast.store.features import Features, Patches, RowLayout
from fsl_fast.store.marks import KeptMarks, whole_legend
from fsl_kernels import in_blocks

Label: TypeAlias = str | int | float

BLOCK = 1 << 22  # values that are read at a time
MAX_MERGED = 1024  # rows of two parts that become one
MAX_OFFSET = 15  # of embeddings from the origin, in units of their spread; beyond it, all cosines are above 0.995
OFFSET_SAMPLES = 128
# Shares of an embedding's length. float16 rounds by less than the first, and int8 moves DINOv2 by 0.1.
SAME_ROW = 1e-3
SAME_IN_FEWER_BITS = 0.2
NO_PATCHES = "Patches are taken from images, and {} holds embeddings."


class Part(NamedTuple):
    """The features from one source, such as one file."""

    features: Features  # of any float type, and perhaps backed by a file
    paths: Tensor  # [N, longest]: their bytes, filled up with zeros
    source: str  # names the rows that have no path
    files: Sequence[ImageFile] = ()  # if they were encoded just now: to be shown or copied
    numbers: Tensor | None = None  # [N]: each row's number in its source, unless they count from 0
    losses: Mapping[int, str] | None = None  # of queries, by row: why one could not be read as the examples were
    skipped: Sequence[str] = ()  # for each file that has no row, why it could not be read at all

    @classmethod
    def of(cls, features: Features, paths: Sequence[str] = (), source: str = "row") -> "Part":
        if not len(paths):
            return cls(features, torch.empty(len(features), 0, dtype=torch.uint8), source)
        return cls(features, packed_texts(paths), source)

    def __reduce__(self) -> tuple[Any, ...]:
        return Part, (self.features, self.paths, self.source, (), self.numbers)  # an open zip cannot be pickled

    @property
    def size(self) -> int:
        return len(self.features)

    @property
    def row_numbers(self) -> Tensor:
        return torch.arange(self.size) if self.numbers is None else self.numbers

    def only(self, indices: Tensor) -> "Part":
        """Return a copy of these rows."""

        def copied(rows: Tensor) -> Tensor:
            return torch.index_select(rows, 0, indices, out=empty_tensor((len(indices), *rows.shape[1:]), rows.dtype))

        features = self.features.map_pooled(copied).with_patches_of(self.features, indices)
        files = [self.files[index] for index in indices.tolist()] if self.files else ()
        return Part(features, copied(self.paths), self.source, files, self.row_numbers[indices])

    def followed_by(self, other: "Part") -> tuple["Part", ...]:
        """Return both parts, as one if they are small. Otherwise each added example would slow all later work."""
        kinds = {(part.source, part.features.embedding.dtype, bool(part.files)) for part in (self, other)}
        if len(kinds) > 1 or self.size + other.size > MAX_MERGED:
            return self, other
        longest = max(self.paths.shape[1], other.paths.shape[1])
        paths = torch.cat([functional.pad(part.paths, (0, longest - part.paths.shape[1])) for part in (self, other)])
        numbers = torch.cat([self.row_numbers, other.row_numbers])
        features = Features.cat([self.features, other.features])
        return (Part(features, paths, self.source, [*self.files, *other.files], numbers),)


@dataclass(frozen=True)
class FeatureSet:
    """The features of a set of images, with their paths, their labels, and the record of their encoder."""

    parts: tuple[Part, ...]
    labels: Tensor  # [N]: indices in `classes`, or −1
    classes: Sequence[Label] = ()  # sorted
    encoder: EncoderRecord | None = None  # None if it is not known what made them
    given_ids: Tensor | None = None  # [N], unless they count from 0
    ids_used: int = 0  # so that an id is never given twice
    groups: np.ndarray | None = None  # [N] of text, if any row has a group; it is empty for a row that has none

    @classmethod
    def of(cls, part: Part, labels: Any = None, encoder: EncoderRecord | None = None) -> "FeatureSet":
        if labels is None:
            return cls((part,), torch.full((part.size,), -1), (), encoder)
        indices, classes = numbered(labels)
        return cls((part,), indices, classes, encoder)

    @classmethod
    def joined(cls, sets: Sequence["FeatureSet"]) -> "FeatureSet":
        """Return one set with the rows of all, and with the features that all have."""
        if len(sets) == 1:
            return sets[0]
        if not all(each.has_layers for each in sets):
            sets = [each.without_layers() for each in sets]
        reference = next((each for each in sets if each.encoder), sets[0])
        sets = [each.comparable_with(reference) for each in sets]
        if any(isinstance(label, str) for each in sets for label in each.classes):
            sets = [replace(each, classes=[str(label) for label in each.classes]) for each in sets]
        classes = sorted({label for each in sets for label in each.classes})
        labels = torch.cat([each.labels_among(classes) for each in sets])
        groups = None
        if any(each.groups is not None for each in sets):
            groups = np.concatenate([each.group_names for each in sets])
        parts = tuple(part for each in sets for part in each.parts)
        return cls(parts, labels, classes, reference.encoder, groups=groups)

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def source(self) -> str:
        """What messages call the set."""
        return self.parts[0].source

    @property
    def ids(self) -> Tensor:
        """A number for each row, which it keeps while others come and go."""
        return torch.arange(len(self)) if self.given_ids is None else self.given_ids

    @property
    def group_names(self) -> np.ndarray:
        """Each row's group, which is empty if it has none."""
        return np.full(len(self), "") if self.groups is None else self.groups

    @property
    def group_firsts(self) -> Tensor | None:
        """For each row, the first of its group, or itself if it has none. It is None if no row has a group."""
        if self.groups is None:
            return None
        _, firsts, numbers = np.unique(self.groups, return_index=True, return_inverse=True)
        return torch.from_numpy(np.where(self.groups == "", np.arange(len(self)), firsts[numbers]))

    @property
    def num_groups(self) -> int | None:
        """The number of groups, in which a row with none counts as one. It is None if no row has a group."""
        firsts = self.group_firsts
        return None if firsts is None else len(firsts.unique())

    def shares_group_with(self, other: "FeatureSet") -> Tensor:
        """Return whether each row's group is also one of the other set's."""
        if self.groups is None or other.groups is None:
            return torch.zeros(len(self), dtype=torch.bool)
        theirs = set(other.groups.tolist()) - {""}
        return torch.tensor([group in theirs for group in self.groups.tolist()])

    @property
    def counts(self) -> Tensor:
        """The number of rows of each class."""
        return (self.labels + 1).bincount(minlength=len(self.classes) + 1)[1:]

    @property
    def layout(self) -> RowLayout:
        return RowLayout.of(self.parts[0].features)

    @property
    def width(self) -> int:
        """The number of values in an image's embedding."""
        return self.parts[0].features.embedding.shape[1:].numel() * self.layout.roles

    @property
    def row_width(self) -> int:
        """The number of values for an image, with the other layers' features."""
        return self.width * self.layout.layers

    @property
    def fits_in_memory(self) -> bool:
        return fits_in_memory(len(self) * self.row_width)

    @property
    def has_layers(self) -> bool:
        return self.parts[0].features.layers is not None

    @property
    def has_patches(self) -> bool:
        return self.parts[0].features.patches is not None

    @property
    def patches(self) -> list[Patches]:
        """Each photo's patches. The list is empty if there are none."""
        return [photo for part in self.parts for photo in part.features.patches or ()]

    @property
    def marks(self) -> list[KeptMarks]:
        """The marks of those photos that have any."""
        return [photo.marks for photo in self.patches if photo.marks is not None]

    @property
    def legend(self) -> Legend | None:
        """What the numbers of its marks mean. It is None if no photo is marked."""
        return whole_legend(self.marks) if self.marks else None

    @property
    def is_thinned(self) -> bool:
        """Whether only a coreset is left of some photo's patches."""
        return any(photo.kept is not None for photo in self.patches)

    @property
    def losses(self) -> dict[int, str]:
        """The queries that could not be read as the examples were, by their indices, each with the reason."""
        return {start + row: loss for start, part in self._with_starts() for row, loss in (part.losses or {}).items()}

    @property
    def value_mapping(self) -> ValueMapping:
        """How its images were read, if they have over 8 bits or many bands."""
        return self.encoder.value_mapping if self.encoder else ValueMapping()

    @property
    def offset(self) -> float:
        """How far a sample of the embeddings lies from the origin, in units of its spread."""
        return offset_of(self.vectors(spread_indices(len(self), OFFSET_SAMPLES)))

    def id(self, index: int) -> int:
        return index if self.given_ids is None else int(self.given_ids[index])

    def label(self, index: int) -> Label:
        return self.classes[int(self.labels[index])]

    def path(self, index: int) -> str:
        """Return a row's path or, if it has none, its source and its number there."""
        part, row = self._locate(index)
        path = os.fsdecode(part.paths[row].numpy().tobytes().rstrip(b"\0"))
        if path:
            return path
        number = row if part.numbers is None else int(part.numbers[row])
        return f"{part.source}:{number}"

    def file(self, index: int) -> ImageFile:
        part, row = self._locate(index)
        return part.files[row] if part.files else ImageFile.of_file(Path(self.path(index)))

    def take(self, indices: Tensor | None = None) -> Features:
        """Return a copy of these rows' features, or of all, in float32."""
        indices = torch.arange(len(self)) if indices is None else indices
        if len(self.parts) == 1:
            return self.parts[0].features[indices].map_pooled(Tensor.float)
        batches, places = [], []
        for start, part in self._with_starts():
            here = ((indices >= start) & (indices < start + part.size)).nonzero()[:, 0]
            batches.append(part.features[indices[here] - start].map_pooled(Tensor.float))
            places.append(here)
        return Features.cat(batches)[torch.cat(places).argsort()]

    def vectors(self, indices: Tensor | None = None) -> Tensor:
        """Return the embeddings of these rows, or of all, as `[N, width]` in float32."""
        return self.without_patches().without_layers().take(indices).vectors

    def blocks(self, max_rows: int | None = None, *, keep_half: bool = False) -> Iterator[tuple[slice, Features]]:
        """Yield the features in blocks, each with its place among the rows.

        They are in float32, unless `keep_half` leaves half precision for the operations, which read it themselves.
        """

        def converted(rows: Tensor) -> Tensor:
            return rows if keep_half and rows.dtype in (torch.float16, torch.bfloat16) else rows.float()

        for start, part in self._with_starts():
            for block in part.features.batches(max_rows or max(BLOCK // self.row_width, 1)):
                yield slice(start, start + len(block)), block.map_pooled(converted)
                start += len(block)

    def batches(self, max_rows: int | None) -> Iterator[Features]:
        """Yield the features in order, as a head takes its queries."""
        for _, block in self.blocks(max_rows):
            yield block

    def collected(self) -> "FeatureSet":
        """Return the set itself. Queries that are encoded as they are scored have this method too."""
        return self

    def nearest(self, vectors: Tensor, metric: str, backend: str) -> Tensor:
        """Return the index of the labelled row that is nearest to each of these `[N, width]` embeddings."""
        embeddings = self.without_patches().without_layers()
        device = vectors.device
        blocks = ((block.vectors.to(device), self.labels[span].to(device)) for span, block in embeddings.blocks())
        return in_blocks.nearest(vectors, blocks, 1, metric=metric, backend=backend)[1][:, 0]

    def as_one_class(self) -> "FeatureSet":
        return replace(self, labels=torch.zeros_like(self.labels), classes=self.classes[:1])

    def map_features(self, function: Callable[[Features], Features]) -> "FeatureSet":
        return replace(self, parts=tuple(part._replace(features=function(part.features)) for part in self.parts))

    def without_layers(self) -> "FeatureSet":
        return self.map_features(Features.without_layers) if self.has_layers else self

    def without_patches(self) -> "FeatureSet":
        return self.map_features(Features.without_patches)

    def with_patches(self, photos: Sequence[Patches]) -> "FeatureSet":
        """Return the set with these patches, one entry for each row. With none, it stays as it is."""
        if not photos:
            return self
        parts = []
        for start, part in self._with_starts():
            parts.append(part._replace(features=replace(part.features, patches=photos[start : start + part.size])))
        return replace(self, parts=tuple(parts))

    def with_classes(self, further: Sequence[Label]) -> "FeatureSet":
        """Return the set with these classes too, which may have no rows."""
        known = {str(label) for label in self.classes}
        new = {str(label) for label in further} - known
        if not new:
            return self
        classes = sorted(known | new)
        return replace(self, labels=self.labels_among(classes), classes=classes)

    def in_layout(self, layout: RowLayout) -> "FeatureSet":
        """Return the set with its embeddings cut into those roles and that shape. A plain array says neither."""
        layout = replace(layout, layers=1)
        if self.has_layers or self.layout == layout:
            return self
        return self.map_features(lambda features: replace(layout.features(features.vectors), patches=features.patches))

    def lacks_patches_of(self, other: "FeatureSet") -> bool:
        return other.has_patches and not self.has_patches

    def comparable_with(self, other: "FeatureSet") -> "FeatureSet":
        """Return the set in the other's layout, or refuse it if it belongs to another encoder."""
        if self.lacks_patches_of(other):
            raise InputError(NO_PATCHES.format(self.source))
        check_same_encoder(other.encoder, other.source, self.encoder, self.source)
        if other.width != self.width:
            raise InputError(
                f"The widths differ: {other.path(0)} has {other.width} values, and {self.path(0)} {self.width}."
            )
        return self.in_layout(other.layout)

    def labels_among(self, classes: Sequence[Label]) -> Tensor:
        """Return the labels as indices in another list of classes, with −1 for those that it lacks."""
        indices = {key: index for index, label in enumerate(classes) for key in (label, str(label))}
        new_indices = [indices.get(label, indices.get(str(label), -1)) for label in self.classes]
        return torch.tensor([*new_indices, -1])[self.labels]  # a label of −1 takes the last entry, and stays −1

    def classes_outside(self, classes: Sequence[Label]) -> list[str]:
        """Return the names of its classes that are none of those."""
        return sorted({str(label) for label in self.classes} - {str(label) for label in classes})

    def indices_of(self, examples: Sequence[Any]) -> list[int]:
        """Return the indices of rows that are given by their paths or their indices, or by a mask."""
        if examples and all(isinstance(example, bool) for example in examples):
            if len(examples) != len(self):
                raise InputError(f"A mask needs {len(self):,} values, not {len(examples):,}.")
            return [row for row, is_set in enumerate(examples) if is_set]
        rows_by_path: dict[str, list[int]] = {}
        if any(isinstance(example, str | os.PathLike) for example in examples):
            for row in range(len(self)):
                rows_by_path.setdefault(os.path.realpath(self.path(row)), []).append(row)
        indices = []
        for example in examples:
            if isinstance(example, str | os.PathLike):
                rows = rows_by_path.get(os.path.realpath(example))
            else:
                rows = [int(example)] if -len(self) <= example < len(self) else []
            if not rows:
                raise InputError(f"{example} is none of the {len(self):,} examples.")
            indices += rows
        return indices

    def indices_of_ids(self, ids: Sequence[int]) -> list[int]:
        numbers = torch.tensor([number for number in ids if type(number) is int], dtype=torch.int64)
        is_named = torch.isin(self.ids, numbers)
        present = set(self.ids[is_named].tolist())
        missing = [repr(number) for number in ids if type(number) is not int or number not in present]
        if missing:
            raise InputError(f"No example has these ids: {listed(missing)}.")
        return is_named.nonzero()[:, 0].tolist()

    def only(self, is_kept: Tensor) -> "FeatureSet":
        """Return a copy of the rows where `is_kept` is true, without the classes that this empties."""
        parts = []
        for start, part in self._with_starts():
            indices = is_kept[start : start + part.size].nonzero()[:, 0]
            if len(indices) == part.size:
                parts.append(part)
            elif len(indices):
                parts.append(part.only(indices))
        rest = replace(
            self,
            parts=tuple(parts),
            labels=self.labels[is_kept],
            given_ids=self.ids[is_kept],
            ids_used=max(self.ids_used, len(self)),
            groups=None if self.groups is None else _unless_all_empty(self.groups[is_kept.numpy()]),
        )
        classes = [label for label, count in zip(self.classes, rest.counts.tolist(), strict=True) if count]
        return replace(rest, labels=rest.labels_among(classes), classes=classes)

    def extended(self, further: "FeatureSet", replaced: Tensor) -> "FeatureSet":
        """Return the set with further rows.

        For each of those, `replaced` is the index of the row that it stands for and whose id it takes, or −1. It takes
        that row's group too, unless it has its own.
        """
        if self.groups is not None:
            inherited = np.where(replaced.numpy() >= 0, self.groups[replaced.numpy()], "")
            groups = np.where(further.group_names == "", inherited, further.group_names)
            further = replace(further, groups=_unless_all_empty(groups))
        takes_id = (replaced >= 0) & (ranks_in_class(replaced) == 0)  # of several that replace one row, the first
        ids_used = max(self.ids_used, len(self))
        fresh_ids = ids_used + (~takes_id).cumsum(0) - 1
        new_ids = torch.where(takes_id, self.ids[replaced], fresh_ids)
        rest = self
        if takes_id.any():
            rest = self.only(torch.ones(len(self), dtype=torch.bool).index_fill(0, replaced[takes_id], False))
        whole = further
        if rest.parts:
            parts = (*rest.parts[:-1], *rest.parts[-1].followed_by(further.parts[0]), *further.parts[1:])
            whole = replace(FeatureSet.joined([rest, further]), parts=parts)
        return replace(whole, given_ids=torch.cat([rest.ids, new_ids]), ids_used=ids_used + int((~takes_id).sum()))

    def check_finite(self) -> None:
        for span, block in self.blocks():
            rows = block.as_rows()
            if rows.sum().isfinite():
                continue
            broken = (~rows.isfinite()).any(1).nonzero()
            if len(broken):  # otherwise only the sum has overflowed
                row = span.start + int(broken[0])
                raise InputError(f"Row {row} of {self.source} holds NaN or infinity. Rows count from 0.")

    def _locate(self, index: int) -> tuple[Part, int]:
        return next((part, index - start) for start, part in self._with_starts() if index < start + part.size)

    def _with_starts(self) -> Iterator[tuple[int, Part]]:
        return zip(accumulate((part.size for part in self.parts), initial=0), self.parts, strict=False)


def packed_texts(texts: Sequence[str]) -> Tensor:
    """Return `[N, longest]`: the bytes of each text, filled up with zeros."""
    packed = np.array([os.fsencode(text) for text in texts], dtype=bytes)
    return torch.from_numpy(packed.view(np.uint8).reshape(len(texts), -1))


def unpacked_texts(packed: Tensor) -> np.ndarray:
    """Undo `packed_texts`."""
    return np.array([os.fsdecode(row.tobytes().rstrip(b"\0")) for row in packed.numpy()])


def _unless_all_empty(groups: np.ndarray) -> np.ndarray | None:
    return groups if (groups != "").any() else None


def spread_indices(total: int, most: int) -> Tensor:
    """Return at most that many indices below `total`, at even steps."""
    return torch.arange(0, total, -(-total // most))


def offset_of(rows: Tensor) -> float:
    """Return the length of the rows' mean, in units of their spread about it. It is 0 if all are equal."""
    rows = rows.double()
    mean = rows.mean(0)
    spread = float((rows - mean).square().sum(1).mean().sqrt())
    return float(mean.norm()) / spread if spread else 0.0


def are_same(first: FeatureSet, first_indices: Tensor, second: FeatureSet, second_indices: Tensor) -> Tensor:
    """Return whether each of these pairs of rows is of one image."""
    rows = first.vectors(first_indices)
    gaps = (rows - second.vectors(second_indices)).norm(dim=1) / rows.norm(dim=1).clamp(min=1e-30)
    gaps *= max(second.offset / MAX_OFFSET, 1)  # where rows share a large offset, different ones are that near too
    is_same = gaps <= SAME_ROW
    if all(each.encoder is None or each.encoder.is_exact for each in (first, second)):
        return is_same
    # In fewer bits, one image's embeddings may be further apart, and only its path can tell for sure.
    for pair in (~is_same & (gaps <= SAME_IN_FEWER_BITS)).nonzero()[:, 0].tolist():
        path, other_path = first.path(int(first_indices[pair])), second.path(int(second_indices[pair]))
        is_same[pair] = Path(path).is_file() and os.path.realpath(path) == os.path.realpath(other_path)
    return is_same


def numbered(labels: Any) -> tuple[Tensor, list[Label]]:
    """Return each label's index among the sorted classes, and those classes."""
    labels = np.asarray(labels).reshape(-1)
    step = BLOCK // 16  # NumPy's sort takes many times the memory of what it sorts
    spans = [slice(start, start + step) for start in range(0, len(labels), step)]
    classes = np.unique(np.concatenate([np.unique(labels[span]) for span in spans]))
    if classes.dtype.kind == "f" and np.isnan(classes).any():
        raise InputError(f"Label {int(np.isnan(labels).argmax())} is NaN. Give each example a label.")
    indices = torch.empty(len(labels), dtype=torch.int64)
    for span in spans:
        indices[span] = torch.from_numpy(np.searchsorted(classes, labels[span]))
    return indices, [os.fsdecode(label) if isinstance(label, bytes) else label for label in classes.tolist()]

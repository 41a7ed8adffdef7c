"""Embeddings with their labels and paths. They may lie in many files, and need not fit in memory."""

import math
import os
import tempfile
import warnings
from collections.abc import Iterator, Sequence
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
from fsl_kernels.cache import cache_dir

Label: TypeAlias = str | int | float
MAX_IN_MEMORY = 1 << 25  # values
BLOCK = 1 << 22  # values
# Of a fingerprint's length. At the precision of TF32, DINOv2 moves by 0.0025; other layers get no such allowance.
SAME_FINGERPRINT, SAME_WITH_OTHER_LAYERS = 0.01, 0.0005
SAME_ROW, SAME_IN_FEWER_BITS = 1e-3, 0.2  # of its length; float16 rounds by less, and int8 moves DINOv2 by 0.1
MAX_OFFSET = 15  # beyond it, all cosines are above 0.995
MAX_MERGED = 1024  # rows


class Part(NamedTuple):
    rows: Tensor  # [N, D], of any float type, and perhaps backed by a file
    paths: Tensor  # [N, longest]: their bytes, filled up with zeros
    source: str  # names the rows that have no path
    files: Sequence[ImageFile] = ()  # if they were embedded just now: to be shown or copied
    numbers: Tensor | None = None  # [N]: each row's in its source, unless they count from 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Part, (self.rows, self.paths, self.source, (), self.numbers)  # an open zip cannot be pickled

    @property
    def row_numbers(self) -> Tensor:
        return torch.arange(len(self.rows)) if self.numbers is None else self.numbers

    def only(self, indices: Tensor) -> "Part":
        files = [self.files[index] for index in indices.tolist()] if self.files else ()
        return Part(
            _copied(self.rows, indices), _copied(self.paths, indices), self.source, files, self.row_numbers[indices]
        )

    def followed_by(self, other: "Part") -> tuple["Part", ...]:
        """As one part if both are small, or each added example would slow all later work."""
        kinds = {(part.source, part.rows.dtype, bool(part.files)) for part in (self, other)}
        if len(kinds) > 1 or len(self.rows) + len(other.rows) > MAX_MERGED:
            return self, other
        longest = max(self.paths.shape[1], other.paths.shape[1])
        paths = torch.cat([functional.pad(x.paths, (0, longest - x.paths.shape[1])) for x in (self, other)])
        numbers = torch.cat([self.row_numbers, other.row_numbers])
        return (Part(torch.cat([self.rows, other.rows]), paths, self.source, [*self.files, *other.files], numbers),)

    @classmethod
    def of(cls, rows: Tensor, paths: Sequence[str] = (), source: str = "row") -> "Part":
        if not len(paths):
            return cls(rows, torch.empty(len(rows), 0, dtype=torch.uint8), source)
        packed = np.array([os.fsencode(path) for path in paths], dtype=bytes)
        return cls(rows, torch.from_numpy(packed.view(np.uint8).reshape(len(paths), -1)), source)


@dataclass(frozen=True)
class Embeddings:
    parts: tuple[Part, ...]
    labels: Tensor  # [N]: indices in `classes`, or −1
    classes: Sequence[Label] = ()  # sorted
    encoder: dict[str, Any] | None = None  # the record of what made them, if that is known
    given_ids: Tensor | None = None  # [N], unless they count from 0
    ids_used: int = 0  # so that one is never given twice

    @classmethod
    def of(cls, part: Part, labels: Any = None, encoder: dict[str, Any] | None = None) -> "Embeddings":
        if labels is None:
            return cls((part,), torch.full((len(part.rows),), -1), (), encoder)
        return cls((part,), *numbered(labels), encoder)

    @classmethod
    def joined(cls, several: Sequence["Embeddings"]) -> "Embeddings":
        if len(several) == 1:
            return several[0]
        if not all(some.has_layers for some in several):
            several = [some.without_layers() for some in several]
        reference = next((some for some in several if some.encoder), several[0])
        for other in several:
            check_comparable(reference, other)
        has_text = any(isinstance(label, str) for some in several for label in some.classes)
        several = [replace(some, classes=list(map(str, some.classes))) if has_text else some for some in several]
        classes = sorted({label for some in several for label in some.classes})
        labels = torch.cat([some.labels_among(classes) for some in several])
        return cls(tuple(part for some in several for part in some.parts), labels, classes, reference.encoder)

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def ids(self) -> Tensor:
        """A number for each row, which it keeps while others come and go."""
        return torch.arange(len(self)) if self.given_ids is None else self.given_ids

    def id(self, index: int) -> int:
        return index if self.given_ids is None else int(self.given_ids[index])

    @property
    def width(self) -> int:
        return self.parts[0].rows.shape[1]

    @property
    def has_layers(self) -> bool:
        """Whether each embedding is followed by the pooled features of other layers."""
        return self.embedding_width < self.width

    @property
    def embedding_width(self) -> int:
        return self.width // (self.encoder or {}).get("features", 1)

    def without_layers(self) -> "Embeddings":
        if not (self.encoder and self.has_layers):
            return self
        parts = tuple(part._replace(rows=part.rows[:, : self.embedding_width]) for part in self.parts)
        return replace(self, parts=parts, encoder=self.encoder | {"features": 1})

    @property
    def fits_in_memory(self) -> bool:
        return len(self) * self.width <= MAX_IN_MEMORY

    @property
    def offset(self) -> float:
        """Of a sample."""
        return offset_of(self.without_layers().take(torch.arange(0, len(self), -(-len(self) // 128))))

    @property
    def counts(self) -> Tensor:
        return (self.labels + 1).bincount(minlength=len(self.classes) + 1)[1:]

    def with_classes(self, further: Sequence[Label]) -> "Embeddings":
        """They may have no rows."""
        known = set(map(str, self.classes))
        if not (new := [str(label) for label in further if str(label) not in known]):
            return self
        classes = sorted([*known, *new])
        return replace(self, labels=self.labels_among(classes), classes=classes)

    def labels_among(self, classes: Sequence[Label]) -> Tensor:
        """As indices in another list of classes, or −1."""
        indices = {key: index for index, label in enumerate(classes) for key in (label, str(label))}
        own = [indices.get(label, indices.get(str(label), -1)) for label in self.classes]
        return torch.tensor([*own, -1])[self.labels]

    def blocks(self, max_rows: int | None = None, *, keep_half: bool = False) -> Iterator[tuple[slice, Tensor]]:
        """The rows in float32, each block with its index among them. The operations read half precision themselves."""
        for start, part in self._with_starts():
            for rows in part.rows.split(max_rows or max(BLOCK // self.width, 1)):
                dtype = rows.dtype if keep_half and rows.dtype in (torch.float16, torch.bfloat16) else torch.float32
                yield slice(start, start + len(rows)), rows.to(dtype)
                start += len(rows)

    def take(self, indices: Tensor) -> Tensor:
        rows = torch.empty(len(indices), self.width)
        for start, part in self._with_starts():
            here = (indices >= start) & (indices < start + len(part.rows))
            rows[here] = part.rows.index_select(0, indices[here] - start).float()
        return rows

    def path(self, index: int) -> str:
        part, row = self._locate(index)
        text = part.paths[row].numpy().tobytes().rstrip(b"\0")
        return os.fsdecode(text) or f"{part.source}:{row if part.numbers is None else int(part.numbers[row])}"

    def file(self, index: int) -> ImageFile:
        part, row = self._locate(index)
        return part.files[row] if part.files else ImageFile.of_file(Path(self.path(index)))

    def label(self, index: int) -> Label:
        return self.classes[int(self.labels[index])]

    def indices_of(self, examples: Sequence[Any]) -> list[int]:
        """Of rows that are given by their path or their index, or by a mask."""
        if examples and all(isinstance(example, bool) for example in examples):
            if len(examples) != len(self):
                raise InputError(f"A mask needs {len(self):,} values, not {len(examples):,}.")
            return [row for row, is_set in enumerate(examples) if is_set]
        paths: dict[str, list[int]] = {}
        if any(isinstance(example, str | os.PathLike) for example in examples):
            for row in range(len(self)):
                paths.setdefault(os.path.realpath(self.path(row)), []).append(row)
        indices = []
        for example in examples:
            if isinstance(example, str | os.PathLike):
                found = paths.get(os.path.realpath(example))
            else:
                found = [int(example)] if -len(self) <= example < len(self) else []
            if not found:
                raise InputError(f"{example} is none of the {len(self):,} examples.")
            indices += found
        return indices

    def indices_of_ids(self, ids: Sequence[int]) -> list[int]:
        found = torch.isin(own := self.ids, torch.tensor([x for x in ids if type(x) is int], dtype=torch.int64))
        present = set(own[found].tolist())
        if missing := [repr(x) for x in ids if type(x) is not int or x not in present]:
            raise InputError(f"No example has these ids: {listed(missing)}.")
        return found.nonzero()[:, 0].tolist()

    def only(self, kept: Tensor) -> "Embeddings":
        """A copy of the rows where `kept` is true, without the classes that this empties."""
        parts = []
        for start, part in self._with_starts():
            indices = kept[start : start + len(part.rows)].nonzero()[:, 0]
            if len(indices) == len(part.rows):
                parts.append(part)
            elif len(indices):
                parts.append(part.only(indices))
        ids, used = self.ids[kept], max(self.ids_used, len(self))
        rest = replace(self, parts=tuple(parts), labels=self.labels[kept], given_ids=ids, ids_used=used)
        classes = [label for label, count in zip(self.classes, rest.counts.tolist(), strict=True) if count]
        return replace(rest, labels=rest.labels_among(classes), classes=classes)

    def extended(self, further: "Embeddings", replaced: Tensor) -> "Embeddings":
        """For each further row, `replaced` is the index of the row that it stands for and whose id it takes, or −1."""
        keeps_id = (replaced >= 0) & (ranks_in_class(replaced) == 0)
        used = max(self.ids_used, len(self))
        ids = self.ids[replaced].where(keeps_id, used + (~keeps_id).cumsum(0) - 1)
        kept = torch.ones(len(self), dtype=torch.bool).index_fill(0, replaced[keeps_id], False)
        rest, whole = self.only(kept) if keeps_id.any() else self, further
        if rest.parts:
            parts = (*rest.parts[:-1], *rest.parts[-1].followed_by(further.parts[0]), *further.parts[1:])
            whole = replace(Embeddings.joined([rest, further]), parts=parts)
        return replace(whole, given_ids=torch.cat([rest.ids, ids]), ids_used=used + int((~keeps_id).sum()))

    def check_finite(self) -> None:
        for span, rows in self.blocks():
            if not rows.sum().isfinite() and len(broken := (~rows.isfinite()).any(1).nonzero()):
                raise InputError(
                    f"Row {span.start + int(broken[0])} of {self.parts[0].source} holds NaN or infinity. "
                    "Rows count from 0."
                )

    def _locate(self, index: int) -> tuple[Part, int]:
        return next((part, index - start) for start, part in self._with_starts() if index < start + len(part.rows))

    def _with_starts(self) -> Iterator[tuple[int, Part]]:
        return zip(accumulate((len(part.rows) for part in self.parts), initial=0), self.parts, strict=False)


def check_comparable(first: Embeddings, second: Embeddings) -> None:
    check_same_encoder(first.encoder, first.parts[0].source, second.encoder, second.parts[0].source)
    if (width := first.embedding_width) != (other := second.embedding_width):
        raise InputError(f"The widths differ: {first.path(0)} has {width} values, and {second.path(0)} {other}.")


def offset_of(rows: Tensor) -> float:
    """How far their mean is from the origin, over how far they are from it. 0 if they are all the same."""
    mean = (rows := rows.double()).mean(0)
    spread = float((rows - mean).square().sum(1).mean().sqrt())
    return float(mean.norm()) / spread if spread else 0.0


def are_same(first: Embeddings, indices: Tensor, second: Embeddings, others: Tensor) -> Tensor:
    """Whether each of these pairs of rows is of one image. In other precisions, only its path can tell for sure."""
    rows, other_rows = first.without_layers().take(indices), second.without_layers().take(others)
    gaps = (rows - other_rows).norm(dim=1) / rows.norm(dim=1).clamp(min=1e-30)
    gaps *= max(second.offset / MAX_OFFSET, 1)  # where rows share a large offset, different ones are that near too
    is_same = gaps <= SAME_ROW
    if any((some.encoder or {}).get("precision", "float32") != "float32" for some in (first, second)):
        for pair in (~is_same & (gaps <= SAME_IN_FEWER_BITS)).nonzero()[:, 0].tolist():
            path, other = first.path(int(indices[pair])), second.path(int(others[pair]))
            is_same[pair] = Path(path).is_file() and os.path.realpath(path) == os.path.realpath(other)
    return is_same


def check_same_encoder(first: dict[str, Any] | None, whose: str, second: dict[str, Any] | None, others: str) -> None:
    if first and second and (first["identity"] != second["identity"] or _fingerprints_differ(first, second)):
        names = [f"{record['name']} ({record['identity'][:8]})" for record in (first, second)]
        raise InputError(
            f"Embeddings of two encoders cannot be compared: {names[0]} for {whose}, and {names[1]} for {others}. "
            "Embed both with one."
        )
    value_mapping = [ValueMapping.of((record or {}).get("decoding")) for record in (first, second)]
    if all(value_mapping) and value_mapping[0] != value_mapping[1]:
        warnings.warn(
            f"The images were read in two ways: {value_mapping[0]} for {whose}, and {value_mapping[1]} for {others}. "
            "Unless they are from two cameras, give both the same --value-range and --bands.",
            stacklevel=2,
        )


def _fingerprints_differ(first: dict[str, Any], second: dict[str, Any]) -> bool:
    """By more than another device's rounding. Files of the first release have none."""
    if "fingerprint" not in first.keys() & second.keys():
        return False
    allowed = SAME_FINGERPRINT if first["layers"] == second["layers"] else SAME_WITH_OTHER_LAYERS
    return math.dist(first["fingerprint"], second["fingerprint"]) > allowed * math.hypot(*first["fingerprint"])


def numbered(labels: Any) -> tuple[Tensor, list[Label]]:
    """Each label's index among the sorted labels, and those."""
    labels = np.asarray(labels).reshape(-1)
    indices = torch.empty(len(labels), dtype=torch.int64)
    spans = [slice(start, start + BLOCK // 16) for start in range(0, len(labels), BLOCK // 16)]
    classes = np.unique(np.concatenate([np.unique(labels[span]) for span in spans]))
    if classes.dtype.kind == "f" and np.isnan(classes).any():
        raise InputError(f"Label {int(np.isnan(labels).argmax())} is NaN. Give each example a label.")
    for span in spans:
        indices[span] = torch.from_numpy(np.searchsorted(classes, labels[span]))
    return indices, [os.fsdecode(label) if isinstance(label, bytes) else label for label in classes.tolist()]


def empty_rows(count: int, width: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """An empty tensor, backed by a temporary file if it is large."""
    if count * width <= MAX_IN_MEMORY:
        return torch.empty(count, width, dtype=dtype)
    cache_dir().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=cache_dir()) as file:  # /tmp is often memory itself
        row = bytes(width * dtype.itemsize)
        file.writelines(row for _ in range(count))  # a full disk is an error here, but a crash in a mapping
        file.flush()
        return torch.from_numpy(np.memmap(file, mode="r+")).view(dtype).view(count, width)


def _copied(rows: Tensor, indices: Tensor) -> Tensor:
    return torch.index_select(rows, 0, indices, out=empty_rows(len(indices), rows.shape[1], rows.dtype))

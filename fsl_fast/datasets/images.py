"""Labelled images: the one form that every data set is read into."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import torch
from torch import Tensor

from fsl_fast._utils.errors import InputError, check_choice
from fsl_fast.datasets.mapped import MappedImages
from fsl_fast.io.decoding import Decoding

SPLITS = {
    "train": {"train"},
    "val": {"val"},
    "test": {"test"},
    "trainval": {"train", "val"},
    "all": {"train", "val", "test"},
}


@dataclass(frozen=True)
class ImageSet:
    """`images` holds `counts[0]` rows of class `names[0]`, then `counts[1]` of the next class, and so on.

    Rows are uint8 `[channels, height, width]` images, or floats of any shape, such as stored embeddings.
    """

    images: Tensor | MappedImages
    names: Sequence[str]
    counts: Sequence[int]
    metadata: Tensor | None = None  # [classes, width], for zero-shot

    @property
    def starts(self) -> list[int]:
        return list(accumulate(self.counts, initial=0))[:-1]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.images.shape[1:])

    def to(self, device: torch.device) -> "ImageSet":
        metadata = None if self.metadata is None else self.metadata.to(device)
        return replace(self, images=self.images.to(device), metadata=metadata)

    def select(self, classes: Sequence[int]) -> "ImageSet":
        """Those that share a name, as when two splits hold one class, become one."""
        by_name: dict[str, list[int]] = {}
        for index in classes:
            by_name.setdefault(self.names[index], []).append(index)
        groups = torch.arange(sum(self.counts)).split(list(self.counts))
        rows = torch.cat([groups[index] for same in by_name.values() for index in same])
        return ImageSet(
            self.images[rows],
            list(by_name),
            [sum(self.counts[index] for index in same) for same in by_name.values()],
            None if self.metadata is None else self.metadata[[same[0] for same in by_name.values()]],
        )

    def with_rotations(self) -> "ImageSet":
        """Add each class's three quarter turns as further classes."""
        if len(self.shape) != 3 or self.shape[1] != self.shape[2]:
            raise InputError(f"Rotations need square images, not shape {self.shape}. Give --image-size.")
        if self.metadata is not None:
            raise InputError("A turned class has no metadata. Use --no-rotations.")
        names, counts = [f"{name}/rot{90 * turns:03d}" for turns in range(4) for name in self.names], [*self.counts] * 4
        if isinstance(self.images, MappedImages):
            return ImageSet(self.images.with_rotations(), names, counts)
        return ImageSet(torch.cat([self.images.rot90(turns, (2, 3)) for turns in range(4)]), names, counts)


@dataclass(frozen=True)
class Data:
    """A whole data set, with what is known about how to use it."""

    name: str
    identity: str  # a built-in name, an absolute path, or a digest of a Dataset's images
    images: ImageSet
    class_splits: Sequence[str] | None  # "train", "val" or "test" for each class; None if it is used whole
    drawings: bool  # turned or mirrored, a drawing is a new class; a photo is not
    fallback_reason: str | None = None  # why this stands in for the default data set
    decoding: Decoding | None = None  # None for embeddings, and for a Dataset's own tensors
    signature: str | None = None  # of the files, if it was read from a path; it changes when they do
    splits_drawn: bool = False  # by fslfast, since the files give none
    left_out: float = 0.0  # the share of each photo that the decoding cuts off
    whole: Callable[[], "Data"] | None = None  # reads the photos again, squashed and not cropped
    with_layers: Callable[[], Tensor] | None = None  # reads stored embeddings again, with other layers' features

    @property
    def is_path(self) -> bool:
        return self.signature is not None

    @property
    def rotations(self) -> bool:
        """Whether its protocol counts quarter turns as classes."""
        return self.drawings and not self.is_path and self.images.metadata is None

    @property
    def photos(self) -> bool:
        return self.is_path and self.decoding is not None and not self.drawings

    def classes_in(self, split: str) -> list[int]:
        check_choice("split", split, SPLITS)
        if self.class_splits is None:
            return list(range(len(self.images.names))) if split == "all" else []
        return [index for index, own in enumerate(self.class_splits) if own in SPLITS[split]]

    def split(self, name: str, *, rotations: bool | None = None) -> ImageSet:
        classes = self.classes_in(name)
        if not classes:
            reason = "has too few classes to hold any out" if self.splits_drawn else "is used whole"
            reason = "has other splits" if self.class_splits and not self.splits_drawn else reason
            raise InputError(
                f"{self.name} {reason}, and has no {name!r} split. Use 'all', or 'fslfast eval --support' or 'predict'."
            )
        images = self.images.select(classes)
        return images.with_rotations() if (self.rotations if rotations is None else rotations) else images


def as_float(images: Tensor) -> Tensor:
    """What a backbone takes: uint8 scaled to [0, 1], and floats as they are."""
    return images.float().div_(255) if images.dtype == torch.uint8 else images.float()

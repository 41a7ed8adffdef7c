"""Labelled images in memory: the one form that every data set is read into."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import torch
from torch import Tensor

from fsl_fast.errors import InputError, check_choice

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

    images: Tensor
    names: Sequence[str]
    counts: Sequence[int]

    @property
    def starts(self) -> list[int]:
        return list(accumulate(self.counts, initial=0))[:-1]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.images.shape[1:])

    def to(self, device: torch.device) -> "ImageSet":
        return replace(self, images=self.images.to(device))

    def select(self, classes: Sequence[int]) -> "ImageSet":
        groups = self.images.split(list(self.counts))
        images = torch.cat([groups[index] for index in classes])
        return ImageSet(images, [self.names[index] for index in classes], [self.counts[index] for index in classes])

    def with_rotations(self) -> "ImageSet":
        """Add each class's three quarter turns as further classes."""
        if len(self.shape) != 3 or self.shape[1] != self.shape[2]:
            raise InputError(f"Rotations need square images, not shape {self.shape}. Give --image-size.")
        images = torch.cat([self.images.rot90(turns, (2, 3)) for turns in range(4)])
        names = [f"{name}/rot{90 * turns:03d}" for turns in range(4) for name in self.names]
        return ImageSet(images, names, list(self.counts) * 4)


@dataclass(frozen=True)
class Data:
    """A whole data set, with what is known about how to use it."""

    name: str
    identity: str  # equal for two data sets only if they hold the same classes
    images: ImageSet
    class_splits: Sequence[str] | None  # "train", "val" or "test" for each class; None if it is used whole
    drawings: bool  # turned or mirrored, a drawing is a new class; a photo is not
    fallback_reason: str | None = None  # why this stands in for the default data set

    def split(self, name: str, *, rotations: bool | None = None) -> ImageSet:
        check_choice("split", name, SPLITS)
        if name == "all":
            images = self.images
        elif self.class_splits is None:
            raise InputError(f"{self.name} is used whole and has no {name!r} split. Use 'all', or leave the split out.")
        else:
            images = self.images.select([i for i, split in enumerate(self.class_splits) if split in SPLITS[name]])
        return images.with_rotations() if (self.drawings if rotations is None else rotations) else images


def as_float(images: Tensor) -> Tensor:
    """What a backbone takes: uint8 scaled to [0, 1], and floats as they are."""
    return images.float().div_(255) if images.dtype == torch.uint8 else images.float()

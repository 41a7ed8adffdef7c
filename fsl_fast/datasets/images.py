"""Labelled images: the one form that every data set is read into."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from fsl_fast._utils.errors import InputError, check_choice
from fsl_fast.datasets.mapped import MappedImages
from fsl_fast.io.decoding import Decoding
from fsl_fast.store.encoder_record import EncoderRecord

SPLITS = {
    "train": {"train"},
    "val": {"val"},
    "test": {"test"},
    "trainval": {"train", "val"},
    "all": {"train", "val", "test"},
}
EARLIER_SPLITS = {"val": "train", "test": "trainval"}


@dataclass(frozen=True)
class ImageSet:
    """Images that are grouped by class.

    `images` holds `counts[0]` rows of class `names[0]`, then `counts[1]` of the next class, and so on.
    Rows are uint8 `[channels, height, width]` images, or floats of any shape, such as stored embeddings.
    """

    images: Tensor | MappedImages
    names: Sequence[str]
    counts: Sequence[int]
    metadata: Tensor | None = None  # [classes, width], for zero-shot
    groups: np.ndarray | None = None  # the name of each row's part, patient or slide, if the user has given them

    @property
    def starts(self) -> list[int]:
        """The first row of each class."""
        return list(accumulate(self.counts, initial=0))[:-1]

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one image."""
        return tuple(self.images.shape[1:])

    def to(self, device: torch.device) -> "ImageSet":
        metadata = None if self.metadata is None else self.metadata.to(device)
        return replace(self, images=self.images.to(device), metadata=metadata)

    def select(self, classes: Sequence[int]) -> "ImageSet":
        """Return these classes alone. Those that share a name, as when two splits hold one class, become one."""
        by_name: dict[str, list[int]] = {}
        for index in classes:
            by_name.setdefault(self.names[index], []).append(index)
        namesakes = list(by_name.values())
        rows_of_class = torch.arange(sum(self.counts)).split(list(self.counts))
        rows = torch.cat([rows_of_class[index] for indices in namesakes for index in indices])
        counts = [sum(self.counts[index] for index in indices) for indices in namesakes]
        metadata = None
        if self.metadata is not None:
            metadata = self.metadata[[indices[0] for indices in namesakes]]
        groups = None if self.groups is None else self.groups[rows.numpy()]
        return ImageSet(self.images[rows], list(by_name), counts, metadata, groups)

    def only(self, is_kept: Tensor) -> "ImageSet":
        """Return these rows alone, without the classes that are left empty."""
        counts = row_classes(self)[is_kept].bincount(minlength=len(self.counts))
        groups = None if self.groups is None else self.groups[is_kept.numpy()]
        kept = replace(self, images=self.images[is_kept.nonzero()[:, 0]], counts=counts.tolist(), groups=groups)
        return kept.select(counts.nonzero()[:, 0].tolist())

    def with_rotations(self) -> "ImageSet":
        """Add each class's three quarter turns as further classes."""
        if len(self.shape) != 3 or self.shape[1] != self.shape[2]:
            raise InputError(f"Rotations need square images, not shape {self.shape}. Give --image-size.")
        if self.metadata is not None:
            raise InputError("A turned class has no metadata. Use --no-rotations.")
        names = [f"{name}/rot{90 * turns:03d}" for turns in range(4) for name in self.names]
        counts = list(self.counts) * 4
        groups = None if self.groups is None else np.tile(self.groups, 4)
        if isinstance(self.images, MappedImages):
            return ImageSet(self.images.with_rotations(), names, counts, groups=groups)
        turned = torch.cat([self.images.rot90(turns, (2, 3)) for turns in range(4)])
        return ImageSet(turned, names, counts, groups=groups)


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
    whole: Callable[[], "Data"] | None = None  # reads the photos again, squashed and not cropped
    with_layers: Callable[[], Tensor] | None = None  # reads stored embeddings again, with other layers' features
    encoder: EncoderRecord | None = None  # that made its stored embeddings, if the files say
    metadata_columns: list[str] | None = None  # the headings of the classes' vectors, if their file has any

    @property
    def is_path(self) -> bool:
        """Whether it was read from a path, and is neither built in nor a Dataset."""
        return self.signature is not None

    @property
    def rotations(self) -> bool:
        """Whether its protocol counts quarter turns as classes."""
        return self.drawings and not self.is_path and self.images.metadata is None

    @property
    def photos(self) -> bool:
        """Whether it is image files that are not drawings."""
        return self.is_path and self.decoding is not None and not self.drawings

    def classes_in(self, split: str) -> list[int]:
        """Return the ids of the classes in a split."""
        check_choice("split", split, SPLITS)
        if self.class_splits is None:
            return list(range(len(self.images.names))) if split == "all" else []
        return [index for index, class_split in enumerate(self.class_splits) if class_split in SPLITS[split]]

    def split(self, name: str, *, rotations: bool | None = None) -> ImageSet:
        """Return the images of a split. By default, they have `rotations` if the data set's protocol does."""
        classes = self.classes_in(name)
        if not classes:
            if self.splits_drawn:
                reason = "has too few classes to hold any out"
            elif self.class_splits:
                reason = "has other splits"
            else:
                reason = "is used whole"
            raise InputError(
                f"{self.name} {reason}, and has no {name!r} split. Use 'all', or 'fslfast eval --support' or 'predict'."
            )
        images = self._without_seen_groups(self.images.select(classes), name)
        if rotations is None:
            rotations = self.rotations
        return images.with_rotations() if rotations else images

    def _without_seen_groups(self, images: ImageSet, split: str) -> ImageSet:
        """Where the data is split by image, take the groups of the earlier splits out of a later one."""
        if images.groups is None or split not in EARLIER_SPLITS:
            return images
        assert self.images.groups is not None
        earlier = self.classes_in(EARLIER_SPLITS[split])
        if not {self.images.names[index] for index in earlier} & set(images.names):
            return images
        seen = self.images.groups[np.isin(row_classes(self.images).numpy(), earlier)]
        is_new = torch.from_numpy(~np.isin(images.groups, seen))
        if is_new.all():
            return images
        if not is_new.any():
            raise InputError(
                f"Every group of the {split} split of {self.name} is in an earlier split too. "
                "Split the images by group, or use --split all."
            )
        count = int((~is_new).sum())
        message = (
            f"Images of the {split} split of {self.name} whose group is in an earlier split are left out: {count:,}."
        )
        warnings.warn(message, stacklevel=1)
        return images.only(is_new)


def row_classes(images: ImageSet) -> Tensor:
    """Return the class of each image."""
    return torch.arange(len(images.counts)).repeat_interleave(torch.tensor(images.counts))


def as_float(images: Tensor) -> Tensor:
    """Return images as a backbone takes them, in float32: uint8 is scaled to [0, 1], and floats keep their values."""
    return images.float().div_(255) if images.dtype == torch.uint8 else images.float()

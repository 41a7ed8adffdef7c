"""What a discriminant needs to know of its examples. It is updated as they come and go, without reading the rest."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional


@dataclass(frozen=True)
class Moments:
    """The classes' sizes and means, and the scatter about those means, for each of F features."""

    counts: Tensor  # [classes]
    means: Tensor  # [F, classes, D], in float64
    scatter: Tensor  # [F, D, D], in float64: the sum of the residuals' outer products

    def __add__(self, other: Self) -> "Moments":
        return self._merged(other, 1)

    def __sub__(self, other: Self) -> "Moments":
        """Return the moments without the `other` examples, which must be among these."""
        return self._merged(other, -1)

    def for_classes(self, indices: Tensor) -> "Moments":
        """Return the moments with the classes at these indices, where −1 gives an empty one."""
        indices = indices.to(self.counts.device)
        counts, means = functional.pad(self.counts, (0, 1)), functional.pad(self.means, (0, 0, 0, 1))
        return Moments(counts[indices], means[:, indices], self.scatter)

    def _merged(self, other: Self, sign: int) -> "Moments":
        """Merge the two as parallel variance algorithms do. With negative counts, the same formula takes rows out.

        Sums of squares about the origin would be simpler, but rounding would take most of a small variance.
        """
        other_counts = sign * other.counts
        counts = self.counts + other_counts
        shares = (other_counts.double() / counts.clamp(min=1)).where(counts > 0, 0)
        steps = other.means - self.means
        means = (self.means + steps * shares[:, None]) * (counts > 0)[:, None]
        changed = other_counts.nonzero()[:, 0]
        steps, weights = steps[:, changed], (self.counts * shares)[changed, None]
        scatter = torch.add(self.scatter, other.scatter, alpha=sign).baddbmm_((steps * weights).mT, steps)
        return Moments(counts, means, scatter)

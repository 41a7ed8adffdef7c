"""All that a plan depends on: a call's sizes, dtypes and options, and what follows from them."""

from typing import NamedTuple

import torch

from fsl_kernels import size_classes
from fsl_kernels.fused import gpu
from fsl_kernels.fused.gpu import next_power_of_2
from fsl_kernels.size_classes import FLOAT32_NARROW, NARROW

WIDE_STEP = 64
LARGE_FLOAT32_STEP = 32
VALUE_STEP = 32


class Shape(NamedTuple):
    device: torch.device
    query_size: tuple[int, ...]  # with or without an axis of episodes, as is the next
    support_size: tuple[int, ...]
    query_dtype: torch.dtype
    support_dtype: torch.dtype
    label_dtype: torch.dtype  # that of the values, for attention
    label_axes: int  # 1 where the episodes share their labels
    target_dtype: torch.dtype | None = None  # None for log-probabilities
    target_axes: int = 0
    metric: str = "dot"
    reduction: str = "none"
    classes: int = 0  # for attention, the length of a row's values
    prototypes: bool = False  # whether the class means are scored in place of the rows
    leave_out_self: bool = False
    has_learned_scale: bool = False
    given_centre: torch.dtype | None = None
    is_prepared: bool = False
    allows_tf32: bool = False
    may_centre: bool = True  # whether squared distances find a centre if none is given
    rows_are_classes: bool = False

    def of_prototypes(self) -> "Shape":
        """Return the shape that the scoring kernels see, once the class means have been made."""
        if not self.prototypes:
            return self
        return self._replace(
            support_size=(self.episodes, self.classes, self.width),
            support_dtype=torch.float32,
            label_dtype=torch.int64,
            label_axes=2,
            prototypes=False,
            rows_are_classes=True,
        )

    @property
    def episodes(self) -> int:
        return self.query_size[0] if len(self.query_size) == 3 else 1

    @property
    def queries(self) -> int:
        return self.query_size[-2]

    @property
    def rows(self) -> int:
        return self.support_size[-2]

    @property
    def width(self) -> int:
        return self.query_size[-1]

    @property
    def label_stride(self) -> int:
        """The distance from one episode's labels to the next one's, which is 0 where they share them."""
        return self.rows if self.label_axes == 2 else 0

    @property
    def target_stride(self) -> int:
        return self.queries if self.target_axes == 2 else 0

    @property
    def size_class(self) -> str:
        return size_classes.size_of(self.queries, self.rows)

    @property
    def is_loss(self) -> bool:
        return self.target_dtype is not None

    @property
    def is_attention(self) -> bool:
        return self.label_dtype.is_floating_point

    @property
    def value_step(self) -> int:
        """How many of a row's values attention takes at once."""
        return strip(self.classes, VALUE_STEP)

    @property
    def finds_centre(self) -> bool:
        return self.metric == "sqeuclidean" and self.may_centre and self.given_centre is None

    @property
    def centre_dtype(self) -> torch.dtype | None:
        """The centre's dtype. A float32 one is taken off both sides, and one in half precision off the support rows."""
        if not self.finds_centre:
            return self.given_centre
        # Small work is done in float32, which spares it the pass that finds where half precision can be centred.
        if self.size_class != "large" and self.width <= FLOAT32_NARROW:
            return torch.float32
        return self.support_dtype

    @property
    def dot_dtype(self) -> torch.dtype:
        if self.query_dtype != self.support_dtype or self.centre_dtype == torch.float32:
            return torch.float32
        return self.query_dtype

    @property
    def dot_precision(self) -> str:
        """How `tl.dot` treats float32. Its own default, TF32, is used only where the user has allowed it to PyTorch."""
        if gpu.describe(self.device).capability < 80:
            return "ieee"
        is_float32 = self.query_dtype != self.support_dtype or self.query_dtype == torch.float32
        return "tf32" if self.allows_tf32 and is_float32 else "tf32x3"

    @property
    def step(self) -> int:
        """How many of a row's values a product takes at once.

        It is the same in every kernel, so that the backward pass adds up each score as the forward pass did.
        """
        is_float32 = self.dot_dtype == torch.float32
        if self.width <= size_classes.narrow_width(not is_float32, self.size_class):
            return strip(self.width, NARROW)
        return LARGE_FLOAT32_STEP if is_float32 and self.size_class == "large" else WIDE_STEP

    @property
    def is_narrow(self) -> bool:
        """Whether one step takes a whole row."""
        return self.width <= self.step

    @property
    def is_small(self) -> bool:
        """Whether few programs see each support row, so that they can find its terms themselves and spare a launch."""
        if self.finds_centre and self.centre_dtype != torch.float32:  # that depends on all the rows
            return False
        return self.is_narrow and self.size_class != "large" and not self.is_prepared


def strip(width: int, max_width: int = WIDE_STEP) -> int:
    """Return how many of a row's values a program takes at once."""
    return min(max(next_power_of_2(width), 16), max_width)

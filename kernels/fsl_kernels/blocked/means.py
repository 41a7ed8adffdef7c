"""Prototypes, and their gradient."""

from math import nan

import torch
from torch import Tensor
from torch.nn.functional import pad

from fsl_kernels.arguments import can_read
from fsl_kernels.problem import Prototypes, chunks, flat_index, result_dtype, sum_dtype, take_rows
from fsl_kernels.reference import class_labels

CHUNK_ELEMENTS = 1 << 20
DEVICE_FACTOR = 8  # on an accelerator, launches cost more than cache misses


def prototypes(support: Tensor, labels: Tensor, num_classes: int, origin: Tensor | None) -> Prototypes:
    episodes, rows, width = support.shape
    slots = _slots(labels, num_classes)
    counts = slots.new_zeros(episodes, num_classes + 1).scatter_add_(1, slots, torch.ones_like(slots))[:, :-1]
    largest = int(counts.max()) if can_read(counts) else rows  # float64 would double the time of an episode
    sums = support.new_zeros(episodes, num_classes + 1, width, dtype=sum_dtype(support, largest))
    elements = CHUNK_ELEMENTS if support.is_cpu else CHUNK_ELEMENTS * DEVICE_FACTOR
    for some, span in chunks(episodes, rows, max(elements // width, num_classes)):
        values = support[some, span].to(sums.dtype)
        if origin is not None:
            values = values - origin[some, None]
        values = values.flatten(0, 1)
        index = flat_index(slots[some, span], num_classes + 1)[:, None].expand_as(values)
        sums[some].flatten(0, 1).scatter_add_(0, index, values)
    divisors = counts.clamp(min=1).to(sums.dtype).masked_fill_(labels.amax(1, keepdim=True) >= num_classes, nan)
    means, classes = (sums[:, :-1] / divisors[..., None]).to(result_dtype(support)), class_labels(counts)
    return Prototypes(means, counts.contiguous(), classes)


def prototypes_gradient(upstream: Tensor, labels: Tensor, counts: Tensor, dtype: torch.dtype) -> Tensor:
    gradient = pad((upstream / counts.clamp(min=1)[..., None]).to(dtype), (0, 0, 0, 1))
    return take_rows(gradient, _slots(labels, counts.shape[1]))


def _slots(labels: Tensor, num_classes: int) -> Tensor:
    """Return the labels with padding moved to a spare slot after the last class."""
    return labels.where(labels >= 0, num_classes).clamp_(max=num_classes)

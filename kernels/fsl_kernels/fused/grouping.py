"""Deals a support set's rows into columns of one class each, for the kernel in `columns`."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from fsl_kernels.fused.gpu import cdiv

COLUMNS = 2048  # about this many, and one more for each class: with 1,024 queries they fill an H100 twice
MIN_LENGTH = 32  # shorter columns would make the partial results a large fraction of query × support


class Columns(NamedTuple):
    table: Tensor  # [E, 3, columns]: each column's first sorted row, the step to its next row, and its length
    first_of_class: Tensor  # [E, classes + 1]
    largest_label: Tensor  # [E]


def column_count(rows: int, num_classes: int) -> int:
    """An upper bound. The columns past the last class's are empty."""
    return rows // column_length(rows) + min(num_classes, rows)


def column_length(rows: int) -> int:
    return max(cdiv(rows, COLUMNS), MIN_LENGTH)


def group(sorted_labels: Tensor, num_classes: int) -> Columns:
    """Deal each class round-robin into as few columns as keep them short, with static shapes and no host sync."""
    episodes, rows = sorted_labels.shape
    length = column_length(rows)

    def count_to(end: int) -> Tensor:
        return torch.arange(end, device=sorted_labels.device).repeat(episodes, 1)

    bounds = torch.searchsorted(sorted_labels, count_to(num_classes + 1))
    widths = (bounds.diff() + length - 1) // length
    first_of_class = pad(widths.cumsum(1), (1, 0))
    columns = count_to(column_count(rows, num_classes))
    classes = (torch.searchsorted(first_of_class, columns, right=True) - 1).clamp_(max=num_classes - 1)
    starts = bounds.gather(1, classes) + columns - first_of_class.gather(1, classes)
    steps = widths.gather(1, classes).clamp_(min=1)
    lengths = ((bounds.gather(1, classes + 1) - starts + steps - 1) // steps).where(columns < first_of_class[:, -1:], 0)
    return Columns(torch.stack([starts, steps, lengths], 1).int(), first_of_class.int(), sorted_labels[:, -1].clone())

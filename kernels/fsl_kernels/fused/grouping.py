"""Deals a support set's sorted rows into columns of one class each, for the kernel in `columns`.

Each class goes round-robin into as few columns as keep them short. No shape depends on the labels' values.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from fsl_kernels.fused.gpu import cdiv
from fsl_kernels.fused.numerics import unravel
from fsl_kernels.fused.plans import Buffer, Plan
from fsl_kernels.fused.shapes import Shape

COLUMNS = 2048  # about this many, and one more for each class: with 1,024 queries they fill an H100 twice
MIN_LENGTH = 32  # shorter columns would make the partial results a large fraction of query × support
BLOCK = 512  # classes or columns that a program takes at once


class Groups(NamedTuple):
    table: Buffer | None  # each column's first sorted row, the step to its next row, and its length
    first_of_class: Buffer | None  # each class's first column, and then the number of columns in use
    largest_label: Buffer | None


DTYPES = (torch.int32, torch.int32, torch.int64)  # in the order of Groups


def group_sizes(episodes: int, rows: int, num_classes: int) -> list[tuple[int, ...]]:
    """Return the shapes of the tensors of `Groups`, in their order."""
    return [(episodes, 3, column_count(rows, num_classes)), (episodes, num_classes + 1), (episodes,)]


def column_count(rows: int, num_classes: int) -> int:
    """Return an upper bound on the number of columns. Those past the last class's are empty."""
    return rows // column_length(rows) + min(num_classes, rows)


def column_length(rows: int) -> int:
    return max(cdiv(rows, COLUMNS), MIN_LENGTH)


@triton.jit
def _count_below(values: tl.tensor, count: tl.tensor, limits: tl.tensor) -> tl.tensor:
    """Return how many of `count` sorted values are less than each limit, by bisection."""
    low = tl.zeros(limits.shape, tl.int32)
    high, left = low + count, count
    while left > 0:
        middle, is_open = low + (high - low) // 2, low < high
        is_below = tl.load(values + middle, mask=is_open, other=0) < limits
        low, high = tl.where(is_open & is_below, middle + 1, low), tl.where(is_below, high, middle)
        left //= 2
    return low


@triton.jit(do_not_specialize=["rows", "classes", "length"])
def _class_starts_kernel(
    labels: tl.tensor,
    first_row: tl.tensor,  # [E, classes + 1]
    first_of_class: tl.tensor,
    largest_label: tl.tensor,
    rows: tl.tensor,
    classes: tl.tensor,
    length: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    episode, columns_before = tl.program_id(0).to(tl.int64), 0
    labels += episode * rows
    for start in range(0, classes + 1, BLOCK):
        c = start + tl.arange(0, BLOCK)
        bounds = _count_below(labels, rows, c[:, None] + tl.arange(0, 2)[None, :])
        first, end = tl.split(bounds)
        widths = tl.where(c < classes, tl.cdiv(end - first, length), 0)
        slots = episode * (classes + 1) + c
        tl.store(first_row + slots, first, mask=c <= classes)
        tl.store(first_of_class + slots, columns_before + tl.cumsum(widths, 0) - widths, mask=c <= classes)
        columns_before += tl.sum(widths)
    tl.store(largest_label + episode, tl.load(labels + rows - 1))


@triton.jit(do_not_specialize=["classes", "columns"])
def _column_table_kernel(
    first_row: tl.tensor,
    first_of_class: tl.tensor,
    table: tl.tensor,
    classes: tl.tensor,
    columns: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    episode, _, tile = unravel(tl.program_id(0), tl.cdiv(columns, BLOCK), 1)
    first_row, first_of_class = first_row + episode * (classes + 1), first_of_class + episode * (classes + 1)
    column = tile * BLOCK + tl.arange(0, BLOCK)
    c = _count_below(first_of_class, classes, column + 1) - 1
    first_column, end_column = tl.load(first_of_class + c), tl.load(first_of_class + c + 1)
    first, step = tl.load(first_row + c) + column - first_column, tl.maximum(end_column - first_column, 1)
    length = tl.where(column < end_column, tl.cdiv(tl.load(first_row + c + 1) - first, step), 0)
    entries = table + episode * 3 * columns + column
    tl.store(entries, first, mask=column < columns)
    tl.store(entries + columns, step, mask=column < columns)
    tl.store(entries + 2 * columns, length, mask=column < columns)


def plan_grouping(plan: Plan, shape: Shape, sorted_labels: Buffer | None, out: Groups) -> None:
    """Fill `out` from the labels `[E, S]` in ascending order."""
    columns, length = column_count(shape.rows, shape.classes), column_length(shape.rows)
    first_row = plan.scratch(shape.episodes * (shape.classes + 1), torch.int32)
    shared = {"first_row": first_row, "first_of_class": out.first_of_class, "classes": shape.classes, "BLOCK": BLOCK}
    plan.launch(
        _class_starts_kernel,
        shape.episodes,
        labels=sorted_labels,
        largest_label=out.largest_label,
        rows=shape.rows,
        length=length,
        **shared,
    )
    plan.launch(_column_table_kernel, shape.episodes * cdiv(columns, BLOCK), table=out.table, columns=columns, **shared)

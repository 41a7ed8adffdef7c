"""A centre in the support set's own dtype, since the kernels round `support − centre` back to it.

It is the median that `reference.find_centre` defines. In half precision it is zero except in dimensions where every row
lies within half of it: there the subtraction is exact (Sterbenz's lemma), and elsewhere there is little to remove.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fsl_kernels.fused import gpu
from fsl_kernels.fused.gpu import cdiv
from fsl_kernels.fused.numerics import INF, only_if, rounded, unravel
from fsl_kernels.reference import find_centre

MAX_ROWS = 1024
ROWS = tl.constexpr(128)
WIDTH = tl.constexpr(32)
ROWS_PER_PROGRAM = 2048


@triton.jit
def _median(first: tl.tensor, second: tl.tensor, third: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(first, tl.minimum(second, third)), tl.maximum(second, third))


@triton.jit
def _sample(
    first_row: tl.tensor, mask: tl.tensor, seen: tl.tensor, count: tl.tensor, K: tl.constexpr, DIM: tl.constexpr
) -> tl.tensor:
    """The K-th of nine rows, spread evenly over those that are not padding."""
    position = tl.sum((seen <= K * count // 9).to(tl.int64))
    return tl.load(first_row + position * DIM, mask=only_if(count > 0, mask), other=0.0).to(tl.float32)


@triton.jit
def _median_of_three(
    first_row: tl.tensor, mask: tl.tensor, seen: tl.tensor, count: tl.tensor, K: tl.constexpr, DIM: tl.constexpr
) -> tl.tensor:
    return _median(
        _sample(first_row, mask, seen, count, K, DIM),
        _sample(first_row, mask, seen, count, K + 1, DIM),
        _sample(first_row, mask, seen, count, K + 2, DIM),
    )


@triton.jit
def median_of_nine(
    support: tl.tensor, labels: tl.tensor, rows: tl.tensor, dims: tl.tensor, DIM: tl.constexpr, MAX_ROWS: tl.constexpr
) -> tl.tensor:
    """`support` and `labels` point at one episode, of at most `MAX_ROWS` rows."""
    j = tl.arange(0, MAX_ROWS)
    valid = (tl.load(labels + j, mask=j < rows, other=-1) >= 0).to(tl.int32)
    seen, count = tl.cumsum(valid, 0), tl.sum(valid)
    median = _median(
        _median_of_three(support + dims, dims < DIM, seen, count, 0, DIM),
        _median_of_three(support + dims, dims < DIM, seen, count, 3, DIM),
        _median_of_three(support + dims, dims < DIM, seen, count, 6, DIM),
    )
    return tl.where(tl.abs(median) < INF, median, 0.0)


@triton.jit
def load_labelled(support: tl.tensor, j: tl.tensor, chosen: tl.tensor, dims: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    mask = chosen[:, None] & (dims < DIM)[None, :]
    return tl.load(support + j.to(tl.int64)[:, None] * DIM + dims[None, :], mask=mask, other=0.0).to(tl.float32)


@triton.jit
def _radius(
    support: tl.tensor,
    labels: tl.tensor,
    median: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    dims: tl.tensor,
    DIM: tl.constexpr,
) -> tl.tensor:
    """In each dimension, how far the furthest of these rows lies from the median."""
    radius = tl.zeros_like(median)
    for start in range(first, end, ROWS):
        j = start + tl.arange(0, ROWS)
        valid = tl.load(labels + j, mask=j < end, other=-1) >= 0
        distance = tl.abs(load_labelled(support, j, valid, dims, DIM) - median[None, :])
        radius = tl.maximum(radius, tl.max(tl.where(valid[:, None], distance, 0.0), 0))
    return radius


@triton.jit(do_not_specialize=["rows", "span"])
def _radius_kernel(
    support: tl.tensor,
    labels: tl.tensor,
    medians: tl.tensor,
    out: tl.tensor,  # [E, splits, DIM]
    rows: tl.tensor,
    span: tl.tensor,
    DIM: tl.constexpr,
) -> None:
    splits = tl.cdiv(rows, span)
    episode, split, strip = unravel(tl.program_id(0), (DIM + WIDTH - 1) // WIDTH, splits)
    dims, end = strip * WIDTH + tl.arange(0, WIDTH), tl.minimum(split * span + span, rows)
    median = tl.load(medians + episode * DIM + dims, mask=dims < DIM, other=0.0)
    support, labels = support + episode * rows * DIM, labels + episode * rows
    radius = _radius(support, labels, median, split * span, end, dims, DIM)
    tl.store(out + (episode * splits + split) * DIM + dims, radius, mask=dims < DIM)


@triton.jit(do_not_specialize=["rows"])
def _centre_kernel(
    support: tl.tensor,
    labels: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    DIM: tl.constexpr,
    MAX_ROWS: tl.constexpr,
) -> None:
    STRIPS: tl.constexpr = (DIM + WIDTH - 1) // WIDTH
    episode = (tl.program_id(0) // STRIPS).to(tl.int64)
    dims = tl.program_id(0) % STRIPS * WIDTH + tl.arange(0, WIDTH)
    support, labels = support + episode * rows * DIM, labels + episode * rows
    median = median_of_nine(support, labels, rows, dims, DIM, MAX_ROWS)
    if out.dtype.element_ty != tl.float32:
        radius = _radius(support, labels, median, 0, rows, dims, DIM)
        median = tl.where(radius < tl.abs(median) / 2, median, 0.0)
    tl.store(out + episode * DIM + dims, rounded(median, out.dtype.element_ty), mask=dims < DIM)


def centre(support: Tensor, labels: Tensor) -> Tensor:
    episodes, rows, width = support.shape
    if rows > MAX_ROWS:
        return _centre_of_many(support, labels)
    out = support.new_empty(episodes, width)
    gpu.launch(
        _centre_kernel,
        episodes * cdiv(width, WIDTH.value),
        support.device,
        support=support.contiguous(),
        labels=labels,
        out=out,
        rows=rows,
        DIM=width,
        MAX_ROWS=MAX_ROWS,
    )
    return out


def _centre_of_many(support: Tensor, labels: Tensor) -> Tensor:
    medians = find_centre(support, labels)
    if support.dtype == torch.float32:
        return medians
    episodes, rows, width = support.shape
    radius = medians.new_empty(episodes, cdiv(rows, ROWS_PER_PROGRAM), width)
    gpu.launch(
        _radius_kernel,
        episodes * radius.shape[1] * cdiv(width, WIDTH.value),
        support.device,
        support=support.contiguous(),
        labels=labels,
        medians=medians.contiguous(),
        out=radius,
        rows=rows,
        span=ROWS_PER_PROGRAM,
        DIM=width,
    )
    return medians.where(radius.amax(1) < medians.abs() / 2, 0).to(support.dtype)

"""A centre in the support set's own dtype, since the kernels round `support − centre` back to it.

It is the median that `fsl_kernels.centre` defines. In half precision it is zero except in dimensions where every row
lies within half of it: there the subtraction is exact (Sterbenz's lemma), and elsewhere there is little to remove.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fsl_kernels.centre import find_centre
from fsl_kernels.fused import gpu
from fsl_kernels.fused.gpu import cdiv
from fsl_kernels.fused.numerics import INF, only_if, place, rounded

MOST_ROWS = 1024
ROWS_AT_ONCE = 128
WIDTH = 32
ROWS_A_PROGRAM = 2048


@triton.jit
def _median(first: tl.tensor, second: tl.tensor, third: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(first, tl.minimum(second, third)), tl.maximum(second, third))


@triton.jit
def _sample(
    first_row: tl.tensor, inside: tl.tensor, seen: tl.tensor, count: tl.tensor, K: tl.constexpr, DIM: tl.constexpr
) -> tl.tensor:
    """The K-th of nine rows, spread evenly over those that are not padding."""
    position = tl.sum((seen <= K * count // 9).to(tl.int64))
    return tl.load(first_row + position * DIM, mask=only_if(count > 0, inside), other=0.0).to(tl.float32)


@triton.jit
def _median_of_three(
    first_row: tl.tensor, inside: tl.tensor, seen: tl.tensor, count: tl.tensor, K: tl.constexpr, DIM: tl.constexpr
) -> tl.tensor:
    return _median(
        _sample(first_row, inside, seen, count, K, DIM),
        _sample(first_row, inside, seen, count, K + 1, DIM),
        _sample(first_row, inside, seen, count, K + 2, DIM),
    )


@triton.jit
def median_of_nine(
    support: tl.tensor, labels: tl.tensor, rows: tl.tensor, dims: tl.tensor, DIM: tl.constexpr, MOST: tl.constexpr
) -> tl.tensor:
    """`support` and `labels` point at one episode, of at most `MOST` rows."""
    j = tl.arange(0, MOST)
    live = (tl.load(labels + j, mask=j < rows, other=-1) >= 0).to(tl.int32)
    seen, count = tl.cumsum(live, 0), tl.sum(live)
    middle = _median(
        _median_of_three(support + dims, dims < DIM, seen, count, 0, DIM),
        _median_of_three(support + dims, dims < DIM, seen, count, 3, DIM),
        _median_of_three(support + dims, dims < DIM, seen, count, 6, DIM),
    )
    return tl.where(tl.abs(middle) < INF, middle, 0.0)


@triton.jit
def load_labelled(support: tl.tensor, j: tl.tensor, chosen: tl.tensor, dims: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    inside = chosen[:, None] & (dims < DIM)[None, :]
    return tl.load(support + j.to(tl.int64)[:, None] * DIM + dims[None, :], mask=inside, other=0.0).to(tl.float32)


@triton.jit
def _reach(
    support: tl.tensor,
    labels: tl.tensor,
    middle: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    dims: tl.tensor,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
) -> tl.tensor:
    """In each dimension, how far the furthest of these rows lies from the middle."""
    reach = tl.zeros_like(middle)
    for start in range(first, end, ROWS):
        j = start + tl.arange(0, ROWS)
        live = tl.load(labels + j, mask=j < end, other=-1) >= 0
        distance = tl.abs(load_labelled(support, j, live, dims, DIM) - middle[None, :])
        reach = tl.maximum(reach, tl.max(tl.where(live[:, None], distance, 0.0), 0))
    return reach


@triton.jit(do_not_specialize=["rows", "span"])
def _reach_kernel(
    support: tl.tensor,
    labels: tl.tensor,
    middles: tl.tensor,
    out: tl.tensor,  # [E, splits, DIM]
    rows: tl.tensor,
    span: tl.tensor,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    splits = tl.cdiv(rows, span)
    episode, split, strip = place(tl.program_id(0), (DIM + WIDTH - 1) // WIDTH, splits)
    dims, end = strip * WIDTH + tl.arange(0, WIDTH), tl.minimum(split * span + span, rows)
    middle = tl.load(middles + episode * DIM + dims, mask=dims < DIM, other=0.0)
    reach = _reach(support + episode * rows * DIM, labels + episode * rows, middle, split * span, end, dims, DIM, ROWS)
    tl.store(out + (episode * splits + split) * DIM + dims, reach, mask=dims < DIM)


@triton.jit(do_not_specialize=["rows"])
def _centre_kernel(
    support: tl.tensor,
    labels: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    MOST: tl.constexpr,
) -> None:
    STRIPS: tl.constexpr = (DIM + WIDTH - 1) // WIDTH
    episode = (tl.program_id(0) // STRIPS).to(tl.int64)
    dims = tl.program_id(0) % STRIPS * WIDTH + tl.arange(0, WIDTH)
    support, labels = support + episode * rows * DIM, labels + episode * rows
    middle = median_of_nine(support, labels, rows, dims, DIM, MOST)
    if out.dtype.element_ty != tl.float32:
        reach = _reach(support, labels, middle, 0, rows, dims, DIM, ROWS)
        middle = tl.where(reach < tl.abs(middle) / 2, middle, 0.0)
    tl.store(out + episode * DIM + dims, rounded(middle, out.dtype.element_ty), mask=dims < DIM)


def centre(support: Tensor, labels: Tensor) -> Tensor:
    episodes, rows, width = support.shape
    if rows > MOST_ROWS:
        return _centre_of_many(support, labels)
    out = support.new_empty(episodes, width)
    gpu.launch(
        _centre_kernel,
        episodes * cdiv(width, WIDTH),
        support.device,
        support=support.contiguous(),
        labels=labels,
        out=out,
        rows=rows,
        DIM=width,
        WIDTH=WIDTH,
        ROWS=ROWS_AT_ONCE,
        MOST=MOST_ROWS,
    )
    return out


def _centre_of_many(support: Tensor, labels: Tensor) -> Tensor:
    middles = find_centre(support, labels)
    if support.dtype == torch.float32:
        return middles
    episodes, rows, width = support.shape
    reach = middles.new_empty(episodes, cdiv(rows, ROWS_A_PROGRAM), width)
    gpu.launch(
        _reach_kernel,
        episodes * reach.shape[1] * cdiv(width, WIDTH),
        support.device,
        support=support.contiguous(),
        labels=labels,
        middles=middles.contiguous(),
        out=reach,
        rows=rows,
        span=ROWS_A_PROGRAM,
        DIM=width,
        WIDTH=WIDTH,
        ROWS=ROWS_AT_ONCE,
    )
    return middles.where(reach.amax(1) < middles.abs() / 2, 0).to(support.dtype)

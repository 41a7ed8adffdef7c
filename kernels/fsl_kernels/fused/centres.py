"""An episode's centre in one launch. `fsl_kernels.centre` defines it, and serves for larger support sets."""

import triton
import triton.language as tl
from torch import Tensor

from fsl_kernels.centre import exact_centre
from fsl_kernels.fused import card
from fsl_kernels.fused.card import cdiv
from fsl_kernels.fused.numerics import INF, rounded

MOST_ROWS = 1024
ROWS_AT_ONCE = 128
WIDTH = 32


@triton.jit
def _median(first: tl.tensor, second: tl.tensor, third: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(first, tl.minimum(second, third)), tl.maximum(second, third))


@triton.jit
def _sample(
    first_row: tl.tensor, inside: tl.tensor, seen: tl.tensor, count: tl.tensor, K: tl.constexpr, DIM: tl.constexpr
) -> tl.tensor:
    """The K-th of nine rows, spread evenly over those that are not padding."""
    position = tl.sum((seen <= K * count // 9).to(tl.int64))
    return tl.load(first_row + position * DIM, mask=inside & (count > 0), other=0.0).to(tl.float32)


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
        reach = tl.zeros((WIDTH,), tl.float32)
        for start in range(0, rows, ROWS):
            j = start + tl.arange(0, ROWS)
            live = tl.load(labels + j, mask=j < rows, other=-1) >= 0
            distance = tl.abs(load_labelled(support, j, live, dims, DIM) - middle[None, :])
            reach = tl.maximum(reach, tl.max(tl.where(live[:, None], distance, 0.0), 0))
        middle = tl.where(reach < tl.abs(middle) / 2, middle, 0.0)
    tl.store(out + episode * DIM + dims, rounded(middle, out.dtype.element_ty), mask=dims < DIM)


def centre(support: Tensor, labels: Tensor) -> Tensor:
    episodes, rows, width = support.shape
    if rows > MOST_ROWS:
        return exact_centre(support, labels)
    out = support.new_empty(episodes, width)
    card.launch(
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

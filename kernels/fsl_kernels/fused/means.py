"""An episode's prototypes and their centre in one launch, and their gradient in another."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fsl_kernels import blocked
from fsl_kernels.fused import centres, gpu, tiles
from fsl_kernels.fused.centres import load_labelled, median_of_nine
from fsl_kernels.fused.gpu import cdiv
from fsl_kernels.fused.numerics import nan_where, rounded, unravel
from fsl_kernels.problem import Prototypes

MAX_CLASSES = 128  # each class reads all the labels, so beyond an episode's size PyTorch's scatter is the faster
ROWS = tl.constexpr(64)


@triton.jit(do_not_specialize=["rows", "classes"])
def _means_kernel(
    support: tl.tensor,
    labels: tl.tensor,
    means: tl.tensor,
    counts: tl.tensor,
    class_labels: tl.tensor,
    centre: tl.tensor,
    rows: tl.tensor,
    classes: tl.tensor,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    MAX_ROWS: tl.constexpr,
) -> None:
    episode, c, strip = unravel(tl.program_id(0), (DIM + WIDTH - 1) // WIDTH, classes + 1)
    dims = strip * WIDTH + tl.arange(0, WIDTH)
    support, labels = support + episode * rows * DIM, labels + episode * rows
    if c == classes:  # one more program finds the centre
        slots = centre + episode * DIM + dims
        tl.store(slots, median_of_nine(support, labels, rows, dims, DIM, MAX_ROWS), mask=dims < DIM)
    else:
        sums = tl.zeros((ROWS, WIDTH), tl.float32)
        members, out_of_range = tl.zeros((ROWS,), tl.int32), tl.zeros((ROWS,), tl.int32)
        for start in range(0, rows, ROWS):
            j = start + tl.arange(0, ROWS)
            label = tl.load(labels + j, mask=j < rows, other=-1)
            sums += load_labelled(support, j, label == c, dims, DIM)
            members += (label == c).to(tl.int32)
            out_of_range += (label >= classes).to(tl.int32)
        count, slot = tl.sum(members), episode * classes + c
        mean = tl.div_rn(tl.sum(sums, 0), tl.maximum(count, 1).to(tl.float32))
        tl.store(means + slot * DIM + dims, nan_where(mean, tl.sum(out_of_range) > 0), mask=dims < DIM)
        tl.store(counts + slot, count.to(tl.int64), mask=strip == 0)
        tl.store(class_labels + slot, tl.where(count + tl.sum(out_of_range) > 0, c, -1).to(tl.int64), mask=strip == 0)


@triton.jit(do_not_specialize=["rows", "classes"])
def _means_gradient_kernel(
    upstream: tl.tensor,
    labels: tl.tensor,
    counts: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    classes: tl.tensor,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    episode, tile, strip = unravel(tl.program_id(0), (DIM + WIDTH - 1) // WIDTH, tl.cdiv(rows, ROWS))
    dims, j = strip * WIDTH + tl.arange(0, WIDTH), tile * ROWS + tl.arange(0, ROWS)
    label = tl.load(labels + episode * rows + j, mask=j < rows, other=-1)
    valid = (label >= 0) & (label < classes)
    count = tl.load(counts + episode * classes + label, mask=valid, other=1).to(tl.float32)
    gradient = load_labelled(upstream, episode * classes + label, valid, dims, DIM) / count[:, None]
    slots = out + (episode * rows + j)[:, None] * DIM + dims[None, :]
    tl.store(slots, rounded(gradient, out.dtype.element_ty), mask=(j < rows)[:, None] & (dims < DIM)[None, :])


def prototypes(support: Tensor, labels: Tensor, num_classes: int) -> Prototypes:
    episodes, rows, width = support.shape
    if rows > centres.MAX_ROWS or num_classes > MAX_CLASSES:
        return blocked.prototypes(support, labels, num_classes)
    means = support.new_empty(episodes, num_classes, width, dtype=torch.float32)
    counts, class_labels = labels.new_empty(episodes, num_classes), labels.new_empty(episodes, num_classes)
    centre, strip = means.new_empty(episodes, width), tiles.strip(width)
    gpu.launch(
        _means_kernel,
        episodes * (num_classes + 1) * cdiv(width, strip),
        support.device,
        support=support.contiguous(),
        labels=labels,
        means=means,
        counts=counts,
        class_labels=class_labels,
        centre=centre,
        rows=rows,
        classes=num_classes,
        DIM=width,
        WIDTH=strip,
        MAX_ROWS=centres.MAX_ROWS,
    )
    return Prototypes(means, counts, class_labels, centre)


def prototypes_gradient(upstream: Tensor, labels: Tensor, counts: Tensor, dtype: torch.dtype) -> Tensor:
    (episodes, num_classes, width), rows = upstream.shape, labels.shape[1]
    out, strip = upstream.new_empty(episodes, rows, width, dtype=dtype), tiles.strip(width)
    gpu.launch(
        _means_gradient_kernel,
        episodes * cdiv(rows, ROWS.value) * cdiv(width, strip),
        upstream.device,
        upstream=upstream.contiguous(),
        labels=labels,
        counts=counts,
        out=out,
        rows=rows,
        classes=num_classes,
        DIM=width,
        WIDTH=strip,
    )
    return out

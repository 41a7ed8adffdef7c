"""The origin for squared distances: in each dimension, the median of nine evenly spread rows that are not padding.

A centre in half precision is zero except in dimensions where every row lies within half of it. There the subtraction
is exact (Sterbenz's lemma), and elsewhere there is little to remove.
"""

import torch
import triton
import triton.language as tl

from fsl_kernels.fused.episode import load_labels, load_rows
from fsl_kernels.fused.gpu import cdiv
from fsl_kernels.fused.numerics import INF, rounded, unravel
from fsl_kernels.fused.plans import Buffer, Plan
from fsl_kernels.fused.shapes import Shape

ROWS = tl.constexpr(128)
WIDTH = tl.constexpr(32)
SPLITS = tl.constexpr(32)  # that are compared in one step; more spill registers under Triton 3.9
SCAN = tl.constexpr(256)
ROWS_PER_PROGRAM = 1024


@triton.jit
def _sample_rows(labels: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """Return sixteen row numbers, of which the first nine are the sample. They are `rows` if all is padding."""
    k = tl.minimum(tl.arange(0, 16), 8).to(tl.int64)
    positions = k * rows // 9
    if tl.min(load_labels(labels, positions, rows)) < 0:  # only then must the rows that are not padding be counted
        count = 0
        for start in range(0, rows, SCAN):
            count += tl.sum((load_labels(labels, start + tl.arange(0, SCAN), rows) >= 0).to(tl.int32))
        ranks, before = (k * count // 9).to(tl.int32), 0
        positions = tl.zeros_like(positions)
        for start in range(0, rows, SCAN):
            j = start + tl.arange(0, SCAN)
            valid = (load_labels(labels, j, rows) >= 0).to(tl.int32)
            seen = before + tl.cumsum(valid, 0)
            positions += tl.sum(((seen[None, :] <= ranks[:, None]) & (j < rows)[None, :]).to(tl.int32), 1)
            before += tl.sum(valid)
    return positions


@triton.jit
def _median(first: tl.tensor, second: tl.tensor, third: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(first, tl.minimum(second, third)), tl.maximum(second, third))


@triton.jit
def _row_of(sample: tl.tensor, K: tl.constexpr) -> tl.tensor:
    return tl.sum(tl.where((tl.arange(0, 16) == K)[:, None], sample, 0.0), 0)


@triton.jit
def _median_of_three(sample: tl.tensor, K: tl.constexpr) -> tl.tensor:
    return _median(_row_of(sample, K), _row_of(sample, K + 1), _row_of(sample, K + 2))


@triton.jit
def find_median(
    support: tl.tensor,
    labels: tl.tensor,
    episode: tl.tensor,
    rows: tl.tensor,
    label_stride: tl.tensor,
    dims: tl.tensor,
    DIM: tl.constexpr,
) -> tl.tensor:
    """Return the median of three medians of three. Any three of the nine rows may be outliers."""
    positions = _sample_rows(labels + episode * label_stride, rows)
    sample = load_rows(support, episode * rows + positions, positions < rows, dims, DIM).to(tl.float32)
    median = _median(_median_of_three(sample, 0), _median_of_three(sample, 3), _median_of_three(sample, 6))
    return tl.where(tl.abs(median) < INF, median, 0.0)


@triton.jit(do_not_specialize=["rows", "label_stride", "splits", "span"])
def _centre_kernel(
    support: tl.tensor,
    labels: tl.tensor,
    out: tl.tensor,  # [E, splits, DIM]: the median, or in half precision zero where this split forbids it
    rows: tl.tensor,
    label_stride: tl.tensor,
    splits: tl.tensor,
    span: tl.tensor,
    DIM: tl.constexpr,
) -> None:
    episode, split, strip = unravel(tl.program_id(0), (DIM + WIDTH - 1) // WIDTH, splits)
    dims = strip * WIDTH + tl.arange(0, WIDTH)
    median = find_median(support, labels, episode, rows, label_stride, dims, DIM)
    if out.dtype.element_ty != tl.float32:
        radius = tl.zeros((ROWS, WIDTH), tl.float32)
        for start in range(split * span, tl.minimum(split * span + span, rows), ROWS):
            j = start + tl.arange(0, ROWS)
            valid = load_labels(labels + episode * label_stride, j, rows) >= 0
            distance = tl.abs(load_rows(support, episode * rows + j, valid, dims, DIM).to(tl.float32) - median[None, :])
            radius = tl.maximum(radius, tl.where(valid[:, None], distance, 0.0))
        median = tl.where(tl.max(radius, 0) < tl.abs(median) / 2, median, 0.0)
    tl.store(out + (episode * splits + split) * DIM + dims, rounded(median, out.dtype.element_ty), mask=dims < DIM)


@triton.jit(do_not_specialize=["splits"])
def _common_centre_kernel(parts: tl.tensor, out: tl.tensor, splits: tl.tensor, DIM: tl.constexpr) -> None:
    """Keep the median in the dimensions where every split has kept it."""
    episode, _, strip = unravel(tl.program_id(0), (DIM + WIDTH - 1) // WIDTH, 1)
    dims = strip * WIDTH + tl.arange(0, WIDTH)
    refusals = tl.zeros((WIDTH,), tl.int32)
    for start in range(0, splits, SPLITS):
        k = start + tl.arange(0, SPLITS)
        centres = load_rows(parts, episode * splits + k, k < splits, dims, DIM).to(tl.float32)
        refusals += tl.sum(((centres == 0) & (k < splits)[:, None]).to(tl.int32), 0)
    centre = tl.load(parts + episode * splits * DIM + dims, mask=(dims < DIM) & (refusals == 0), other=0.0)
    tl.store(out + episode * DIM + dims, centre, mask=dims < DIM)


def plan_centre(plan: Plan, shape: Shape, support: Buffer | None, labels: Buffer | None, out: Buffer) -> None:
    """Plan the launches that fill `out`, which is `[E, D]`, with each episode's centre."""
    programs = shape.episodes * cdiv(shape.width, WIDTH.value)
    splits = 1 if out.dtype == torch.float32 else cdiv(shape.rows, ROWS_PER_PROGRAM)
    parts = out if splits == 1 else plan.scratch(shape.episodes * splits * shape.width, out.dtype)
    plan.launch(
        _centre_kernel,
        programs * splits,
        support=support,
        labels=labels,
        out=parts,
        rows=shape.rows,
        label_stride=shape.label_stride,
        splits=splits,
        span=ROWS_PER_PROGRAM,
        DIM=shape.width,
    )
    if splits > 1:
        plan.launch(_common_centre_kernel, programs, parts=parts, out=out, splits=splits, DIM=shape.width)

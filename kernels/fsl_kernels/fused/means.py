"""The class means. Long support sets are split, and their sums are merged in a fixed order.

In a lone episode each class has programs of its own, which answer soonest. Larger work goes to the tensor cores.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from fsl_kernels.fused import gpu, tiles
from fsl_kernels.fused.centres import find_median
from fsl_kernels.fused.episode import load_labels, load_rows, load_vector
from fsl_kernels.fused.gpu import cdiv
from fsl_kernels.fused.numerics import INF, nan_where, only_if, unravel
from fsl_kernels.fused.plans import Buffer, Plan
from fsl_kernels.fused.shapes import Shape, strip

MAX_CLASSES = 1024  # the product grows with the classes, so beyond this PyTorch's scatter is the faster
LITTLE_WORK = 1 << 16  # classes × rows × strips of their values
MIN_STEPS = 16  # a shorter walk is not worth the launch that merges the splits
MERGE_CLASSES = tl.constexpr(4)
MERGE_SPLITS = tl.constexpr(8)


class MeanBuffers(NamedTuple):
    means: Buffer  # [E, classes, D], less the origin
    counts: Buffer  # [E, classes]
    class_labels: Buffer  # [E, classes]: an empty class is padding


@triton.jit
def _leading_bits(values: tl.tensor) -> tl.tensor:
    """Return as much of each value as TF32 holds."""
    return (values.to(tl.int32, bitcast=True) & -0x2000).to(tl.float32, bitcast=True)


@triton.jit
def _class_sums(one_hot: tl.tensor, rows: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """Return `one_hot @ rows`, in three TF32 parts. They hold a float32 exactly, so the mean of one row is that row."""
    high = _leading_bits(rows)
    middle = _leading_bits(rows - high)
    sums = tl.dot(one_hot, rows - high - middle, input_precision=PRECISION)
    return tl.dot(one_hot, high, tl.dot(one_hot, middle, sums, input_precision=PRECISION), input_precision=PRECISION)


@triton.jit
def _shifted_rows(
    support: tl.tensor, j: tl.tensor, valid: tl.tensor, shift: tl.tensor, dims: tl.tensor, DIM: tl.constexpr
) -> tl.tensor:
    return load_rows(support, j.to(tl.int64), valid, dims, DIM).to(tl.float32) - shift[None, :]


@triton.jit
def _one_class(
    support: tl.tensor,
    labels: tl.tensor,
    own: tl.tensor,
    shift: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    rows: tl.tensor,
    dims: tl.tensor,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
) -> tl.tuple:
    """Return a class's sum and count over these rows, and the largest label among them."""
    sums, count = tl.zeros((ROWS, dims.shape[0]), tl.float32), tl.zeros((ROWS,), tl.int32)
    largest = tl.zeros((ROWS,), tl.int64)
    for start in range(first, end, ROWS):
        j = start + tl.arange(0, ROWS)
        label = load_labels(labels, j, rows)
        sums += tl.where((label == own)[:, None], _shifted_rows(support, j, label == own, shift, dims, DIM), 0.0)
        count, largest = count + (label == own).to(tl.int32), tl.maximum(largest, label)
    return tl.sum(sums, 0), tl.sum(count), tl.max(largest)


@triton.jit
def _many_classes(
    support: tl.tensor,
    labels: tl.tensor,
    c: tl.tensor,
    shift: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    rows: tl.tensor,
    dims: tl.tensor,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tuple:
    """Return what `_one_class` does for a run of classes, by the product of a one-hot table with the rows."""
    sums = tl.zeros((c.shape[0], dims.shape[0]), tl.float32)
    lost, count, largest = sums, tl.zeros_like(c), tl.zeros((ROWS,), tl.int64)
    lowest = tl.min(c)
    for start in range(first, end, ROWS):
        j = start + tl.arange(0, ROWS)
        label = load_labels(labels, j, rows)
        is_own = (label >= lowest) & (label < lowest + c.shape[0])
        is_member = c[:, None] == tl.where(is_own, label, -1).to(tl.int32)[None, :]
        # Kahan's summation: a plain running sum of 100,000 rows would lose three digits.
        added = (
            _class_sums(is_member.to(tl.float32), _shifted_rows(support, j, is_own, shift, dims, DIM), PRECISION) - lost
        )
        lost = sums + added - sums - added
        sums += added
        count, largest = count + tl.sum(is_member.to(tl.int32), 1), tl.maximum(largest, label)
    return sums, count, tl.max(largest)


@triton.jit
def _store_means(
    means: tl.tensor,
    counts: tl.tensor,
    class_labels: tl.tensor,
    episode: tl.tensor,
    classes: tl.tensor,
    c: tl.tensor,
    dims: tl.tensor,
    values: tl.tensor,
    count: tl.tensor,
    is_first: tl.tensor,
    DIM: tl.constexpr,
) -> None:
    slots, valid = episode * classes + c, c < classes
    tl.store(means + slots[:, None] * DIM + dims[None, :], values, mask=valid[:, None] & (dims < DIM)[None, :])
    tl.store(counts + slots, count.to(tl.int64), mask=only_if(is_first, valid))
    if class_labels is not None:
        tl.store(class_labels + slots, tl.where(count > 0, c, -1).to(tl.int64), mask=only_if(is_first, valid))


@triton.jit(do_not_specialize=["rows", "classes", "label_stride", "splits", "span"])
def _means_kernel(
    support: tl.tensor,
    labels: tl.tensor,
    origin: tl.tensor,  # [E, DIM], or None: taken off the rows before they are added up
    means: tl.tensor,
    counts: tl.tensor,
    class_labels: tl.tensor,  # None asks for each split's sums and counts, in place of the means
    rows: tl.tensor,
    classes: tl.tensor,
    label_stride: tl.tensor,
    splits: tl.tensor,
    span: tl.tensor,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    CLASSES: tl.constexpr,
    ROWS: tl.constexpr,
    PRECISION: tl.constexpr,
    FINDS_ORIGIN: tl.constexpr,
) -> None:
    STRIPS: tl.constexpr = (DIM + WIDTH - 1) // WIDTH
    episode, split, tile = unravel(tl.program_id(0) // STRIPS, tl.cdiv(classes, CLASSES), splits)
    own_strip = tl.program_id(0) % STRIPS
    dims, c = own_strip * WIDTH + tl.arange(0, WIDTH), tile * CLASSES + tl.arange(0, CLASSES)
    if FINDS_ORIGIN:
        shift = find_median(support, labels, episode, rows, label_stride, dims, DIM)
        tl.store(origin + episode * DIM + dims, shift, mask=only_if((split == 0) & (tile == 0), dims < DIM))
    else:
        shift = load_vector(origin, episode, dims, DIM)
    support, labels = support + episode * rows * DIM, labels + episode * label_stride
    first, end = split * span * ROWS, tl.minimum((split + 1) * span * ROWS, rows)

    if CLASSES == 1:
        total, members, largest = _one_class(support, labels, tile, shift, first, end, rows, dims, DIM, ROWS)
        sums, count = total[None, :], tl.zeros((1,), tl.int32) + members
    else:
        sums, count, largest = _many_classes(support, labels, c, shift, first, end, rows, dims, DIM, ROWS, PRECISION)
        if tl.min((tl.abs(sums) < INF).to(tl.int32)) == 0:  # the product spreads a NaN or an infinity to all classes
            for own in range(tile * CLASSES, tl.minimum(tile * CLASSES + CLASSES, classes)):
                total, _, _ = _one_class(support, labels, own, shift, first, end, rows, dims, DIM, ROWS)
                sums = tl.where((c == own)[:, None], total[None, :], sums)

    is_out_of_range = largest >= classes
    sums, count = nan_where(sums, is_out_of_range), count + is_out_of_range.to(tl.int32)  # so that the NaN is scored
    if class_labels is not None:
        sums = tl.div_rn(sums, tl.maximum(count, 1).to(tl.float32)[:, None])
    _store_means(
        means, counts, class_labels, episode * splits + split, classes, c, dims, sums, count, own_strip == 0, DIM
    )


@triton.jit(do_not_specialize=["classes", "splits"])
def _merge_means_kernel(
    split_sums: tl.tensor,
    split_counts: tl.tensor,
    means: tl.tensor,
    counts: tl.tensor,
    class_labels: tl.tensor,
    classes: tl.tensor,
    splits: tl.tensor,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    episode, tile, own_strip = unravel(tl.program_id(0), (DIM + WIDTH - 1) // WIDTH, tl.cdiv(classes, MERGE_CLASSES))
    dims, c = own_strip * WIDTH + tl.arange(0, WIDTH), tile * MERGE_CLASSES + tl.arange(0, MERGE_CLASSES)
    sums, count = tl.zeros((MERGE_CLASSES, WIDTH), tl.float64), tl.zeros((MERGE_CLASSES,), tl.int64)
    for start in range(0, splits, MERGE_SPLITS):
        k = start + tl.arange(0, MERGE_SPLITS)
        slots, valid = (
            (episode * splits + k)[:, None] * classes + c[None, :],
            (k < splits)[:, None] & (c < classes)[None, :],
        )
        mask = valid[:, :, None] & (dims < DIM)[None, None, :]
        sums += tl.sum(tl.load(split_sums + slots[:, :, None] * DIM + dims[None, None, :], mask, 0.0).to(tl.float64), 0)
        count += tl.sum(tl.load(split_counts + slots, mask=valid, other=0), 0)
    values = (sums / tl.maximum(count, 1).to(tl.float64)[:, None]).to(tl.float32)
    _store_means(means, counts, class_labels, episode, classes, c, dims, values, count, own_strip == 0, DIM)


def plan_means(
    plan: Plan,
    shape: Shape,
    support: Buffer | None,
    labels: Buffer | None,
    origin: Buffer | None,
    out: MeanBuffers,
    *,
    finds_origin: bool,
) -> None:
    width = strip(shape.width)
    strips = cdiv(shape.width, width)
    is_little = shape.episodes * shape.classes * shape.rows * strips <= LITTLE_WORK
    tile = tiles.choose("one_mean" if is_little else "means", shape)
    programs = shape.episodes * cdiv(shape.classes, tile.queries) * strips
    splits, steps = tiles.split(cdiv(shape.rows, tile.rows), programs, tile, shape.device, MIN_STEPS)
    found: dict[str, Buffer | None] = dict(out._asdict())
    if splits > 1:
        count = shape.episodes * splits * shape.classes
        found = {
            "means": plan.scratch(count * shape.width),
            "counts": plan.scratch(count, torch.int64),
            "class_labels": None,
        }
    sizes = {"classes": shape.classes, "splits": splits, "DIM": shape.width, "WIDTH": width}
    plan.launch(
        _means_kernel,
        programs * splits,
        support=support,
        labels=labels,
        origin=origin,
        **found,
        **sizes,
        rows=shape.rows,
        label_stride=shape.label_stride,
        span=steps,
        CLASSES=tile.queries,
        ROWS=tile.rows,
        PRECISION="ieee" if gpu.describe(shape.device).capability < 80 else "tf32",
        FINDS_ORIGIN=finds_origin,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    if splits > 1:
        programs = shape.episodes * cdiv(shape.classes, MERGE_CLASSES.value) * strips
        parts = {"split_sums": found["means"], "split_counts": found["counts"]}
        plan.launch(_merge_means_kernel, programs, **parts, **out._asdict(), **sizes)

"""Hands tensors to the library as they are, with or without an axis of episodes.

An episode takes about as long as ten PyTorch calls, so this makes none that it can avoid: not even a view. For
the same reason it is written out flat.
"""

from collections.abc import Sequence
from math import prod
from struct import Struct, pack

import torch
from torch import Tensor

from fsl_kernels.native import library
from fsl_kernels.problem import Gradients, Task
from fsl_kernels.reference import true_scores

# As in src/problem.h and src/native.cpp. A function ignores operands beyond its own.
PROBLEM, OPERANDS = Struct("23qd3q"), Struct("8q")
DTYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}
METRICS = {"cosine": 0, "sqeuclidean": 1, "dot": 2}
REDUCTIONS, NO_LOSS = {"mean": 0, "sum": 1, "none": 2}, 3
OUT_OF_RANGE, OUT_OF_MEMORY, NO_STORAGE = 1, 2, 3

CPU, FLOAT, INDEX = torch.device("cpu"), torch.float32, torch.int64

# The forward pass keeps its scores where they are small beside the rows, which saves the backward pass a product.
MAX_KEPT_SCORES = 1 << 24  # 64 MB
MAX_KEPT_PER_VALUE = 2  # of the queries and the support set
MIN_KEPT_WIDTH, MIN_KEPT_QUERIES = 128, 8  # below these, computing a score again costs no more than storing it
MIN_KEPT_SCALE = 1e-20  # the scale's gradient divides the scores by it


def accepts(task: Task) -> bool:
    """Return True, since the library takes every task."""
    return True


def forward(
    query: Tensor,
    support: Tensor,
    scale: float | Tensor,
    task: Task,
    centre: Tensor | None,
    save: bool,
    may_keep: bool = True,
) -> tuple[Tensor, Tensor | None, bool]:
    """Return the result, what `backward` needs if `save` is set, and whether a label or a target was out of range.

    What is saved is the `[..., Q, slots]` of `Saved.lse`, or a flat tensor of the scores followed by those. Without
    `may_keep` it is always the first.
    """
    if isinstance(scale, Tensor):
        scale = scale.item()
    *rows, width = query.shape
    if task.targets is None:
        slots = task.num_classes + 2 if save and task.values is not None else task.num_classes
        result = torch.empty(*rows, task.num_classes, dtype=FLOAT, device=CPU)
    else:
        slots = 2
        result = torch.empty(rows if task.reduction == "none" else (), dtype=FLOAT, device=CPU)
    saved, lse, scores = None, 0, 0
    if save and may_keep and width >= MIN_KEPT_WIDTH and _should_keep_scores(query, support, scale, task):
        count = _count_scores(query, support, task)
        saved = torch.empty(count + prod(rows) * slots, dtype=FLOAT, device=CPU)
        scores = saved.data_ptr()
        lse = scores + count * FLOAT.itemsize
    elif save:
        saved = torch.empty(*rows, slots, dtype=FLOAT, device=CPU)
        lse = saved.data_ptr()
    operands = OPERANDS.pack(result.data_ptr(), lse, scores, 0, 0, 0, 0, 0)
    return result, saved, call("fsl_forward", query, support, scale, task, centre, operands) == OUT_OF_RANGE


def backward(
    query: Tensor,
    support: Tensor,
    scale: float | Tensor,
    task: Task,
    centre: Tensor | None,
    saved: Tensor,
    upstream: Tensor,
    needs: Sequence[bool],
) -> Gradients:
    """Return the gradients in float32. Where `query` is `support`, the support set's may be the sum of both."""
    if isinstance(scale, Tensor):
        scale = scale.item()
    saved, upstream = saved.contiguous(), materialised(upstream)
    lse, scores, is_mirrored = saved.data_ptr(), 0, False
    if saved.ndim == 1:
        scores = lse  # they were kept, and come first
        lse += _count_scores(query, support, task) * FLOAT.itemsize
        is_mirrored = query is support and task.leave_out_self and task.targets is not None and all(needs[:2])
    of_query = torch.empty(*query.shape, dtype=FLOAT, device=CPU) if needs[0] and not is_mirrored else None
    of_support = torch.empty(*support.shape, dtype=FLOAT, device=CPU) if needs[1] else None
    of_scale = torch.empty((), dtype=FLOAT, device=CPU) if needs[2] else None
    of_values = torch.empty(*task.labels.shape, dtype=FLOAT, device=CPU) if needs[3] else None
    operands = OPERANDS.pack(
        lse,
        scores,
        upstream.data_ptr(),
        0 if of_query is None else of_query.data_ptr(),
        0 if of_support is None else of_support.data_ptr(),
        0 if of_scale is None else of_scale.data_ptr(),
        0 if of_values is None else of_values.data_ptr(),
        is_mirrored,
    )
    call("fsl_backward", query, support, scale, task, centre, operands)
    return of_query, of_support, of_scale, of_values


def nearest(
    query: Tensor, support: Tensor, task: Task, centre: Tensor | None, order: Tensor | None, k: int
) -> tuple[Tensor, Tensor]:
    shape = (*query.shape[:-1], k)
    scores, indices = empty(*shape), empty(*shape, dtype=INDEX)
    order = None if order is None else order.contiguous()
    operands = operands_of(order, k, scores, indices)
    call("fsl_nearest", query, support, 1.0, task._replace(num_classes=0), centre, operands)
    return true_scores(scores, query, centre, task.metric), indices


def call(
    function: str,
    query: Tensor,
    support: Tensor,
    scale: float,
    task: Task,
    centre: Tensor | None,
    operands: bytes,
) -> int:
    """Call a function of the library, and return its status.

    `query` and `support` have the same number of episodes, and no axis is empty.
    """
    labels, targets, metric, reduction, num_classes, prototypes, leave_out_self, _, _ = task
    query_strides, support_strides, label_strides = query.stride(), support.stride(), labels.stride()
    target_strides = (1,) if targets is None else targets.stride()
    are_values = labels.is_floating_point()
    if not (
        query_strides[-1] == support_strides[-1] == label_strides[-1] == target_strides[-1] == 1
        and labels.dtype is (FLOAT if are_values else INDEX)
        and (targets is None or targets.dtype is INDEX)
        and not (query.is_neg() or support.is_neg() or labels.is_neg())
    ):
        labels = _dense(labels.float() if are_values else labels.long())
        task = task._replace(labels=labels, targets=None if targets is None else _dense(targets.long()))
        return call(function, _dense(query), _dense(support), scale, task, centre, operands)
    centre = None if centre is None else centre.float().contiguous()
    shape = query.shape
    problem = PROBLEM.pack(
        query.data_ptr(),
        DTYPES[query.dtype],
        query_strides[0],
        query_strides[-2],
        support.data_ptr(),
        DTYPES[support.dtype],
        support_strides[0],
        support_strides[-2],
        0 if are_values else labels.data_ptr(),
        label_strides[0] if len(label_strides) == 2 else 0,
        0 if targets is None else targets.data_ptr(),
        target_strides[0] if len(target_strides) == 2 else 0,
        0 if centre is None else centre.data_ptr(),
        shape[0] if len(shape) == 3 else 1,
        shape[-2],
        support.shape[-2],
        shape[-1],
        num_classes,
        METRICS[metric],
        NO_LOSS if targets is None else REDUCTIONS[reduction],
        prototypes,
        leave_out_self,
        torch.get_num_threads(),
        scale,
        labels.data_ptr() if are_values else 0,
        label_strides[0],
        label_strides[-2] if are_values else 0,
    )
    status = getattr(library.current(), function)(problem + operands)
    return check(status) if status else status


def check(status: int) -> int:
    if status == OUT_OF_MEMORY:
        raise MemoryError("The native backend could not allocate its scratch memory.")
    if status == NO_STORAGE:
        raise RuntimeError('The native backend needs tensors that hold their own values; use backend="reference".')
    return status


def operands_of(*operands: Tensor | int | None) -> bytes:
    """Pack a call's operands. The tensors must be contiguous, and live until the call returns."""
    values = [operand.data_ptr() if isinstance(operand, Tensor) else operand or 0 for operand in operands]
    return pack(f"{len(values)}q", *values)


def materialised(gradient: Tensor) -> Tensor:
    """Return a gradient as plain values. Autograd may hand over zeros with no memory, or a sign still to flip."""
    if gradient._is_zerotensor():
        return torch.zeros(gradient.shape, dtype=FLOAT, device=CPU)
    return gradient.resolve_neg().contiguous()


def empty(*shape: int, dtype: torch.dtype = FLOAT) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=CPU)


def _count_scores(query: Tensor, support: Tensor, task: Task) -> int:
    rows = task.num_classes if task.prototypes else support.shape[-2]
    return query.numel() // query.shape[-1] * rows


def _should_keep_scores(query: Tensor, support: Tensor, scale: float, task: Task) -> bool:
    limit = min(MAX_KEPT_PER_VALUE * (query.numel() + support.numel()), MAX_KEPT_SCORES)
    is_small = _count_scores(query, support, task) <= limit
    return is_small and query.shape[-2] >= MIN_KEPT_QUERIES and abs(scale) >= MIN_KEPT_SCALE


def _dense(tensor: Tensor) -> Tensor:
    """Return the tensor with a last stride of 1. `contiguous` would leave that of an axis of length 1 as it is."""
    return tensor.resolve_neg() if tensor.stride(-1) == 1 else tensor.clone(memory_format=torch.contiguous_format)


def run(function: str, *operands: Tensor | int) -> int:
    """Call a function of the library that takes no problem, and the number of threads last."""
    return check(getattr(library.current(), function)(operands_of(*operands, torch.get_num_threads())))

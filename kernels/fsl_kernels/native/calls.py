"""Hands tensors to the library as they are, with or without an axis of episodes.

An episode takes about as long as ten PyTorch calls, so this makes none that it can avoid: not even a view.
"""

from collections.abc import Sequence
from struct import Struct

import torch
from torch import Tensor

from fsl_kernels.arguments import METRICS, REDUCTIONS
from fsl_kernels.native import library
from fsl_kernels.problem import Gradients, Task

PROBLEM = Struct("23qd")  # src/problem.h
DTYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}
OUT_OF_RANGE, OUT_OF_MEMORY, NO_STORAGE = 1, 2, 3
CPU = torch.device("cpu")


def forward(
    query: Tensor, support: Tensor, scale: float, task: Task, centre: Tensor | None, *, save: bool
) -> tuple[Tensor, Tensor | None, bool]:
    """The result, the log-sum-exps if they are to be saved, and whether a label or a target was out of range."""
    rows = query.shape[:-1]
    if task.targets is None:
        result = empty(*rows, task.num_classes)
        lse = empty(*rows, task.num_classes) if save else None
    else:
        result = empty(*rows) if task.reduction == "none" else empty(())
        lse = empty(*rows, 2) if save else None
    status = call("fsl_forward", query, support, scale, task, centre, result.data_ptr(), address(lse))
    return result, lse, status == OUT_OF_RANGE


def backward(
    query: Tensor,
    support: Tensor,
    scale: float,
    task: Task,
    centre: Tensor | None,
    lse: Tensor,
    upstream: Tensor,
    needs: Sequence[bool],
) -> Gradients:
    """All in float32."""
    lse, upstream = lse.contiguous(), upstream.contiguous()
    gradients = (
        empty(*query.shape) if needs[0] else None,
        empty(*support.shape) if needs[1] else None,
        empty(()) if needs[2] else None,
    )
    pointers = lse.data_ptr(), upstream.data_ptr(), *map(address, gradients)
    call("fsl_backward", query, support, scale, task, centre, *pointers)
    return gradients


def call(
    function: str, query: Tensor, support: Tensor, scale: float, task: Task, centre: Tensor | None, *rest: int | None
) -> int:
    """`query` and `support` have the same number of episodes, and no axis is empty."""
    labels, targets, metric, reduction, num_classes, prototypes, leave_out_self = task
    # The copies, where any are needed, must live until the call returns.
    query, query_fields = _rows(query)
    support, support_fields = _rows(support)
    labels, label_fields = _labels(labels)
    targets, target_fields = (None, (0, 0)) if targets is None else _labels(targets)
    centre = None if centre is None else centre.float().contiguous()
    shape = query.shape
    packed = PROBLEM.pack(
        *query_fields,
        *support_fields,
        *label_fields,
        *target_fields,
        0 if centre is None else centre.data_ptr(),
        shape[0] if len(shape) == 3 else 1,
        shape[-2],
        support.shape[-2],
        shape[-1],
        num_classes,
        METRICS.index(metric),
        REDUCTIONS.index(reduction),
        prototypes,
        leave_out_self,
        torch.get_num_threads(),
        scale,
    )
    status = getattr(library.current(), function)(packed, *rest)
    if status == OUT_OF_MEMORY:
        raise MemoryError("The native backend could not allocate its scratch memory.")
    if status == NO_STORAGE:
        raise RuntimeError('The native backend needs tensors that hold their own values; use backend="reference".')
    return status


def empty(*shape: int | tuple[()], dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.empty(*shape, dtype=dtype, device=CPU)  # type: ignore[arg-type]


def address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def _rows(rows: Tensor) -> tuple[Tensor, tuple[int, int, int, int]]:
    strides = rows.stride()
    if strides[-1] != 1:
        rows = rows.contiguous()
        strides = rows.stride()
    return rows, (rows.data_ptr(), DTYPES[rows.dtype], strides[0] if len(strides) == 3 else 0, strides[-2])


def _labels(labels: Tensor) -> tuple[Tensor, tuple[int, int]]:
    strides = labels.stride()
    if strides[-1] != 1 or labels.dtype is not torch.int64:
        labels = labels.long().contiguous()
        strides = labels.stride()
    # A null pointer would be taken for no targets.
    if not (pointer := labels.data_ptr()):
        raise RuntimeError('The native backend needs labels that hold their own values; use backend="reference".')
    return labels, (pointer, strides[0] if len(strides) == 2 else 0)

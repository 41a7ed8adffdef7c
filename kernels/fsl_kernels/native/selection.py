"""The selections of src/selection.h. Where they cannot run, PyTorch gives the same results."""

import torch
from torch import Tensor
from torch.nn import functional

from fsl_kernels import native
from fsl_kernels.native import calls


def can_select(like: Tensor) -> bool:
    """Return whether the library can take this tensor as it is."""
    if type(like) is not Tensor or not like.is_cpu:
        return False
    if like.requires_grad or like.is_neg() or torch.compiler.is_compiling():
        return False
    return like.numel() > 0 and native.why_not(calls.CPU, calls.FLOAT) is None


def draw(starts: Tensor, counts: Tensor, k: int) -> Tensor:
    """Return `[*starts.shape, k]`: where the k smallest of each SplitMix64 stream's first `counts` values lie."""
    starts, counts = starts.long().contiguous(), counts.long().expand_as(starts).contiguous()
    if not 0 < k <= counts.min().item():
        raise ValueError(f"Cannot draw {k} of {counts.min().item()}.")
    indices = calls.empty(*starts.shape, k, dtype=calls.INDEX)
    calls.run("fsl_draw", starts, counts, starts.numel(), k, indices)
    return indices


def gather(rows: Tensor, indices: Tensor) -> Tensor:
    """Return `rows[indices]`, of `[N, D]` rows."""
    if rows.dtype is calls.FLOAT and rows.is_contiguous() and can_select(rows) and can_select(indices):
        found = calls.empty(*indices.shape, rows.shape[1])
        if not calls.run("fsl_gather", rows, *rows.shape, indices.long().contiguous(), indices.numel(), found):
            return found
    return functional.embedding(indices, rows)  # which also refuses an index that is out of range


def row_maxima(values: Tensor) -> tuple[Tensor, Tensor]:
    """Return `values.max(-1)`."""
    if values.dtype is not calls.FLOAT or not can_select(values):
        return values.max(-1)
    *rows, columns = values.shape
    maxima, indices = calls.empty(*rows), calls.empty(*rows, dtype=calls.INDEX)
    calls.run("fsl_row_maxima", values.contiguous(), maxima.numel(), columns, maxima, indices)
    return maxima, indices

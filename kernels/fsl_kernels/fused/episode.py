"""Inside a kernel: one episode's tensors, and the loads from them."""

from typing import NamedTuple

import triton
import triton.language as tl

from fsl_kernels.fused.numerics import INTERPRETED, LOG2_E, rounded


class Episode(NamedTuple):
    """One episode, as a kernel sees it. The pointers are the whole batch's, and any that it does not use is None."""

    index: tl.tensor  # 64 bits wide
    query: tl.tensor
    support: tl.tensor
    labels: tl.tensor
    targets: tl.tensor
    shift: tl.tensor  # what has been taken off the support rows already, and is still to be taken off the queries
    centre: tl.tensor
    ready: tl.tensor  # the queries as the product takes them
    query_terms: tl.tensor
    row_terms: tl.tensor
    scale: tl.tensor  # in bits
    queries: tl.tensor
    rows: tl.tensor
    classes: tl.tensor
    label_stride: tl.tensor
    target_stride: tl.tensor


@triton.jit
def load_scale(learned_scale: tl.tensor, fixed_scale: tl.tensor) -> tl.tensor:
    """Return the scale times log2(e), so that scores are in bits."""
    scale = tl.cast(fixed_scale, tl.float32) if learned_scale is None else tl.load(learned_scale)
    return scale * LOG2_E


@triton.jit
def load_rows(rows: tl.tensor, indices: tl.tensor, valid: tl.tensor, dims: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    """Load `[indices, dims]`, with zeros for the rows that are not valid. The indices must be 64 bits wide."""
    mask = valid[:, None] & (dims < DIM)[None, :]
    return tl.load(rows + indices[:, None] * DIM + dims[None, :], mask=mask, other=0.0)


@triton.jit
def load_vector(vectors: tl.tensor, episode: tl.tensor, dims: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    """Load part of an episode's centre or shift in float32, or zeros if there is none."""
    values = tl.zeros(dims.shape, tl.float32)
    if vectors is not None:
        values = tl.load(vectors + episode * DIM + dims, mask=dims < DIM, other=0.0).to(tl.float32)
    return values


@triton.jit
def load_labels(labels: tl.tensor, indices: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Load labels or targets of any integer type, with −1 past the last. Attention's are floats, and count as 0."""
    found = tl.zeros(indices.shape, tl.int64)
    if labels.dtype.element_ty.is_int():
        found = tl.load(labels + indices, mask=indices < count, other=0).to(tl.int64)
    return tl.where(indices < count, found, -1)


@triton.jit
def load_support(
    episode: Episode, j: tl.tensor, valid: tl.tensor, dims: tl.tensor, centre: tl.tensor, DIM: tl.constexpr
) -> tl.tensor:
    """Load support rows, less these values of the centre, in the centre's dtype."""
    rows = load_rows(episode.support, episode.index * episode.rows + j, valid, dims, DIM)
    if episode.centre is not None:
        DTYPE: tl.constexpr = episode.centre.dtype.element_ty
        if INTERPRETED:  # it has no arithmetic in bfloat16
            rows = rounded(rows.to(tl.float32) - centre[None, :], DTYPE)
        else:
            rows = rows.to(DTYPE) - centre.to(DTYPE)[None, :]
    return rows


@triton.jit
def load_ready(episode: Episode, i: tl.tensor, dims: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    return load_rows(episode.ready, episode.index * episode.queries + i, i < episode.queries, dims, DIM)

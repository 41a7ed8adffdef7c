"""Operations on a support set that arrives block by block, and so may have any size. They have no gradient.

`query` is `[Q, D]`. A block is `[S, D]` rows with their `[S]` labels, where a negative label is padding.
"""

from collections.abc import Iterable, Iterator
from math import inf
from typing import TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from fsl_kernels import autograd, backends, custom_ops, dispatch, reference
from fsl_kernels.problem import Problem, result_dtype

Blocks: TypeAlias = Iterable[tuple[Tensor, Tensor]]


@torch.no_grad()
def matching_log_probs(
    query: Tensor, blocks: Blocks, num_classes: int, *, metric: str, scale: float, backend: str = "auto"
) -> Tensor:
    """Return what `ops.matching_log_probs` would for all the blocks together."""
    # In float64, so that the rounding does not grow with the number of blocks.
    total = query.new_full((len(query), num_classes), -inf, dtype=torch.float64)
    for _, problem in _problems(query, blocks, metric, backend):
        problem = problem._replace(num_classes=num_classes, fixed_scale=float(scale))
        if backends.TABLE[problem.backend].is_reference:
            lse = reference.class_lse(problem)
        else:
            _, lse, _, _ = custom_ops.forward(problem, "none")
        torch.logaddexp(total, lse[0], out=total)
    return reference.normalise(total).to(result_dtype(query))


@torch.no_grad()
def nearest(query: Tensor, blocks: Blocks, k: int, *, metric: str, backend: str = "auto") -> tuple[Tensor, Tensor]:
    """Return the k best scores and their rows. Where there are fewer than k rows, the rest are `-inf` and −1."""
    scores = query.new_full((len(query), k), -inf, dtype=result_dtype(query))
    indices = torch.full_like(scores, -1, dtype=torch.int64)
    for start, problem in _problems(query, blocks, metric, backend):
        kept = (problem.labels[0] >= 0).nonzero()[:, 0]
        if len(kept) < problem.labels.shape[1]:  # the backends' top-k knows padding only in a prepared support set
            problem = problem._replace(support=problem.support.index_select(1, kept), labels=problem.labels[:, kept])
        (new_scores,), (rows,) = autograd.nearest(problem, None, min(k, len(kept)))
        candidates = torch.cat([scores, new_scores], 1), torch.cat([indices, kept[rows] + start], 1)
        scores, indices = reference.best_first(*candidates, k)
    return reference.nan_for_nan(scores, query), indices


@torch.no_grad()
def prototypes(blocks: Blocks, num_classes: int, *, normalise: bool = False, backend: str = "auto") -> Tensor:
    """Return the class means `[num_classes, D]` of at least one block. A class with no rows gets zeros.

    With `normalise`, each row is first scaled to unit length.
    """
    sums = counts = None
    for rows, labels in blocks:
        own = (labels.clamp(min=-1) + 1).bincount(minlength=num_classes + 1)[1:]
        if sums is None or counts is None:
            sums, counts = rows.new_zeros(num_classes, rows.shape[1], dtype=torch.float64), torch.zeros_like(own)
        # Only the block's own classes, since there may be many more in all than it has rows.
        present = own.nonzero()[:, 0]
        if len(present):
            renumbered = ((own > 0).cumsum(0) - 1)[labels.clamp(min=0)].masked_fill_(labels < 0, -1)
            means = _means(rows, renumbered, len(present), normalise, backend)
            sums.index_add_(0, present, means.double() * own[present, None])
            counts += own
    assert sums is not None and counts is not None
    return (sums / counts.clamp(min=1)[:, None]).float()


def _means(rows: Tensor, labels: Tensor, num_classes: int, normalise: bool, backend: str) -> Tensor:
    backend = dispatch.resolve_for(backend, rows, rows)
    unit_prototypes = backends.TABLE[backend].unit_prototypes
    if normalise and unit_prototypes:
        return unit_prototypes(rows, labels, num_classes)
    if not rows.is_cpu:  # a GPU adds in any order, which float64 keeps out of the result
        rows, backend = rows.double(), backends.FALLBACK
    if normalise:
        rows = functional.normalize(rows.to(result_dtype(rows)))
    return autograd.prototypes(rows[None], labels[None], num_classes, backend)[0][0]


def _problems(query: Tensor, blocks: Blocks, metric: str, backend: str) -> Iterator[tuple[int, Problem]]:
    """Yield a problem for each block, with the number of rows before it. They share a centre, so scores compare."""
    start, centre = 0, None
    for rows, labels in blocks:
        if len(query) and (labels >= 0).any():
            chosen = dispatch.resolve_by_size(backend, query, rows)
            if centre is None:
                centre = autograd.centre(rows[None], labels[None], metric, chosen)
            yield start, Problem(query[None], rows[None], labels[None], centre=centre, metric=metric, backend=chosen)
        start += len(rows)

"""Each query's k best rows, merged block by block."""

from math import inf

import torch
from torch import Tensor

from fsl_kernels.blocked.blocks import Blocks
from fsl_kernels.problem import Problem
from fsl_kernels.reference import best_first, nan_for_nan, true_scores

GROUP = 16  # rows


def nearest(problem: Problem, order: Tensor | None, k: int) -> tuple[Tensor, Tensor]:
    episodes, queries, _, _ = problem.sizes
    best = problem.query.new_full((episodes, queries, k), -inf, dtype=problem.result_dtype)
    best_indices = problem.labels.new_full(best.shape, -1)
    blocks = Blocks(problem, by_label=False)
    for block in blocks.support_blocks():
        if order is None:
            indices = torch.arange(block.span.start, block.span.stop, device=best.device).expand_as(block.labels)
        else:
            indices = order[block.episodes, block.span].where(block.labels >= 0, -1)
        may_be_padded = order is not None and (not best.is_cpu or bool(block.labels.min() < 0))
        for span, query_rows in blocks.query_blocks(block.episodes):
            scores = blocks.scores(block, span, query_rows)
            if may_be_padded:
                scores.masked_fill_(block.labels[..., None] < 0, -inf)
            found, found_indices = _candidates(scores.mT, indices[:, None].expand_as(scores.mT), k)
            where = (block.episodes, span)
            candidates = torch.cat([best[where], found], -1), torch.cat([best_indices[where], found_indices], -1)
            best[where], best_indices[where] = best_first(*candidates, k)
    return nan_for_nan(true_scores(best, problem.query, problem.centre, problem.metric), problem.query), best_indices


def _candidates(scores: Tensor, indices: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return at least the block's k best. `topk` breaks ties at will, so a query with a tie at the cut is sorted."""
    if scores.shape[-1] <= k or not scores.is_cpu:  # finding those queries would be a host sync
        return scores, indices
    values, top_indices, tied = _top(scores, k)
    chosen = indices.gather(-1, top_indices)
    if tied.any():
        values[tied], chosen[tied] = best_first(scores[tied], indices[tied], k)
    return values, chosen


def _top(scores: Tensor, k: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the k best scores, their indices, and whether a tie makes that choice unsure."""
    rows = scores.shape[-1]
    if rows % GROUP or rows < 4 * GROUP * k:
        values, indices = scores.topk(k + 1)
        return values[..., :k], indices[..., :k], ~(values[..., k - 1] > values[..., k])
    # `amax` is many times as fast as `topk`, and the k best rows lie in the k groups with the highest maxima.
    _, groups, tied_groups = _top(scores.mT.unflatten(1, (GROUP, -1)).amax(1).mT, k)
    members = (groups[..., None] + torch.arange(0, rows, rows // GROUP, device=scores.device)).flatten(-2)
    values, indices, tied = _top(scores.gather(-1, members), k)
    return values, members.gather(-1, indices), tied | tied_groups

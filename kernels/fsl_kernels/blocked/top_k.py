from math import inf

import torch
from torch import Tensor

from fsl_kernels.blocked.blocks import Blocks
from fsl_kernels.problem import Problem
from fsl_kernels.reference import best_first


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
            place = (block.episodes, span)
            best[place], best_indices[place] = best_first(
                torch.cat([best[place], found], -1), torch.cat([best_indices[place], found_indices], -1), k
            )
    return best, best_indices


def _candidates(scores: Tensor, indices: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """At least the block's k best. `topk` breaks ties as it likes, so a query with a tie at the cut is sorted."""
    if scores.shape[-1] <= k or not scores.is_cpu:  # finding those queries would be a host sync
        return scores, indices
    values, places = scores.topk(k + 1)
    tied = ~(values[..., k - 1] > values[..., k])
    values, chosen = values[..., :k], indices.gather(-1, places[..., :k])
    if tied.any():
        values[tied], chosen[tied] = best_first(scores[tied], indices[tied], k)
    return values, chosen

"""Gradients, from the saved log-sum-exps and each block's scores computed again."""

from math import inf

import torch
from torch import Tensor
from torch.nn.functional import pad

from fsl_kernels.blocked.attention import AttentionWeights
from fsl_kernels.blocked.blocks import Blocks, Rows, Runs, SupportBlock, exp_
from fsl_kernels.blocked.forward import class_slots
from fsl_kernels.blocked.products import add_products_
from fsl_kernels.problem import Gradients, Needs, Problem, Saved, flat_index

LARGE_LSE = 32.0  # more than the logarithm of any number of rows, so the scale cannot be zero there


def gradients(problem: Problem, saved: Saved, upstream: Tensor, needs: Needs) -> Gradients:
    dtype = problem.result_dtype
    is_distance = problem.metric == "sqeuclidean"
    factor = 2 * problem.scale if is_distance else problem.scale
    blocks = Blocks(problem)
    weigher: AttentionWeights | _ClassWeights
    if problem.values is None:
        weigher = _ClassWeights(blocks, saved, upstream)
    else:
        weigher = AttentionWeights(blocks, saved, upstream, needs.values)
    query_sums = problem.query.new_zeros(problem.query.shape, dtype=dtype)  # on each query: Σ weight · support row
    support_gradient = problem.support.new_empty(problem.support.shape) if needs.support else None
    scale_gradient = query_sums.new_zeros(())
    baseline = _baseline(weigher.top_scores(), problem.scale) if needs.scale else None

    for block in blocks.support_blocks(clear_padding=True):
        support = block.rows.values
        weigher.start(block)
        support_sums = torch.zeros_like(support) if needs.support else None  # on each support row: Σ weight · query
        row_sums = support.new_zeros(*support.shape[:2], 1)
        for span, queries in blocks.query_blocks(block.episodes, clear_ignored=True):
            weights = weigher.weigh_(blocks.scores(block, span, queries), block, span)
            if needs.query or needs.scale:
                add_products_(query_sums[block.episodes, span], weights.mT, support)
            if support_sums is not None:
                add_products_(support_sums, weights, queries.values)
            if is_distance:
                row_sums += weights.sum(2, keepdim=True)
            if baseline is not None:
                scale_gradient -= (weights.sum(1) * baseline[block.episodes, span]).sum()
        if needs.scale and block.squares is not None:
            scale_gradient -= (row_sums * block.squares).sum()
        if support_sums is not None and support_gradient is not None:
            if is_distance:
                support_sums.addcmul_(row_sums, support, value=-1)
            _store(support_gradient[block.episodes], _through_norm(support_sums, block.rows, factor), block)

    for episodes in blocks.episode_blocks():
        for span, queries in blocks.query_blocks(episodes, clear_ignored=True):
            if needs.scale:
                scale_gradient += (query_sums[episodes, span] * queries.values).sum() * (2 if is_distance else 1)
            _through_norm(query_sums[episodes, span], queries, factor)
    return query_sums.to(problem.query.dtype), support_gradient, scale_gradient, weigher.values_gradient()


class _ClassWeights:
    """The scores' gradients, or weights, for log-probabilities and losses."""

    def __init__(self, blocks: Blocks, saved: Saved, upstream: Tensor) -> None:
        assert saved.lse is not None
        self._blocks, self._saved_lse = blocks, saved.lse
        self._lse, self._lse_gradient = _tables(blocks.problem, saved, upstream)

    def top_scores(self) -> Tensor:
        return self._saved_lse.amax(-1)

    def start(self, block: SupportBlock) -> None:
        self._runs = self._blocks.runs(block)

    def weigh_(self, scores: Tensor, block: SupportBlock, span: slice) -> Tensor:
        scores.sub_(_spread(self._blocks, self._lse, block, self._runs, span, inf))
        # No score exceeds its log-sum-exp, but rounding may say otherwise where scores are huge.
        return exp_(scores.clamp_(max=0)).mul_(_spread(self._blocks, self._lse_gradient, block, self._runs, span, 0.0))

    def values_gradient(self) -> None:
        return None


def _tables(problem: Problem, saved: Saved, upstream: Tensor) -> tuple[Tensor, Tensor]:
    """Return the log-sum-exps and their gradients as `[E, classes + 1, Q]`. An unused slot has `+inf` and 0."""
    lse = saved.lse
    assert lse is not None
    unused = lse == -inf
    if problem.targets is None:
        upstream = upstream.masked_fill(unused, 0)
        gradient = upstream - lse.softmax(-1) * upstream.sum(-1, keepdim=True)
    else:
        assert saved.divisor is not None
        unused = unused | (unused[..., :1] | (problem.targets[..., None] < 0))
        rest_gradient = torch.sigmoid(lse[..., 1] - lse[..., 0]) * (upstream / saved.divisor)
        gradient = torch.stack([-rest_gradient, rest_gradient], -1)
    spare_slot = (0, 0, 0, 1)
    lse, gradient = lse.masked_fill(unused, inf).mT, gradient.masked_fill(unused, 0).mT
    return pad(lse, spare_slot, value=inf), pad(gradient, spare_slot)


def _spread(blocks: Blocks, table: Tensor, block: SupportBlock, runs: Runs, span: slice, padding: float) -> Tensor:
    """Return the table's entry for each score of a block."""
    table, targets = table[block.episodes, :, span], blocks.problem.targets
    if targets is None:
        by_run = table.flatten(0, 1).index_select(0, class_slots(runs, table.shape[1] - 1))
    else:
        is_target = runs.labels[..., None] == targets[block.episodes, None, span]
        by_run = table[:, :1].where(is_target, table[:, 1:2]).masked_fill_(runs.labels[..., None] < 0, padding)
        by_run = by_run.flatten(0, 1)
    if runs.of_row is not None:
        out = blocks.buffer("spread", len(runs.of_row), by_run.shape[1])
        by_run = torch.index_select(by_run, 0, runs.of_row, out=out)
    return by_run.unflatten(0, block.labels.shape)


def _baseline(maximum: Tensor, scale: Tensor | float) -> Tensor:
    """Return a typical unscaled score for each query, or 0 where its scores are small.

    A query's weights sum to zero, so taking this off its scores leaves the scale's gradient as it is, and keeps large
    scores from magnifying the weights' rounding errors.
    """
    return (maximum / scale).where(maximum.isfinite() & (maximum.abs() > LARGE_LSE), 0)


def _through_norm(gradient: Tensor, rows: Rows, factor: Tensor | float) -> Tensor:
    """Apply, in place, the scale and for cosines the derivative of the division by the norm."""
    if rows.inverse_norms is None:
        return gradient.mul_(factor)
    along = (gradient * rows.values).sum(-1, keepdim=True)
    return gradient.addcmul_(along, rows.values, value=-1).mul_(rows.inverse_norms * factor)


def _store(destination: Tensor, gradient: Tensor, block: SupportBlock) -> None:
    if block.positions is None:
        destination[:, block.span] = gradient
    else:
        index = flat_index(block.positions, destination.shape[1])
        destination.flatten(0, 1).index_copy_(0, index, gradient.flatten(0, 1).to(destination.dtype))

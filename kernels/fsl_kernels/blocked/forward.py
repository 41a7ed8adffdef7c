"""Log-probabilities and losses, from each class's log-sum-exp over the blocks."""

from math import inf, nan

import torch
from torch import Tensor

from fsl_kernels import reference
from fsl_kernels.blocked import attention
from fsl_kernels.blocked.blocks import LOG2_E, LONG_RUN, Blocks, Runs, exp_
from fsl_kernels.problem import Problem, Saved, flat_index

SMALL_SCALE = 50.0  # e to this power, times any number of rows, and its inverse are all ordinary float32 values


def solve(problem: Problem, reduction: str) -> tuple[Tensor, Saved]:
    if problem.values is not None:
        return attention.solve(problem)
    lse = class_lse(problem)
    if problem.targets is not None:
        loss, divisor = reference.reduce_loss(problem, lse, reduction)
        return loss, Saved(lse, divisor)
    result = lse.mT.log_softmax(1)  # along the axis that vectorises
    result.masked_fill_(lse.mT.amax(1, keepdim=True) == -inf, -inf)  # no support at all
    # With one query that is still a view, which the caller could not change in place.
    return result.mT.contiguous().detach(), Saved(lse)


def class_lse(problem: Problem) -> Tensor:
    episodes, queries, _, _ = problem.sizes
    classes = problem.num_classes if problem.targets is None else 2
    # One slot more, into which padding is merged and forgotten.
    table = problem.query.new_empty(episodes, classes + 1, queries, dtype=problem.result_dtype)
    blocks = Blocks(problem)
    table = _from_sums(blocks, table) if _is_bounded(problem) else _from_parts(blocks, table)
    lse = table[:, :classes]
    if problem.targets is not None:
        return lse.mT
    if problem.rows_are_classes:
        return lse.masked_fill_(problem.labels[..., None] < 0, -inf).mT
    return lse.masked_fill_(blocks.labels[:, -1:, None] >= classes, nan).mT


def _from_parts(blocks: Blocks, lse: Tensor) -> Tensor:
    """Fill `lse` by merging the log-sum-exps of the blocks' runs."""
    problem = blocks.problem
    lse.fill_(-inf)
    for block in blocks.support_blocks():
        runs = blocks.runs(block)
        for span, query_rows in blocks.query_blocks(block.episodes):
            parts = _run_lse(blocks, blocks.scores(block, span, query_rows), runs)
            so_far = lse[block.episodes, :, span]
            if problem.targets is not None:
                _merge_by_target(so_far, parts, runs, problem.targets[block.episodes, span])
            elif problem.rows_are_classes:
                so_far[:, block.span] = parts
            else:
                _merge_by_class(so_far, parts, runs)
    return lse


def _from_sums(blocks: Blocks, sums: Tensor) -> Tensor:
    """Fill `sums` by adding up plain exponentials, and return their logarithms. The scores must be bounded."""
    targets = blocks.problem.targets
    sums.zero_()
    for block in blocks.support_blocks():
        runs = blocks.runs(block)
        for span, query_rows in blocks.query_blocks(block.episodes):
            parts = _run_sums(blocks.scores(block, span, query_rows, LOG2_E).exp2_(), runs)
            so_far = sums[block.episodes, :, span]
            if targets is None:
                slots = class_slots(runs, so_far.shape[1] - 1)
                so_far.view(-1, so_far.shape[2]).index_add_(0, slots, parts.flatten(0, 1))
            else:
                labels = runs.labels[..., None]
                slots = (labels != targets[block.episodes, None, span]).long().masked_fill_(labels < 0, 2)
                so_far += torch.zeros_like(so_far).scatter_add_(1, slots, parts)
    return sums.log_()


def class_slots(runs: Runs, classes: int) -> Tensor:
    """Return each run's row in a table of `[e · (classes + 1), queries]`."""
    return flat_index(runs.labels.where(runs.labels >= 0, classes).clamp_(max=classes), classes + 1)


def _is_bounded(problem: Problem) -> bool:
    """Return whether the scores are cosines at a usual scale, whose exponentials neither overflow nor underflow."""
    if problem.metric != "cosine" or problem.rows_are_classes:
        return False
    readable = problem.learned_scale is None or problem.learned_scale.is_cpu
    return readable and abs(float(problem.scale)) <= SMALL_SCALE


def _run_sums(values: Tensor, runs: Runs) -> Tensor:
    """Add up each run's rows, from `[e, rows, queries]` to `[e, runs, queries]`."""
    assert runs.of_row is not None
    rows = values.flatten(0, 1)
    if values.shape[1] > LONG_RUN and values.is_cpu:
        rows = rows.double()
    if rows.shape[1] == 1 and runs.lengths is not None:  # a scatter would go value by value
        sums = torch.segment_reduce(rows[:, 0], "sum", lengths=runs.lengths, unsafe=True)
    else:
        sums = rows.new_zeros(runs.labels.numel(), rows.shape[1])
        sums.scatter_add_(0, runs.of_row[:, None].expand_as(rows), rows)
    return sums.to(values.dtype).view(*runs.labels.shape, -1)


def _run_lse(blocks: Blocks, scores: Tensor, runs: Runs) -> Tensor:
    """Return `[e, runs, queries]` log-sum-exps. Each run has its own shift, so a distant class keeps its digits."""
    if runs.of_row is None:
        return scores
    rows = scores.flatten(0, 1)
    maxima = rows.new_full((runs.labels.numel(), rows.shape[1]), torch.finfo(rows.dtype).min)
    maxima.scatter_reduce_(0, runs.of_row[:, None].expand_as(rows), rows, "amax")
    rows.sub_(torch.index_select(maxima, 0, runs.of_row, out=blocks.buffer("spread", *rows.shape)))
    return _run_sums(exp_(scores), runs).log_().add_(maxima.unflatten(0, runs.labels.shape))


def _merge_by_class(so_far: Tensor, parts: Tensor, runs: Runs) -> None:
    slots = class_slots(runs, so_far.shape[1] - 1)
    table = so_far.view(-1, so_far.shape[2])
    table.index_copy_(0, slots, torch.logaddexp(table.index_select(0, slots), parts.flatten(0, 1)))


def _merge_by_target(so_far: Tensor, parts: Tensor, runs: Runs, targets: Tensor) -> None:
    parts = parts.masked_fill_(runs.labels[..., None] < 0, -inf)
    is_target = runs.labels[..., None] == targets[:, None]
    target, rest = parts.where(is_target, -inf).amax(1), parts.masked_fill_(is_target, -inf).logsumexp(1)
    so_far[:, :2] = torch.logaddexp(so_far[:, :2], torch.stack([target, rest], 1))

from math import inf, nan

import torch
from torch import Tensor

from fsl_kernels import reference
from fsl_kernels.blocked.blocks import Blocks, Runs, exp_, flat_index
from fsl_kernels.problem import Problem, Saved


def log_probs(problem: Problem) -> tuple[Tensor, Saved]:
    lse = class_lse(problem)
    result = lse.mT.log_softmax(1)  # along the axis that vectorises
    result.masked_fill_(lse.mT.amax(1, keepdim=True) == -inf, -inf)  # no support at all
    return result.mT.contiguous(), _saved(lse, lse.new_empty(0))


def loss(problem: Problem, reduction: str) -> tuple[Tensor, Saved]:
    lse = class_lse(problem)
    result, divisor = reference.reduce_loss(problem, lse, reduction)
    return result, _saved(lse, divisor)


def class_lse(problem: Problem) -> Tensor:
    episodes, queries, _, _ = problem.sizes
    classes = problem.num_classes if problem.targets is None else 2
    # One slot more, into which padding is merged and forgotten.
    lse = problem.query.new_full((episodes, classes + 1, queries), -inf, dtype=problem.result_dtype)
    blocks = Blocks(problem)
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
    if problem.targets is not None:
        return lse[:, :classes].mT
    if problem.rows_are_classes:
        return lse[:, :classes].masked_fill_(problem.labels[..., None] < 0, -inf).mT
    return lse[:, :classes].masked_fill_(blocks.labels[:, -1:, None] >= classes, nan).mT


def class_slots(runs: Runs, classes: int) -> Tensor:
    """Each run's row in a table of `[e · (classes + 1), queries]`."""
    return flat_index(runs.labels.where(runs.labels >= 0, classes).clamp_(max=classes), classes + 1)


def _run_lse(blocks: Blocks, scores: Tensor, runs: Runs) -> Tensor:
    """`[e, runs, queries]`. Each run is shifted by its own peak, so that a distant class keeps its digits."""
    if runs.of_row is None:
        return scores
    scores = scores.flatten(0, 1)
    index = runs.of_row[:, None].expand_as(scores)
    peaks = scores.new_full((runs.labels.numel(), scores.shape[1]), torch.finfo(scores.dtype).min)
    peaks.scatter_reduce_(0, index, scores, "amax")
    scores.sub_(torch.index_select(peaks, 0, runs.of_row, out=blocks.buffer("spread", *scores.shape)))
    sums = torch.zeros_like(peaks).scatter_add_(0, index, exp_(scores))
    return sums.log_().add_(peaks).unflatten(0, runs.labels.shape)


def _merge_by_class(so_far: Tensor, parts: Tensor, runs: Runs) -> None:
    slots = class_slots(runs, so_far.shape[1] - 1)
    table = so_far.view(-1, so_far.shape[2])
    table.index_copy_(0, slots, torch.logaddexp(table.index_select(0, slots), parts.flatten(0, 1)))


def _merge_by_target(so_far: Tensor, parts: Tensor, runs: Runs, targets: Tensor) -> None:
    parts = parts.masked_fill_(runs.labels[..., None] < 0, -inf)
    is_target = runs.labels[..., None] == targets[:, None]
    target, rest = parts.where(is_target, -inf).amax(1), parts.masked_fill_(is_target, -inf).logsumexp(1)
    so_far[:, :2] = torch.logaddexp(so_far[:, :2], torch.stack([target, rest], 1))


def _saved(lse: Tensor, divisor: Tensor) -> Saved:
    return Saved(lse, divisor, lse.new_empty(0), lse.new_empty(0))

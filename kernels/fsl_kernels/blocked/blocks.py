"""Cuts a problem into blocks, and scores them.

The support set is walked in the order of its labels, so a block holds a few runs of one class each. Scores are laid out
as [episodes, support rows, queries]: reducing a run is then a sum of whole rows, which vectorises.
"""

from collections.abc import Iterator
from math import inf, log
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from fsl_kernels.arguments import can_read
from fsl_kernels.blocked.products import onednn_product, suits_onednn
from fsl_kernels.problem import Prepared, Problem, flat_index, result_dtype, slices, take_rows

CPU_BLOCK = 1 << 21  # scores in a block: 8 MB, which stays in the last-level cache
DEVICE_BLOCK = 1 << 24  # on an accelerator, launches cost more than cache misses
LOG2_E = 1 / log(2)
MAX_QUERIES = 1024
SHORT_BLOCK = 16  # rows
# A float32 sum of more rows than this could lose a fourth digit. Few queries need longer blocks, and sum in float64.
LONG_RUN = 1 << 13
FEW_QUERIES, MAX_ROWS = 32, 1 << 17


class Rows(NamedTuple):
    """Rows as the matrix product takes them: in the result's dtype, and centred or of unit length."""

    values: Tensor  # [e, rows, D]
    inverse_norms: Tensor | None  # [e, rows, 1], for cosine


class SupportBlock(NamedTuple):
    episodes: slice
    span: slice  # its position in the walk
    positions: Tensor | None  # [e, rows]: its position in `problem.support`, if that is not `span`
    labels: Tensor  # [e, rows]
    rows: Rows
    squares: Tensor | None  # [e, rows, 1], for squared distance


class Runs(NamedTuple):
    labels: Tensor  # [e, runs]; negative for padding and for unused runs
    of_row: Tensor | None  # [e · rows], counted over all the block's episodes; None if each row is a run
    lengths: Tensor | None = None  # [runs], where they come for free


class Blocks:
    """The block shape for a problem, and buffers of that shape: fresh memory for each block would cost page faults."""

    def __init__(self, problem: Problem, *, by_label: bool = True) -> None:
        episodes, queries, rows, width = problem.sizes
        budget = CPU_BLOCK if problem.query.is_cpu else DEVICE_BLOCK
        self.problem = problem
        self.queries = min(queries, MAX_QUERIES)
        per_row = self.queries if problem.groups else max(self.queries, width)  # unprepared rows are copied
        max_rows = LONG_RUN if problem.query.is_cpu and queries > FEW_QUERIES else MAX_ROWS
        self.rows = min(rows, max_rows, max(budget // per_row, 1))
        self.episodes = min(episodes, max(budget // max(self.rows * per_row, self.queries * width), 1))
        self.labels, self.order = problem.labels, None
        if by_label and problem.values is None and not (problem.groups or problem.rows_are_classes):
            self.labels, self.order = problem.labels.sort(dim=1, stable=True)
        self._buffers: dict[str, Tensor] = {}
        self._last_queries: tuple[tuple[slice, slice, bool], Rows] | None = None
        # Decided once, so that equal rows get equal scores in every block.
        self._onednn = self.episodes == 1 and suits_onednn(
            problem.query, problem.result_dtype, self.rows * self.queries * width
        )

    def buffer(self, name: str, *shape: int) -> Tensor:
        if name not in self._buffers:
            size = self.episodes * self.rows * self.queries
            self._buffers[name] = self.problem.query.new_empty(size, dtype=self.problem.result_dtype)
        return self._buffers[name][: torch.Size(shape).numel()].view(shape)

    def episode_blocks(self) -> Iterator[slice]:
        return slices(self.problem.query.shape[0], self.episodes)

    def support_blocks(self, *, clear_padding: bool = False) -> Iterator[SupportBlock]:
        problem = self.problem
        for episodes in self.episode_blocks():
            for span in slices(problem.support.shape[1], self.rows):
                labels = self.labels[episodes, span]
                positions = None if self.order is None else self.order[episodes, span]
                support = problem.support[episodes]
                support = support[:, span] if positions is None else take_rows(support, positions)
                if problem.groups:
                    rows = Rows(support.to(problem.result_dtype), None)
                    squares = None if problem.terms is None else problem.terms[episodes, span, None]
                else:
                    rows = self._rows(support, episodes, labels if clear_padding else None)
                    squares = _squares(rows.values) if problem.metric == "sqeuclidean" else None
                yield SupportBlock(episodes, span, positions, labels, rows, squares)

    def query_blocks(self, episodes: slice, *, clear_ignored: bool = False) -> Iterator[tuple[slice, Rows]]:
        query, targets = self.problem.query, self.problem.targets
        for span in slices(query.shape[1], self.queries):
            wanted = (episodes, span, clear_ignored)
            if self._last_queries is None or self._last_queries[0] != wanted:  # most problems have only one block
                labels = targets[episodes, span] if clear_ignored and targets is not None else None
                self._last_queries = wanted, self._rows(query[episodes, span], episodes, labels)
            yield span, self._last_queries[1]

    def _rows(self, rows: Tensor, episodes: slice, labels: Tensor | None) -> Rows:
        problem = self.problem
        if labels is not None and (not labels.is_cpu or labels.min() < 0):
            rows = rows.where(labels[..., None] >= 0, 0)
        rows = rows.to(problem.result_dtype)
        if problem.metric == "cosine":
            inverse_norms = _inverse_norms(rows)
            return Rows(rows * inverse_norms, inverse_norms)
        return Rows(rows if problem.centre is None else rows - problem.centre[episodes, None], None)

    def scores(self, block: SupportBlock, span: slice, queries: Rows, unit: float = 1.0) -> Tensor:
        """Return the scores `[e, rows, queries]` of a block, times `unit`."""
        problem, support = self.problem, block.rows.values
        scale = problem.scale * unit
        factor = scale if block.squares is None else 2 * scale
        if self.rows < support.shape[2]:  # fewer scores than query values
            scores = self._multiply(support, queries.values.mT).mul_(factor)
        else:
            scores = self._multiply(support, (queries.values * factor).mT)
        if block.squares is not None:
            scores.sub_(block.squares * scale)
        if problem.leave_out_self:
            assert block.positions is not None
            own_column = (block.positions - span.start)[..., None]
            column = own_column.clamp(0, scores.shape[2] - 1)
            scores.scatter_(2, column, scores.gather(2, column).masked_fill_(column == own_column, -inf))
        return scores

    def _multiply(self, left: Tensor, right: Tensor) -> Tensor:
        if left.shape[1] < min(self.rows, SHORT_BLOCK):  # the libraries round a short product in another way
            padded = pad(left, (0, 0, 0, min(self.rows, SHORT_BLOCK) - left.shape[1]))
            return self._multiply(padded, right)[:, : left.shape[1]].contiguous()
        if self._onednn:
            return onednn_product(left[0], right[0])[None]
        out = self.buffer("scores", *left.shape[:2], right.shape[2])
        if len(out) > 1:
            return torch.bmm(left, right, out=out)
        return torch.mm(left[0], right[0], out=out[0])[None]

    def runs(self, block: SupportBlock) -> Runs:
        """Return the block's runs of neighbouring rows that have one label."""
        problem, labels = self.problem, block.labels
        if problem.rows_are_classes:
            return Runs(labels, None)
        if problem.groups:
            numbers = problem.groups[0][block.episodes, block.span]
            numbers = numbers - numbers[:, :1]
        else:
            numbers = _run_numbers(labels)
        if labels.is_cpu and len(labels) == 1:  # the same in fewer calls
            run_labels, lengths = labels[0].unique_consecutive(return_counts=True)
            return Runs(run_labels[None], numbers[0], lengths)
        count = int(numbers[:, -1].max()) + 1 if labels.is_cpu else labels.shape[1]  # the bound needs no host sync
        wanted = torch.arange(count, device=labels.device).repeat(len(labels), 1)
        first_rows = torch.searchsorted(numbers, wanted)
        run_labels = labels.gather(1, first_rows.clamp(max=labels.shape[1] - 1)).where(first_rows < labels.shape[1], -1)
        return Runs(run_labels, flat_index(numbers, count))


def exp_(values: Tensor) -> Tensor:
    """Exponentiate in place, by `exp2`, which on AMD processors is twice as fast as `exp`, and on others no slower."""
    return values.mul_(LOG2_E).exp2_()


def prepare(support: Tensor, labels: Tensor, num_classes: int, metric: str, shift: Tensor | None) -> Prepared:
    labels, order = labels.sort(dim=1, stable=True)
    rows = take_rows(support, order).to(result_dtype(support)).masked_fill_(labels[..., None] < 0, 0)
    if metric == "cosine":
        rows.mul_(_inverse_norms(rows))
    if shift is not None:
        rows.sub_(shift[:, None])
    terms = None if shift is None else _squares(rows)[..., 0]
    return Prepared(rows, labels, order, shift, None, terms, [_run_numbers(labels)])


def _run_numbers(sorted_labels: Tensor) -> Tensor:
    return (sorted_labels.diff(dim=1, prepend=sorted_labels[:, :1]) != 0).cumsum(1)


def _inverse_norms(rows: Tensor) -> Tensor:
    norms = torch.linalg.vector_norm(rows, dim=-1, keepdim=True)
    if not can_read(norms) or not 1e-12 < float(norms.min()) <= float(norms.max()) < 1e12:  # squares may not have fit
        peaks = torch.linalg.vector_norm(rows, torch.inf, dim=-1, keepdim=True).clamp_(min=1e-37)
        norms = torch.linalg.vector_norm(rows / peaks, dim=-1, keepdim=True).mul_(peaks)
    return norms.reciprocal_().nan_to_num_(posinf=0)


def _squares(rows: Tensor) -> Tensor:
    return (rows * rows).sum(-1, keepdim=True)

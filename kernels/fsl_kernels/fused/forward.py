"""The forward pass: chooses the kernel that computes the log-sum-exps, then reduces or normalises them."""

import torch
from torch import Tensor

from fsl_kernels.fused import masked, score_matrix, scoring, target_loss, tiles
from fsl_kernels.fused.columns import Columns, column_parts, group
from fsl_kernels.fused.normalise import normalise
from fsl_kernels.fused.scoring import Terms
from fsl_kernels.problem import Problem, Saved, chunks, part_of


def solve(problem: Problem, reduction: str) -> tuple[Tensor, Saved]:
    problem = scoring.contiguous(problem)
    by_columns = problem.targets is None and not problem.rows_are_classes and not masked.suits(problem)
    fuse_norms = not by_columns and scoring.fuses_norms(problem)
    terms = scoring.make_terms(problem, compute_now=not fuse_norms)
    kept = terms.query, None if problem.groups else terms.support  # a prepared support set keeps its own
    if problem.targets is not None:
        loss, lse, divisor = target_loss.loss(problem, terms, fuse_norms, reduction)
        return loss, Saved(lse, divisor, *kept)
    lse = problem.query.new_empty(*problem.query.shape[:2], problem.num_classes, dtype=torch.float32)
    result = torch.empty_like(lse)
    if by_columns:
        _by_columns(problem, terms, lse, result)
    elif problem.rows_are_classes:  # a class's log-sum-exp is its one row's score
        normalise(score_matrix.scores(problem, terms, problem.labels, fuse_norms)[..., None], None, lse, result)
    else:
        normalise(masked.class_parts(problem, terms), None, lse, result)
    return result, Saved(lse, None, *kept)


def _by_columns(problem: Problem, terms: Terms, lse: Tensor, result: Tensor) -> None:
    if problem.groups:
        columns, order = Columns(*problem.groups), None
    else:
        labels, order = problem.labels.sort(dim=1, stable=True)
        columns = group(labels, problem.num_classes)
    episodes, queries, _, _ = problem.sizes
    for some, span in chunks(episodes, queries, max(tiles.WORKSPACE // columns.table.shape[2], 1)):
        chunk = problem._replace(
            query=problem.query[some, span], support=problem.support[some], centre=part_of(problem.centre, some)
        )
        chunk_terms = Terms(part_of(terms.query, some, span), part_of(terms.support, some))
        parts = column_parts(chunk, chunk_terms, columns.table[some], part_of(order, some))
        normalise(parts, Columns(*(field[some] for field in columns)), lse[some, span], result[some, span])

"""All log-probabilities: chooses the kernel that computes the classes' log-sum-exps, then normalises."""

import torch
from torch import Tensor

from fsl_kernels.fused import by_column, masked, score_matrix, scoring, tiles
from fsl_kernels.fused.columns import Columns, group
from fsl_kernels.fused.normalise import normalise
from fsl_kernels.fused.scoring import Terms
from fsl_kernels.problem import Problem, Saved, chunks, part_of


def log_probs(problem: Problem) -> tuple[Tensor, Saved]:
    problem = scoring.contiguous(problem)
    episodes, queries, _, _ = problem.sizes
    lse = problem.query.new_empty(episodes, queries, problem.num_classes, dtype=torch.float32)
    result = torch.empty_like(lse)
    if problem.rows_are_classes:
        fuse_norms = scoring.fuses_norms(problem)
        terms = scoring.make_terms(problem, compute_now=not fuse_norms)
        normalise(score_matrix.prototype_scores(problem, terms, fuse_norms)[..., None], None, lse, result)
    elif masked.suits(problem):
        terms = scoring.make_terms(problem, compute_now=False)
        normalise(masked.class_parts(problem, terms), None, lse, result)
    else:
        terms = scoring.make_terms(problem, compute_now=True)
        _by_columns(problem, terms, lse, result)
    return result, Saved(lse, lse.new_empty(0), *scoring.saved_terms(problem, terms))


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
        parts = by_column.column_parts(chunk, chunk_terms, columns.table[some], part_of(order, some))
        normalise(parts, Columns(*(field[some] for field in columns)), lse[some, span], result[some, span])

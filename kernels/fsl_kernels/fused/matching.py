"""All log-probabilities: chooses the kernel that computes the classes' log-sum-exps, then normalises."""

import torch
from torch import Tensor

from fsl_kernels.fused import by_column, masked, score_matrix, scoring, tiles
from fsl_kernels.fused.columns import Columns, group
from fsl_kernels.fused.normalise import normalise
from fsl_kernels.fused.scoring import Terms
from fsl_kernels.problem import Problem, Saved, part_of, pieces


def log_probs(problem: Problem) -> tuple[Tensor, Saved]:
    problem = scoring.contiguous(problem)
    episodes, queries, _, _ = problem.sizes
    lse = problem.query.new_empty(episodes, queries, problem.num_classes, dtype=torch.float32)
    result = torch.empty_like(lse)
    if problem.rows_are_classes:
        measure = scoring.measures_in_tile(problem)
        terms = scoring.make_terms(problem, measure_now=not measure)
        normalise(score_matrix.prototype_scores(problem, terms, measure)[..., None], None, lse, result)
    elif masked.suits(problem):
        terms = scoring.make_terms(problem, measure_now=False)
        normalise(masked.class_parts(problem, terms), None, lse, result)
    else:
        terms = scoring.make_terms(problem, measure_now=True)
        _by_columns(problem, terms, lse, result)
    return result, Saved(lse, lse.new_empty(0), *scoring.saved_terms(problem, terms))


def _by_columns(problem: Problem, terms: Terms, lse: Tensor, result: Tensor) -> None:
    if problem.groups:
        columns, order = Columns(*problem.groups), None
    else:
        labels, order = problem.labels.sort(dim=1, stable=True)
        columns = group(labels, problem.num_classes)
    episodes, queries, _, _ = problem.sizes
    for some, span in pieces(episodes, queries, max(tiles.WORKSPACE // columns.table.shape[2], 1)):
        piece = problem._replace(
            query=problem.query[some, span], support=problem.support[some], centre=part_of(problem.centre, some)
        )
        piece_terms = (part_of(terms[0], some, span), part_of(terms[1], some))
        parts = by_column.column_parts(piece, piece_terms, columns.table[some], part_of(order, some))
        normalise(parts, Columns(*(field[some] for field in columns)), lse[some, span], result[some, span])

"""Launches the backward kernel.

Narrow rows fit a tile whole, and their scores are computed again inside that kernel. Wide rows take several programs
each, which would all compute the same scores; so their dot products are written out first, a bounded chunk at a time.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from fsl_kernels.fused import gpu, score_matrix, scoring, tiles
from fsl_kernels.fused.gpu import cdiv
from fsl_kernels.fused.gradient_kernel import Upstream, gradient_kernel
from fsl_kernels.fused.normalise import normalise_gradient
from fsl_kernels.problem import Gradients, Needs, Problem, Saved, chunks, part_of

MIN_STEPS = 16  # a shorter loop is not worth the launch that adds up the parts


class Grid(NamedTuple):
    programs: int = 0
    splits: int = 1
    span: int = 1
    out: Tensor | None = None


def gradients(problem: Problem, saved: Saved, upstream: Tensor, needs: Needs) -> Gradients:
    problem = scoring.contiguous(problem)
    episodes, queries, rows, width = problem.sizes
    if not problem.groups:
        problem = problem._replace(terms=saved.support_terms if problem.metric != "dot" else None)
    query_terms = saved.query_terms if problem.metric == "cosine" else None
    if problem.targets is None:
        lse_gradient, maxima = normalise_gradient(saved.lse, upstream.contiguous())
        given = Upstream(saved.lse, lse_gradient, problem.num_classes, maxima, None, query_terms)
    else:
        given = Upstream(saved.lse, upstream.contiguous(), min(upstream.ndim, 1), None, saved.divisor, query_terms)
    support_gradient = torch.empty_like(problem.support) if needs.support else None

    if width <= tiles.NARROW or episodes * queries * rows <= tiles.WORKSPACE:
        query_gradient, scale_gradient = _launch(problem, given, needs, support_gradient, problem.query.dtype, 0)
        return query_gradient, support_gradient, scale_gradient

    query_gradient = torch.zeros_like(problem.query, dtype=torch.float32)
    scale_gradient = query_gradient.new_zeros(())
    # Each chunk rewrites the queries' gradient, so it is never much smaller than that.
    for some, span in chunks(episodes, rows, max(tiles.WORKSPACE // queries, width // 2)):
        chunk = problem._replace(
            query=problem.query[some],
            support=problem.support[some, span],
            labels=problem.labels[some, span],
            targets=part_of(problem.targets, some),
            centre=part_of(problem.centre, some),
            terms=part_of(problem.terms, some, span),
        )
        out = part_of(support_gradient, some, span)
        query_part, scale_part = _launch(chunk, given.of_episodes(some), needs, out, torch.float32, span.start)
        if query_part is not None:
            query_gradient[some] += query_part
        if scale_part is not None:
            scale_gradient += scale_part
    return query_gradient.to(problem.query.dtype), support_gradient, scale_gradient


def _launch(
    problem: Problem,
    given: Upstream,
    needs: Needs,
    support_gradient: Tensor | None,
    query_dtype: torch.dtype,
    first_row: int,
) -> tuple[Tensor | None, Tensor | None]:
    """Fills `support_gradient`, and returns the query's and the scale's."""
    _, queries, rows, width = problem.sizes
    tile, strip = tiles.choose("gradient", problem), tiles.strip(width, tiles.NARROW)
    strips = cdiv(width, strip)
    query_gradient = torch.empty_like(problem.query, dtype=query_dtype) if needs.query or needs.scale else None
    query_grid, support_grid = _grid(query_gradient, rows, tile, strips), _grid(support_gradient, queries, tile, strips)
    scale_parts = given.lse.new_empty(query_grid.programs // strips) if needs.scale else None
    gpu.launch(
        gradient_kernel,
        query_grid.programs + support_grid.programs,
        problem.query.device,
        **scoring.operands(problem, scoring.Terms(given.query_terms, problem.terms), tile),
        **scoring.scale_operands(problem),
        labels=problem.labels,
        targets=problem.targets,
        stored_dots=score_matrix.dot_products(problem) if width > tiles.NARROW else None,
        lse=given.lse,
        upstream=given.gradient,
        maxima=given.maxima,
        divisor=given.divisor,
        query_out=query_grid.out,
        support_out=support_grid.out,
        scale_out=scale_parts,
        width=width,
        first_row=first_row,
        upstream_stride=given.stride,
        query_programs=query_grid.programs,
        query_splits=query_grid.splits,
        query_span=query_grid.span,
        support_splits=support_grid.splits,
        support_span=support_grid.span,
        WIDTH=strip,
        LEAVE_OUT_SELF=problem.leave_out_self,
    )
    for gradient, grid in ((query_gradient, query_grid), (support_gradient, support_grid)):
        if gradient is not None and grid.out is not None and grid.splits > 1:
            gradient.copy_(grid.out.sum(1))
    return query_gradient, None if scale_parts is None else scale_parts.sum()


def _grid(gradient: Tensor | None, others: int, tile: tiles.Tile, strips: int) -> Grid:
    """The programs for one side. If they are too few to fill the GPU, each takes a part of the other side."""
    if gradient is None:
        return Grid()
    episodes, count, width = gradient.shape
    programs = episodes * cdiv(count, tile.queries) * strips
    splits, steps = tiles.split(cdiv(others, tile.rows), programs, tile, gradient.device, MIN_STEPS)
    out = gradient if splits == 1 else gradient.new_empty(episodes, splits, count, width, dtype=torch.float32)
    return Grid(programs * splits, splits, steps * tile.rows, out)

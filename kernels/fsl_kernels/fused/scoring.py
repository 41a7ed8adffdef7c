"""Scores a tile of queries against a tile of support rows. Every metric is a dot product with one term for each row.

    cosine       dot · (1 / |q|) · (1 / |s|)
    sqeuclidean  2 · dot − bias(s), which is 2 (q − c)·(s − c) − |s − c|² about the centre c

Float32 rows are centred on both sides. In half precision, rounding `q − c` would lose digits, so the query stays as
it is and the bias takes over `2 c·(s − c)`. `s − c` is exact by the choice of centre.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fsl_kernels.fused import gpu, tiles
from fsl_kernels.fused.gpu import cdiv
from fsl_kernels.fused.numerics import multiply, only_if
from fsl_kernels.problem import Problem

TERM_ROWS = tl.constexpr(32)


class Terms(NamedTuple):
    query: Tensor | None = None
    support: Tensor | None = None


class Side(NamedTuple):
    """Inside a kernel: one tile of queries, or of support rows."""

    rows: tl.tensor
    terms: tl.tensor  # may be None, as may `centre`
    indices: tl.tensor  # of the tile's rows, counted over all episodes
    valid: tl.tensor
    centre: tl.tensor
    episode: tl.tensor


@triton.jit
def _load_centre(side: Side, dims: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    return tl.load(side.centre + side.episode * DIM + dims, mask=dims < DIM, other=0.0).to(tl.float32)[None, :]


@triton.jit
def load_rows(side: Side, dims: tl.tensor, DIM: tl.constexpr, ALWAYS_CENTRE: tl.constexpr) -> tl.tensor:
    """`[rows, dims]`, less the centre if that is float32 or `ALWAYS_CENTRE`."""
    mask = side.valid[:, None] & (dims < DIM)[None, :]
    rows = tl.load(side.rows + side.indices[:, None] * DIM + dims[None, :], mask=mask, other=0.0)
    if side.centre is not None:  # noqa: SIM102 (the second test must not be compiled without a centre)
        if ALWAYS_CENTRE or side.centre.dtype.element_ty == tl.float32:
            rows = (rows.to(tl.float32) - _load_centre(side, dims, DIM)).to(side.centre.dtype.element_ty)
    return rows


@triton.jit
def _squares(rows: tl.tensor, side: Side, dims: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    """One step's part of each row's squared norm, or of its bias."""
    rows = rows.to(tl.float32)
    other = rows
    if side.centre is not None:  # noqa: SIM102
        if side.centre.dtype.element_ty != tl.float32:
            other = rows + 2 * _load_centre(side, dims, DIM)
    # A bare product would be fused into the sum, and leave a row's threads with results that differ in the last bit.
    return tl.sum(tl.fma(rows, other, tl.zeros_like(rows)), 1)


@triton.jit
def _term(squares: tl.tensor, METRIC: tl.constexpr) -> tl.tensor:
    if METRIC == "cosine":
        squares = tl.where(squares > 0, 1 / tl.sqrt_rn(squares), 0.0)  # a zero vector scores 0
    return squares


@triton.jit
def load_terms(side: Side) -> tl.tensor:
    terms = tl.zeros(side.indices.shape, tl.float32)
    if side.terms is not None:
        terms = tl.load(side.terms + side.indices, mask=side.valid, other=0.0)
    return terms


@triton.jit
def store_terms(side: Side, terms: tl.tensor, is_owner: tl.tensor) -> None:
    if side.terms is not None:
        tl.store(side.terms + side.indices, terms, mask=only_if(is_owner, side.valid))


@triton.jit
def hold_queries(queries: Side, DIM: tl.constexpr, STEP: tl.constexpr) -> tl.tensor:
    """The queries' first step, loaded before the walk over the support rows. It is used only if it is the only step.

    The compiler moves a load out of a loop only if that loop stores nothing, and with `FUSE_NORMS` there are stores.
    """
    return load_rows(queries, tl.arange(0, STEP), DIM, False)


@triton.jit
def dot_tile(
    queries: Side,
    held: tl.tensor,  # from `hold_queries`, or None
    support: Side,
    METRIC: tl.constexpr,
    DIM: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
    FUSE_NORMS: tl.constexpr,
    width: tl.tensor = None,
) -> tl.tuple:
    """The dot products `[queries, rows]` and both sides' terms, which are loaded, or with `FUSE_NORMS` computed here.

    `width` is `DIM` as a run-time value. It keeps ptxas from unrolling the loop, for callers short of registers.
    """
    dots = tl.zeros((queries.indices.shape[0], support.indices.shape[0]), tl.float32)
    query_terms = tl.zeros(queries.indices.shape, tl.float32)
    support_terms = tl.zeros(support.indices.shape, tl.float32)
    for start in range(0, DIM if width is None or DIM <= STEP else width, STEP):
        dims = start + tl.arange(0, STEP)
        query_rows = load_rows(queries, dims, DIM, False) if held is None or DIM > STEP else held
        support_rows = load_rows(support, dims, DIM, True)
        dots = multiply(query_rows, tl.trans(support_rows), dots, PRECISION)
        if FUSE_NORMS and METRIC == "cosine":
            query_terms += _squares(query_rows, queries, dims, DIM)
        if FUSE_NORMS and METRIC != "dot":
            support_terms += _squares(support_rows, support, dims, DIM)
    if FUSE_NORMS:
        query_terms, support_terms = _term(query_terms, METRIC), _term(support_terms, METRIC)
    else:
        query_terms, support_terms = load_terms(queries), load_terms(support)
    return dots, query_terms, support_terms


@triton.jit
def unscaled_scores(
    dots: tl.tensor, query_terms: tl.tensor, support_terms: tl.tensor, METRIC: tl.constexpr
) -> tl.tensor:
    if METRIC == "cosine":
        dots = dots * query_terms[:, None] * support_terms[None, :]
    elif METRIC == "sqeuclidean":
        dots = 2 * dots - support_terms[None, :]
    return dots


@triton.jit
def score_tile(
    queries: Side,
    held: tl.tensor,
    support: Side,
    query_tile: tl.tensor,
    first_row: tl.tensor,
    METRIC: tl.constexpr,
    DIM: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
    FUSE_NORMS: tl.constexpr,
) -> tl.tensor:
    """Unscaled scores. Terms that are computed here are kept for the backward pass, by the first tile to see them."""
    dots, query_terms, support_terms = dot_tile(queries, held, support, METRIC, DIM, STEP, PRECISION, FUSE_NORMS)
    if FUSE_NORMS:
        store_terms(queries, query_terms, first_row == 0)
        store_terms(support, support_terms, query_tile == 0)
    return unscaled_scores(dots, query_terms, support_terms, METRIC)


@triton.jit
def load_scale(learned_scale: tl.tensor, fixed_scale: tl.tensor) -> tl.tensor:
    return fixed_scale if learned_scale is None else tl.load(learned_scale)


@triton.jit(do_not_specialize=["count"])
def _terms_kernel(
    rows: tl.tensor,
    terms: tl.tensor,
    centre: tl.tensor,
    count: tl.tensor,
    METRIC: tl.constexpr,
    DIM: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    tile_count = tl.cdiv(count, TERM_ROWS)
    episode = (tl.program_id(0) // tile_count).to(tl.int64)
    indices = tl.program_id(0) % tile_count * TERM_ROWS + tl.arange(0, TERM_ROWS)
    side = Side(rows, terms, episode * count + indices, indices < count, centre, episode)
    squares = tl.zeros((TERM_ROWS,), tl.float32)
    for start in range(0, DIM, STEP):
        dims = start + tl.arange(0, STEP)
        squares += _squares(load_rows(side, dims, DIM, True), side, dims, DIM)
    store_terms(side, _term(squares, METRIC), True)


def contiguous(problem: Problem) -> Problem:
    if problem.query.is_contiguous() and problem.support.is_contiguous():
        return problem
    return problem._replace(query=problem.query.contiguous(), support=problem.support.contiguous())


def fuses_norms(problem: Problem) -> bool:
    """Small work saves a launch or two by computing its rows' terms while it scores them."""
    return not problem.groups and tiles.size_class(problem) != "large"


def make_terms(problem: Problem, *, compute_now: bool) -> Terms:
    def for_rows(rows: Tensor) -> Tensor:
        episodes, count, width = rows.shape
        terms = rows.new_empty(episodes, count, dtype=torch.float32)
        if compute_now:
            gpu.launch(
                _terms_kernel,
                episodes * cdiv(count, TERM_ROWS.value),
                rows.device,
                rows=rows,
                terms=terms,
                centre=problem.centre,
                count=count,
                METRIC=problem.metric,
                DIM=width,
                STEP=tiles.strip(width),
            )
        return terms

    query_terms = for_rows(problem.query) if problem.metric == "cosine" else None
    return Terms(query_terms, problem.terms if problem.groups or problem.metric == "dot" else for_rows(problem.support))


def operands(problem: Problem, terms: Terms, tile: tiles.Tile) -> dict[str, Any]:
    """The arguments that every scoring kernel takes."""
    _, queries, rows, width = problem.sizes
    return {
        "query": problem.query,
        "support": problem.support,
        "centre": problem.centre,
        "query_terms": terms.query,
        "support_terms": terms.support,
        "queries": queries,
        "rows": rows,
        "METRIC": problem.metric,
        "DIM": width,
        "STEP": tiles.dot_step(problem),
        "PRECISION": gpu.dot_precision(problem.query.device, tiles.dot_dtype(problem)),
        "QUERIES": tile.queries,
        "ROWS": tile.rows,
        "num_warps": tile.warps,
        "num_stages": tile.stages,
    }


def scale_operands(problem: Problem) -> dict[str, Any]:
    return {"learned_scale": problem.learned_scale, "fixed_scale": problem.fixed_scale}


class Walk:
    """A launch in which each program takes one tile of queries through one of `splits` parts of the support set."""

    def __init__(self, problem: Problem, tile: tiles.Tile, min_steps: int = 1) -> None:
        episodes, queries, rows, _ = problem.sizes
        self._problem, self._tile, self._device = problem, tile, problem.query.device
        programs = episodes * cdiv(queries, tile.queries)
        self.splits, steps = tiles.split(cdiv(rows, tile.rows), programs, tile, self._device, min_steps)
        self._programs, self._span = programs * self.splits, steps * tile.rows

    def launch(self, kernel: Any, terms: Terms, **arguments: Any) -> None:
        shared = operands(self._problem, terms, self._tile)
        gpu.launch(kernel, self._programs, self._device, **shared, **arguments, splits=self.splits, span=self._span)

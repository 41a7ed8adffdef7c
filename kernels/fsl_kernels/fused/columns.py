"""Each class's log-sum-exp over a large support set.

Each column of a tile holds rows of one class, and the loop takes the next row of every column. The running
log-sum-exp is then elementwise: no reduction across a tile, no one-hot product and no atomics.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

from fsl_kernels.fused import gpu, scoring, tiles
from fsl_kernels.fused.gpu import cdiv
from fsl_kernels.fused.numerics import INF, LOWEST, exp, unravel
from fsl_kernels.fused.scoring import Side, Terms, hold_queries, load_scale, score_tile
from fsl_kernels.problem import Prepared, Problem, slices, take_rows

COLUMNS = 2048  # about this many, and one more for each class: with 1,024 queries they fill an H100 twice
MIN_LENGTH = 32  # shorter columns would make the partial results a large fraction of query × support
MIN_STEPS = 4
CHUNK_ELEMENTS = 1 << 24


class Columns(NamedTuple):
    table: Tensor  # [E, 3, columns]: each column's first sorted row, the step to its next row, and its length
    first_of_class: Tensor  # [E, classes + 1]
    largest_label: Tensor  # [E]


@triton.jit(do_not_specialize=["queries", "rows", "columns", "splits", "span"])
def _column_lse_kernel(
    query: tl.tensor,
    support: tl.tensor,
    centre: tl.tensor,
    query_terms: tl.tensor,
    support_terms: tl.tensor,
    learned_scale: tl.tensor,
    fixed_scale: tl.tensor,
    table: tl.tensor,
    order: tl.tensor,  # None if the rows themselves are sorted
    parts: tl.tensor,  # [E, Q, columns, splits]
    queries: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    splits: tl.tensor,
    span: tl.tensor,
    METRIC: tl.constexpr,
    DIM: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
    QUERIES: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    episode, column_split, tile = unravel(tl.program_id(0), tl.cdiv(queries, QUERIES), tl.cdiv(columns, ROWS) * splits)
    split = column_split % splits
    i = tile * QUERIES + tl.arange(0, QUERIES)
    column = column_split // splits * ROWS + tl.arange(0, ROWS)
    query_side = Side(query, query_terms, episode * queries + i, i < queries, centre, episode)
    held = hold_queries(query_side, DIM, STEP)
    entries = table + episode * 3 * columns + column
    first = tl.load(entries, mask=column < columns, other=0)
    step = tl.load(entries + columns, mask=column < columns, other=0)
    length = tl.load(entries + 2 * columns, mask=column < columns, other=0)
    scale = load_scale(learned_scale, fixed_scale)

    maximum, total = tl.full((QUERIES, ROWS), LOWEST, tl.float32), tl.zeros((QUERIES, ROWS), tl.float32)
    for member in range(split * span, tl.minimum(split * span + span, tl.max(length))):
        valid = member < length
        indices = episode * rows + (first + member * step)
        if order is not None:
            indices = episode * rows + tl.load(order + indices, mask=valid, other=0)
        side = Side(support, support_terms, indices, valid, centre, episode)
        scores = score_tile(query_side, held, side, tile, member, METRIC, DIM, STEP, PRECISION, False)
        scores = tl.where(valid[None, :], scale * scores, -INF)
        # Either the score or the maximum is the new maximum, so one exp does for both.
        ratio = exp(-tl.abs(scores - maximum))
        total = tl.where(scores > maximum, total * ratio + 1, total + ratio)
        maximum = tl.maximum(maximum, scores)

    slots = parts + ((episode * queries + i)[:, None] * columns + column[None, :]) * splits + split
    tl.store(slots, maximum + tl.log(total), mask=(i < queries)[:, None] & (column < columns)[None, :])


def column_parts(problem: Problem, terms: Terms, table: Tensor, order: Tensor | None) -> Tensor:
    """`[E, Q, columns, splits]`."""
    episodes, queries, rows, _ = problem.sizes
    device, tile, columns = problem.query.device, tiles.choose("columns", problem), table.shape[2]
    programs = episodes * cdiv(queries, tile.queries) * cdiv(columns, tile.rows)
    splits, steps = tiles.split(column_length(rows), programs, tile, device, MIN_STEPS)
    parts = problem.query.new_empty(episodes, queries, columns, splits, dtype=torch.float32)
    gpu.launch(
        _column_lse_kernel,
        programs * splits,
        device,
        **scoring.operands(problem, terms, tile),
        **scoring.scale_operands(problem),
        table=table,
        order=order,
        parts=parts,
        columns=columns,
        splits=splits,
        span=steps,
    )
    return parts


def column_length(rows: int) -> int:
    return max(cdiv(rows, COLUMNS), MIN_LENGTH)


def group(sorted_labels: Tensor, num_classes: int) -> Columns:
    """Deals each class round-robin into as few columns as keep them short, with static shapes and no host sync."""
    episodes, rows = sorted_labels.shape
    length = column_length(rows)

    def count_to(end: int) -> Tensor:
        return torch.arange(end, device=sorted_labels.device).repeat(episodes, 1)

    bounds = torch.searchsorted(sorted_labels, count_to(num_classes + 1))
    widths = (bounds.diff() + length - 1) // length
    first_of_class = pad(widths.cumsum(1), (1, 0))
    columns = count_to(rows // length + min(num_classes, rows))  # an upper bound; those past the last are empty
    classes = (torch.searchsorted(first_of_class, columns, right=True) - 1).clamp_(max=num_classes - 1)
    starts = bounds.gather(1, classes) + columns - first_of_class.gather(1, classes)
    steps = widths.gather(1, classes).clamp_(min=1)
    lengths = ((bounds.gather(1, classes + 1) - starts + steps - 1) // steps).where(columns < first_of_class[:, -1:], 0)
    return Columns(torch.stack([starts, steps, lengths], 1).int(), first_of_class.int(), sorted_labels[:, -1].clone())


def prepare(support: Tensor, labels: Tensor, num_classes: int, metric: str, centre: Tensor | None) -> Prepared:
    """The rows keep their dtype, since normalising half precision would round it again."""
    labels, order = labels.sort(dim=1, stable=True)
    rows = take_rows(support, order).masked_fill_(labels[..., None] < 0, 0)
    shift = terms = None
    if metric == "cosine":
        terms = torch.linalg.vector_norm(rows, dim=-1, dtype=torch.float32).reciprocal_().nan_to_num_(posinf=0)
    elif centre is not None:
        if rows.dtype == torch.float32:  # centred once, here
            rows, shift, centre = rows.sub_(centre[:, None]), centre, None
        terms = _biases(rows, centre)
    return Prepared(rows, labels, order, shift, centre, terms, list(group(labels, num_classes)))


def _biases(rows: Tensor, centre: Tensor | None) -> Tensor:
    """As `scoring` defines them: `|s − c|² + 2 c·(s − c)`."""
    episodes, count, width = rows.shape
    offset = 0.0 if centre is None else centre[:, None].float()
    blocks = (rows[:, some].float() for some in slices(count, CHUNK_ELEMENTS // (episodes * width)))
    return torch.cat([((block - offset) * (block + offset)).sum(-1) for block in blocks], 1)

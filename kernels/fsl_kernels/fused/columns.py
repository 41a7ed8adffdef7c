"""Groups a support set for the column kernel, with static shapes and no host sync.

The rows are sorted by class, and each class is dealt round-robin into as few columns as keep them short.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from fsl_kernels.problem import Prepared, slices, take_rows

COLUMNS = 2048  # about this many, and one more for each class: with 1,024 queries they fill an H100 twice
MIN_LENGTH = 32  # shorter columns would make the partial results a large share of query × support
CHUNK_ELEMENTS = 1 << 24


class Columns(NamedTuple):
    table: Tensor  # [E, 3, columns]: each column's first sorted row, the step to its next row, and its length
    first_of_class: Tensor  # [E, classes + 1]
    largest_label: Tensor  # [E]


def column_length(rows: int) -> int:
    return max(-(-rows // COLUMNS), MIN_LENGTH)


def group(sorted_labels: Tensor, num_classes: int) -> Columns:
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

"""Full Context Embeddings (Vinyals et al., 2016): embeddings that depend on the whole support set.

Both forms take `[E, S, D]` support rows and `[E, Q, D]` queries, and give new ones. A BiLSTM sees order, so it reads
the rows shuffled: by each episode's seed in training, and in one fixed way otherwise.
"""

import torch
from torch import Tensor, nn

from fsl_fast._utils.errors import check_count
from fsl_fast._utils.randomness import shuffled
from fsl_fast._utils.tensors import in_float32

DEFAULT_STEPS = 3  # how often a query attends to the support set


class FullContext(nn.Module):
    """The paper's form: a BiLSTM reads the support rows, and for each query an LSTM attends to the result."""

    def __init__(self, width: int, steps: int | None = None) -> None:
        super().__init__()
        self.steps = DEFAULT_STEPS if steps is None else steps
        check_count("fce_steps", self.steps)
        self.reader = nn.LSTM(width, width, batch_first=True, bidirectional=True)
        self.cell = nn.LSTMCell(2 * width, width)

    def forward(self, support: Tensor, query: Tensor, seeds: Tensor | None = None) -> tuple[Tensor, Tensor]:
        with in_float32(support):
            order = _reading_order(support, seeds)
            outputs = _read(self.reader, support.gather(1, order))
            support = _unshuffle(outputs, order)
            features = query.flatten(0, 1)
            hidden = cell = torch.zeros_like(features)
            for _ in range(self.steps):
                attention = (hidden.view_as(query) @ support.mT).softmax(-1)
                read = attention @ support
                hidden, cell = self.cell(torch.cat([features, read.flatten(0, 1)], -1), (hidden, cell))
                hidden = hidden + features
        return support, hidden.view_as(query)


class JointContext(nn.Module):
    """The simpler form: each query, alone, is appended to the support rows, and one BiLSTM reads both.

    A query so becomes an episode of its own: the results are `[E · Q, S, D]` rows and `[E · Q, 1, D]` queries.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.reader = nn.LSTM(width, width, batch_first=True, bidirectional=True)

    def forward(self, support: Tensor, query: Tensor, seeds: Tensor | None = None) -> tuple[Tensor, Tensor]:
        with in_float32(support):
            order = _reading_order(support, seeds)
            for_each_query = (-1, query.shape[1], -1, -1)
            rows = support.gather(1, order)[:, None].expand(for_each_query)
            order = order[:, None].expand(for_each_query)
            sequences = torch.cat([rows, query[:, :, None]], 2).flatten(0, 1)
            outputs = _read(self.reader, sequences)
        return _unshuffle(outputs[:, :-1], order.flatten(0, 1)), outputs[:, -1:]


def _read(reader: nn.LSTM, rows: Tensor) -> Tensor:
    """Return each row plus the BiLSTM's two outputs for it."""
    outputs, _ = reader(rows)
    forward, backward = outputs.chunk(2, -1)
    return rows + forward + backward


def _reading_order(support: Tensor, seeds: Tensor | None) -> Tensor:
    """Return the `[E, S, D]` indices with which `gather` shuffles the support rows."""
    if seeds is None:
        seeds = torch.zeros(1, dtype=torch.int64, device=support.device)
    return shuffled(support.shape[1], seeds)[..., None].expand_as(support)


def _unshuffle(rows: Tensor, order: Tensor) -> Tensor:
    return torch.empty_like(rows).scatter(1, order, rows)

"""The operations as others write them in PyTorch, each in its fastest form.

All that depends on the labels alone (one-hot tables, class counts, masks) is made beforehand and is not timed.
Products are in the inputs' dtype and the softmax is in float32, as under autocast.
"""

from collections.abc import Callable
from math import ceil, inf
from types import FunctionType
from typing import TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from fsl_fast.bench.cases import COSINE_SCALE
from fsl_fast.bench.inputs import Inputs, Operation

Transform: TypeAlias = Callable[[Tensor], Tensor]


def eager(inputs: Inputs) -> Operation:
    """Return the operation as a matrix product, a softmax and `index_add`, or for attention a second product."""
    return _head(inputs, _product_scores(inputs, scored_rows(inputs)), _sum_by_label(inputs))


def broadcast(inputs: Inputs) -> Operation:
    """Return the operation as the papers' code has it: a `[Q, S, D]` tensor that is summed over D."""
    rows_of = scored_rows(inputs)
    is_cosine = inputs.case.is_cosine

    def scores(query: Tensor, support: Tensor) -> Tensor:
        rows = rows_of(support).unsqueeze(-3)
        if is_cosine:
            return (scaled_unit(inputs, query).unsqueeze(-2) * rows).sum(-1)
        return -(query.unsqueeze(-2) - rows).square().sum(-1)

    return _head(inputs, scores, _sum_by_label(inputs))


def one_hot(inputs: Inputs) -> Operation:
    """Return the operation with a second matrix product in place of `index_add`."""
    if inputs.case.is_proto:
        return _head(inputs, _product_scores(inputs, _means_by_product(inputs)), lambda scores: scores)
    table = _one_hot_table(inputs, inputs.support.dtype)
    scores = _product_scores(inputs, scored_rows(inputs))
    way = inputs.case.way
    if table.is_cuda and inputs.case.support_size > 4096:  # tensor cores want multiples of 8; worth a slice when large
        table = functional.pad(table, (0, -way % 8))
        return _head(inputs, scores, lambda values: (values.softmax(-1) @ table)[..., :way].float())
    return _head(inputs, scores, lambda values: (values.softmax(-1) @ table).float())


def compiled(inputs: Inputs) -> Operation:
    return _compile(eager(inputs))


def compiled_masked(inputs: Inputs) -> Operation:
    """Return a loss as the difference of two log-sum-exps.

    With no scatter, the compiler can fuse all that follows the product.
    """
    scores_of = _product_scores(inputs, scored_rows(inputs))
    labels = inputs.labels
    targets = inputs.targets.unsqueeze(-1)
    is_nca = inputs.case.op == "nca_loss"

    def loss(query: Tensor, support: Tensor) -> Tensor:
        scores = _without_self(scores_of(support, support)) if is_nca else scores_of(query, support)
        scores = scores.float()
        return (scores.logsumexp(-1) - scores.where(labels == targets, -inf).logsumexp(-1)).mean()

    return _compile(loss)


def attention(inputs: Inputs, *, padded: bool = False) -> Operation:
    """Return the operation as `scaled_dot_product_attention`, with one-hot values unless the case has its own.

    FlashAttention takes it only if the keys and the values are `padded` to one width.
    """
    case = inputs.case
    dtype = inputs.support.dtype
    least_width = max(case.way, case.dim) if padded else case.way
    value_width = ceil(least_width / 8) * 8  # fused kernels want multiples of 8
    key_padding = value_width - case.dim if padded else 0
    if inputs.values is not None:
        table = inputs.values
    elif case.is_proto:
        table = torch.eye(case.way, dtype=dtype, device=inputs.labels.device)
    else:
        table = _one_hot_table(inputs, dtype)

    def padded_values() -> Tensor:
        return functional.pad(table, (0, value_width - case.way)).unsqueeze(-3).expand(case.episodes, 1, -1, -1)

    fixed_values = None if table.requires_grad else padded_values()

    def heads(rows: Tensor) -> Tensor:
        if key_padding:
            rows = functional.pad(rows, (0, key_padding))
        return rows.view(case.episodes, 1, rows.shape[-2], -1)

    rows_of = _means_by_product(inputs) if case.is_proto else _unit
    keys_of = once_if_prepared(inputs, lambda support: heads(rows_of(support)))

    def operation(query: Tensor, support: Tensor) -> Tensor:
        keys = keys_of(support)
        values = padded_values() if fixed_values is None else fixed_values
        if case.is_proto:
            bias = -keys.square().sum(-1).unsqueeze(-2)
            mixed = functional.scaled_dot_product_attention(heads(query), keys, values, bias, scale=2.0)
        else:
            mixed = functional.scaled_dot_product_attention(heads(_unit(query)), keys, values, scale=COSINE_SCALE)
        return _from_probabilities(inputs, mixed.view(*query.shape[:-1], -1)[..., : case.way].float())

    return operation


def scored_rows(inputs: Inputs) -> Transform:
    """Return the function that turns the support set into what the queries are scored against.

    That is its unit rows, its class means in float32, or itself.
    """
    if inputs.case.is_cosine:
        return once_if_prepared(inputs, _unit)
    if not inputs.case.is_proto:
        return lambda support: support
    labels = inputs.labels
    counts = labels.bincount().unsqueeze(-1).float()
    zeros = counts.new_zeros(*inputs.support.shape[:-2], inputs.case.way, inputs.case.dim)
    return lambda support: zeros.index_add(-2, labels, support.float()) / counts


def once_if_prepared(inputs: Inputs, transform: Transform) -> Transform:
    """Return `transform`, or for a prepared case a function that gives its result, computed once."""
    if not inputs.case.prepared:
        return transform
    rows = transform(inputs.support)
    return lambda _: rows


def scaled_unit(inputs: Inputs, query: Tensor) -> Tensor:
    """Return the queries at unit length, times the softmax's scale if the operation has one."""
    return _unit(query) if inputs.case.op == "nearest" else _unit(query) * COSINE_SCALE


def _one_hot_table(inputs: Inputs, dtype: torch.dtype) -> Tensor:
    labels = inputs.labels.unsqueeze(-1)
    return labels.new_zeros(len(labels), inputs.case.way, dtype=dtype).scatter_(1, labels, 1)


def _from_probabilities(inputs: Inputs, probabilities: Tensor) -> Tensor:
    """Turn the classes' probabilities into the case's result: their logarithms, the loss, or attention as it is."""
    if inputs.case.op == "attention":
        return probabilities
    return _from_log_probs(inputs, probabilities.log())


def _from_log_probs(inputs: Inputs, log_probs: Tensor) -> Tensor:
    if not inputs.case.is_loss:
        return log_probs
    return functional.nll_loss(log_probs.flatten(0, -2), inputs.targets.flatten())


def _head(inputs: Inputs, scores: Operation, class_probabilities: Transform) -> Operation:
    """Put the case's operation together from a way to score rows and a way to sum their softmax by class."""
    case = inputs.case
    if case.op == "nearest":
        return lambda query, support: tuple(scores(query, support).topk(case.neighbours))
    if case.is_proto:
        return lambda query, support: _from_log_probs(inputs, scores(query, support).log_softmax(-1, torch.float32))
    if case.op == "nca_loss":
        return lambda _, rows: _from_probabilities(inputs, class_probabilities(_without_self(scores(rows, rows))))
    return lambda query, support: _from_probabilities(inputs, class_probabilities(scores(query, support)))


def _product_scores(inputs: Inputs, rows_of: Transform) -> Operation:
    if inputs.case.is_cosine:
        return lambda query, support: scaled_unit(inputs, query) @ rows_of(support).mT
    add_product = torch.addmm if inputs.query.ndim == 2 else torch.baddbmm

    def distances(query: Tensor, support: Tensor) -> Tensor:
        rows = rows_of(support)  # |q|² is left out, since it cancels in the softmax
        return add_product(rows.square().sum(-1).unsqueeze(-2), query.to(rows.dtype), rows.mT, beta=-1, alpha=2)

    return distances


def _sum_by_label(inputs: Inputs) -> Transform:
    values = inputs.values
    if values is not None:
        return lambda scores: (scores.softmax(-1) @ values).float()
    labels = inputs.labels
    zeros = labels.new_zeros(*inputs.targets.shape, inputs.case.way, dtype=torch.float32)
    return lambda scores: zeros.index_add(-1, labels, scores.softmax(-1, torch.float32))


def _means_by_product(inputs: Inputs) -> Transform:
    table = _one_hot_table(inputs, torch.float32)
    weights = (table / table.sum(0)).T.to(inputs.support.dtype).contiguous()
    return lambda support: weights @ support


def _without_self(scores: Tensor) -> Tensor:
    scores.diagonal(dim1=-2, dim2=-1).fill_(-inf)
    return scores


def _unit(rows: Tensor) -> Tensor:
    return functional.normalize(rows, dim=-1)


def _compile(operation: Operation) -> Operation:
    def entry(query: Tensor, support: Tensor) -> Tensor:
        return operation(query, support)

    # The compiler gives up on a code object after eight shapes, so each case gets one of its own.
    fresh = FunctionType(entry.__code__.replace(), entry.__globals__, closure=entry.__closure__)
    return torch.compile(fresh, fullgraph=True, dynamic=False)

"""Whether a contender computes what the others do. Only then is it timed."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from fsl_fast.bench.contenders import fslfast
from fsl_fast.bench.inputs import Inputs, bind

# Of ‖result − truth‖ / ‖truth‖. The half types' are set by the peers, which round their scores.
TOLERANCES = {"float32": 3e-4, "float16": 1e-2, "bfloat16": 4e-2}
MAX_REFERENCE_SCORES = 2**22


def true_results(inputs: Inputs) -> tuple[Tensor, ...]:
    """In float64: from the reference, or in blocks where the whole matrix would be large."""
    upstream = None if inputs.upstream is None else inputs.upstream.double()
    exact = replace(inputs, query=inputs.query.double(), support=inputs.support.double(), upstream=upstream)
    backend = "reference" if inputs.case.scores <= MAX_REFERENCE_SCORES else "blocked"
    return bind(fslfast(exact, backend), exact)()


def worst_error(inputs: Inputs, results: tuple[Tensor, ...], truth: tuple[Tensor, ...]) -> float:
    """The largest relative error of the values and of each gradient; infinite for a NaN or a wrong shape."""
    if [result.shape for result in results] != [expected.shape for expected in truth]:
        return float("inf")
    if inputs.case.op == "nearest":  # rounding may swap near ties, so the indices are judged by their true scores
        pairs = [(results[0], truth[0]), (_cosines_at(inputs, results[1]), truth[0])]
    else:  # as probabilities, since the peers' logarithms underflow
        values = (results[0], truth[0]) if inputs.case.is_loss else (results[0].exp(), truth[0].exp())
        pairs = [values, *((got, true.to(got.dtype)) for got, true in zip(results[1:], truth[1:], strict=True))]
    errors = [(got.double() - true).norm() / true.double().norm().clamp(min=1e-300) for got, true in pairs]
    return torch.stack(errors).nan_to_num(nan=torch.inf, posinf=torch.inf).max().item()


def _cosines_at(inputs: Inputs, indices: Tensor) -> Tensor:
    rows = inputs.support.take_along_dim(indices.flatten(-2).unsqueeze(-1), dim=-2).unflatten(-2, indices.shape[-2:])
    return functional.cosine_similarity(inputs.query.double().unsqueeze(-2), rows.double(), dim=-1)

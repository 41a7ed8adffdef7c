"""The backends' entry points, as custom operators that `torch.compile` calls without looking inside.

Outside `torch.compile` they are plain calls, which saves the dispatcher's cost on small episodes.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from fsl_kernels import backends
from fsl_kernels.problem import Needs, Problem, Saved, result_dtype

PROBLEM = (
    "Tensor query, Tensor support, Tensor labels, Tensor? targets, Tensor? centre, Tensor? learned_scale, "
    "Tensor? terms, Tensor? values, Tensor[] groups, float fixed_scale, str metric, str backend, SymInt num_classes, "
    "bool rows_are_classes, bool leave_out_self"
)
FIELDS = len(Problem._fields)
ABSENT = (0,)  # the shape of a tensor that stands for None
Entry = Callable[..., list[Tensor]]


def without_autocast(tensor: Tensor) -> AbstractContextManager:
    device_type = tensor.device.type
    if device_type != "meta" and torch.is_autocast_enabled(device_type):
        return torch.autocast(device_type, enabled=False)
    return nullcontext()


def operator(arguments: str, shapes: Entry) -> Callable[[Entry], Entry]:
    """Return a decorator that registers an entry point as a custom operator with these `arguments`.

    `shapes` makes empty results of the right shapes. A `Problem` in the first place is passed field by field.
    """
    takes_problem = arguments.startswith(PROBLEM)

    def gather(flat: tuple[Any, ...]) -> tuple[Any, ...]:
        return (Problem(*flat[:FIELDS]), *flat[FIELDS:]) if takes_problem else flat

    def register(entry: Entry) -> Entry:
        def run(*args: Any) -> list[Tensor]:
            with without_autocast(args[0].query if takes_problem else args[0]):
                return entry(*args)

        def run_flat(*flat: Any) -> list[Tensor]:
            return [result.contiguous() for result in run(*gather(flat))]  # as `shapes` has promised

        name = f"fslfast::{entry.__name__}"
        torch.library.define(name, f"({arguments}) -> Tensor[]")
        torch.library.impl(name, "default", run_flat)
        torch.library.register_fake(name, lambda *flat: shapes(*gather(flat)))
        registered = getattr(torch.ops.fslfast, entry.__name__).default

        def call(*args: Any) -> list[Tensor]:
            if not torch.compiler.is_compiling():
                return run(*args)
            return registered(*args[0], *args[1:]) if takes_problem else registered(*args)

        return call

    return register


def _forward_shapes(problem: Problem, reduction: str) -> list[Tensor]:
    episodes, queries, _, _ = problem.sizes
    result: tuple[int, ...] = (episodes, queries, problem.num_classes)
    lse = result
    divisor: tuple[int, ...] = ABSENT
    if problem.values is not None:
        lse = (episodes, queries, problem.num_classes + 2)
    elif problem.targets is not None:
        result = (episodes, queries) if reduction == "none" else ()
        lse, divisor = (episodes, queries, 2), ()

    kept = ABSENT
    kept_size = backends.TABLE[problem.backend].kept_size
    if kept_size is not None:
        kept = (kept_size(problem),)
        if problem.values is not None or problem.targets is not None:  # it keeps these two in its own form
            lse = divisor = ABSENT
    return [problem.query.new_empty(shape, dtype=problem.result_dtype) for shape in (result, lse, divisor, kept)]


@operator(f"{PROBLEM}, str reduction", _forward_shapes)
def forward(problem: Problem, reduction: str) -> list[Tensor]:
    """Return the log-probabilities, the loss or attention, and then the fields of `Saved`, with None as empty."""
    result, saved = backends.module(problem.backend).solve(problem, reduction)
    return [result, *(result.new_empty(0) if field is None else field for field in saved)]


def _backward_shapes(problem: Problem, saved: list[Tensor], upstream: Tensor, needs: list[bool]) -> list[Tensor]:
    inputs = (problem.query, problem.support, problem.learned_scale, problem.values)
    return [x.new_empty(x.shape) for x, needed in zip(inputs, needs, strict=True) if needed and x is not None]


@operator(f"{PROBLEM}, Tensor[] saved, Tensor upstream, bool[] needs", _backward_shapes)
def backward(problem: Problem, saved: list[Tensor], upstream: Tensor, needs: list[bool]) -> list[Tensor]:
    """Return those gradients that are needed, of the queries, the support set, the scale and the values."""
    gradients = backends.module(problem.backend).gradients(problem, Saved(*saved), upstream, Needs(*needs))
    return [gradient for gradient, needed in zip(gradients, needs, strict=True) if needed and gradient is not None]


def _centre_shapes(support: Tensor, labels: Tensor, backend: str) -> list[Tensor]:
    dtype = support.dtype if backends.TABLE[backend].centres_in_own_dtype else result_dtype(support)
    return [support.new_empty(support.shape[0], support.shape[2], dtype=dtype)]


@operator("Tensor support, Tensor labels, str backend", _centre_shapes)
def centre(support: Tensor, labels: Tensor, backend: str) -> list[Tensor]:
    return [backends.module(backend).centre(support, labels)]


def _prototype_shapes(
    support: Tensor, labels: Tensor, num_classes: int, origin: Tensor | None, backend: str
) -> list[Tensor]:
    episodes, _, width = support.shape
    means = support.new_empty(episodes, num_classes, width, dtype=result_dtype(support))
    counts = labels.new_empty(episodes, num_classes)
    return [means, counts, torch.empty_like(counts)]


@operator("Tensor support, Tensor labels, SymInt num_classes, Tensor? origin, str backend", _prototype_shapes)
def prototypes(support: Tensor, labels: Tensor, num_classes: int, origin: Tensor | None, backend: str) -> list[Tensor]:
    return list(backends.module(backend).prototypes(support, labels, num_classes, origin))


def _spread_shapes(upstream: Tensor, labels: Tensor, counts: Tensor, dtype: torch.dtype, backend: str) -> list[Tensor]:
    return [upstream.new_empty(*labels.shape, upstream.shape[2], dtype=dtype)]


@operator("Tensor upstream, Tensor labels, Tensor counts, ScalarType dtype, str backend", _spread_shapes)
def prototypes_gradient(
    upstream: Tensor, labels: Tensor, counts: Tensor, dtype: torch.dtype, backend: str
) -> list[Tensor]:
    return [backends.module(backend).prototypes_gradient(upstream, labels, counts, dtype)]


def _nearest_shapes(problem: Problem, order: Tensor | None, k: int) -> list[Tensor]:
    shape = (*problem.query.shape[:2], k)
    return [problem.query.new_empty(shape, dtype=problem.result_dtype), problem.labels.new_empty(shape)]


@operator(f"{PROBLEM}, Tensor? order, SymInt k", _nearest_shapes)
def nearest(problem: Problem, order: Tensor | None, k: int) -> list[Tensor]:
    return list(backends.module(problem.backend).nearest(problem, order, k))

"""A quick comparison of a chosen backend with the reference, on small cases that reach each kernel."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fsl_kernels import autograd, tasks
from fsl_kernels.problem import Task

CLASSES = 7
PARTS = ("result", "query's gradient", "support's gradient")
Operation = Callable[[Tensor, Tensor, str], Tensor]


class Case(NamedTuple):
    operation: Operation
    dtype: torch.dtype
    queries: int = 37
    rows: int = 70
    width: int = 64


def disagreement(backend: str, device: torch.device) -> str | None:
    """Describe the first result or gradient that is further from the float64 reference than its dtype explains."""
    # The caller may be evaluating, or in a backward pass, whose thread would then be waiting for itself.
    with torch.inference_mode(False), torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
        for case in _cases(device):
            generator = torch.Generator().manual_seed(0)
            rows = torch.randn(case.queries + case.rows, case.width, generator=generator, device="cpu")
            query, support = (rows * 2 / case.width**0.5).to(case.dtype).split([case.queries, case.rows])
            found = _results(case.operation, query.to(device), support.to(device), backend)
            expected = _results(case.operation, query.double(), support.double(), "reference")
            for part, value, truth in zip(PARTS, found, expected, strict=False):
                error = float((value.cpu().double() - truth).abs().max() / truth.abs().max())
                if not error <= _tolerance(value.dtype, device):
                    name = case.operation.__name__.lstrip("_")
                    return f"the {part} of {name} in {case.dtype} is off by {error:.1e} of its size"
    return None


def _cases(device: torch.device) -> Iterator[Case]:
    on_gpu = device.type == "cuda"
    half = torch.float16 if on_gpu and torch.cuda.get_device_capability(device) < (8, 0) else torch.bfloat16
    yield Case(_proto_loss, torch.float32)
    yield Case(_matching_log_probs, half)
    yield Case(_nearest, torch.float32)
    if on_gpu:  # large problems have kernels and tiles of their own, which would take the interpreter too long
        # Float32 too: on Hopper its large tile feeds wgmma from registers, which ptxas 12.9 can get wrong.
        for dtype in (half, torch.float32):
            yield Case(_matching_loss, dtype, 256, 1100, 200)
            yield Case(_prepared_log_probs, dtype, 256, 1100)
        yield Case(_cosine_loss, half, 520, 520)
        yield Case(_proto_log_probs, torch.float32, rows=10_000)
        yield Case(_nearest_one, half, 256, 1100, 200)
        yield Case(_attention, torch.float32)
        yield Case(_attention, half, 256, 1100)


def _results(operation: Operation, query: Tensor, support: Tensor, backend: str) -> list[Tensor]:
    inputs = [query.detach().requires_grad_(), support.detach().requires_grad_()]
    result = operation(inputs[0], inputs[1], backend)
    if not result.requires_grad:
        return [result]
    upstream = torch.arange(result.numel(), device=result.device).cos().view(result.shape).to(result.dtype)
    gradients = torch.autograd.grad(result, inputs, upstream, allow_unused=True)
    return [result.detach(), *(gradient for gradient in gradients if gradient is not None)]


def _tolerance(dtype: torch.dtype, device: torch.device) -> float:
    if dtype != torch.float32:
        return 4 * torch.finfo(dtype).eps
    allows_tf32 = device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return 2e-2 if allows_tf32 else 1e-4


def _labels(rows: Tensor) -> Tensor:
    return torch.arange(len(rows), device=rows.device) % CLASSES


def _proto_loss(query: Tensor, support: Tensor, backend: str) -> Tensor:
    task = Task(_labels(support), _labels(query), "sqeuclidean", "mean", CLASSES, prototypes=True)
    return tasks.solve(query, support, 1.0, task, backend)


def _matching_loss(query: Tensor, support: Tensor, backend: str) -> Tensor:
    return tasks.solve(query, support, 1.0, Task(_labels(support), _labels(query), "sqeuclidean", "mean"), backend)


def _cosine_loss(query: Tensor, support: Tensor, backend: str) -> Tensor:
    return tasks.solve(query, support, 10.0, Task(_labels(support), _labels(query), "cosine", "mean"), backend)


def _proto_log_probs(query: Tensor, support: Tensor, backend: str) -> Tensor:
    task = Task(_labels(support), None, "sqeuclidean", "none", CLASSES, prototypes=True)
    return tasks.solve(query, support, 1.0, task, backend)


def _matching_log_probs(query: Tensor, support: Tensor, backend: str) -> Tensor:
    return tasks.solve(query, support, 10.0, Task(_labels(support), None, "cosine", "none", CLASSES), backend)


def _prepared_log_probs(query: Tensor, support: Tensor, backend: str) -> Tensor:
    prepared = tasks.prepare(support[None], _labels(support)[None], CLASSES, "cosine", backend)
    return autograd.solve(tasks.prepared_problem(query, prepared, CLASSES, "cosine", 10.0, backend))[0]


def _attention(query: Tensor, support: Tensor, backend: str) -> Tensor:
    """Attend to values that are a part of the rows, so that their gradient is checked with the support set's."""
    return tasks.solve(query, support, 10.0, Task(support[:, :CLASSES], None, "cosine", "none", CLASSES), backend)


def _nearest(query: Tensor, support: Tensor, backend: str, k: int = 3) -> Tensor:
    """Return the scores, and the distances to the rows that were found: a near tie may rightly change the indices."""
    scores, indices = tasks.nearest(query, support, k, "sqeuclidean", backend)
    differences = query[:, None].to(scores.dtype) - support[indices]
    return torch.stack([scores, differences.detach().square().sum(-1)])


def _nearest_one(query: Tensor, support: Tensor, backend: str) -> Tensor:
    return _nearest(query, support, backend, 1)

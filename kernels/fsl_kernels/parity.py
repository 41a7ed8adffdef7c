"""A quick comparison of a backend with the reference, on small cases that reach each kernel."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from fsl_kernels import ops

CLASSES, WIDTH = 7, 64
Operation = Callable[..., Tensor]


def disagreement(backend: str, device: torch.device) -> str | None:
    """The first result or gradient that is further from the float64 reference than its dtype explains, if any."""
    # The caller may be evaluating, or in the middle of a backward pass.
    with torch.inference_mode(False), torch.enable_grad():
        for name, operation, query, support in _cases(device):
            found = _results(operation, query.to(device), support.to(device), backend)
            expected = _results(operation, query.double(), support.double(), "reference")
            for part, value, truth in zip(
                ("result", "query's gradient", "support's gradient"), found, expected, strict=False
            ):
                error = float((value.cpu().double() - truth).abs().max() / truth.abs().max())
                if not error <= _tolerance(value.dtype, device):
                    return f"the {part} of {name} in {query.dtype} is off by {error:.1e} of its size"
    return None


def _cases(device: torch.device) -> Iterator[tuple[str, Operation, Tensor, Tensor]]:
    generator = torch.Generator().manual_seed(0)
    half = (
        torch.float16 if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0) else torch.bfloat16
    )
    cases = [
        ("proto_loss", _proto_loss, torch.float32, 37, 70),
        ("matching_log_probs", _matching_log_probs, half, 37, 70),
        ("nearest", _nearest, torch.float32, 37, 70),
    ]
    if device.type == "cuda":  # large problems have tiles of their own
        cases.append(("prepared log_probs", _prepared_log_probs, half, 300, 1000))
    for name, operation, dtype, queries, rows in cases:
        query, support = (torch.randn(n, WIDTH, generator=generator, device="cpu") / 4 for n in (queries, rows))
        yield name, operation, query.to(dtype), support.to(dtype)


def _results(operation: Operation, query: Tensor, support: Tensor, backend: str) -> list[Tensor]:
    inputs = [query.detach().requires_grad_(), support.detach().requires_grad_()]
    result = operation(*inputs, backend)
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
    return ops.proto_loss(query, support, _labels(support), _labels(query), CLASSES, backend=backend)


def _matching_log_probs(query: Tensor, support: Tensor, backend: str) -> Tensor:
    return ops.matching_log_probs(query, support, _labels(support), CLASSES, scale=10.0, backend=backend)


def _prepared_log_probs(query: Tensor, support: Tensor, backend: str) -> Tensor:
    return ops.prepare(support, _labels(support), CLASSES, backend=backend).log_probs(query, 10.0)


def _nearest(query: Tensor, support: Tensor, backend: str) -> Tensor:
    return ops.nearest(query, support, 3, backend=backend)[0]

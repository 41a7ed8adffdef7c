"""Chooses the backend for a call."""

import warnings
from functools import cache
from types import ModuleType

import torch

from fsl_kernels import blocked
from fsl_kernels.arguments import check_choice

BACKENDS = ("auto", "triton", "blocked", "reference")
OLDEST_CARD = (7, 5)

_warned: set[torch.device] = set()


class BackendError(RuntimeError):
    """The Triton backend was asked for by name, and cannot run."""


@torch.compiler.assume_constant_result
def resolve(backend: str, device: torch.device, dtype: torch.dtype = torch.float32) -> str:
    """The backend that will run: `"triton"`, `"blocked"` or `"reference"`."""
    check_choice("backend", backend, BACKENDS)
    if backend in ("blocked", "reference"):
        return backend
    if backend == "auto" and device.type != "cuda":
        return "blocked"
    reason = why_not_triton(device, dtype)
    if reason is None and device.type == "cuda":
        reason = _failed_first_use(device)
        if reason is not None and backend == "auto" and device not in _warned:
            _warned.add(device)
            warnings.warn(f"Using the blocked backend, which is as exact but slower: {reason}", stacklevel=3)
    if reason is None:
        return "triton"
    if backend == "triton":
        raise BackendError(f'backend="triton" cannot run: {reason}')
    return "blocked"


def why_not_triton(device: torch.device, dtype: torch.dtype = torch.float32) -> str | None:
    """What rules the kernels out before they have been tried, if anything."""
    if dtype == torch.float64:
        return "the kernels take float32, float16 and bfloat16; float64 needs the blocked or the reference backend"
    if _import_failure():
        return f"Triton cannot be imported ({_import_failure()}); it is made for Linux only"
    if device.type != "cuda":
        if device.type == "cpu" and module("triton").INTERPRETED:
            return None
        return (
            f"the tensors are on {device}, and the kernels need an NVIDIA GPU. To run them slowly on a CPU, "
            "set TRITON_INTERPRET=1 before Python starts"
        )
    return _unsupported_card(device)


def module(backend: str) -> ModuleType:
    if backend == "blocked":
        return blocked
    from fsl_kernels import fused  # imports Triton, which may be absent

    return fused


@cache
def _import_failure() -> str | None:
    try:
        module("triton")
    except ImportError as error:
        return str(error)
    return None


@cache
def _unsupported_card(device: torch.device) -> str | None:
    if torch.version.hip or torch.cuda.get_device_capability(device) < OLDEST_CARD:
        name = torch.cuda.get_device_name(device)
        return f"the kernels need an NVIDIA GPU of compute capability 7.5 or more, not {name}"
    return None


def _failed_first_use(device: torch.device) -> str | None:
    from fsl_kernels import first_use  # it runs the operations, which import this module

    return first_use.failure(device)

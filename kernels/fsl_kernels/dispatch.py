"""Chooses the backend for a call. The modules that compute are given that choice, and never make one."""

import warnings
from functools import cache
from typing import Any

import torch
from torch import Tensor

from fsl_kernels.arguments import check_choice, is_transformed
from fsl_kernels.backends import FALLBACK, TABLE, BackendError
from fsl_kernels.problem import result_dtype
from fsl_kernels.size_classes import class_of

BACKENDS = ("auto", *TABLE)
FASTEST = {"cuda": "triton", "cpu": "native"}  # by device type
PLAIN = (Tensor, torch.nn.Parameter)

_warned: set[torch.device] = set()


def resolve(backend: str, device: torch.device, dtype: torch.dtype = torch.float32) -> str:
    """Return the name of the backend that will run on this device and dtype. One that is named must be able to."""
    if backend == "auto":
        name = _fastest(device)
    else:
        check_choice("backend", backend, BACKENDS)
        name = backend
    reason = TABLE[name].why_not(device, dtype)
    if reason is None and name == "triton" and _fastest(device) == "triton":
        first_use, _ = _gpu_modules()
        reason = first_use.failure(device)
        if reason and backend == "auto" and device not in _warned:
            _warned.add(device)
            warnings.warn(f"Using the {FALLBACK} backend, which is as exact but slower: {reason}", stacklevel=3)
    if reason is None:
        return name
    if backend != "auto":
        raise BackendError(f'backend="{backend}" cannot run: {reason}')
    return FALLBACK


# This is all that `torch.compiler.assume_constant_result` does, but for importing the compiler, which takes a second.
resolve._dynamo_marked_constant = True  # type: ignore[attr-defined]


def resolve_for(backend: str, query: Tensor, support: Tensor) -> str:
    """Return the backend for these tensors. Neither `torch.func` nor a subclass of Tensor can see inside a kernel."""
    name = resolve(backend, query.device, result_dtype(query, support))
    if is_transformed() and not TABLE[name].is_reference:
        if backend != "auto":
            raise BackendError(f'torch.func cannot see inside backend="{backend}". Use "auto" or "reference"')
        return "reference"
    is_plain = type(query) in PLAIN and type(support) in PLAIN
    if not is_plain and backend == "auto" and TABLE[name].one_call is not None:
        return FALLBACK
    return name


def resolve_by_size(backend: str, query: Tensor, support: Tensor) -> str:
    """Return the backend to score these queries against all these rows. On a tuned GPU, it depends on their size."""
    name = resolve_for(backend, query, support)
    if name != "triton" or backend != "auto":
        return name
    slow_classes = _where_triton_loses(query.device)
    if not slow_classes:
        return name
    queries = query.shape[-2]
    if query.ndim == 3 and support.shape[:-2] != query.shape[:1]:  # they share the support set
        queries *= query.shape[0]
    own_class = class_of(query.dtype, support.dtype, queries, support.shape[-2], query.shape[-1])
    return FALLBACK if tuple(own_class) in slow_classes else name


def _where_triton_loses(device: torch.device) -> tuple[tuple[str, ...], ...]:
    _, tunings = _gpu_modules()
    return tunings.of(device).slow_classes


_where_triton_loses._dynamo_marked_constant = True  # type: ignore[attr-defined]


@cache  # an import statement would cost a microsecond a call
def _gpu_modules() -> tuple[Any, Any]:
    from fsl_kernels import first_use, tunings  # they import Triton, which may be absent

    return first_use, tunings


@cache  # reading a device's type builds a string
def _fastest(device: torch.device) -> str:
    return FASTEST.get(device.type, FALLBACK)

"""The table of backends, and the choice of one for a call."""

import warnings
from collections.abc import Callable
from functools import cache
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from fsl_kernels import blocked, native
from fsl_kernels.arguments import check_choice
from fsl_kernels.problem import Gradients, Needs, Prepared, Problem, Saved, result_dtype

OLDEST_CARD = (7, 5)

_warned: set[torch.device] = set()


class BackendError(RuntimeError):
    """A backend was asked for by name, and cannot run."""


class Kernels(Protocol):
    """What a backend's package defines. Its tensors have an axis of episodes, and no axis is empty."""

    def centre(self, support: Tensor, labels: Tensor, /) -> Tensor: ...
    def log_probs(self, problem: Problem, /) -> tuple[Tensor, Saved]: ...
    def loss(self, problem: Problem, reduction: str, /) -> tuple[Tensor, Saved]: ...
    def gradients(self, problem: Problem, saved: Saved, upstream: Tensor, needs: Needs, /) -> Gradients: ...
    def prototypes(self, support: Tensor, labels: Tensor, num_classes: int, /) -> tuple[Tensor, ...]: ...
    def prototypes_gradient(
        self, upstream: Tensor, labels: Tensor, counts: Tensor, dtype: torch.dtype, /
    ) -> Tensor: ...
    def nearest(self, problem: Problem, order: Tensor | None, k: int, /) -> tuple[Tensor, Tensor]: ...
    def prepare(
        self, support: Tensor, labels: Tensor, classes: int, metric: str, centre: Tensor | None, /
    ) -> Prepared: ...


class Backend(NamedTuple):
    kernels: Callable[[], Kernels]
    why_not: Callable[[torch.device, torch.dtype], str | None] = lambda device, dtype: None
    is_reference: bool = False  # plain autograd over reference.py; its kernels only prepare a support set
    is_one_call: bool = False  # it takes a whole task, centre and means included, in one call a pass
    saves_terms: bool = False  # its forward pass keeps each row's factor or bias, and its centre has the rows' dtype


def _fused() -> Kernels:
    from fsl_kernels import fused  # imports Triton, which may be absent

    return fused


def _why_not_checked_triton(device: torch.device, dtype: torch.dtype) -> str | None:
    return why_not_triton(device, dtype) or (_failed_first_use(device) if device.type == "cuda" else None)


TABLE = {
    "triton": Backend(_fused, _why_not_checked_triton, saves_terms=True),
    "native": Backend(lambda: native, native.why_not, is_one_call=True),
    "blocked": Backend(lambda: blocked),
    "reference": Backend(lambda: blocked, is_reference=True),
}
BACKENDS = ("auto", *TABLE)
FASTEST = {"cuda": "triton", "cpu": "native"}  # by device type
FALLBACK = "blocked"
PLAIN = (Tensor, torch.nn.Parameter)


def resolve(backend: str, device: torch.device, dtype: torch.dtype = torch.float32) -> str:
    """The name of the backend that will run."""
    if backend == "auto":
        name = _fastest(device)
    else:
        check_choice("backend", name := backend, BACKENDS)
    reason = TABLE[name].why_not(device, dtype)
    if reason is None:
        return name
    if backend != "auto":
        raise BackendError(f'backend="{backend}" cannot run: {reason}')
    if device.type == "cuda" and device not in _warned and not why_not_triton(device, dtype):  # they failed their check
        _warned.add(device)
        warnings.warn(f"Using the {FALLBACK} backend, which is as exact but slower: {reason}", stacklevel=3)
    return FALLBACK


# This is all that `torch.compiler.assume_constant_result` does, but for importing the compiler, which takes a second.
resolve._dynamo_marked_constant = True  # type: ignore[attr-defined]


def resolve_for(backend: str, query: Tensor, support: Tensor) -> str:
    """For these rows. A subclass of Tensor follows PyTorch's operators, and so cannot see inside a raw call."""
    name = resolve(backend, query.device, result_dtype(query, support))
    is_plain = type(query) in PLAIN and type(support) in PLAIN
    return name if is_plain or backend != "auto" or not TABLE[name].is_one_call else FALLBACK


def module(backend: str) -> Kernels:
    return TABLE[backend].kernels()


def why_not_triton(device: torch.device, dtype: torch.dtype = torch.float32) -> str | None:
    """What rules the kernels out before they have been tried, if anything."""
    if dtype == torch.float64:
        return "the kernels take float32, float16 and bfloat16; float64 needs the blocked or the reference backend"
    if _import_failure():
        return f"Triton cannot be imported ({_import_failure()}); it is made for Linux only"
    if device.type != "cuda":
        if device.type == "cpu" and is_interpreted():
            return None
        return (
            f"the tensors are on {device}, and the kernels need an NVIDIA GPU. To run them slowly on a CPU, "
            "set TRITON_INTERPRET=1 before Python starts"
        )
    return _unsupported_card(device)


def is_interpreted() -> bool:
    from fsl_kernels.fused import INTERPRETED

    return INTERPRETED


@cache  # reading a device's type builds a string
def _fastest(device: torch.device) -> str:
    return FASTEST.get(device.type, FALLBACK)


@cache
def _import_failure() -> str | None:
    try:
        _fused()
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
